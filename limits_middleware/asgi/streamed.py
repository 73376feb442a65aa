"""The transport that calls the app at once: for ``hold = false``, and for report mode.

Inspection keeps pace with the app's reading. On a violation the app sees a disconnect, since
an exception would become its own 400 or 500. In report mode it gets everything as it came.
"""

from collections import deque

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.exchange import Exchange
from limits_middleware.asgi.gate import Ticket
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.scan.glance import NO_BODY, glance
from limits_middleware.scan.json.engine import declares_little


class ResponseAborted(RuntimeError):
    """Raised to the server, since ASGI has no other way to break off a response."""


async def stream(app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
    route, plan = ticket.route, ticket.route.plan
    if (
        not route.enforced
        and route.needs_only_memory
        and declares_little(scope["headers"], plan.glance_size)
        and (plan.query is None or ticket.glance_at_query(plan.query, scope))
    ):
        return await _report_at_a_glance(app, ticket, scope, receive, send)
    exchange = _Streamed(ticket, scope, receive, send)
    try:
        await exchange.admit()
        await (exchange.enforce(app) if ticket.route.enforced else exchange.report(app))
    finally:
        await exchange.intake.close()
        await exchange.charge_the_rest()


async def _report_at_a_glance(
    app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send
) -> None:
    """A dry run of a request that looks small. It gets a full inspection only if it needs one."""
    exchange: _Streamed | None = None
    has_passed = False
    as_it_came = {"headers": scope["headers"][:], "query_string": scope.get("query_string", b"")}

    async def receive_glancing() -> Message:
        nonlocal exchange, has_passed
        if exchange is not None:
            return await exchange.receive_reported()
        message = await receive()
        if has_passed or message["type"] != "http.request":
            return message
        if exchange is None and not message.get("more_body"):
            body = message.get("body")
            verdict = (
                glance(ticket.route.plan, body, ticket.gate.wants_tallies) if body else NO_BODY
            )
            if has_passed := verdict is not None:
                ticket.pass_now(verdict or NO_BODY)
                return message
        exchange = exchange or _Streamed(ticket, {**scope, **as_it_came}, receive, send)
        return await exchange.receive_reported(message)

    try:
        await app(scope, receive_glancing, send)
    finally:
        if exchange is not None:
            exchange.conclude_dry_run()
            await exchange.intake.close()
        elif not has_passed:
            ticket.pass_now(NO_BODY)


class _Streamed(Exchange):
    _responding = _responded = _reported = False
    _charged: int | None = None  # bytes, once it has been admitted

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(ticket, scope, receive, send)
        self._unchecked: deque[Message] = deque()  # these outlast a cancelled receive()

    async def admit(self) -> None:
        """The body is yet to come, so a quota is charged for the length that it declares."""
        ticket, intake = self.ticket, self.intake
        await intake.advance()
        # It takes at least a byte, or a client that declares nothing would never be stopped.
        expected = max(self.headers.length, 1)
        outcome = await ticket.take_room(intake.verdict()._replace(size=expected), self.scope)
        if outcome.refusal is None:
            self._charged = expected
        else:
            intake.fail(outcome.refusal)
        ticket.verdict = outcome

    async def charge_the_rest(self) -> None:
        if self._charged is not None and self.ticket.route.quotas:
            await self.ticket.charge_late(self.intake.verdict().size - self._charged, self.scope)

    async def enforce(self, app: ASGIApp) -> None:
        ticket, intake = self.ticket, self.intake
        try:
            if intake.refusal is None:
                await call_app(app, self.scope, self._receive_checked, self._send, ticket.verdict)
        except Exception:
            if intake.refusal is None:
                raise  # otherwise it is the app's way of noticing the disconnect
        ticket.conclude(intake.verdict(), self.scope)
        if intake.refusal is not None and not self._responding:
            await self.refuse(intake.refusal)
        elif intake.refusal is not None and not self._responded:
            raise ResponseAborted(intake.refusal.detail)

    async def report(self, app: ASGIApp) -> None:
        try:
            if self.intake.refusal is not None:
                self.conclude_dry_run()
            await app(self.scope, self.receive_reported, self.send)
        finally:
            self.conclude_dry_run()

    async def _receive_checked(self) -> Message:
        while self.intake.refusal is None:
            if self.ended and not self._unchecked:
                return await self.receive()
            message = await self._checked(None if self._unchecked else await self.receive_in_time())
            if self.ended:
                self.ticket.verdict = self.intake.verdict()
            if message is not None and self.intake.refusal is None:
                return message
        return {"type": "http.disconnect"}

    async def receive_reported(self, arrived: Message | None = None) -> Message:
        message = None if arrived is None else await self._checked(arrived)
        while message is None:
            message = await self._checked(None if self._unchecked else await self.receive())
        if self.ended or self.intake.refusal is not None:
            self.conclude_dry_run()
        return message

    async def _checked(self, arrived: Message | None) -> Message | None:
        """Take in what has arrived. Returns the next message, unless another task was quicker."""
        if arrived is not None:
            if arrived["type"] != "http.request" or self.ended:
                return arrived
            self._unchecked.append(arrived)
            self.feed(arrived)
        await self.intake.advance()
        return self._unchecked.popleft() if self._unchecked else None

    def conclude_dry_run(self) -> None:
        if not self._reported:
            self._reported = True
            self.ticket.conclude(self.intake.dry_verdict(), self.scope)

    async def _send(self, message: Message) -> None:
        if self.intake.refusal is not None:
            # From ASGI 2.4 on, an app may rely on this, and not listen for the disconnect.
            version = self.scope.get("asgi", {}).get("spec_version", "2.0")
            if [int(part) for part in version.split(".")] >= [2, 4]:
                raise OSError("The request was refused.")
            return
        if message["type"] == "http.response.start":
            self._responding = True
        elif self._responding:  # before that there are only hints, which commit us to nothing
            self._responded = not message.get("more_body")
        await self.send(message)
