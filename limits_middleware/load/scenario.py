"""One request of a load test."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from limits_middleware.load.payloads import Payload, Repeat, size_of
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import Refusal
from limits_middleware.scan.headers import URLENCODED


@dataclass(frozen=True)
class Scenario:
    name: str
    method: str
    path: str
    body: Payload = b""
    query: str = ""
    content_type: bytes = b"application/json"
    encoding: bytes = b""
    kind: Literal["oversized", "at cap", "sample", "slow", "abandoned", "stalled"] = "oversized"
    expected: Refusal | None = None
    """For one at a cap, the refusal that it must not get."""
    patience: float = 0  # for a slow body: the seconds after which it should be cut
    route: str = ""
    seconds: float = 0.01  # about how long one such request takes

    @property
    def may_write(self) -> bool:
        """Whether it is meant to reach a handler that may store it."""
        return self.kind in ("at cap", "sample") and self.method not in ("GET", "HEAD")


class Ordinary(NamedTuple):
    """A request that a route should admit. Unless it is a sample, the app may well reject it."""

    route: Route
    request: Scenario
    is_sample: bool

    def of_size(self, size: int) -> Scenario:
        """Padded with what a parser passes over."""
        filler = b"&" if self.request.content_type == URLENCODED else b" "
        if "lines" in self.route.plan.format.families:
            filler = b"\n"
        padding = Repeat(filler, max(size - size_of(self.request.body), 0))
        return replace(self.request, body=(self.request.body, padding), kind="at cap")
