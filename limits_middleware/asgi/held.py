"""The usual transport: judge the whole body, take room for it, then replay it to the app."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.body import Arrival, Body
from limits_middleware.asgi.deadlines import Deadline
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.listener import ClientLeft
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.loops import within
from limits_middleware.refusal import LimitExceeded
from limits_middleware.scan.glance import glance
from limits_middleware.scan.verdict import Verdict


async def hold(app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
    body = HeldBody(ticket, scope, receive)
    try:
        refusal = await ticket.admit(await body.read(), body)
        if refusal is not None or ticket.gate.has_metrics or ticket.lease.waited:
            ticket.report(scope)
        if refusal is not None:
            await body.refuse(refusal, send)
        elif body.buffer is None:
            await app(scope, body.replay, send)
        else:
            body.buffer.end_charge()
            await call_app(app, scope, body.replay, send, ticket.verdict, body.buffer.size)
    finally:
        body.stop_watching()
        if body.buffer is not None:
            await (body.intake or body.buffer).close()


async def receive_first(
    app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send
) -> None:
    """Call the app once the whole body is here, judged by nothing but its size and its speed."""
    ticket.route = ticket.route.for_bytes_only()
    body = HeldBody(ticket, scope, receive)
    try:
        ticket.verdict = await body.read()
        if ticket.verdict.refusal is None:
            await app(scope, body.replay, send)
        else:
            ticket.report(scope)
            await body.refuse(ticket.verdict.refusal, send)
    except ClientLeft:
        ticket.was_abandoned = True
    finally:
        if body.intake is not None:
            await body.intake.close()
        ticket.end()


async def take_thread_first(
    app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send
) -> None:
    """Call the app once it is this request's turn for a thread."""
    body = HeldBody(ticket, scope, receive)
    listener = body.listen()
    try:
        if ticket.route.enforced and ticket.route.is_controlled:
            try:
                await ticket.take_thread(scope, listener)
            except LimitExceeded as error:
                ticket.verdict = Verdict(refusal=error.refusal)
                ticket.report(scope)
                body.inspect()
                return await body.refuse(error.refusal, send)
        await app(scope, listener.receive, send)
    except ClientLeft:
        ticket.was_abandoned = scope["limits"].was_abandoned = True
    finally:
        ticket.end()


class HeldBody(Body):
    _last: Message | None = None
    """The body's last message, which stays here in case the app cancels its ``receive()``."""
    _is_replayed = False

    async def read(self) -> Verdict:
        if not self.may_glance():
            return await self._read_in_full([])
        route = self.ticket.route
        first, seconds = await within(route.first_wait, self.receive)
        verdict = None
        if first is not None and first["type"] == "http.request":
            verdict = glance(route.plan, first.get("body", b""), self.tallies)
            if verdict is not None and not first.get("more_body"):
                self._last = first
                return verdict
        # We must not keep bytes that go to disk.
        arrivals = [(first, seconds)]
        first = None
        if verdict is not None and await self._ends_next(arrivals):
            return verdict
        return await self._read_in_full(arrivals)

    async def _ends_next(self, arrivals: list[Arrival]) -> bool:
        """Whether the body ends after its first message. Some servers send the end by itself."""
        deadline = Deadline(self.ticket.route)
        try:
            data = deadline.count(*arrivals[0]).get("body", b"")
        except LimitExceeded:
            return False  # The full reading comes to the same refusal, and knows how to send it.
        if not self.ticket.try_keep(len(data)):
            return False
        arrivals.append(await within(deadline.seconds, self.receive))
        self.ticket.stop_keeping()
        end = arrivals[1][0]
        if end and end["type"] == "http.request" and not (end.get("body") or end.get("more_body")):
            self._last = {**end, "body": data}
        return self._last is not None

    async def _read_in_full(self, arrivals: list[Arrival]) -> Verdict:
        self.buffer = Buffer(self.ticket.lease, self.ticket.gate.process.spool_after)
        intake = self.inspect()
        await intake.advance()
        try:
            await self.ticket.check_before_reading(self.headers, self.scope)
        except LimitExceeded as error:
            intake.fail(error.refusal)
        while arrivals or not (self.ended or intake.refusal):
            await self._receive_into(intake, arrivals)
            await intake.advance()
        return intake.verdict()

    async def _receive_into(self, intake: Intake, arrivals: list[Arrival]) -> None:
        message = await self.receive_in_time(intake, arrivals.pop(0) if arrivals else None)
        if message:
            if message["type"] != "http.request":
                raise ClientLeft
            self.feed(intake, message)

    async def store(self) -> None:
        if self._last is not None and self._last.get("body"):
            self.buffer = Buffer(self.ticket.lease, self.ticket.gate.process.spool_after)
            is_charged = self.buffer.add(self._last["body"])
            self._last = None
            if not is_charged:
                await self.buffer.make_room()

    async def watch(self) -> None:
        await self.listen().watch()

    async def replay(self) -> Message:
        buffer = self.buffer
        if buffer is not None and not self._is_replayed:
            piece = await buffer.read()
            if buffer.unread:
                return {"type": "http.request", "body": piece, "more_body": True}
            if not self._is_replayed:  # Else another task took the end meanwhile.
                self._is_replayed = True
                self._last = {"type": "http.request", "body": piece, "more_body": False}
            await buffer.close()  # The response may stream for long.
        last = self._last
        self._last = None
        return last or await self.listen().receive()
