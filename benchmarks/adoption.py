"""What protect(app) alone makes of bodies that fail validation, and what recording costs."""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from types import GenericAlias
from typing import Any

import httpx
from starlette.types import ASGIApp, Receive, Scope, Send

from benchmarks.apps import on_fastapi
from benchmarks.report import mib, table
from benchmarks.servers import asgi, running
from benchmarks.throughput import ROUNDS, rate
from limits_middleware import LimitsMiddleware, Policy, protect


def _bodies(times: int) -> dict[str, tuple[str, Any]]:
    wrong = [""] * 8000 * times
    return {
        f"A key of {40 * times} KB over {len(wrong):,} wrong values": (
            "/map",
            {"k" * 40_000 * times: wrong},
        ),
        f"A key of 1 KB over {len(wrong):,} wrong values": ("/map", {"k" * 1000: wrong}),
        f"{90_000 * times:,} wrong values": ("/list", ["x"] * 90_000 * times),
        f"{99_900 * times:,} models of ten defaults": ("/models", [{}] * 99_900 * times),
    }


BODIES = {
    **_bodies(1),
    **_bodies(10),
    "A key of 1 KiB over 99,990 wrong values": ("/map", {"k" * 1024: [""] * 99_990}),
    "A key of 330 bytes over 99,990 wrong values": ("/map", {"k" * 330: [""] * 99_990}),
    "99,990 models that lack ten required fields": ("/required", [{}] * 99_990),
    "9,090 of those": ("/required", [{}] * 9090),
}


def build() -> ASGIApp:
    from fastapi import FastAPI
    from pydantic import create_model

    app = protect(FastAPI())
    kinds: dict[str, Any] = {"/map": dict[str, list[int]], "/list": list[int]}
    for path, default in (("/models", 0), ("/required", ...)):
        fields: dict[str, Any] = {f"field_{number}": (int, default) for number in range(10)}
        kinds[path] = GenericAlias(list, create_model(path[1:], **fields))
    for path, kind in kinds.items():

        async def take(body: Any) -> int:
            return len(body)

        take.__annotations__["body"] = kind
        app.post(path)(take)
    return app


def build_recording() -> ASGIApp:
    """One app in one process, which records if the query says so."""
    app, policy = on_fastapi(), Policy(mode="report")
    plain, recording = (
        LimitsMiddleware(app, policy, record=f) for f in (None, os.environ["SIZES"])
    )

    async def switching(scope: Scope, receive: Receive, send: Send) -> None:
        await (recording if scope.get("query_string") == b"on" else plain)(scope, receive, send)

    return switching


def _validate(path: str, body: Any) -> list[object]:
    with (
        running(asgi("uvicorn", "benchmarks.adoption:build", "--factory")) as server,
        httpx.Client(base_url=server.url, timeout=60) as client,
        ThreadPoolExecutor(1) as pool,
    ):
        content, before, stall = json.dumps(body), server.memory("VmRSS"), 0.0
        sent = pool.submit(
            client.post, path, content=content, headers={"content-type": "application/json"}
        )
        while not sent.done():
            start = time.perf_counter()
            client.get("/health")
            stall = max(stall, time.perf_counter() - start)
        answer, growth = sent.result(), server.memory("VmHWM") - before
    return [answer.status_code, mib(growth), f"{stall * 1000:,.0f}", f"{len(answer.content):,}"]


def main() -> None:
    header = ["Body", "Status", "RSS growth, MiB", "Longest stall, ms", "Reply, bytes"]
    table(
        "Behind protect(app) alone",
        header,
        [[name, *_validate(*sent)] for name, sent in BODIES.items()],
    )
    command = asgi("uvicorn", "benchmarks.adoption:build_recording", "--factory")
    with tempfile.TemporaryDirectory() as folder, running(command, {"SIZES": folder}) as server:
        for _ in range(ROUNDS // 2):  # it looks at every request until its first CPU time is spent
            rate(server.port, b"on")
        rounds = [[rate(server.port, guard) for guard in (b"no", b"on")] for _ in range(ROUNDS)]
    kept = median(recording / plain for plain, recording in rounds)
    table("Recording, FastAPI on uvicorn, 2 KiB bodies", ["Throughput kept"], [[f"{kept:.1%}"]])
