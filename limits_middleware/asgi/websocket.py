"""The WebSocket transport: the handshake has the query, and each message is like a body."""

from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.listener import ClientLeft
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.asgi.turns import Turns
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.dialects.dialect import close_frame
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.glance import NO_BODY, glance
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection
from limits_middleware.scan.verdict import Verdict

_TO_PRIVATE_CODE = 3000  # With this, 1009 becomes 4009.


class _Closed(OSError):
    """What ASGI says that send() raises on a closed connection."""


async def converse(
    app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send
) -> None:
    send = ticket.following(send) if ticket.route.quotas else send
    route = ticket.route
    socket = _Socket(ticket, scope, receive, send)
    refusal = await ticket.admit_on_a_socket(await socket.handshake(), socket, is_handshake=True)
    if refusal is not None or route.plan.query is not None or route.has_seats:
        ticket.report(scope)
    try:
        with suppress(_Closed):
            if not route.enforced:
                await app(scope, socket.receive, send)
            elif refusal is not None:
                await socket.deny(refusal)
            else:
                await call_app(app, scope, socket.receive, socket.send, ticket.verdict)
    finally:
        if socket.pending is not None:
            await socket.pending.close()


class _Incoming:
    """A message on its way to the app. If ``admit`` is cancelled, it can be called again.

    While it waits it is kept as UTF-8, like any body: as text it could take four times that.
    """

    _intake: Intake | None = None
    _is_reported = False

    def __init__(self, ticket: Ticket, scope: Scope, message: Message) -> None:
        self._ticket = ticket
        self.scope = scope
        self._message = message
        self._key = "bytes" if message.get("text") is None else "text"
        plan = ticket.route.plan
        data = self._data()
        self._verdict = glance(plan, data, () if ticket.gate.has_metrics else None)
        if self._verdict is None:
            self._inspect(data)

    def _data(self) -> bytes:
        content: str | bytes = self._message.get(self._key) or b""
        return content.encode("utf-8", "surrogatepass") if isinstance(content, str) else content

    def _inspect(self, data: bytes) -> Intake:
        route = self._ticket.route
        lease = self._ticket.lease
        self._body = Buffer(lease, spool_after=UNLIMITED)
        self._read = bytearray()
        if route.enforced:
            self._message = {**self._message, self._key: None}
        inspection = Inspection(
            route.plan, BodyHeaders(len(data)), budget=self._ticket.gate.process.budget
        )
        self._intake = Intake(inspection, lease, self._body if route.enforced else None)
        self._intake.feed(data, last=True)
        return self._intake

    async def admit(self) -> Message | Refusal:
        ticket = self._ticket
        if not self._is_reported:
            ticket.release()  # An attempt that was cancelled may have taken the cost.
            await ticket.admit_on_a_socket(await self._judge(), self, is_handshake=False)
            ticket.report(self.scope)
            self._is_reported = True
        if ticket.route.enforced and ticket.verdict.refusal is None and self._intake is not None:
            await self._restore()
        await self.close()
        return (ticket.route.enforced and ticket.verdict.refusal) or self._message

    async def _judge(self) -> Verdict:
        intake = self._intake
        if intake is None:
            return self._verdict or NO_BODY
        await intake.advance()
        return intake.verdict() if self._ticket.route.enforced else intake.dry_verdict()

    async def _restore(self) -> None:
        self._body.end_charge()
        while self._body.unread:
            self._read += await self._body.read()
        is_text = self._key == "text"
        read = self._read
        self._message[self._key] = read.decode("utf-8", "surrogatepass") if is_text else bytes(read)

    async def store(self) -> None:
        if self._intake is None:
            intake = self._inspect(self._data())
            await intake.advance()
            if intake.failure is not None:
                raise LimitExceeded(intake.failure)

    async def watch(self) -> None:
        """A message that was sent is delivered, even if its client has left since."""

    async def close(self) -> None:
        if self._intake is not None:
            await self._intake.close()


class _Socket:
    pending: _Incoming | None = None
    """It outlasts a cancelled ``receive()``."""
    _connect: Message | None = None
    """The server's first message, if we received it while the handshake waited."""
    _disconnect: Message | None = None
    """What the app gets, once we have closed the connection."""
    _must_yield = False

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        self._ticket = ticket
        self.scope = scope
        self._turns = Turns()
        self._server_receive = receive
        self._server_send = send

    async def handshake(self) -> Verdict:
        plan = self._ticket.route.plan
        query = self.scope.get("query_string", b"")
        if plan.query is None:
            return NO_BODY
        await (
            intake := Intake(Inspection(plan, BodyHeaders(), query), self._ticket.lease)
        ).advance()
        return intake.verdict()._replace(cost=0)  # Only messages are charged.

    async def store(self) -> None:
        """A handshake has no body."""

    async def watch(self) -> None:
        """Until the handshake is accepted, only a disconnect can follow the first message."""
        self._connect = self._connect or await self._server_receive()
        if self._connect["type"] == "websocket.connect":
            await self._server_receive()
        raise ClientLeft

    async def send(self, message: Message) -> None:
        if self._disconnect is None:
            await self._server_send(message)
        elif message["type"] != "websocket.close":
            raise _Closed

    async def receive(self) -> Message:
        while self._disconnect is None:
            if self.pending is None and (other := await self._receive_next()) is not None:
                return other
            if self.pending is not None:
                outcome = await self.pending.admit()
                self.pending = None
                self._must_yield = self._turns.is_over()
                if not isinstance(outcome, Refusal):
                    return outcome
                await self._refuse(outcome)
        return self._disconnect

    async def _receive_next(self) -> Message | None:
        """A data message becomes ``pending``. Any other is returned."""
        self._ticket.release()  # The app is done with the last message.
        if self._must_yield:  # A server may hand over thousands without ever yielding.
            self._must_yield = False
            await self._turns.take_next()
        message = self._connect or await self._server_receive()
        self._connect = None
        if message["type"] != "websocket.receive":
            return message
        self._turns.start()
        self._ticket.lease.waited = 0
        self.pending = _Incoming(self._ticket, self.scope, message)
        return None

    async def deny(self, refusal: Refusal) -> None:
        """Refuse the handshake: with an HTTP answer, where the server can send one."""
        if self._connect is None:
            await self._server_receive()
        if "websocket.http.response" not in (self.scope.get("extensions") or {}):
            return await self._close(refusal)
        status, headers, body = self._ticket.reply(refusal)
        await self.send(
            {"type": "websocket.http.response.start", "status": status, "headers": headers}
        )
        await self.send({"type": "websocket.http.response.body", "body": body})

    async def _refuse(self, refusal: Refusal) -> None:
        with suppress(OSError):
            caller = self._ticket.verdict.caller
            text = self._ticket.message(refusal)
            if text is None:
                await self._close(refusal)
            elif caller is None or not caller.wants_no_reply:
                await self.send({"type": "websocket.send", "text": text})

    async def _close(self, refusal: Refusal) -> None:
        code, reason = close_frame(refusal)
        self._disconnect = {"type": "websocket.disconnect", "code": code, "reason": reason}
        close = {**self._disconnect, "type": "websocket.close"}
        try:
            await self._server_send(close)
        except OSError:
            raise
        except Exception:  # daphne takes only the codes that applications may define.
            await self._server_send({**close, "code": code + _TO_PRIVATE_CODE})
