"""The WebSocket transport: the handshake has the query, and each message is like a body."""

from contextlib import suppress

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.gate import Ticket
from limits_middleware.asgi.intake import Intake
from limits_middleware.asgi.rewrite import call_app
from limits_middleware.capacity.buffer import Buffer
from limits_middleware.capacity.lease import Lease
from limits_middleware.dialects.dialect import close_frame
from limits_middleware.refusal import Refusal
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.scan.glance import NO_BODY, glance
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection

_TO_PRIVATE_CODE = 3000  # so that 1009 becomes 4009


class _Closed(OSError):
    """What ASGI says that send() raises on a closed connection."""


async def converse(
    app: ASGIApp, ticket: Ticket, scope: Scope, receive: Receive, send: Send
) -> None:
    plan, socket = ticket.route.plan, _Socket(ticket, scope, receive, send)
    if plan.query is not None or ticket.route.has_seats:
        inspection = Inspection(plan, BodyHeaders(), scope.get("query_string", b""))
        await (handshake := Intake(inspection, ticket.open_lease(scope))).advance()
        verdict = handshake.verdict()._replace(cost=0)  # only messages are charged
        ticket.conclude(await ticket.take_room(verdict, scope, quota=False), scope)
    try:
        with suppress(_Closed):
            if not ticket.route.enforced:
                await app(scope, socket.receive, send)
            elif ticket.verdict.refusal is not None:
                await socket.deny(ticket.verdict.refusal)
            else:
                await call_app(app, scope, socket.receive, socket.send, ticket.verdict)
    finally:
        if socket.pending is not None:
            await socket.pending.intake.close()


class _Incoming:
    """A message on its way to the app. If ``admit`` is cancelled, it can be called again.

    While it waits it is kept as UTF-8, like any body: as text it could take four times that.
    """

    def __init__(self, ticket: Ticket, lease: Lease, message: Message, data: bytes) -> None:
        self._ticket, self._key = ticket, "bytes" if message.get("text") is None else "text"
        enforced = ticket.route.enforced
        self._message = {**message, self._key: None} if enforced else message
        self._body, self._read = Buffer(lease, spool_after=UNLIMITED), bytearray()
        inspection = Inspection(ticket.route.plan, BodyHeaders(len(data)))
        self.intake = Intake(inspection, lease, self._body if enforced else None)
        self.intake.feed(data, last=True)
        self._concluded = False

    async def admit(self, scope: Scope) -> Message | Refusal:
        ticket = self._ticket
        await self.intake.advance()
        if not ticket.route.enforced:
            await self.intake.close()
            ticket.conclude(await ticket.take_room(self.intake.dry_verdict(), scope), scope)
            return self._message
        if not self._concluded:
            ticket.conclude(await ticket.take_room(self.intake.verdict(), scope, seat=False), scope)
            self._concluded = True
        while self._body.unread and ticket.verdict.refusal is None:
            self._read += await self._body.read()
        await self.intake.close()
        content = (
            self._read.decode("utf-8", "surrogatepass")
            if self._key == "text"
            else bytes(self._read)
        )
        return ticket.verdict.refusal or {**self._message, self._key: content}


class _Socket:
    pending: _Incoming | None = None  # it outlasts a cancelled receive()
    _disconnect: Message | None = None  # once we have closed the connection

    def __init__(self, ticket: Ticket, scope: Scope, receive: Receive, send: Send) -> None:
        self._ticket, self._scope = ticket, scope
        self._server_receive, self._server_send = receive, send

    async def send(self, message: Message) -> None:
        if self._disconnect is None:
            await self._server_send(message)
        elif message["type"] != "websocket.close":
            raise _Closed

    async def receive(self) -> Message:
        while self._disconnect is None:
            if self.pending is None:
                lease = self._ticket.open_lease(self._scope)
                lease.release()  # the app is done with the last message
                message = await self._server_receive()
                if message["type"] != "websocket.receive":
                    return message
                text, ticket, lease.waited = message.get("text"), self._ticket, 0
                data = (
                    message.get("bytes") if text is None else text.encode("utf-8", "surrogatepass")
                )
                is_simple = ticket.route.enforced and not ticket.route.quotas
                verdict = (
                    glance(ticket.route.plan, data, ticket.gate.wants_tallies) if data else NO_BODY
                )
                if verdict is not None and is_simple and ticket.admit_now(verdict, self._scope):
                    return message
                self.pending = _Incoming(ticket, lease, message, data or b"")
                del message, text, data
            outcome = await self.pending.admit(self._scope)
            self.pending = None
            if not isinstance(outcome, Refusal):
                return outcome
            await self._refuse(outcome)
        return self._disconnect

    async def deny(self, refusal: Refusal) -> None:
        """Refuse the handshake: with an HTTP answer, where the server can send one."""
        await self._server_receive()
        if "websocket.http.response" not in (self._scope.get("extensions") or {}):
            return await self._close(refusal)
        status, headers, body = self._ticket.reply(refusal)
        await self.send(
            {"type": "websocket.http.response.start", "status": status, "headers": headers}
        )
        await self.send({"type": "websocket.http.response.body", "body": body})

    async def _refuse(self, refusal: Refusal) -> None:
        with suppress(OSError):
            caller = self._ticket.verdict.caller
            if (text := self._ticket.message(refusal)) is None:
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
        except Exception:  # daphne takes only the codes that applications may define
            await self._server_send({**close, "code": code + _TO_PRIVATE_CODE})
