"""The whole middleware in process, with timers and budget on, against orjson and Starlette.

Contenders take turns within one run, since orjson's own time swings with the heap.
Each figure is a ratio of the best rounds. Each engine runs in a process of its own.
"""

import asyncio
import base64
import json
import os
import random
import subprocess
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from time import perf_counter
from typing import Any
from unittest.mock import patch

import orjson
from prometheus_client import CollectorRegistry
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmarks.report import MIB, show, table
from limits_middleware import ENGINE, LimitsMiddleware, Policy, RoutePolicy, Rule
from limits_middleware.asgi.body import Body

CHUNK = 64 * 1024
FIELDS = {
    "query": Rule(max_chars=4096),
    "fragments": Rule(max_items=20_000),
    "fragments[*].content": Rule(max_bytes="64 MiB"),
    "fragments[*].metadata": Rule(max_json_bytes="64 MiB"),
    "fragments[*].media.bytes_b64": Rule(max_bytes="4 MiB", max_total_bytes="64 MiB"),
}
HEADERS = [(b"host", b"localhost"), (b"accept", b"*/*"), (b"user-agent", b"benchmark")]
Work = Callable[[], Awaitable[object]]


async def reader(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["method"] != "GET":
        while (await receive())["more_body"]:
            pass
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


def guarded(routes: int = 5, *, metrics: bool = False, **of_route: Any) -> ASGIApp:
    others = [f"POST /other/{n}" + "/{id}" * (n % 2) for n in range(routes - 2)]
    matches = [*others, "GET,POST /compile", "POST /compile/{id}"]
    settings: dict[str, Any] = {"max_body": "80 MiB", "spool_after": "1 GiB", "budget": "2 GiB"}
    rules = of_route if "tools" in of_route else {"fields": FIELDS, **of_route}
    policy = Policy([RoutePolicy(match, **rules) for match in matches], **settings)
    return LimitsMiddleware(reader, policy, metrics=metrics and CollectorRegistry())


def request(app: ASGIApp, body: bytes, path: str = "/compile", times: int = 1) -> Work:
    messages = [
        {"type": "http.request", "body": body[at : at + CHUNK], "more_body": at + CHUNK < len(body)}
        for at in range(0, len(body) or 1, CHUNK)
    ]
    described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    scope: Scope = {
        "type": "http",
        "method": "POST" if body else "GET",
        "path": path,
        "root_path": "",
    }
    scope = {**scope} | {"query_string": b"limit=10&q=cats", "client": ("127.0.0.1", 1)}
    scope["headers"] = HEADERS + described * bool(body)
    pending = iter(messages)

    async def receive() -> Message:
        return next(pending)

    async def send(message: Message) -> None:
        assert message.get("status", 200) == 200

    async def work() -> None:
        nonlocal pending
        for _ in range(times):
            pending = iter(messages)
            await app({**scope}, receive, send)

    return work


async def race(*contenders: Work, seconds: float = 1.5) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    end = perf_counter() + seconds
    while perf_counter() < end or len(times[0]) < 7:
        for work, taken in zip(contenders, times, strict=True):
            await asyncio.sleep(0.001)  # A server's loop, too, turns between requests.
            start = perf_counter()
            await work()
            taken.append(perf_counter() - start)
    return [min(taken) for taken in times]


def compile_body(fragments: list[Any], *, ascii_only: bool = False) -> bytes:
    document = {"query": "what changed?", "token_budget": 400, "fragments": fragments}
    return json.dumps(document, ensure_ascii=ascii_only, separators=(",", ":")).encode()


def bodies() -> dict[str, bytes]:
    rng = random.Random(0)
    images = [base64.b64encode(rng.randbytes(3 * MIB)).decode() for _ in range(8)]
    cjk = "".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(2 * MIB // 3))
    escapes = "".join(rng.choices('\n\t"\\é漢', k=2 * MIB * 3 // 10))
    words = 'the of a brown fox jumps over lazy dog, and then said "no" at café naïve it’s done.\n'
    texts = [" ".join(rng.choices(words.split(" "), k=300))[:1000] for _ in range(1024)]
    return {
        "1,024 fragments of plain ASCII": prose(1024),
        "1,024 fragments of prose with quotes, newlines and accents": compile_body(
            [{"content": text, "priority": n} for n, text in enumerate(texts)]
        ),
        "32 MiB of base64": compile_body(
            [{"media": {"mime": "image/png", "bytes_b64": image}} for image in images]
        ),
        "2 MiB of raw CJK": compile_body([{"content": cjk}]),
        "2 MiB of `\\uXXXX` text": compile_body(
            [{"content": cjk[: len(cjk) // 2]}], ascii_only=True
        ),
        "2 MiB of mixed escapes": compile_body([{"content": escapes}], ascii_only=True),
        "2 MiB of floats": compile_body(
            [{"metadata": [rng.random() for _ in range(2 * MIB // 19)]}]
        ),
        "2 MiB of tiny strings": compile_body(
            [{"metadata": [f"{rng.randrange(1000):03}" for _ in range(2 * MIB // 6)]}]
        ),
    }


def prose(fragments: int, size: int = 1024) -> bytes:
    text = "the quick brown fox jumps over the lazy dog. " * 30
    return compile_body(
        [{"content": text[n % 40 :][:size], "priority": n} for n in range(fragments)]
    )


Row = tuple[str, str, float, float]
"""The work, the baseline, our seconds and the baseline's."""


async def large_bodies() -> AsyncIterator[Row]:
    app = guarded()
    for name, body in bodies().items():

        async def parse(body: bytes = body) -> None:
            orjson.loads(body)

        ours, theirs = await race(request(app, body), parse)
        yield name, "`orjson.loads`", ours, theirs
    lines = [prose(1, 120).replace(b"400", b"%d" % number) for number in range(10_000)]

    async def parse_each() -> None:
        for line in lines:
            orjson.loads(line)

    ours, theirs = await race(request(guarded(format="jsonl"), b"\n".join(lines)), parse_each)
    yield "10,000 JSON Lines of 200 bytes", "`orjson.loads` on each", ours, theirs
    large, less = await race(request(app, prose(10_240)), request(app, prose(1024), times=10))
    yield "time for each MiB, of 10 MiB", "1 MiB", large / 10, less / 10


async def _stays_in(app: ASGIApp) -> None:
    async def receive() -> Message:
        return {"type": "http.request", "more_body": False}

    async def send(message: Message) -> None:
        await asyncio.Event().wait()

    await app({"type": "http", "method": "POST", "path": "/compile", "headers": []}, receive, send)


async def small_requests() -> AsyncIterator[Row]:
    small = prose(2, 93)
    limiter = RequestBodyLimitMiddleware(reader, 80 * MIB)
    call = (
        b'{"jsonrpc":"2.0","id":7,"method":"tools/call","params":{"name":"compile","arguments":%b}}'
    )
    query = {"limit": Rule(clamp_max=100), "q": Rule(max_chars=200)}
    assert len(small) == 300
    for name, app, body in (
        ("time added to a 300 B request", guarded(), small),
        ("the same with metrics", guarded(metrics=True), small),
        ("the same in report mode", guarded(mode="report"), small),
        ("the same with two query rules", guarded(query=query), small),
        ("the same as an MCP call", guarded(tools={"compile": FIELDS}), call % small),
        ("time added to a GET", guarded(), b""),
    ):
        # A round is long enough to include the work that the metrics put off.
        bare, ours, theirs = await race(
            *(request(a, body, times=1024) for a in (reader, app, limiter))
        )
        yield name, "Starlette's limiter", (ours - bare) / 1024, (theirs - bare) / 1024
    for name, app in (
        ("a 300 B request, with the glance turned off", guarded()),
        ("the same with two query rules", guarded(query=query)),
    ):
        with patch.object(Body, "may_glance", lambda _: False):
            bare, ours, theirs = await race(
                *(request(a, small, times=1024) for a in (reader, app, limiter))
            )
        yield name, "Starlette's limiter", (ours - bare) / 1024, (theirs - bare) / 1024
    waiting = asyncio.ensure_future(_stays_in(app := guarded()))
    bare, ours, theirs = await race(
        *(request(a, small, times=1024) for a in (reader, app, limiter))
    )
    waiting.cancel()
    name = "time added to a 300 B request, while another is on its route"
    yield name, "Starlette's limiter", (ours - bare) / 1024, (theirs - bare) / 1024
    many, few = await race(*(request(guarded(n), small, "/compile/7", 200) for n in (500, 5)))
    yield "time for a request, among 500 routes", "5 routes", many / 200, few / 200


async def measure() -> list[Row]:
    return [row for rows in (large_bodies(), small_requests()) async for row in rows]


def main() -> None:
    columns = []
    for engine in ("c", "python"):
        env = os.environ | {"LIMITS_ENGINE": engine}
        columns.append(
            json.loads(subprocess.check_output([sys.executable, "-m", __name__], env=env))
        )
    rows = [
        [
            *in_c[:2],
            f"{in_c[3] * 1e6:,.1f}",
            *(f"{ours / theirs:.2f}×" for *_, ours, theirs in (in_c, in_python)),
        ]
        for in_c, in_python in zip(*columns, strict=True)
    ]
    header = ["Work", "Against", "Its time, µs", "C scanner", "Python scanner"]
    show("All of the work", header, rows)
    main_rows = [row for row in rows if not row[0].startswith(("the same", "2 MiB of"))]
    table("Speed in process", header, main_rows)


if __name__ == "__main__":
    assert os.environ["LIMITS_ENGINE"] == ENGINE
    print(json.dumps(asyncio.run(measure())))
