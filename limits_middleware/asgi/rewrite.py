"""Headers that say what was changed: to the app, and to the client."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import Message, Send

from limits_middleware.scan.headers import CHARSET, RawHeaders
from limits_middleware.scan.inspector import Inspector
from limits_middleware.scan.plan import Findings

_MAX_NOTICE = 512
_DESCRIBE_OLD_BODY = (
    *(b"content-length", b"transfer-encoding", b"content-encoding"),
    *(b"content-md5", b"digest", b"content-digest", b"repr-digest"),
)
_CARRY_HEADERS = ("http.response.start", "websocket.accept")


def matching_headers(
    headers: RawHeaders, inspector: Inspector, size: int
) -> list[tuple[bytes, bytes]]:
    """The request's headers, for a body that was rewritten and now has ``size`` bytes."""
    kept = [(name, value) for name, value in headers if name.lower() not in _DESCRIBE_OLD_BODY]
    if inspector.transcoded:
        kept = [
            (name, CHARSET.sub(rb"\1utf-8", value) if name.lower() == b"content-type" else value)
            for name, value in kept
        ]
    return [*kept, (b"content-length", b"%d" % size)]


def announcing(send: Send, findings: Findings) -> Send:
    """A ``send`` that tells the client of clamps and skipped lines."""
    notices = []
    if findings.clamped:
        clamps = (f"{quote(at, safe='/?~')}={to}" for at, to in findings.clamped.items())
        notices.append((b"limits-clamped", _bounded(clamps, len(findings.clamped))))
    if findings.skipped:
        lines = (str(skipped.line) for skipped in findings.skipped)
        notices.append((b"limits-skipped-lines", _bounded(lines, findings.skip_count)))
    if not notices:
        return send

    async def send_with_notices(message: Message) -> None:
        if message["type"] in _CARRY_HEADERS:
            message = {**message, "headers": [*message.get("headers", ()), *notices]}
        await send(message)

    return send_with_notices


def _bounded(items: Iterable[str], count: int) -> bytes:
    listed, size = [], 0
    for item in items:
        size += len(item) + 2
        if size > _MAX_NOTICE - 24:
            break
        listed.append(item)
    if count > len(listed):
        listed.append(f"+{count - len(listed)} more")
    return ", ".join(listed).encode("ascii")
