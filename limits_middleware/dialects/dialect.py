"""What a dialect consists of, and what all of them share."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from limits_middleware.refusal import Refusal
from limits_middleware.scan.verdict import Caller

_CLOSE_CODES = {400: 1007, 415: 1007, 413: 1009, 429: 1013, 503: 1013}
_POLICY_VIOLATION = 1008
_LONG_WAIT = 60  # seconds
_MAX_CLOSE_REASON = 123  # bytes
_AS_ASCII = json.JSONEncoder(separators=(",", ":")).encode
_AS_UTF8 = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Reply(NamedTuple):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


@dataclass(frozen=True)
class Dialect:
    """One row of the table."""

    document: Callable[[Refusal, Caller], object]
    recognise: Callable[[int, Any], tuple[int, str] | None]
    """For the load tool: a refusal's status and rule, from an answer's status and document."""
    schema: tuple[str, Mapping[str, Any]] | None = None
    """For OpenAPI: the name and the schema of the document."""
    media_type: str = "application/json"
    in_band: bool = False
    """A refusal is an ordinary answer to the caller: status 200, or a WebSocket message."""
    is_vendors: bool = False
    """Its clients retry by themselves, unless ``x-should-retry`` tells them not to."""
    selectable: bool = True
    """The ``errors`` setting may name it."""

    def text(self, refusal: Refusal, caller: Caller | None) -> str:
        # An id is echoed as UTF-8, since escapes would take up to three times the room.
        text = (_AS_UTF8 if self.in_band else _AS_ASCII)(self.document(refusal, caller or Caller()))
        return text.encode("utf-8", "backslashreplace").decode()  # a lone surrogate stays escaped

    def reply(self, refusal: Refusal, caller: Caller | None = None) -> Reply:
        answers_caller = self.in_band and caller is not None and caller.id is not None
        body = self.text(refusal, caller).encode() + b"\n"  # the drain sends this newline last
        headers = [(b"content-type", self.media_type.encode())]
        if self.is_vendors and int(dict(refusal.headers).get("retry-after", 0)) > _LONG_WAIT:
            headers.append((b"x-should-retry", b"false"))
        return _completed(200 if answers_caller else refusal.status, headers, body, refusal)


def own_reply(errors: Callable[[Refusal], Any], refusal: Refusal) -> Reply:
    """The reply of a policy's own ``errors`` function. Raises whatever that does."""
    response = errors(refusal)
    ours = (b"content-length", b"connection")
    headers = [(name, value) for name, value in response.raw_headers if name not in ours]
    return _completed(response.status_code, headers, bytes(response.body), refusal)


def close_frame(refusal: Refusal) -> tuple[int, str]:
    """The code and reason with which a WebSocket is closed."""
    reason = f"{refusal.limit or refusal.rule}: {refusal.detail}"
    reason = reason.encode("utf-8", "replace")[:_MAX_CLOSE_REASON].decode("utf-8", "ignore")
    return _CLOSE_CODES.get(refusal.status, _POLICY_VIOLATION), reason


def _completed(
    status: int, headers: list[tuple[bytes, bytes]], body: bytes, refusal: Refusal
) -> Reply:
    ours = {"retry-after": "1"} if status in (429, 503) else {}
    ours |= {**dict(refusal.headers), "content-length": str(len(body))}
    given = {name.decode() for name, _ in headers}
    headers += [
        (name.encode(), value.encode()) for name, value in ours.items() if name not in given
    ]
    return Reply(status, headers, body)
