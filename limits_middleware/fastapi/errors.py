"""FastAPI's answer to a request that fails validation, at a size that the client can't choose."""

import json
from contextlib import suppress
from typing import Any

from fastapi.exception_handlers import request_validation_exception_handler
from starlette.requests import Request
from starlette.responses import Response

from limits_middleware import limits
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.refusal import clip

# bytes
_LARGEST_WHOLE_REPLY = 64 * 1024
_CUT_REPLY = 8000
_BYTES_PER_VALUE = 8
_BITS_PER_DIGIT = 3
_MESSAGE_BYTES = 300
_WORD_BYTES = 100
# With these, the first error always fits in the reply.
_MOST_STEPS = 24
_MOST_CONTEXT = 8


async def validation_error_handler(request: Request, error: Any) -> Response:
    """FastAPI's own answer. If that would be large, the first few errors without their input."""
    errors = error.errors()
    if _is_small(errors):
        with suppress(ValueError, RecursionError):  # It can't write NaN, or a lone surrogate.
            return await request_validation_exception_handler(request, error)
    ticket = request.scope.get("limits")
    table: Any = ticket.gate.limits if isinstance(ticket, Ticket) else limits
    written = []
    room = _CUT_REPLY
    for given in errors[: table.MAX_VALIDATION_ERRORS]:
        text = json.dumps(_brief(given), separators=(",", ":"))
        room = room - len(text) - 1
        if room < 0:
            break
        written.append(text)
    return Response(f'{{"detail":[{",".join(written)}]}}', 422, media_type="application/json")


def _is_small(errors: object) -> bool:
    room = _LARGEST_WHOLE_REPLY
    pending = [errors]
    while pending:
        value = pending.pop()
        if isinstance(value, str | bytes):
            room -= len(value)
        elif isinstance(value, int):
            room -= value.bit_length() // _BITS_PER_DIGIT
        elif isinstance(value, dict | list | tuple):
            room -= _BYTES_PER_VALUE * len(value)
            if room >= 0:
                pending += [*value, *value.values()] if isinstance(value, dict) else value
        if room < 0:
            return False
    return True


def _brief(error: Any) -> object:
    if not isinstance(error, dict):  # an app may raise the error itself, with anything in it
        return _word(error, _MESSAGE_BYTES)
    brief: dict[str, object] = {
        "type": _word(error.get("type")),
        "loc": [_word(step) for step in (error.get("loc") or ())[:_MOST_STEPS]],
        "msg": _word(error.get("msg"), _MESSAGE_BYTES),
    }
    context = error.get("ctx")
    if isinstance(context, dict):
        pairs = [*context.items()][:_MOST_CONTEXT]
        # FastAPI shows a validator's exception as {}.
        brief["ctx"] = {
            _word(str(k)): {} if isinstance(v, Exception) else _word(v) for k, v in pairs
        }
    return brief


def _word(value: object, room: int = _WORD_BYTES) -> object:
    is_small_number = isinstance(value, int | float) and abs(value) < 2**64
    return value if value is None or is_small_number else clip(str(value), room)
