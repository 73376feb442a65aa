"""The layer outside an app's own middleware, which keeps it from reading more than ``max_body``.

The guard itself stands just before the router, where it sees the real route and what the
middleware has set.
"""

from collections.abc import Callable
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.body import DRAIN_FROM
from limits_middleware.asgi.deadlines import Deadline
from limits_middleware.asgi.refuse import Upload, send_refusal
from limits_middleware.asgi.streamed import ResponseAborted
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.loops import within
from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.scan.headers import BodyHeaders

if TYPE_CHECKING:
    from limits_middleware.frameworks.protect import Protection
    from limits_middleware.frameworks.route_rules import AppRoute

VISIT = "limits.visit"
_DISCONNECT = {"type": "http.disconnect"}


class Outermost:
    """``with_cors`` wraps an app in the CORS middleware, which our refusal would otherwise miss."""

    def __init__(
        self, app: ASGIApp, protection: "Protection", with_cors: Callable[[ASGIApp], ASGIApp]
    ) -> None:
        self.app, self._protection, self._with_cors = app, protection, with_cors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope[VISIT] = Visit(self._protection, scope, receive, send)
        try:
            if scope["type"] != "http":
                return await self.app(scope, receive, send)
            scope[DRAIN_FROM] = visit.receive_uncounted
            try:
                await self.app(scope, visit.receive, visit.send)
            except Exception:
                if visit.refusal is None:
                    raise  # Otherwise it is a middleware's way of noticing the disconnect.
            if visit.refusal is not None:
                await self._with_cors(visit.refuse)(scope, receive, send)
        finally:
            visit.end()


class Visit:
    """One request's way through the middleware, and through the routers of mounted apps."""

    routes: Any = None
    """Those of the router that comes next, if it is not the first."""
    picked: "AppRoute | None" = None
    added: Scope = MappingProxyType({})  # type: ignore[assignment]
    """What the router will add to the scope for that route."""
    root_path = ""
    router: ASGIApp
    guarded: Scope = MappingProxyType({})  # type: ignore[assignment]
    """The scope that the guard was given, once it has the request."""
    refusal: Refusal | None = None
    _guess: Ticket | None = None
    _rest: Message | None = None
    _size, _has_ended, is_responding = 0, False, False

    def __init__(
        self, protection: "Protection", scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.protection, self.scope, self._receive, self._send = protection, scope, receive, send

    def end(self) -> None:
        """Drop all that leads back to the scope, which keeps us.

        Such a cycle would keep the request and its connection until the garbage collector ran.
        """
        self.scope = self.guarded = self.added = {}
        self._receive, self._send = _receive_too_late, _send_too_late

    async def receive(self) -> Message:
        if self.refusal is not None:
            return _DISCONNECT
        try:
            if self.guarded:
                return await self._for_the_guard(self.guarded["limits"])
            return await self._for_a_middleware()
        except LimitExceeded as error:
            self.refusal = error.refusal
            return _DISCONNECT

    async def _for_a_middleware(self) -> Message:
        if self._guess is None:
            self._guess = await self.protection.guess(self.scope)
            self._deadline = Deadline(self._guess.route)
            self._declared = BodyHeaders.read(self.scope["headers"]).length
        route = self._guess.route
        if self._has_ended or not route.enforced:
            return self._counted(await self._receive())
        if self._declared <= route.settings.max_body:
            arrival = await within(self._deadline.seconds, self._receive)
            message = self._counted(self._deadline.count(*arrival))
            if self._size <= route.settings.max_body:
                return message
        raise LimitExceeded(past("max_body", route.settings.max_body))

    async def _for_the_guard(self, ticket: Ticket) -> Message:
        """The guard refuses by itself, once it has seen one byte too many."""
        most = ticket.route.settings.max_body
        if self._size > most and ticket.route.enforced:
            raise LimitExceeded(past("max_body", most))
        message = self._counted(await self._receive())
        if (extra := self._size - most - 1) > 0 and ticket.route.enforced:
            self._rest = {**message, "body": message["body"][-extra:]}
            return {**message, "body": message["body"][:-extra], "more_body": True}
        return message

    async def receive_uncounted(self) -> Message:
        """For the drain after a refusal, which no middleware is to see."""
        rest, self._rest = self._rest, None
        if rest is not None or self._has_ended:
            return rest or _DISCONNECT
        return self._counted(await self._receive())

    def _counted(self, message: Message) -> Message:
        self._size += len(message.get("body", b""))
        self._has_ended = not message.get("more_body")
        return message

    async def send(self, message: Message) -> None:
        if self.refusal is None:
            self.is_responding = True
            await self._send(message)

    async def refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket, refusal = self.guarded.get("limits") or self._guess, self.refusal
        assert ticket is not None and refusal is not None
        ticket.gate.observer.refused(ticket.route, refusal, scope, enforced=True)
        if self.is_responding:
            raise ResponseAborted(refusal.detail)
        upload = Upload.ENDED if self._has_ended else Upload.after(refusal)
        await send_refusal(ticket.gate, scope, receive, send, ticket.reply(refusal), upload)


async def _receive_too_late() -> Message:
    return _DISCONNECT


async def _send_too_late(message: Message) -> None:
    """The server has ended the response by now."""
