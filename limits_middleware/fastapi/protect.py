"""``protect(app)``: the guard for a FastAPI app, in one line."""

import re
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar

from limits_middleware.apps.layers import layers
from limits_middleware.fastapi.routes import protection_of
from limits_middleware.middleware import LimitsMiddleware, check_arguments
from limits_middleware.policy.policy import Policy

if TYPE_CHECKING:
    from fastapi import FastAPI

App = TypeVar("App", bound="FastAPI")

_OLDEST_FASTAPI = (0, 115)
_OLDEST_PYDANTIC = (2, 9)


def protect(app: App, policy: Policy | None = None, *, openapi: bool = True, **options: Any) -> App:
    """Guard ``app`` with the rules beside its own parameters and models, and return it.

    ``policy`` is laid over those rules, and so is each one that ``policy_for`` returns.
    With ``openapi`` false, the app's OpenAPI document is left alone.
    ``options`` are the keywords of LimitsMiddleware. Nothing is read from the app until it starts,
    so its routes and middleware may be added afterwards.
    """
    # Instrumentation may have replaced fastapi.FastAPI with a subclass of its own.
    from fastapi.applications import FastAPI

    if not isinstance(app, FastAPI):
        raise TypeError("protect() is for a FastAPI app. Wrap any other in LimitsMiddleware(app).")
    if app.middleware_stack is not None or protection_of(app) is not None:
        raise RuntimeError("call protect() once, before the app starts.")
    check_arguments(policy, **options)
    _check_the_ground()
    from limits_middleware.fastapi.protection import Protection

    Protection(app, policy or Policy(), options, openapi=openapi)
    return app


def guard_of(app: object) -> LimitsMiddleware:
    """The guard of a protected app, for ``usage``, ``reset``, and reloading its ``policy``."""
    for layer in layers(app):
        if isinstance(layer, LimitsMiddleware):
            return layer
        protection = protection_of(layer)
        if protection is not None:
            guard: LimitsMiddleware = protection.guard
            return guard
    raise TypeError("this app has no guard. Call protect(app) first.")


@cache
def _check_the_ground() -> None:
    """We rely on parts of FastAPI and pydantic that may change, so we fail if they have."""
    import fastapi
    import pydantic

    versions = f"FastAPI {fastapi.__version__} and pydantic {pydantic.VERSION}"
    if (
        _numbers(fastapi.__version__) < _OLDEST_FASTAPI
        or _numbers(pydantic.VERSION) < _OLDEST_PYDANTIC
    ):
        raise RuntimeError(
            f"protect() needs at least FastAPI 0.115 and pydantic 2.9, but found {versions}."
        )
    try:
        from limits_middleware.fastapi.self_check import check

        check()
    except Exception as error:
        raise RuntimeError(
            f"protect() can't enforce its rules with {versions}, so upgrade limits-middleware"
            f" or go back to earlier versions of those ({error})."
        ) from error


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
