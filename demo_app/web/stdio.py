"""MCP over standard input and output, for desktop clients.

Each line goes through the middleware as the body of a ``POST /mcp``, a piece at a time. So it meets
the same limits, no line is read whole before it has passed, and a refusal finds the call's id.
"""

import json
import re
import sys
from typing import Any

import anyio
import anyio.to_thread
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from demo_app.service import Memory
from demo_app.web.calls import Calls, parse
from demo_app.web.mcp import mcp_server
from limits_middleware import LimitsMiddleware

_PIECE_BYTES = 2**16
_NOTIFICATION = re.compile(rb'[^{]{0,9}\{[^{]{0,99}?"method"\s*:\s*"notifications/')


async def serve_stdio(memory: Memory) -> None:
    """Until the input ends. Tool calls run one at a time, so a client can't pile them up."""
    to_pieces, pieces = anyio.create_memory_object_stream[bytes]()
    to_server, for_server = anyio.create_memory_object_stream[SessionMessage | Exception]()
    to_client, for_client = anyio.create_memory_object_stream[SessionMessage]()
    session = _Session(to_server)
    server = mcp_server(Calls(memory), lambda context: session.scope, {"brief": True})
    guard = LimitsMiddleware(session.admitted, memory.policy)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(_read_pieces, to_pieces)
        tasks.start_soon(session.write_all, for_client)
        tasks.start_soon(server.run, for_server, to_client, server.create_initialization_options())
        async with to_server:
            async for first in pieces:
                if not (first.isspace() and first.endswith(b"\n")):
                    await _Line(first, pieces).pass_through(guard)


async def _read_pieces(pieces: ObjectSendStream[bytes]) -> None:
    async with pieces:
        read = sys.stdin.buffer.readline
        while piece := await anyio.to_thread.run_sync(read, _PIECE_BYTES, abandon_on_cancel=True):
            await pieces.send(piece)


def _write(message: object) -> None:
    sys.stdout.write(json.dumps(message, separators=(",", ":")) + "\n")
    sys.stdout.flush()


class _Line:
    """One line, as an ASGI request."""

    def __init__(self, first: bytes, pieces: ObjectReceiveStream[bytes]) -> None:
        self._unread = [first]
        self._pieces = pieces
        self._ended = False
        self._refusal = b""
        self._is_a_notification = _NOTIFICATION.match(first) is not None

    async def pass_through(self, guard: LimitsMiddleware) -> None:
        scope = {
            "type": "http",
            "method": "POST",
            "path": "/mcp",
            "headers": [],
            "query_string": b"",
        }
        await guard(scope, self._receive, self._send)
        while not self._ended:
            await self._receive()
        # For all but a notification, an answer without an id is better than none.
        if self._refusal and not self._is_a_notification:
            _write(json.loads(self._refusal))

    async def _receive(self) -> Message:
        if self._ended:
            await anyio.sleep_forever()
        piece = self._unread.pop() if self._unread else await anext(self._pieces, b"\n")
        self._ended = piece.endswith(b"\n")
        return {"type": "http.request", "body": piece, "more_body": not self._ended}

    async def _send(self, message: Message) -> None:
        self._refusal += message.get("body", b"")


class _Session:
    """The app behind the middleware: it hands a message to the SDK, and waits for its answer."""

    def __init__(self, to_server: ObjectSendStream[SessionMessage | Exception]) -> None:
        self.scope: Scope = {}
        self._to_server = to_server
        self._answered: dict[Any, anyio.Event] = {}

    async def admitted(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope, given = scope, parse(await Request(scope, receive).body())
        try:
            message = types.jsonrpc_message_adapter.validate_python(given, by_name=False)
            if isinstance(message, types.JSONRPCNotification) and "id" in given:
                raise ValueError("an id is a string or an integer")
        except ValueError:
            error = {"code": types.INVALID_REQUEST, "message": "Send one JSON-RPC message a line."}
            known_id = given.get("id") if isinstance(given, dict) else None
            known_id = known_id if type(known_id) in (str, int) else None
            return _write({"jsonrpc": "2.0", "id": known_id, "error": error})
        # A subscription has no answer until it ends.
        waits = (
            isinstance(message, types.JSONRPCRequest) and message.method != "subscriptions/listen"
        )
        answered = self._answered.setdefault(given["id"], anyio.Event()) if waits else None
        await self._to_server.send(SessionMessage(message))
        if answered is not None:
            await answered.wait()

    async def write_all(self, messages: ObjectReceiveStream[SessionMessage]) -> None:
        async for outgoing in messages:
            written = outgoing.message.model_dump(by_alias=True, exclude_unset=True)
            _write(written)
            if "method" not in written and (answered := self._answered.pop(written["id"], None)):
                answered.set()
