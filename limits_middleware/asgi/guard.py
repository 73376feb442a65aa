"""What the requests of one middleware share."""

from dataclasses import dataclass

from starlette.types import ASGIApp

from limits_middleware.asgi.budget import Budget
from limits_middleware.asgi.observe import Observer
from limits_middleware.refusal import Refusal, name_of
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.settings import ProcessSettings


@dataclass(frozen=True, slots=True)
class Guard:
    app: ASGIApp
    process: ProcessSettings
    limits: LimitTable
    budget: Budget
    observer: Observer


def busy(rule: str, amount: int | None = None) -> Refusal:
    detail = "The server is too busy to take this body now. Try again shortly."
    if amount is None:
        return Refusal(503, detail, rule)
    return Refusal(503, detail, rule, name_of(amount), int(amount), "bytes")
