"""Calling the app with a request that was changed, and telling it and the client of that."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.scan.decode.charsets import CHARSET
from limits_middleware.scan.headers import RawHeaders
from limits_middleware.scan.verdict import Verdict

# bytes
_MAX_NOTICE = 512
_ROOM_FOR_COUNT = 24
_DESCRIBE_OLD_BODY = (
    *(b"content-length", b"transfer-encoding", b"content-encoding"),
    *(b"content-md5", b"digest", b"content-digest", b"repr-digest"),
)
_CARRY_HEADERS = ("http.response.start", "websocket.accept")


async def call_app(
    app: ASGIApp,
    scope: Scope,
    receive: Receive,
    send: Send,
    verdict: Verdict,
    size: int | None = None,
) -> None:
    """``size`` is that of a body that was held."""
    changes: dict[str, object] = {}
    if verdict.query is not None:
        changes["query_string"] = verdict.query
    if size is not None and verdict.rewritten:
        changes["headers"] = _matching_headers(scope["headers"], verdict, size)
    changed = {**scope, **changes} if changes else scope
    try:
        await app(changed, receive, _announcing(send, verdict))
    finally:
        if changes:  # outer layers look for what the app adds, such as its route
            scope.update({key: changed[key] for key in changed.keys() - changes.keys()})


def _matching_headers(headers: RawHeaders, verdict: Verdict, size: int) -> RawHeaders:
    """The request's headers, for a body that was rewritten and now has ``size`` bytes."""
    kept = [(name, value) for name, value in headers if name.lower() not in _DESCRIBE_OLD_BODY]
    if verdict.sent_as.unit > 1:
        kept = [
            (name, CHARSET.sub(rb"\1utf-8", value) if name.lower() == b"content-type" else value)
            for name, value in kept
        ]
    return [*kept, (b"content-length", b"%d" % size)]


def _announcing(send: Send, verdict: Verdict) -> Send:
    """A ``send`` that tells the client of clamps and skipped lines."""
    notices = []
    if verdict.clamped:
        clamps = (f"{quote(at, safe='/?~')}={to}" for at, to in verdict.clamped.items())
        notices.append((b"limits-clamped", _bounded(clamps, len(verdict.clamped))))
    if verdict.skipped:
        lines = (str(skipped.line) for skipped in verdict.skipped)
        notices.append((b"limits-skipped-lines", _bounded(lines, verdict.skip_count)))
    if not notices:
        return send

    async def send_with_notices(message: Message) -> None:
        if message["type"] in _CARRY_HEADERS:
            message = {**message, "headers": [*message.get("headers", ()), *notices]}
        await send(message)

    return send_with_notices


def _bounded(items: Iterable[str], count: int) -> bytes:
    listed = []
    size = 0
    for item in items:
        size += len(item) + 2
        if size > _MAX_NOTICE - _ROOM_FOR_COUNT:
            break
        listed.append(item)
    if count > len(listed):
        listed.append(f"+{count - len(listed)} more")
    return ", ".join(listed).encode("ascii")
