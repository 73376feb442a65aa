"""The ASGI app itself: it gets a ticket for each request, and hands it to a transport."""

import sys
from functools import partial

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.clients import address_of
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.held import hold
from limits_middleware.asgi.listener import ClientLeft
from limits_middleware.asgi.streamed import stream
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.asgi.websocket import converse
from limits_middleware.loops import in_a_task, lacks_a_task


class Guard:
    """LimitsMiddleware is this, with its arguments checked and its parts put together."""

    def __init__(self, app: ASGIApp, gate: Gate) -> None:
        self.app = app
        self.gate = gate
        self._on_granian = "granian" in sys.modules

    async def _send_of_lifespan(self, send: Send, message: Message) -> None:
        await self.gate.follow_lifespan(message)
        await send(message)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind = scope["type"]
        if kind != "http" and kind != "websocket":
            following = partial(self._send_of_lifespan, send) if kind == "lifespan" else send
            return await self.app(scope, receive, following)
        if self._on_granian and lacks_a_task():
            return await in_a_task(self(scope, receive, send))
        if type(scope["headers"]) is not list:  # Any iterable is allowed, and we'd use it up.
            scope["headers"] = list(scope["headers"])
        gate = self.gate
        if gate.hooks is None:
            ticket = scope["limits"] = Ticket(gate, scope, gate.policy, address_of(scope))
        else:
            ticket = scope["limits"] = Ticket(gate, scope, *await gate.identify(scope))
            gate.view.hand_over_seat(scope, ticket.lease)
        try:
            if kind == "websocket":
                await converse(self.app, ticket, scope, receive, send)
            else:
                gate.control.pacer.arrivals += 1
                transport = hold if ticket.route.holds else stream
                await transport(self.app, ticket, scope, receive, ticket.following(send))
        except ClientLeft:
            ticket.was_abandoned = True
        finally:
            ticket.end()
        if gate.hooks is not None and gate.needs_client(scope):
            gate.hooks.warn_if_client_came_late(scope, ticket.lease.client)
