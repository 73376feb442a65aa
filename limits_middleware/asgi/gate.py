"""The decisions about a request: who is asking, which limits apply, and whether it may run."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from starlette.types import Scope

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.clients import identifier
from limits_middleware.capacity.capacity import Capacity, Reserved
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.quotas.counts import Charge, Quotas, charges_for
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Reply, own_reply
from limits_middleware.frameworks.layers import PathReader
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.rules.table import Table
from limits_middleware.scan.glance import NO_BODY, glance_at_query
from limits_middleware.scan.verdict import Verdict

if TYPE_CHECKING:
    from limits_middleware.capacity.quotas.store import Store

_DRY_RUN_SHARE = 1 / 8  # of the budget


class Gate:
    """What the requests of one middleware share. That comes from its first policy, and stays."""

    def __init__(
        self,
        app: object,
        policy: Policy,
        policy_for: Callable[[Scope], Policy | None] | None,
        observer: Observer,
    ) -> None:
        self.policy, self._policy_for, self.observer = policy, policy_for, observer
        self.limits, self.process = policy.limits, policy.compiled.process
        self.capacity = Capacity(self.process, self.limits.SMALL_REQUEST_COST)
        # A dry run takes nothing from others: it has some memory of its own, and never waits.
        dry = replace(self.process, budget=int(self.process.budget * _DRY_RUN_SHARE), max_spool=0)
        self.dry_run_capacity = Capacity(dry, 0)
        self.identify, self._paths = identifier(self.process.client, observer), PathReader(app)
        self.quotas = Quotas(self.limits.MAX_QUOTA_COUNTS, self._open_store())
        self.wants_tallies = observer.metrics is not None
        observer.started(self.capacity)

    def _open_store(self) -> "Store | None":
        if self.process.quota_store is None:
            return None
        from limits_middleware.capacity.quotas.store import Store  # needs an extra

        timeout, pause = self.limits.QUOTA_STORE_TIMEOUT / 1000, self.limits.QUOTA_STORE_PAUSE
        return Store(self.process.quota_store, timeout, pause, self.observer.store_changed)

    def open(self, scope: Scope) -> "Ticket":
        if type(scope["headers"]) is not list:  # any iterable is allowed, and we must not use it up
            scope["headers"] = list(scope["headers"])
        policy = self._plan(self._policy_for, scope) if self._policy_for else self.policy.compiled
        method = scope["method"] if scope["type"] == "http" else "WS"
        if not self._paths.has_own_root and not scope.get("root_path"):
            router, path = policy.router, scope["path"]
            return Ticket(self, router.literal.get((method, path)) or router.find(method, path))
        find = policy.router.find
        paths = self._paths.readings(scope["path"], scope.get("root_path") or "")
        if len(paths) == 1:
            return Ticket(self, find(method, paths[0]))
        routes = [find(method, path) for path in paths]
        # Of several readings, the first that has rules counts; else the first that has a route.
        return Ticket(self, max(routes, key=lambda r: (r.has_rules, r is not policy.default)))

    def path_of(self, scope: Scope) -> str:
        """The request's path, as the app's router most likely reads it."""
        if not self._paths.has_own_root and not scope.get("root_path"):
            return scope["path"]  # type: ignore[no-any-return]
        return self._paths.readings(scope["path"], scope.get("root_path") or "")[0]

    def _plan(self, policy_for: Callable[[Scope], Policy | None], scope: Scope) -> CompiledPolicy:
        try:
            chosen = policy_for(scope)
            if not isinstance(chosen, Policy | None):
                raise TypeError(f"expected a Policy or None, not a {type(chosen).__name__}")
        except Exception:
            self.observer.hook_failed("policy_for", has_identities=True)
            chosen = None
        return (chosen or self.policy).compiled


class Ticket(Admission):
    """One request, or one WebSocket, from its arrival until its app returns.

    It doesn't keep the scope, which keeps it: that cycle would outlive the request.
    """

    reserved: Reserved | None
    """For a small request that needed no lease."""
    _query_tally: "array[int] | None" = None

    def __init__(self, gate: Gate, route: Route) -> None:
        self.gate = gate
        self.route = route
        self.verdict = NO_BODY
        self.lease = self.reserved = None

    def glance_at_query(self, table: Table, scope: Scope) -> bool:
        """Whether it plainly passes, and needs no clamp."""
        if not (query := scope.get("query_string")):
            return True
        self._query_tally = glance_at_query(table, query)
        return self._query_tally is not None

    def with_query(self, verdict: Verdict) -> Verdict:
        """A glance's verdict on the body, with what the query used of its caps."""
        if (tally := self._query_tally) is None or (table := self.route.plan.query) is None:
            return verdict
        return verdict._replace(tallies=(*verdict.tallies, (table.caps, tally)))

    def release(self) -> None:
        if self.lease is not None:
            self.lease.release()
        if self.reserved:
            self.gate.capacity.give_back(self.reserved)

    def open_lease(self, scope: Scope) -> Lease:
        if self.lease is None:
            gate, route = self.gate, self.route
            if route.enforced:
                self.lease = Lease(gate.capacity, gate.identify(scope), route.settings.max_wait)
            else:
                self.lease = Lease(gate.dry_run_capacity, gate.identify(scope), max_wait=0)
        return self.lease

    def admit_now(self, verdict: Verdict, scope: Scope) -> bool:
        """Let in what an enforced route has passed, with no seat or quota, if it needn't wait."""
        gate = self.gate
        if cost := verdict.cost:
            if self.lease is None:
                self.reserved = gate.capacity.try_reserve(gate.identify(scope), cost)
            if not self.reserved and not self.open_lease(scope).try_run(cost):
                return False
        self.verdict = verdict
        if gate.wants_tallies:
            self.pass_now(verdict)
        return True

    def pass_now(self, verdict: Verdict) -> None:
        """Conclude with a glance's verdict, of which only the metrics want to hear."""
        self.verdict = verdict
        if self.gate.wants_tallies:
            measured = verdict if self._query_tally is None else self.with_query(verdict)
            self.gate.observer.admitted(self.route, measured, 0)

    def foresee(self, length: int, scope: Scope) -> None:
        """Raises LimitExceeded for a body of this declared length that isn't worth reading."""
        self.gate.quotas.check(self._charges(length, scope))
        self.open_lease(scope).expect_to_spool(length)

    async def take_room(
        self, verdict: Verdict, scope: Scope, *, seat: bool = True, quota: bool = True
    ) -> Verdict:
        """Take a seat, the cost and the quotas, if the request has passed. Returns the outcome.

        Quotas are checked first, so that a client with none left doesn't wait, and charged last,
        so that a request which is refused for anything else uses none.
        """
        route, quotas = self.route, self.gate.quotas
        if verdict.refusal is not None:
            return verdict
        try:
            if charges := self._charges(verdict.size, scope) if quota and route.quotas else []:
                quotas.check(charges)
            if seat and route.has_seats:
                await self.open_lease(scope).take_seat(route.name, route.settings, verdict.cost)
            elif verdict.cost and route.enforced:
                await self.open_lease(scope).run(verdict.cost)
            if charges:
                await quotas.charge(charges, self.open_lease(scope))
        except LimitExceeded as error:
            return verdict._replace(refusal=error.refusal)
        return verdict

    async def charge_late(self, size: int, scope: Scope) -> None:
        """For bytes that a streamed body had beyond its declared length."""
        if size > 0 and self.route.quotas:
            charges = self._charges(size, scope, requests=0)
            await self.gate.quotas.charge(charges, self.open_lease(scope), overdraw=True)

    def _charges(self, size: int, scope: Scope, requests: int = 1) -> list[Charge]:
        client, is_dry = self.open_lease(scope).client, not self.route.enforced
        return charges_for(self.route.quotas, client, size, requests=requests, dry=is_dry)

    def conclude(self, verdict: Verdict, scope: Scope) -> None:
        """Record the outcome of a request that needs no more room."""
        self.verdict, route, observer = verdict, self.route, self.gate.observer
        if verdict.refusal is None:
            observer.admitted(route, verdict, self.waited)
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
