"""OpenAI's error object, the only shape from which its clients show a message."""

from typing import Any

from limits_middleware.dialects.dialect import Dialect
from limits_middleware.refusal import Refusal, place_of
from limits_middleware.scan.verdict import Caller

_SCHEMA = {
    "type": "object",
    "required": ["error"],
    "properties": {"error": {"type": "object", "required": ["message", "type", "param", "code"]}},
}


def _document(refusal: Refusal, caller: Caller) -> object:
    param = refusal.pointer or None
    if param is not None:
        param = param[1:] if param.startswith("?") else place_of(param)
    kind = "rate_limit_error" if refusal.status == 429 else "invalid_request_error"
    kind = "server_error" if refusal.status >= 500 else kind
    code = refusal.limit or refusal.rule
    return {"error": {"message": refusal.detail, "type": kind, "param": param, "code": code}}


def _recognise(status: int, document: Any) -> tuple[int, str] | None:
    match document:
        case {"error": {"code": str(code), "param": _}}:
            return (
                (status, code)
                if code.upper().startswith(("MAX_", "DEFAULT_", "LLM_", "IMAGE", "QUOTA"))
                else None
            )
    return None


DIALECT = Dialect(_document, _recognise, ("LimitError", _SCHEMA), is_vendors=True)
