"""For ``record=``: a layer around the app, which copies some of the requests that it accepts."""

from collections.abc import Awaitable
from hashlib import blake2b
from pathlib import Path

from anyio import to_thread
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.apps.naming import guessed_name
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.learn.measuring import Sample
from limits_middleware.learn.recorder import Recorder
from limits_middleware.learn.tree import RECURRENCE
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.scan.headers import BodyHeaders, parse_length

_MOST_STRANGERS = 10_000


async def save_sizes(app: ASGIApp) -> None:
    if isinstance(app, Recording):
        await to_thread.run_sync(app.recorder.close)


class Recording:
    def __init__(self, app: ASGIApp, gate: Gate, folder: Path) -> None:
        self.app = app
        self._gate = gate
        self.folder = folder
        self._times_seen: dict[str, int] = {}
        try:
            self.recorder = Recorder(
                folder,
                gate.limits.RECORD_MEMORY,
                gate.limits.MAX_RECORDED_PATHS,
                lambda: [name for name in gate.view.names.known if not name.startswith("WS ")],
                lambda: gate.observer.hook_failed("recording"),
                lambda line: gate.observer.log.write(("recording",), line),
            )
        except OSError as error:
            raise PolicyError(
                f"record: can't write to {folder}: {error.strerror or error}."
            ) from None

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            ticket: Ticket = scope["limits"]
            route = self._gate.view.name_of(scope) or self._recurring(scope, ticket)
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

    def _recurring(self, scope: Scope, ticket: Ticket) -> str:
        """A route that the app doesn't show is like a key: it counts once it has recurred."""
        name = guessed_name(scope["method"], self._gate.view.path_of(scope), ticket.route.matches)
        times = self._times_seen[name] = self._times_seen.pop(name, 0) + 1
        if len(self._times_seen) > _MOST_STRANGERS:
            del self._times_seen[next(iter(self._times_seen))]
        return name if times >= RECURRENCE else ""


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
        ticket: Ticket,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        self._recorder = recorder
        self._route = route
        self._ticket = ticket
        self._scope = scope
        self._receive = receive
        self._send = send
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
            chunk = message.get("body", b"")
            self._ended = not message.get("more_body")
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
        scope = self._scope
        headers = BodyHeaders.read(self._scope["headers"])
        # The verdict has the inflated size, once there is a body to have one.
        size = max(self._size, self._ticket.verdict.size) if self._size else 0
        size = size if self._ended else max(size, headers.length)
        if self._accepted and not self._done and self._recorder.wants(self._route, size):
            if not self._ended:
                self._let_go()
            digest = blake2b(repr(self._ticket.lease.client).encode(), digest_size=2)
            client = int.from_bytes(digest.digest())
            query = scope.get("query_string", b"")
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
        self._chunks = None
        self._kept = 0
