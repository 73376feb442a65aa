"""The decisions about a request: which limits apply, and whether it may run."""

from dataclasses import replace

from starlette.types import Scope

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.wrapped import PathReader
from limits_middleware.capacity.lease import Capacity, Lease
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Reply, own_reply
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.glance import NO_BODY
from limits_middleware.scan.verdict import Verdict

_DRY_RUN_SHARE = 1 / 8  # of the budget


class Gate:
    """What the requests of one middleware share."""

    def __init__(self, app: object, policy: CompiledPolicy, observer: Observer) -> None:
        self.limits, self.process, self.observer = policy.limits, policy.process, observer
        self.capacity = Capacity(policy.process, self.limits.SMALL_REQUEST_COST)
        # A dry run takes nothing from others: it has some memory of its own, and never waits.
        dry = replace(
            self.process, budget=int(self.process.budget * _DRY_RUN_SHARE), max_spool=0, max_wait=0
        )
        self.dry_run_capacity = Capacity(dry, 0)
        self._policy, self._paths = policy, PathReader(app)
        observer.started(self.capacity)

    def open(self, scope: Scope) -> "Ticket":
        if type(scope["headers"]) is not list:  # any iterable is allowed, and we must not use it up
            scope["headers"] = list(scope["headers"])
        method, router = scope["method"] if scope["type"] == "http" else "WS", self._policy.router
        if not self._paths.has_own_root and not scope.get("root_path"):
            return Ticket(self, router.find(method, scope["path"]))
        paths = self._paths.readings(scope["path"], scope.get("root_path") or "")
        if len(paths) == 1:
            return Ticket(self, router.find(method, paths[0]))
        routes = [router.find(method, path) for path in paths]
        # Of several readings, the first that has rules counts; else the first that has a route.
        return Ticket(self, max(routes, key=lambda r: (r.has_rules, r is not self._policy.default)))


class Ticket(Admission):
    """One request, or one WebSocket, from its arrival until its app returns."""

    def __init__(self, gate: Gate, route: Route) -> None:
        self.gate, self.route = gate, route
        self.verdict, self.lease = NO_BODY, None

    def open_lease(self) -> Lease:
        if self.lease is None:
            gate = self.gate
            self.lease = Lease(gate.capacity if self.route.enforced else gate.dry_run_capacity)
        return self.lease

    def admit_now(self, verdict: Verdict) -> bool:
        """Let in a request that has passed, and is enforced, if that takes no waiting."""
        if cost := verdict.cost:
            lease = self.lease = self.lease or Lease(self.gate.capacity)
            if not lease.try_run(cost):
                return False
        self.verdict = verdict
        if self.gate.observer.metrics is not None:  # nothing else wants to hear of it
            self.gate.observer.admitted(self.route, verdict)
        return True

    async def admit(self, verdict: Verdict, scope: Scope) -> Refusal | None:
        """Wait for room, if the request has passed. Returns what it is refused for, if anything."""
        try:
            if verdict.refusal is None and verdict.cost:
                await self.open_lease().run(verdict.cost)
        except LimitExceeded as error:
            verdict = verdict._replace(refusal=error.refusal)
        self.conclude(verdict, scope)
        return verdict.refusal

    def conclude(self, verdict: Verdict, scope: Scope) -> None:
        """Record the outcome of a request that needs no more room."""
        self.verdict, route, observer = verdict, self.route, self.gate.observer
        if verdict.refusal is None:
            observer.admitted(route, verdict)
        else:
            cause = self.lease.trouble if self.lease else ""
            observer.refused(route, verdict.refusal, scope, enforced=route.enforced, cause=cause)

    def reply(self, refusal: Refusal) -> Reply:
        if callable(errors := self.route.settings.errors):
            try:
                return own_reply(errors, refusal)
            except Exception:
                self.gate.observer.hook_failed("the errors callable")
        return self.route.dialect.reply(refusal, self.verdict.caller)

    def message(self, refusal: Refusal) -> str | None:
        """The WebSocket message that answers a refused one, or None where the socket closes."""
        dialect = DIALECTS[self.route.plan.format.dialect]
        return dialect.text(refusal, self.verdict.caller) if dialect.in_band else None
