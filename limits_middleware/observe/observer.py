"""Where the gate's decisions go."""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from traceback import format_tb
from typing import TYPE_CHECKING

from starlette.types import Scope

from limits_middleware.control.control import Control
from limits_middleware.control.lane import Lane
from limits_middleware.observe.log import Log, logger
from limits_middleware.observe.places import where_waiting
from limits_middleware.observe.usage import label_of
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.switches import switches, variable_for
from limits_middleware.refusal import Refusal, name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.quotas import WORDS_FOR_REQUESTS, Quota
from limits_middleware.scan.json.engine import ENGINE
from limits_middleware.scan.verdict import Verdict

if TYPE_CHECKING:
    from limits_middleware.observe.metrics import Metrics

_UNSETTLED_ANSWERS = 100


@cache
def _announce(budget: int) -> None:
    amount = "none" if budget == UNLIMITED else f"{budget / 2**20:,.1f} MiB for each worker process"
    logger.info("The %s scanner is loaded, and the budget is %s.", ENGINE, amount)


class Observer:
    def __init__(
        self, on_refusal: Callable[[Refusal, Scope], None] | None, metrics: "Metrics | None"
    ) -> None:
        self._on_refusal = on_refusal
        self.metrics = metrics
        self.log = Log()
        self._advised: set[str] = set()
        self._unsettled: dict[str, float] = {}

    def started(self, control: Control) -> None:
        if not self.log.is_silent:
            _announce(control.capacity.settings.budget)
        for key, value in switches().items():
            self.advise(f"{variable_for(key)}={value} overrides {key} in every policy and plan")
        if self.metrics is not None:
            self.metrics.follow(control)

    def refused(
        self, route: Route, refusal: Refusal, scope: Scope, *, name: str, enforced: bool, cause: str
    ) -> None:
        """``name`` is that of the app's route. A ``cause`` is given for the server's own fault."""
        name = route.brief if route.matches else route.brief.replace("*", name or "*", 1)
        limit = refusal.limit or refusal.rule
        verb = "refused" if enforced else "would refuse"
        line = f"{verb} {name}: {refusal.status} {refusal.rule}: {json.dumps(refusal.detail)}"
        line += f" ({cause})" if cause else ""
        line += f" [client {json.dumps(scope['limits'].client)}]"
        self.log.write((name, verb, limit), line, error=bool(cause))
        self.count(route.name, verb.replace(" ", "_"), limit)
        if self._on_refusal is not None:
            try:
                self._on_refusal(refusal, scope)
            except Exception:
                self.hook_failed("the on_refusal hook")

    def limit_began(self, lanes: list[Lane], evidence: str) -> None:
        late = [request.scope for lane in lanes for request in [*(lane.late or lane.on_time)]]
        place = where_waiting(late)
        place = f"; most are waiting at {place}" if place else ""
        for lane in lanes:
            verb = "limiting" if lane.is_enforced else "would limit"
            line = f"{verb} {lane.brief}: {evidence}{place}"
            self.log.write(("limiting",), line)
            self.count(
                lane.label, "limited" if lane.is_enforced else "would_limit", "max_concurrent"
            )

    def count(self, route: str, decision: str, limit: str) -> None:
        if self.metrics is not None:
            self.metrics.count(route, decision, limit)

    def limit_ended(self, lane: Lane) -> None:
        verb = "no longer limiting" if lane.is_enforced else "would no longer limit"
        self.log.write(("limit ended",), f"{verb} {lane.brief}")

    def advise(self, line: str) -> None:
        """Say once that something is set up wrongly."""
        if line not in self._advised:
            self._advised.add(line)
            self.log.write(("advice",), line)

    def settled(self, quotas: Iterable[Quota], amounts: Mapping[str, int]) -> None:
        """Say so if a quota is in a unit that nothing counts, since it would never refuse."""
        for quota in quotas:
            unit = quota.unit
            if unit in amounts:
                self._unsettled[unit] = -math.inf
            elif unit != "bytes" and unit not in WORDS_FOR_REQUESTS:
                self._unsettled[unit] = count = self._unsettled.get(unit, 0) + 1
                if count == min(quota.amount, _UNSETTLED_ANSWERS):
                    self.advise(
                        f"a quota in {unit} is limiting nothing, since no request has counted any."
                        f' Call scope["limits"].settle({unit}=...), or write "requests".'
                    )

    def counts_are_in(self, file: Path) -> None:
        self.advise(f"quota counts are kept in {file}. In a container, that needs a volume.")

    def memory_is_short(self, detail: str, *, is_enforced: bool) -> None:
        verb = "wait" if is_enforced else "would wait"
        self.log.write(("memory",), f"memory is short, so requests that need it {verb}: {detail}")

    def memory_is_unreadable(self, error: Exception) -> None:
        self.advise(f"memory can't be measured here, so only the budget applies ({error!r})")

    def store_changed(self, cause: str | None) -> None:
        """The quota store has begun to fail, for this cause, or (None) it is back."""
        if cause is None:
            self.log.write(("store",), "the quota store is back")
        else:
            line = f"the quota store is failing, so this process counts for itself ({cause})"
            self.log.write(("store",), line, error=True)
        if self.metrics is not None:
            self.metrics.store_changed(is_down=cause is not None)

    def hook_failed(self, hook: str, *, has_identities: bool = False) -> None:
        """Call it while handling the exception that a user's function raised."""
        line = f"{hook} failed"
        error = sys.exception()
        if has_identities and error is not None:  # the message of a KeyError would be someone's key
            line += f" with {type(error).__name__}:\n{''.join(format_tb(error.__traceback__))}"
        self.log.write((hook,), line, error=True, trace=not has_identities)

    def admitted(self, route: Route, verdict: Verdict, waited: float) -> None:
        if verdict.clamped:
            for limit in {name_of(bound) or "clamp" for bound in verdict.clamped.values()}:
                self._changed(route, "clamp", "clamped", limit)
        if verdict.skip_count:
            self._changed(route, "skip", "skipped", name_of(route.settings.max_line) or "max_line")
        if self.metrics is None:
            return
        if waited:
            self.metrics.waited(route.name, waited)
        for cap, share in self.metrics.admitted(route, verdict):
            used_by = cap.where or "the body"
            limit = label_of(cap)
            line = f"near a cap on {route.brief}: {used_by} used {share:.0%} of {limit}"
            self.log.write((route.name, "near", limit), line)

    def _changed(self, route: Route, verb: str, done: str, limit: str) -> None:
        if not route.enforced:
            self.log.write((route.name, verb, limit), f"would {verb} on {route.brief}: {limit}")
        self.count(route.name, done if route.enforced else f"would_{verb}", limit)
