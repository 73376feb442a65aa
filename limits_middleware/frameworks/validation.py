"""FastAPI's answer to a request that fails validation, at a size that the client can't choose."""

import json
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from limits_middleware import limits
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.refusal import clip

_REPLY_BYTES = 8000
_MESSAGE_BYTES, _WORD_BYTES = 300, 100
_MOST_STEPS, _MOST_CONTEXT = 24, 8  # with those, the first error always fits in the reply


async def validation_error_handler(request: Request, error: Any) -> Response:
    """The first few errors, in FastAPI's shape but without their input."""
    ticket = request.scope.get("limits")
    table: Any = ticket.gate.limits if isinstance(ticket, Ticket) else limits
    written, room = [], _REPLY_BYTES
    for given in error.errors()[: table.MAX_VALIDATION_ERRORS]:
        text = json.dumps(_brief(given), separators=(",", ":"))
        if (room := room - len(text) - 1) < 0:
            break
        written.append(text)
    return Response(f'{{"detail":[{",".join(written)}]}}', 422, media_type="application/json")


def _brief(error: Any) -> object:
    if not isinstance(error, dict):  # an app may raise the error itself, with anything in it
        return _word(error, _MESSAGE_BYTES)
    brief: dict[str, object] = {
        "type": _word(error.get("type")),
        "loc": [_word(step) for step in (error.get("loc") or ())[:_MOST_STEPS]],
        "msg": _word(error.get("msg"), _MESSAGE_BYTES),
    }
    if isinstance(context := error.get("ctx"), dict):
        pairs = [*context.items()][:_MOST_CONTEXT]
        # FastAPI shows a validator's exception as {}.
        brief["ctx"] = {
            _word(str(k)): {} if isinstance(v, Exception) else _word(v) for k, v in pairs
        }
    return brief


def _word(value: object, room: int = _WORD_BYTES) -> object:
    is_small_number = isinstance(value, int | float) and abs(value) < 2**64
    return value if value is None or is_small_number else clip(str(value), room)
