"""One request: what it has been given, from its arrival until its app returns."""

from collections.abc import Awaitable
from typing import Protocol

from starlette.types import Message, Scope, Send

from limits_middleware.apps.probes import is_probe
from limits_middleware.asgi.account import Account
from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.filler import is_filler
from limits_middleware.asgi.gate import Gate
from limits_middleware.capacity.buffer import expect_to_spool
from limits_middleware.capacity.lease import Lease, Transport
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.waiting import take_room
from limits_middleware.control.demand import Demand
from limits_middleware.control.lane import WATCHING, Lane, Request
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Reply, own_reply
from limits_middleware.observe import spans
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.glance import NO_BODY
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.verdict import Verdict


class Arriving(Transport, Protocol):
    """A request, or a WebSocket's handshake or message."""

    scope: Scope


class HttpRequest(Arriving, Request, Protocol):
    pass


class Ticket(Admission):
    """It doesn't keep the scope, which keeps it: that cycle would outlive the request."""

    was_abandoned = False
    """Its client went away before it could run."""
    _status = 0
    _lane: Lane | None = None
    _unanswered: HttpRequest | None = None
    """It is there while the lane is timing the request."""
    _demand: Demand | None = None
    _has_waited_for_a_seat = False
    _opening: Account | None = None
    """It becomes the ``account`` once its reservation has been taken."""

    def __init__(
        self, gate: Gate, scope: Scope, policy: Policy, client: ClientKey, name: str = ""
    ) -> None:
        self.gate = gate
        self._client_name = name
        self.policy = policy
        self.route = route = gate.view.find_route(policy, scope)
        self.verdict = NO_BODY
        if route.enforced:
            self.lease = Lease(
                gate.capacity, client, route.settings.max_wait, route.settings.weight
            )
        else:
            self.lease = Lease(gate.dry_run_capacity, client, 0)

    # Going in

    async def admit(self, verdict: Verdict, request: HttpRequest) -> Refusal | None:
        """Take all that an HTTP request needs in order to run, or say why it can't."""
        self.verdict = verdict
        if verdict.refusal is not None:
            return verdict.refusal
        route = self.route
        control = self.gate.control
        now = control.capacity.clock()
        if now >= control.check_at:
            control.check(now)
            self.gate.look_for_proxy(request.scope, self.lease.client)
        lane = self._lane = self.gate.find_lane(request.scope, route, verdict.lane)
        # Most requests need only a little of the budget, and that is free.
        is_plain = not (route.quotas or route.has_seats or lane.has_seats)
        if not (is_plain and verdict.size < lane.free_below and self._try_small_cost()):
            refusal = await self._take_everything(request, self._demand_for(lane, request.scope))
            if refusal is not None:
                return refusal
            now = control.capacity.clock()
        if route.is_controlled:
            self._unanswered = request
            lane.on_time[request] = now
            lane.entries += 1
            control.active[lane] = None
            if self._has_waited_for_a_seat or lane.watches_all:  # Its client may have left.
                request.watch_client()
        return None

    async def admit_on_a_socket(
        self, verdict: Verdict, transport: Arriving, *, is_handshake: bool
    ) -> Refusal | None:
        """A WebSocket has no lane. Its handshake takes the seat, and each message its cost."""
        self.verdict = verdict
        if is_handshake:
            self.lease.try_take(self.lease.capacity.sockets, 1)
        return verdict.refusal or await self._take_everything(transport, seated=is_handshake)

    async def take_thread(self, scope: Scope, transport: Transport) -> None:
        """For a sync dependency that runs before admission. Raises LimitExceeded (503)."""
        control = self.gate.control
        control.check(control.capacity.clock())
        lane = self._lane = self.gate.find_lane(scope, self.route, "", before_admission=True)
        await self._take_room(transport, [lane])

    def _try_small_cost(self) -> bool:
        cost = self.verdict.cost
        lease = self.lease
        return not (cost and self.route.enforced) or (
            cost <= lease.capacity.small_cost and lease.try_take(lease.capacity.small_costs, cost)
        )

    def _demand_for(self, lane: Lane, scope: Scope) -> Demand | None:
        memory = self.gate.control.memory
        if memory is None or self.verdict.size < lane.free_below or is_probe(scope):
            return None
        return memory.demand_of(lane, self.verdict.size)

    async def _take_everything(
        self, transport: Arriving, demand: Demand | None = None, *, seated: bool = True
    ) -> Refusal | None:
        """Quotas are checked first, so that a client with none left doesn't wait.

        They are reserved last, so that a request which is refused for anything else uses none.
        """
        self._demand = demand
        try:
            if self.route.quotas:
                await self._check_account(transport.scope)
            if self.route.enforced:
                seats = self._seats() if seated else []
                await self._take_room(transport, seats, self.verdict.cost, demand)
            elif demand is not None:
                memory = self.gate.control.memory
                if memory is not None and memory.would_hold(demand):
                    self.gate.observer.count(self.route.name, "would_wait", "max_memory")
                self.lease.try_take(demand, 1, force=True)
            if self._opening is not None:
                await self._open_account(self._opening)
        except LimitExceeded as error:
            self.verdict = self.verdict._replace(refusal=error.refusal)
            return error.refusal
        return None

    def _seats(self) -> list[Seats]:
        """Raises LimitExceeded (429) if the client has its most requests already."""
        lease = self.lease
        settings = self.route.settings
        seats: list[Seats] = []
        if self.route.has_seats:
            of_route = lease.capacity.seats[self.route.owner]
            most = settings.max_concurrent_per_client
            if of_route.claimed.by_client.get(lease.client, 0) >= most:
                raise LimitExceeded(past("max_concurrent_per_client", most, subject="This client"))
            if most < UNLIMITED:
                lease.try_take(of_route.claimed, 1)
            if settings.max_concurrent < UNLIMITED:  # "auto" is above that too.
                seats.append(of_route.up_to(settings.max_concurrent))
        if self._lane is not None and self._lane.has_seats and self.route.is_controlled:
            seats.append(self._lane)
        return seats

    async def _take_room(
        self, transport: Transport, seats: list[Seats], cost: int = 0, demand: Demand | None = None
    ) -> None:
        is_seated = self._lane is not None and self._lane in seats
        if self._lane is not None and is_seated:
            self.gate.control.active[self._lane] = None
        self._has_waited_for_a_seat = is_seated
        await take_room(self.lease, transport, seats, cost, demand)
        self._has_waited_for_a_seat = is_seated and self.lease.waited > 0

    def try_keep(self, size: int) -> bool:
        """Charge for a few bytes that a transport keeps outside a Buffer."""
        pool = self.lease.capacity.small_bodies
        return pool in self.lease.held or self.lease.try_take(pool, size)

    def stop_keeping(self) -> None:
        self.lease.release([self.lease.capacity.small_bodies])

    async def check_before_reading(self, headers: BodyHeaders, scope: Scope) -> None:
        """Raises LimitExceeded if the client has no quota, or no disk, left for such a body."""
        if self.route.quotas:
            await Account(self, Verdict(size=headers.least_size), scope).reservation.check()
        if headers.length > self.gate.process.spool_after:
            expect_to_spool(self.lease, headers.length)

    def add_cost(self, cost: int) -> None:
        """For what a request turns out to need once it runs. It can't wait, so others must."""
        self.verdict = self.verdict._replace(cost=self.verdict.cost + cost)
        if self.route.enforced:
            self.lease.try_take(self.lease.capacity.main, cost, force=True)

    # Quotas

    async def _check_account(self, scope: Scope) -> None:
        # An app may cancel its wait for a WebSocket's message, and then ask for it again.
        if self._opening is None or not self._opening.reservation.is_being_taken:
            self._opening = Account(self, self.verdict, scope)
            await self._opening.reservation.check()

    async def _open_account(self, account: Account) -> None:
        await account.reservation.take()
        if self.account is not None:
            account.follow(self.account)
        self.account = account
        self._opening = None

    # Going out

    def following(self, send: Send) -> Send:
        """A ``send`` that lets go of each thing as the answer gets far enough."""

        def send_followed(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                self._status = message["status"]
                if self.verdict.cost:  # From here on, measuring has what the request keeps.
                    self.release()
            elif self._status:
                is_last = not message.get("more_body")
                if self._unanswered and (is_last or not is_filler(message.get("body", b""))):
                    self._stop_timing(self._status)
                if is_last and self.route.has_seats:  # A background task is not the client's.
                    self.lease.release([self.lease.capacity.seats[self.route.owner].claimed])
            return send(message) if self.account is None else self.account.send(message, send)

        return send_followed

    def _stop_timing(self, status: int) -> None:
        """``status`` is 0 if the request has ended with no answer."""
        lane = self._lane
        request = self._unanswered
        assert lane is not None and request is not None
        self._unanswered = None
        control = self.gate.control
        now = control.capacity.clock()
        seconds = lane.end(request, now, status)
        if seconds is not None and lane.state is not WATCHING:
            control.overload.answered(lane, seconds, now)
        if self._has_waited_for_a_seat:
            self._has_waited_for_a_seat = False
            lane.note_wait(was_in_vain=request.has_left)
        if self.lease.held:
            self.lease.release([lane])

    def end(self) -> None:
        """Return all that it has taken."""
        if self._lane is not None:
            self._leave_lane(self._lane)
        self.lease.close()
        if self.account is not None:
            self.account.end()
        if self._opening is not None:
            self._opening.reservation.close()

    def _leave_lane(self, lane: Lane) -> None:
        control = self.gate.control
        has_succeeded = 0 < self._status < 400
        if self._unanswered is not None:
            self._stop_timing(0)
        was_in_vain = self.was_abandoned or self.verdict.refusal is not None
        if self._has_waited_for_a_seat:
            lane.note_wait(was_in_vain=was_in_vain)
        demand = self._demand
        if demand is not None and control.memory is not None:
            if demand in self.lease.held and not was_in_vain:
                control.memory.measure(lane, demand, self.verdict.size, has_succeeded=has_succeeded)
            control.memory.leave(demand)
        if not lane.is_established:
            lane.is_established = has_succeeded
            control.lanes.leave(lane)
        self._lane = None

    # Telling the operator and the client

    def report(self, scope: Scope) -> None:
        """Tell the observer of the verdict, once it is final."""
        refusal = self.verdict.refusal
        route = self.route
        gate = self.gate
        spans.describe(refusal, self.lease.waited)
        if refusal is not None:
            if refusal.status in (429, 503):
                gate.look_for_proxy(scope, self.lease.client)
            self.report_refusal(refusal, scope, enforced=route.enforced)
        elif gate.has_metrics or not route.enforced:
            gate.observer.admitted(route, self.verdict, self.lease.waited)

    def report_refusal(self, refusal: Refusal, scope: Scope, *, enforced: bool) -> None:
        name = self.gate.view.name_of(scope).partition(" | ")[0]
        self.gate.observer.refused(
            self.route, refusal, scope, name=name, enforced=enforced, cause=self.lease.trouble
        )

    def reply(self, refusal: Refusal) -> Reply:
        errors = self.route.settings.errors
        if callable(errors):
            try:
                return own_reply(errors, refusal)
            except Exception:
                self.gate.observer.hook_failed("the errors callable")
        return self.route.dialect.reply(refusal, self.verdict.caller)

    def message(self, refusal: Refusal) -> str | None:
        """The WebSocket message that answers a refused one, or None where the socket closes."""
        dialect = DIALECTS[self.route.plan.format.dialect]
        return dialect.text(refusal, self.verdict.caller) if dialect.in_band else None
