"""Whether a request may run."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from starlette.types import Message, Scope, Send

from limits_middleware.asgi.admission import Admission
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.lease import Lease, Sender
from limits_middleware.capacity.quotas.counts import Charge, charges_for
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.waiting import take_room
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Reply, own_reply
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.glance import NO_BODY
from limits_middleware.scan.verdict import Verdict

if TYPE_CHECKING:
    from limits_middleware.asgi.gate import Gate


class Ticket(Admission):
    """One request, or one WebSocket, from its arrival until its app returns.

    It doesn't keep the scope, which keeps it: that cycle would outlive the request.
    """

    __slots__ = ("_began", "_endpoint", "_is_measured", "gate", "has_left")

    def __init__(self, gate: "Gate", route: Route, lease: Lease) -> None:
        self.gate, self.route, self.lease = gate, route, lease
        self.verdict = NO_BODY
        self.has_left = False
        """Its client went away before it could run."""
        self._is_measured = False
        self._endpoint: Endpoint | None = None
        self._began: float | None = None
        """If it is measured: when it went into the app, until its response starts."""

    def arrive(self, scope: Scope, send: Send) -> Send:
        """Count an HTTP request in. Returns the ``send`` for it.

        A request that is alone on its route can't have queued, so it needs no automatic seat. Only
        some of those are measured, to learn how quick the route can be.
        """
        route, capacity = self.route, self.lease.capacity
        capacity.pacer.arrivals += 1
        if route.is_automatic:
            endpoint = self.gate.endpoint_at.get((scope["method"], scope["path"]))
            endpoint = self._endpoint = endpoint or self.gate.find_endpoint(scope, route)
            endpoint.requests += 1
            if (
                endpoint.requests > 1
                or capacity.pacer.is_closed
                or capacity.clock() > endpoint.measure_at
            ):
                self._is_measured = True
                return self._following(send)
        return self._following(send) if route.has_seats else send

    def end(self) -> None:
        """Return all that it has taken."""
        if self._began is not None:
            self._answered(failed=True)
        self.lease.close()
        if (endpoint := self._endpoint) is not None:
            endpoint.requests -= 1
            if not (endpoint.is_established or endpoint.requests):
                self.lease.capacity.endpoints.forget(endpoint)

    async def admit(
        self, verdict: Verdict, sender: Sender, *, seat: bool = True, quota: bool = True
    ) -> Refusal | None:
        """Take a seat, the cost and the quotas for a request that has passed, or say why not.

        Quotas are checked first, so that a client with none left doesn't wait, and charged last,
        so that a request which is refused for anything else uses none.
        """
        route, lease, self.verdict = self.route, self.lease, verdict
        if verdict.refusal is not None:
            return verdict.refusal
        try:
            charges = self.check_quotas(verdict.size) if route.quotas and quota else None
            cost, capacity, seats = verdict.cost if route.enforced else 0, lease.capacity, None
            if self._is_measured or (route.has_seats and seat):
                if capacity.clock() >= capacity.pacer.check_at:
                    await capacity.pacer.check(lease.max_wait)
                seats = self._claim_seat()
            if (seats is not None and not lease.try_take(seats, 1)) or (
                cost
                and not (cost <= capacity.small_cost and lease.try_take(capacity.reserve, cost))
            ):
                await take_room(lease, seats, cost, sender)
            if charges:
                await self.gate.quotas.charge(charges, lease)
        except LimitExceeded as error:
            self.verdict = verdict._replace(refusal=error.refusal)
            return error.refusal
        if self._is_measured:
            self._began = capacity.clock()
        return None

    def _claim_seat(self) -> Seats | None:
        """The seats to wait for. Raises LimitExceeded (429) if the client has its most already."""
        lease, route, endpoint = self.lease, self.route, self._endpoint
        if (most := route.settings.max_concurrent_per_client) < UNLIMITED:
            claimed = lease.capacity.seats[route.owner].claimed
            if claimed.by_client.get(lease.client, 0) >= most:
                raise LimitExceeded(past("max_concurrent_per_client", most, subject="This client"))
            lease.try_take(claimed, 1)
        if endpoint is None:
            return lease.capacity.seats[route.owner].up_to(route.settings.max_concurrent)
        if endpoint.seats.is_reported or lease.capacity.pacer.is_closed:
            self.gate.regulator.watch(endpoint)
        return endpoint.seats if self._is_measured else None

    def _following(self, send: Send) -> Send:
        """An automatic seat ends when the response starts, and a client's count when that ends."""

        def send_followed(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and self._began is not None:
                self._answered(failed=message["status"] >= 400)
            elif (
                self.route.has_seats
                and message["type"] == "http.response.body"
                and not message.get("more_body")
            ):
                self.lease.release((self.lease.capacity.seats[self.route.owner].claimed,))
            return send(message)

        return send_followed

    def _answered(self, *, failed: bool) -> None:
        endpoint, began, self._began = self._endpoint, self._began, None
        assert endpoint is not None and began is not None
        self.gate.regulator.answered(endpoint, began, failed=failed)
        self.lease.release((endpoint.seats,))

    def add_cost(self, cost: int) -> None:
        """For what a request turns out to need once it runs. It can't wait, so others must."""
        self.verdict = self.verdict._replace(cost=self.verdict.cost + cost)
        if self.route.enforced:
            self.lease.try_take(self.lease.capacity.main, cost, force=True)

    def check_quotas(self, size: int) -> list[Charge]:
        """What a body of this size would take. Raises LimitExceeded if that is known not to fit."""
        self.gate.quotas.check(charges := self._charges(size))
        return charges

    async def charge_late(self, size: int) -> None:
        """For bytes that a streamed body had beyond its declared length."""
        if size > 0 and self.route.quotas:
            charges = self._charges(size, requests=0)
            await self.gate.quotas.charge(charges, self.lease, overdraw=True)

    def _charges(self, size: int, requests: int = 1) -> list[Charge]:
        route, client = self.route, self.lease.client
        return charges_for(route.quotas, client, size, requests=requests, dry=not route.enforced)

    def report(self, scope: Scope) -> None:
        """Tell the observer of the verdict, once it is final."""
        verdict, route, gate = self.verdict, self.route, self.gate
        if verdict.refusal is not None:
            cause = self.lease.trouble
            gate.observer.refused(
                route, verdict.refusal, scope, enforced=route.enforced, cause=cause
            )
        elif gate.has_metrics or not route.enforced:
            gate.observer.admitted(route, verdict, self.lease.waited)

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
