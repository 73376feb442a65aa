"""The layer outside an app's own middleware, which keeps that from reading more than ``max_body``.

The guard itself stands on the route, where it sees what the middleware has set.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.body import DRAIN_FROM
from limits_middleware.asgi.deadlines import Deadline
from limits_middleware.asgi.refuse import Upload, send_refusal
from limits_middleware.asgi.streamed import ResponseAborted
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.capacity.lease import Lease
from limits_middleware.fastapi.routes import VISIT
from limits_middleware.loops import within
from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.verdict import Verdict

_DISCONNECT = {"type": "http.disconnect"}


class _Protection(Protocol):
    async def guess(self, scope: Scope, size: int) -> Ticket: ...

    async def send_of_lifespan(self, send: Send, message: Message) -> None: ...


class Outermost:
    """``with_cors`` wraps an app in the CORS middleware, which our refusal would otherwise miss."""

    def __init__(
        self, app: ASGIApp, protection: _Protection, with_cors: Callable[[ASGIApp], ASGIApp]
    ) -> None:
        self.app = app
        self._protection = protection
        self._with_cors = with_cors

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, partial(self._protection.send_of_lifespan, send))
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
    """One request's way through a protected app."""

    root_path: str | None = None
    """As it was before any mount added to it."""
    route: Any = None
    """The app's route, once the router has picked one."""
    handle: ASGIApp | None = None
    """What the guard is to call."""
    answers: dict[str, Any] | None = None
    """What the dependencies for ``client`` and ``policy_for`` gave."""
    seated: Lease | None = None
    """It has the seat at the threads that those dependencies took."""
    compiled: Any = None
    guarded: Scope | None = None
    """The scope that the guard has, while it has the request."""
    _ticket: Ticket | None = None
    """The one whose ``max_body`` applied last."""
    refusal: Refusal | None = None
    _deadline: Deadline | None = None
    _size = 0
    _has_ended = False
    _is_responding = False

    def __init__(self, protection: Any, scope: Scope, receive: Receive, send: Send) -> None:
        self.protection = protection
        self._scope = scope
        self._receive = receive
        self._send = send

    def end(self) -> None:
        """Drop all that leads back to the scope, which keeps us.

        Such a cycle would keep the request and its connection until the garbage collector ran.
        """
        self._scope = {}
        self._receive = self._send = _too_late

    async def receive(self) -> Message:
        try:
            if self.refusal is not None:
                return _DISCONNECT
            if self.guarded is None:
                return await self._for_a_middleware()
            # The guard refuses by itself, unless a middleware reads on without telling it.
            if self._size:
                self._check(self.guarded["limits"], self._size)
            message = await self._receive()
            self._count(message)
            return message
        except LimitExceeded as error:
            self.refusal = error.refusal
            return _DISCONNECT

    async def _for_a_middleware(self) -> Message:
        if self._deadline is None:
            declared = BodyHeaders.read(self._scope["headers"]).length
            self._ticket = await self.protection.guess(self._scope, declared)
            self._deadline = Deadline(self._ticket.route)
            self._check(self._ticket, declared)
        assert self._ticket is not None
        if self._has_ended or not self._ticket.route.enforced:
            message = await self._receive()
        else:
            message = self._deadline.count(*await within(self._deadline.seconds, self._receive))
        self._count(message)
        if self._size > self._ticket.route.settings.max_body:
            self._ticket = await self.protection.guess(self._scope, self._size)
            self._check(self._ticket, self._size)
        return message

    def _check(self, ticket: Ticket, size: int) -> None:
        self._ticket = ticket
        if size > ticket.route.settings.max_body and ticket.route.enforced:
            raise LimitExceeded(past("max_body", ticket.route.settings.max_body))

    def _count(self, message: Message) -> None:
        self._size += len(message.get("body", b""))
        self._has_ended = not message.get("more_body")

    async def receive_uncounted(self) -> Message:
        """For the drain after a refusal, which no middleware is to see."""
        message = _DISCONNECT if self._has_ended else await self._receive()
        self._has_ended = not message.get("more_body")
        return message

    def send(self, message: Message) -> Awaitable[Any]:
        if self.refusal is not None:
            return _too_late()
        self._is_responding = True
        return self._send(message)

    async def refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = self._ticket
        refusal = self.refusal
        assert ticket is not None and refusal is not None
        ticket.verdict = Verdict(refusal=refusal)
        scope["limits"] = ticket
        ticket.report(scope)
        if self._is_responding:
            raise ResponseAborted(refusal.detail)
        upload = Upload.ENDED if self._has_ended else Upload.after(refusal)
        await send_refusal(ticket.gate, scope, receive, send, ticket.reply(refusal), upload)


async def _too_late(*_: Message) -> Any:
    """In place of ``receive`` and ``send``, once the request is over for the app."""
    return _DISCONNECT
