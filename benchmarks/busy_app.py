"""A service for the benchmarks of fairness and overload. GUARD and SETTINGS are as in apps.py."""

import asyncio
import json
import os
import time
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, Rule

SEATS, SLOW, CPU = 40, 0.4, 0.01  # each handler can serve about 100 a second
ROUTES = [
    RoutePolicy("POST /work/{kind}", max_concurrent=SEATS, max_wait=0.25),
    RoutePolicy("POST /dear", fields={"$": Rule(cost="205 MiB")}),
]


def build() -> ASGIApp:
    options: dict[str, Any] = (
        {"max_body_size": 10 * 2**20} if os.environ["GUARD"] == "fastapi" else {}
    )
    app, downstream, used = FastAPI(**options), asyncio.Semaphore(SEATS), Counter[str]()

    @app.post("/parse")
    @app.post("/dear")
    async def parse(request: Request) -> int:
        return len(await request.json())

    @app.post("/stream")
    async def stream(request: Request, size: int = 9) -> StreamingResponse:
        async def tokens(prompt: object) -> AsyncIterator[bytes]:
            while prompt:
                yield b"x" * size
                await asyncio.sleep(0.5)

        return StreamingResponse(tokens(await request.json()))

    @app.websocket("/subscribe")
    async def subscribe(socket: WebSocket) -> None:
        await socket.accept()
        topics = await socket.receive_json()
        while topics:
            await socket.send_text("news")
            await asyncio.sleep(0.5)

    @app.post("/hold")
    async def hold(request: Request, milliseconds: int, who: str) -> None:
        await request.body()
        for _ in range(milliseconds // 100):
            await asyncio.sleep(0.1)
            used[who] += request.scope["limits"].cost

    @app.get("/used")
    async def use() -> dict[str, int]:
        return used

    @app.post("/work/cpu")
    async def compute() -> None:
        end = time.thread_time() + CPU
        while time.thread_time() < end:
            pass

    @app.post("/work/thread")
    def block() -> None:
        time.sleep(SLOW)

    @app.post("/work/await")
    async def call_out() -> None:
        async with downstream:
            await asyncio.sleep(SLOW)

    @app.get("/health")
    async def health() -> str:
        return "ok"

    settings = json.loads(os.environ.get("SETTINGS", "{}"))
    return (
        LimitsMiddleware(app, Policy(ROUTES, **settings)) if os.environ["GUARD"] == "ours" else app
    )
