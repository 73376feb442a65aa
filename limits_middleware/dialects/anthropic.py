"""Anthropic's error object."""

import re
from typing import Any

from limits_middleware.dialects.dialect import Dialect
from limits_middleware.refusal import Refusal
from limits_middleware.scan.verdict import Caller

_TYPES = {413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}
_CITED_LIMIT = re.compile(r" \((\w+)\)\.")
_SCHEMA = {
    "type": "object",
    "required": ["type", "error"],
    "properties": {"error": {"type": "object", "required": ["type", "message"]}},
}


def _document(refusal: Refusal, caller: Caller) -> object:
    kind = _TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.detail}}


def _recognise(status: int, document: Any) -> tuple[int, str] | None:
    """It has no member for the rule. The API itself answers a wrong request with 400, not 422."""
    match document:
        case {"type": "error", "error": {"type": str(kind), "message": str(message)}} if status in (
            *_TYPES,
            408,
            422,
        ):
            return status, cited[1] if (cited := _CITED_LIMIT.search(message)) else kind
    return None


DIALECT = Dialect(_document, _recognise, ("LimitAnthropicError", _SCHEMA), is_vendors=True)
