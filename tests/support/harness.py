"""An in-process ASGI client that controls chunking, and a spy app."""

import asyncio
import json
import random
import sys
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy

COMMAND = [sys.executable, "-m", "limits_middleware.cli.main"]

STALL = object()
"""In place of a chunk: the client goes silent."""
LEAVE = object()
"""In place of a chunk: the client disconnects."""


@dataclass
class Answer:
    status: int | None = None
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    complete: bool = False
    receives: int = 0
    receives_before_answer: int | None = None

    @property
    def json(self):
        return json.loads(self.body)


class Spy:
    """Records what reaches it, and answers 200."""

    def __init__(self, gate=None):
        self.calls, self.gate = [], gate

    async def __call__(self, scope, receive, send):
        self.calls.append(call := {"scope": scope, "body": b""})
        more = True
        while more:
            message = await receive()
            if message["type"] == "http.disconnect":
                call["disconnected"] = True
                return
            call["body"] += message["body"]
            more = message.get("more_body")
        if self.gate:
            await self.gate.wait()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"ok"})

    @property
    def body(self):
        return self.calls[-1]["body"]

    @property
    def scope(self):
        return self.calls[-1]["scope"]

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.scope["headers"]}


async def call(app, body=b"", *, request="POST /x", headers=(), leave=None, **scope):
    """``body`` is bytes, sent whole with a length, or a list of chunks, sent without."""
    method, target = request.split(" ")
    path, _, query = target.partition("?")
    pairs = list(headers.items() if isinstance(headers, dict) else headers)
    if isinstance(body, bytes):
        pairs += [("content-length", str(len(body)))] if body else []
        body = [body]
    pending, answer = list(reversed(body or [b""])), Answer()

    async def receive():
        answer.receives += 1
        while pending and isinstance(pending[-1], float):
            await anyio.sleep(pending[-1])
            pending.pop()
        if not pending or pending[-1] is STALL:
            await (leave or anyio.Event()).wait()
        if not pending or pending[-1] in (LEAVE, STALL):
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": pending.pop(), "more_body": bool(pending)}

    async def send(message):
        assert not answer.complete
        if message["type"] == "http.response.start":
            assert answer.status is None
            answer.status, answer.receives_before_answer = message["status"], answer.receives
            answer.headers = {k.decode().lower(): v.decode() for k, v in message.get("headers", ())}
        elif message["type"] == "http.response.body":
            answer.body += message.get("body", b"")
            answer.complete = not message.get("more_body")

    base = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "scheme": "http",
        "method": method,
        "path": path,
        "raw_path": path.encode(),
        "root_path": "",
        "query_string": query.encode(),
        "server": ("127.0.0.1", 80),
        "client": ("127.0.0.1", 1),
        "headers": [(name.encode(), value.encode("latin-1")) for name, value in pairs],
    }
    await app(base | scope, receive, send)
    return answer


async def converse(app, messages, *, path="/x", query="", connect=False, **scope):
    """A WebSocket client that sends ``messages`` and leaves. Returns what the server sent."""
    inbox = [{"type": "websocket.connect"}] if connect else []
    inbox += [
        {"type": "websocket.receive", "text" if isinstance(m, str) else "bytes": m}
        for m in messages
    ]
    sent = []

    async def receive():
        return inbox.pop(0) if inbox else {"type": "websocket.disconnect", "code": 1000}

    async def send(message):
        sent.append(message)

    base = {"type": "websocket", "path": path, "query_string": query.encode(), "headers": []}
    await app(base | scope, receive, send)
    return sent


def route(match="/x", limits=None, **options):
    return Policy([RoutePolicy(match, **options)], limits=limits)


def send(policy, body=b"", **options):
    """One request through a new middleware. Returns the answer and the spy."""
    spy = Spy()
    answer = asyncio.run(call(LimitsMiddleware(spy, policy), body, **options))
    assert answer.status == 200 or not spy.calls
    return answer, spy


def split(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def split_at_random(data, rng):
    cuts = sorted(rng.randrange(len(data) + 1) for _ in range(rng.randrange(1, 6)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def verdict(policy, body, **options):
    """The refusal, or the bytes that the app got. It must be the same for every chunking."""

    async def outcome(chunks):
        spy = Spy()
        answer = await call(LimitsMiddleware(spy, policy), chunks, **options)
        return (spy.body, answer.headers) if spy.calls else (answer.json, None)

    async def outcomes():
        rng = random.Random(len(body))
        chunkings = [[body], split(body, 1 + len(body) // 2000)]
        chunkings += [split_at_random(body, rng) for _ in range(3)]
        return [await outcome(chunks) for chunks in chunkings]

    first, *others = asyncio.run(outcomes())
    assert others == [first] * len(others)
    return first[0]


def refused(policy, body, **options):
    """A refusal's status, rule and pointer."""
    problem = verdict(policy, body, **options)
    assert isinstance(problem, dict), "it was admitted"
    return problem["status"], problem["rule"], problem.get("pointer")


def passes(policy, body, **options):
    return verdict(policy, body, **options) == body


def dumps(value, **options):
    return json.dumps(value, **options).encode("utf-8", "surrogatepass")


async def with_anyio(receive):
    """A receive() that the app gives up after a millisecond."""
    with anyio.move_on_after(0.001):
        return await receive()


async def with_asyncio(receive):
    """This cancels the task itself, which anyio's shields don't stop."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(receive(), 0.001)
