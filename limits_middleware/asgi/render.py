"""A refusal in the client's own protocol."""

import json
from typing import Any, NamedTuple

from limits_middleware.asgi.observe import Observer
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import Refusal, place_of
from limits_middleware.scan.envelope import Envelope

_CLOSE_CODES = {400: 1007, 415: 1007, 413: 1009, 503: 1013}
_POLICY_VIOLATION = 1008
_MAX_CLOSE_REASON = 123


class Reply(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


def render(
    refusal: Refusal,
    route: Route | None = None,
    envelope: Envelope | None = None,
    observer: Observer | None = None,
) -> Reply:
    errors = route.settings.errors if route else None
    if callable(errors):
        try:
            response = errors(refusal)
            ours = (b"content-length", b"connection")
            headers = [header for header in response.raw_headers if header[0] not in ours]
            return _reply(response.status_code, headers, bytes(response.body))
        except Exception:
            if observer is not None:
                observer.log(("errors",), "the errors callable failed", error=True, trace=True)
    elif errors == "openai":
        return _json(refusal.status, _openai(refusal))
    elif errors is None and envelope is not None:
        status = refusal.status if envelope.reply_id is None else 200
        return _json(status, rpc_response(refusal, envelope))
    return _json(refusal.status, refusal.to_problem(), b"application/problem+json")


def rpc_response(refusal: Refusal, envelope: Envelope) -> dict[str, Any]:
    response = {"jsonrpc": "2.0", "id": envelope.reply_id}
    if envelope.is_tool_call and envelope.reply_id is not None:
        return response | {"result": refusal.to_mcp()}
    return response | {"error": refusal.to_jsonrpc()}


def close_frame(refusal: Refusal) -> tuple[int, str]:
    reason = f"{refusal.limit or refusal.rule}: {refusal.detail}"
    reason = reason.encode("utf-8", "replace")[:_MAX_CLOSE_REASON].decode("utf-8", "ignore")
    return _CLOSE_CODES.get(refusal.status, _POLICY_VIOLATION), reason


def compact(document: object) -> str:
    return json.dumps(document, separators=(",", ":"))


def _openai(refusal: Refusal) -> dict[str, Any]:
    param = refusal.pointer or None
    if param is not None:
        param = param[1:] if param.startswith("?") else place_of(param)
    return {
        "error": {
            "message": refusal.detail,
            "type": "server_error" if refusal.status >= 500 else "invalid_request_error",
            "param": param,
            "code": refusal.limit or refusal.rule,
        }
    }


def _json(status: int, document: object, media_type: bytes = b"application/json") -> Reply:
    # The newline is the byte that refuse.py holds back.
    return _reply(status, [(b"content-type", media_type)], compact(document).encode() + b"\n")


def _reply(status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> Reply:
    headers.append((b"content-length", b"%d" % len(body)))
    if status == 503 and all(name != b"retry-after" for name, _ in headers):
        headers.append((b"retry-after", b"1"))
    return Reply(status, headers, body)
