"""How an app's own refusals reach the client."""

from typing import Any

from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.websockets import WebSocket, WebSocketState

from limits_middleware.asgi.ticket import Ticket
from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import close_frame
from limits_middleware.refusal import LimitExceeded


async def limit_exceeded_handler(connection: HTTPConnection, error: Exception) -> Any:
    """A Starlette or FastAPI exception handler: a LimitExceeded, as the route would refuse it."""
    if not isinstance(error, LimitExceeded):
        raise error
    refusal = error.refusal
    admission = connection.scope.get("limits")
    ticket = admission if isinstance(admission, Ticket) else None
    if ticket is not None:
        ticket.report_refusal(refusal, connection.scope, enforced=True)
    if isinstance(connection, WebSocket):
        message = ticket and ticket.message(refusal)
        if message and connection.application_state is WebSocketState.CONNECTED:
            await connection.send_text(message)
        if connection.application_state is not WebSocketState.DISCONNECTED:
            await connection.close(*close_frame(refusal))
        return None
    reply = ticket.reply(refusal) if ticket else DIALECTS["problem"].reply(refusal)
    response = Response(reply.body, reply.status)
    response.raw_headers = reply.headers
    return response
