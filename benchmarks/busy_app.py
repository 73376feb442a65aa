"""A service for the benchmark of fairness. GUARD and SETTINGS are as in apps.py."""

import asyncio
import json
import os
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, Rule

ROUTES = [RoutePolicy("POST /costly", fields={"$": Rule(cost="205 MiB")})]


def build() -> ASGIApp:
    options: dict[str, Any] = (
        {"max_body_size": 10 * 2**20} if os.environ["GUARD"] == "fastapi" else {}
    )
    app = FastAPI(**options)
    used = Counter[str]()

    @app.post("/parse")
    @app.post("/costly")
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

    @app.get("/health")
    async def health() -> str:
        return "ok"

    settings = json.loads(os.environ.get("SETTINGS", "{}"))
    return (
        LimitsMiddleware(app, Policy(ROUTES, **settings)) if os.environ["GUARD"] == "ours" else app
    )
