"""The default: an RFC 9457 problem document."""

from typing import Any

from limits_middleware.dialects.dialect import Dialect

_TEXT = {"type": "string"}
_NUMBER = {"type": "number"}
_SCHEMA = {
    "type": "object",
    "required": ["type", "title", "status", "detail", "rule"],
    "properties": {
        **dict.fromkeys(("type", "title", "detail", "rule", "limit", "unit", "pointer"), _TEXT),
        **dict.fromkeys(("status", "max", "line", "offset"), _NUMBER),
    },
}


def recognise(status: int, document: Any) -> tuple[int, str] | None:
    match document:
        case {"status": own_status, "rule": rule}:
            return own_status, rule
    return None


DIALECT = Dialect(
    lambda refusal, _: refusal.to_problem(),
    recognise,
    ("LimitProblem", _SCHEMA),
    "application/problem+json",
)
