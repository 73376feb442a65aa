"""Whether a request may run."""

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from starlette.types import Message, Scope, Send

from limits_middleware.asgi.account import Account
from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.measurement import Measurement
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.lease import Lease, Sender
from limits_middleware.capacity.quotas.reservation import Reservation
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.waiting import take_room
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Reply, own_reply
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.glance import NO_BODY
from limits_middleware.scan.verdict import Verdict

if TYPE_CHECKING:
    from limits_middleware.asgi.gate import Gate

_LOOK_EVERY = 101  # requests


class Ticket(Admission):
    """One request, or one WebSocket, from its arrival until its app returns.

    It doesn't keep the scope, which keeps it: that cycle would outlive the request.
    """

    __slots__ = ("_endpoint", "_measurement", "_opening", "has_left")

    def __init__(self, gate: "Gate", policy: Policy, route: Route, lease: Lease) -> None:
        self.gate, self.route, self.lease = gate, route, lease
        self.policy, self.verdict, self.account = policy, NO_BODY, None
        self.has_left = False
        """Its client went away before it could run."""
        self._endpoint: Endpoint | None = None
        self._opening: Account | None = None
        """It becomes the ``account`` once its reservation has been taken."""
        self._measurement: Measurement | None = None

    def arrive(self, scope: Scope, send: Send) -> Send:
        """Count an HTTP request in. Returns the ``send`` for it.

        A request that is alone on its route can't have queued, and would get memory in any case.
        So if the route is cheap, only a few such requests are measured.
        """
        route, gate = self.route, self.gate
        (pacer := gate.capacity.pacer).arrivals += 1
        if pacer.arrivals % _LOOK_EVERY == 1:
            gate.look_for_proxy(scope, self.lease.client)
        if route.quotas:
            send = self.accounting(send)
        if route.is_automatic or (route.enforced and gate.memory is not None):
            endpoint = gate.endpoint_at.get((scope["method"], scope["path"]))
            endpoint = self._endpoint = endpoint or gate.find_endpoint(scope, route)
            endpoint.requests += 1
            is_due = gate.capacity.clock() > endpoint.measure_at
            if is_due or endpoint.requests > 1 or pacer.is_closed:
                self._measurement = Measurement(gate, endpoint, self.lease, is_due)
                return self._following(send)
        return self._following(send) if route.has_seats else send

    def end(self) -> None:
        """Return all that it has taken."""
        if self._measurement is not None:
            self._measurement.end()
        self.lease.close()
        if self.account is not None:
            self.account.end()
        if self._opening is not None:
            self._opening.reservation.close()
        if (endpoint := self._endpoint) is not None:
            endpoint.requests -= 1
            if not (endpoint.is_established or endpoint.requests):
                self.lease.capacity.endpoints.forget(endpoint)

    async def admit(self, verdict: Verdict, sender: Sender, *, seat: bool = True) -> Refusal | None:
        """Take a seat, memory and the quotas for a request that has passed, or say why not.

        Quotas are checked first, so that a client with none left doesn't wait, and reserved last,
        so that a request which is refused for anything else uses none.
        """
        route, lease, self.verdict = self.route, self.lease, verdict
        if verdict.refusal is not None:
            return verdict.refusal
        measurement = self._measurement
        try:
            if route.quotas:
                await self._check_account(verdict)
            cost, capacity, seats, claim = verdict.cost * route.enforced, lease.capacity, None, None
            if measurement is not None or (route.has_seats and seat):
                if capacity.clock() >= capacity.pacer.check_at:
                    await capacity.pacer.check(lease.max_wait)
                seats = self._claim_seat()
                claim = None if measurement is None else measurement.claim(verdict)
            if (seats is not None and not lease.try_take(seats, 1)) or (
                cost
                and not (cost <= capacity.small_cost and lease.try_take(capacity.reserve, cost))
            ):
                await take_room(lease, seats, cost, sender, claim)
            elif claim is not None and not claim.try_start():
                await take_room(lease, seats, 0, sender, claim)
            if self._opening is not None:
                await self._open_account(self._opening)
        except LimitExceeded as error:
            self.verdict = verdict._replace(refusal=error.refusal)
            return error.refusal
        if measurement is not None:
            measurement.begin()
        return None

    def _claim_seat(self) -> Seats | None:
        """The seats to wait for. Raises LimitExceeded (429) if the client has its most already."""
        lease, route = self.lease, self.route
        if (most := route.settings.max_concurrent_per_client) < UNLIMITED:
            claimed = lease.capacity.seats[route.owner].claimed
            if claimed.by_client.get(lease.client, 0) >= most:
                raise LimitExceeded(past("max_concurrent_per_client", most, subject="This client"))
            lease.try_take(claimed, 1)
        if route.is_automatic:
            return None if self._measurement is None else self._measurement.automatic_seats()
        if not route.has_seats:
            return None
        return lease.capacity.seats[route.owner].up_to(route.settings.max_concurrent)

    def _following(self, send: Send) -> Send:
        """A client's own count of requests ends with the response, not with a background task."""

        def send_followed(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and self._measurement is not None:
                self._measurement.answered(failed=message["status"] >= 400)
            elif (
                self.route.has_seats
                and message["type"] == "http.response.body"
                and not message.get("more_body")
            ):
                self.lease.release((self.lease.capacity.seats[self.route.owner].claimed,))
            return send(message)

        return send_followed

    def add_cost(self, cost: int) -> None:
        """For what a request turns out to need once it runs. It can't wait, so others must."""
        self.verdict = self.verdict._replace(cost=self.verdict.cost + cost)
        if self.route.enforced:
            self.lease.try_take(self.lease.capacity.main, cost, force=True)

    async def _check_account(self, verdict: Verdict) -> None:
        # An app may cancel its wait for a WebSocket's message, and then ask for it again.
        if self._opening is None or not self._opening.reservation.is_being_taken:
            self._opening = Account(self.gate, self.route, self.lease.client, verdict)
            await self._opening.reservation.check()

    async def _open_account(self, account: Account) -> None:
        await account.reservation.take()
        if self.account is not None:
            account.follow(self.account)
        self.account, self._opening = account, None

    async def check_quotas(self, size: int) -> None:
        """Raises LimitExceeded if a body of this size wouldn't fit."""
        route, amounts = self.route, {"requests": 1, "bytes": size}
        await Reservation(self.gate.counts, route.quotas, self.lease.client, amounts).check()

    def accounting(self, send: Send) -> Send:
        def send_accounted(message: Message) -> Awaitable[None]:
            return send(message) if self.account is None else self.account.send(message, send)

        return send_accounted

    def report(self, scope: Scope) -> None:
        """Tell the observer of the verdict, once it is final."""
        verdict, route, gate = self.verdict, self.route, self.gate
        if verdict.refusal is not None:
            if verdict.refusal.status in (429, 503):
                gate.look_for_proxy(scope, self.lease.client)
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
