"""Telling the operator: the log, the ``on_refusal`` hook and the metrics."""

import json
import logging
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING

from starlette.types import Scope

from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import Refusal, name_of
from limits_middleware.scan.plan import Findings

if TYPE_CHECKING:
    from limits_middleware.asgi.metrics import Metrics

logger = logging.getLogger("limits_middleware")

_NEAR = 0.8
_LINES_PER_WINDOW = 50  # for each route and limit
_WINDOW_SECONDS = 60


class Observer:
    """Labels and log keys come from the policy, never from a request, so they are bounded."""

    def __init__(
        self, on_refusal: Callable[[Refusal, Scope], None] | None, metrics: "Metrics | None"
    ) -> None:
        self._on_refusal, self.metrics = on_refusal, metrics
        self._windows: dict[tuple[str, ...], tuple[float, int]] = {}

    def refused(
        self,
        route: Route,
        refusal: Refusal,
        scope: Scope,
        *,
        enforced: bool = True,
        cause: str = "",
    ) -> None:
        limit = refusal.limit or refusal.rule
        verb = "refused" if enforced else "would refuse"
        line = f"{verb} {route.name}: {refusal.status} {refusal.rule}: {json.dumps(refusal.detail)}"
        self.log(
            (route.name, verb, limit), f"{line} ({cause})" if cause else line, error=bool(cause)
        )
        if self.metrics is not None:
            self.metrics.count(route.name, verb.replace(" ", "_"), limit)
        if self._on_refusal is not None:
            try:
                self._on_refusal(refusal, scope)
            except Exception:
                self.log(("on_refusal",), "the on_refusal hook failed", error=True, trace=True)

    def admitted(self, route: Route, findings: Findings | None) -> None:
        if self.metrics is not None:
            self.metrics.count(route.name, "admitted", "")
        if findings is None or not (self.metrics or findings.clamped or findings.skipped):
            return
        for limit in {name_of(bound) or "clamp" for bound in findings.clamped.values()}:
            self._changed(route, "clamp", "clamped", limit)
        if findings.skipped:
            self._changed(route, "skip", "skipped", name_of(route.settings.max_line) or "max_line")
        if self.metrics is None:
            return
        for cap, used in findings.usage(route.plan):
            limit, share = name_of(cap.amount) or cap.rule, used / max(cap.amount, 1)
            self.metrics.observe(route.name, cap.where, limit, share, near=share >= _NEAR)
            if share >= _NEAR:
                used_by = cap.where or "the body"
                line = f"near a cap on {route.name}: {used_by} used {share:.0%} of {limit}"
                self.log((route.name, "near", limit), line)

    def _changed(self, route: Route, verb: str, done: str, limit: str) -> None:
        reports = route.settings.mode == "report"
        if reports:
            self.log((route.name, verb, limit), f"would {verb} on {route.name}: {limit}")
        if self.metrics is not None:
            self.metrics.count(route.name, f"would_{verb}" if reports else done, limit)

    def log(
        self, key: tuple[str, ...], line: str, *, error: bool = False, trace: bool = False
    ) -> None:
        """Log ``line``, unless there has been a flood of its kind."""
        now = monotonic()
        start, count = self._windows.get(key, (now, 0))
        if now - start >= _WINDOW_SECONDS:
            if count > _LINES_PER_WINDOW:
                line += f" [after {count - _LINES_PER_WINDOW} that were not logged]"
            start, count = now, 0
        self._windows[key] = start, count + 1
        if count + 1 == _LINES_PER_WINDOW:
            line += " [no more of these are logged this minute]"
        if count < _LINES_PER_WINDOW:
            logger.log(logging.ERROR if error else logging.WARNING, "%s", line, exc_info=trace)
