"""The whole middleware in process, with timers and budget on, against orjson and Starlette.

Contenders take turns within one run, since orjson's own time swings with the heap.
Each figure is a ratio of medians. Each engine runs in a process of its own.
"""

import asyncio
import base64
import json
import os
import random
import subprocess
import sys
from collections.abc import Awaitable, Callable
from statistics import median
from time import perf_counter
from typing import Any

import orjson
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmarks.report import MIB, against, table
from limits_middleware import ENGINE, LimitsMiddleware, Policy, RoutePolicy, Rule

CHUNK = 64 * 1024
FIELDS = {
    "query": Rule(max_chars=4096),
    "fragments": Rule(max_items=20_000),
    "fragments[*].content": Rule(max_bytes="64 MiB"),
    "fragments[*].metadata": Rule(max_json_bytes="64 MiB"),
    "fragments[*].media.bytes_b64": Rule(max_bytes="4 MiB", max_total_bytes="64 MiB"),
}
HEADERS = [(b"host", b"localhost"), (b"accept", b"*/*"), (b"user-agent", b"benchmark")]
# The most that each ratio may be, for C and for Python.
TARGETS = {
    "1,024 fragments of 1 KiB": ("`orjson.loads`", 0.5, 10),
    "32 MiB of base64": ("`orjson.loads`", 0.3, 1.3),
    **dict.fromkeys(
        ("2 MiB of raw CJK", "2 MiB of escapes", "2 MiB of floats", "2 MiB of tiny strings"),
        ("`orjson.loads`", 0.85, 50),
    ),
    "time added to a 300 B request": ("Starlette's limiter", 2, 8),
    "time added to a GET": ("Starlette's limiter", 1, 1),
    "time per byte, 10 MiB of fragments": ("1 MiB", 1.25, 1.25),
    "time per request, 500 routes": ("5 routes", 1.25, 1.25),
}

Work = Callable[[], Awaitable[object]]


async def reader(scope: Scope, receive: Receive, send: Send) -> None:
    if scope["method"] != "GET":
        while (await receive())["more_body"]:
            pass
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await send({"type": "http.response.body", "body": b""})


def guarded(routes: int = 5) -> ASGIApp:
    others = [f"POST /other/{n}" + "/{id}" * (n % 2) for n in range(routes - 2)]
    matches = [*others, "GET,POST /compile", "POST /compile/{id}"]
    settings: dict[str, Any] = {"max_body": "80 MiB", "spool_after": "1 GiB", "budget": "2 GiB"}
    return LimitsMiddleware(
        reader, Policy([RoutePolicy(m, fields=FIELDS) for m in matches], **settings)
    )


def request(app: ASGIApp, body: bytes, path: str = "/compile", times: int = 1) -> Work:
    messages = [
        {"type": "http.request", "body": body[at : at + CHUNK], "more_body": at + CHUNK < len(body)}
        for at in range(0, len(body) or 1, CHUNK)
    ]
    described = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "root_path": ""}
    scope |= {"query_string": b"", "headers": HEADERS + described * bool(body)}  # type: ignore[dict-item]
    pending = iter(messages)

    async def receive() -> Message:
        return next(pending)

    async def send(message: Message) -> None:
        assert message.get("status", 200) == 200

    async def work() -> None:
        nonlocal pending
        for _ in range(times):
            pending = iter(messages)
            await app(scope.copy(), receive, send)

    return work


async def race(*contenders: Work, seconds: float = 1.5) -> list[float]:
    times: list[list[float]] = [[] for _ in contenders]
    end = perf_counter() + seconds
    while perf_counter() < end or len(times[0]) < 7:
        for work, taken in zip(contenders, times, strict=True):
            start = perf_counter()
            await work()
            taken.append(perf_counter() - start)
    return [median(taken) for taken in times]


def compile_body(fragments: list[Any], *, ascii_only: bool = False) -> bytes:
    document = {"query": "what changed?", "token_budget": 400, "fragments": fragments}
    return json.dumps(document, ensure_ascii=ascii_only, separators=(",", ":")).encode()


def bodies() -> list[bytes]:
    rng = random.Random(0)
    images = [base64.b64encode(rng.randbytes(3 * MIB)).decode() for _ in range(8)]
    cjk = "".join(chr(rng.randrange(0x4E00, 0x9FFF)) for _ in range(2 * MIB // 3))
    escapes = "".join(rng.choices('\n\t"\\é漢', k=2 * MIB * 3 // 10))
    return [
        prose(1024),
        compile_body([{"media": {"mime": "image/png", "bytes_b64": image}} for image in images]),
        compile_body([{"content": cjk}]),
        compile_body([{"content": escapes}], ascii_only=True),
        compile_body([{"metadata": [rng.random() for _ in range(2 * MIB // 19)]}]),
        compile_body([{"metadata": [f"{rng.randrange(1000):03}" for _ in range(2 * MIB // 6)]}]),
    ]


def prose(fragments: int, size: int = 1024) -> bytes:
    text = "the quick brown fox jumps over the lazy dog. " * 30
    return compile_body(
        [{"content": text[n % 40 :][:size], "priority": n} for n in range(fragments)]
    )


async def measure() -> list[tuple[float, float]]:
    """Our seconds and the baseline's, in the order of TARGETS."""
    app, results = guarded(), []
    for body in bodies():

        async def parse(body: bytes = body) -> None:
            orjson.loads(body)

        ours, theirs = await race(request(app, body), parse)
        results.append((ours, theirs))
    small, limiter = prose(2, 93), RequestBodyLimitMiddleware(reader, 80 * MIB)
    assert len(small) == 300
    for body in (small, b""):
        bare, ours, theirs = await race(
            *(request(a, body, times=200) for a in (reader, app, limiter))
        )
        results.append(((ours - bare) / 200, (theirs - bare) / 200))
    large, less = await race(request(app, prose(10_240)), request(app, prose(1024), times=10))
    many, few = await race(*(request(guarded(n), small, "/compile/7", 200) for n in (500, 5)))
    return [*results, (large / 10, less / 10), (many / 200, few / 200)]


def main() -> None:
    columns = []
    for engine in ("c", "python"):
        env = os.environ | {"LIMITS_ENGINE": engine}
        columns.append(
            json.loads(subprocess.check_output([sys.executable, "-m", __name__], env=env))
        )
    rows = []
    for (name, (baseline, *targets)), *results in zip(TARGETS.items(), *columns, strict=True):
        row = [name, f"{baseline}, {_time(results[0][1])}"]
        for (ours, theirs), target in zip(results, targets, strict=True):
            row += [against(f"{ours / theirs:.2f}×", ours / theirs <= target), f"{target}×"]
        rows.append(row)
    table("Speed in process", ["Work", "Against", "C", "Target", "Python", "Target"], rows)


def _time(seconds: float) -> str:
    return f"{seconds * 1e3:.2f} ms" if seconds > 1e-4 else f"{seconds * 1e6:.1f} µs"


if __name__ == "__main__":
    assert os.environ["LIMITS_ENGINE"] == ENGINE
    print(json.dumps(asyncio.run(measure())))
