"""For ``record=``: a layer around the app, which copies some of the requests that it accepts."""

import re
from collections.abc import Awaitable
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING

from anyio import to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.frameworks.routes import served_by
from limits_middleware.learn.measuring import Sample
from limits_middleware.learn.recorder import Recorder
from limits_middleware.policy.matching import Match, Router
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.scan.headers import BodyHeaders, parse_length

if TYPE_CHECKING:
    from limits_middleware.asgi.gate import Gate
    from limits_middleware.asgi.ticket import Ticket

_WORD = re.compile(r"[A-Za-z_.-]{1,32}|v\d{1,2}[a-z]{0,8}\d?")
_MOST_SEGMENTS = 12


async def save_sizes(app: ASGIApp) -> None:
    if isinstance(app, Recording):
        await to_thread.run_sync(app.recorder.close)


class Recording:
    def __init__(self, app: ASGIApp, gate: "Gate", folder: Path) -> None:
        self.app, self._gate = app, gate
        try:
            self.recorder = Recorder(
                folder,
                gate.limits.RECORD_MEMORY,
                gate.limits.MAX_RECORDED_PATHS,
                lambda: self._templates,
                lambda: gate.observer.hook_failed("recording"),
            )
        except OSError as error:
            raise PolicyError(
                f"record: can't write to {folder}: {error.strerror or error}."
            ) from None

    @cached_property
    def _templates(self) -> dict[str, Match]:
        """The app's routes. They are read at the first request, when it has them all."""
        routes = [s for s in served_by(self.app) if not s.is_mount and s.methods != ("WS",)]
        names = [
            f"{method} {served.match.path}"
            for served in routes
            for method in served.methods or ("GET", "POST", "PUT", "PATCH", "DELETE")
            if method != "HEAD" or "GET" not in served.methods
        ]
        return {name: Match.parse(name) for name in names}

    @cached_property
    def _router(self) -> Router[str]:
        return Router([(match, name) for name, match in self._templates.items()], "")

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            ticket: Ticket = scope["limits"]
            method, path = scope["method"], self._gate.path_of(scope)
            route = self._router.literal.get((method, path)) or self._template(method, path, ticket)
            size = ticket.verdict.size if ticket.route.holds else _most_declared(scope)
            if route and self.recorder.wants(route, size):
                return _Copy(self.recorder, route, ticket, scope, receive, send).run(self.app)
        elif scope["type"] == "lifespan":
            return self.app(scope, receive, lambda message: self._send_last(send, message))
        return self.app(scope, receive, send)

    async def _send_last(self, send: Send, message: Message) -> None:
        if message["type"].startswith("lifespan.shutdown"):
            await save_sizes(self)
        await send(message)

    def _template(self, method: str, path: str, ticket: "Ticket") -> str:
        """The app's own, else the policy's, else the path with what looks like an id taken out."""
        if template := self._router.find(method, path):
            return template
        if method not in ("GET", "POST", "PUT", "PATCH", "DELETE", "QUERY"):
            return ""
        for match in ticket.route.matches:
            if match.fits(path) and ":path}" not in match.path:
                return f"{method} {match.path}"
        segments = [*filter(None, path.split("/", _MOST_SEGMENTS))]
        words = (s if _WORD.fullmatch(s) else f"{{p{n}}}" for n, s in enumerate(segments, 1))
        return f"{method} /{'/'.join(words)}" if len(segments) < _MOST_SEGMENTS else ""


def _most_declared(scope: Scope) -> int:
    for name, value in scope["headers"]:
        if name == b"content-length":
            return parse_length(value)
    return 0 if scope["method"] == "GET" else UNLIMITED


class _Copy:
    """It keeps the chunks that the app reads, until the app's status shows whether they count."""

    def __init__(
        self,
        recorder: Recorder,
        route: str,
        ticket: "Ticket",
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._recorder, self._route, self._ticket = recorder, route, ticket
        self._scope, self._receive, self._send = scope, receive, send
        self._chunks: list[bytes] | None = []
        self._size = self._kept = 0
        self._ended = self._accepted = self._done = False

    async def run(self, app: ASGIApp) -> None:
        try:
            await app(self._scope, self._receive_copied, self._send_watched)
            self._submit()
        finally:
            self._let_go()

    async def _receive_copied(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not self._ended:
            chunk, self._ended = message.get("body", b""), not message.get("more_body")
            self._size += len(chunk)
            if self._chunks is None or not self._recorder.reserve(len(chunk)):
                self._let_go()
            elif self._chunks and len(self._chunks[-1]) + len(chunk) < 4096:
                # Each chunk is an object, which for a trickle would take more than its bytes.
                self._chunks[-1] += chunk
                self._kept += len(chunk)
            else:
                self._chunks.append(bytes(chunk))
                self._kept += len(chunk)
        return message

    async def _send_watched(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._accepted = 200 <= message["status"] < 300
            if not self._accepted:
                self._let_go()
            elif self._ended:  # the response may stream for long
                self._submit()
        await self._send(message)

    def _submit(self) -> None:
        scope, headers = self._scope, BodyHeaders.read(self._scope["headers"])
        # The verdict has the inflated size, once there is a body to have one.
        size = max(self._size, self._ticket.verdict.size) if self._size else 0
        size = size if self._ended else max(size, headers.length)
        if self._accepted and not self._done and self._recorder.wants(self._route, size):
            if not self._ended:
                self._let_go()
            digest = blake2b(repr(self._ticket.lease.client).encode(), digest_size=2)
            client, query = int.from_bytes(digest.digest()), scope.get("query_string", b"")
            brief = BodyHeaders(types=tuple(value[:300] for value in headers.types[:1]))
            self._recorder.submit(
                Sample(self._route, client, brief, query, size, self._chunks, self._ticket.route)
            )
            self._kept = 0
        self._done = True
        self._let_go()

    def _let_go(self) -> None:
        if self._kept:
            self._recorder.reserve(-self._kept)
        self._chunks, self._kept = None, 0
