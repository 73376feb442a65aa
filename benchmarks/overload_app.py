"""A service for the overload benchmark. With GUARD=ours it has ``protect(app)``, and no setting."""

import os
import random
import time
from collections.abc import AsyncIterator
from functools import cache

import anyio
import httpx
from fastapi import FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse

from limits_middleware import protect

app = FastAPI()
if os.environ.get("GUARD") == "ours":
    protect(app)


@cache
def connections() -> anyio.Semaphore:
    return anyio.Semaphore(5)


@app.post("/cpu")  # This one and the next two can each serve about 100 a second.
async def compute() -> None:
    end = time.thread_time() + 0.01
    while time.thread_time() < end:
        pass


@app.post("/thread")
def block() -> None:
    time.sleep(0.4)


@app.post("/pool")
async def query() -> None:
    async with connections():
        await anyio.sleep(0.05)


@app.post("/upstream")
async def call_upstream(seconds: float) -> None:
    await anyio.sleep(seconds * random.uniform(0.9, 1.1))


@app.post("/stream")
async def stream() -> StreamingResponse:
    async def events() -> AsyncIterator[bytes]:
        for _ in range(15):
            yield b"data: news\n\n"
            await anyio.sleep(1)

    return StreamingResponse(events(), headers={"connection": "close"})


@app.websocket("/socket")
async def listen(socket: WebSocket) -> None:
    await socket.accept()
    await anyio.sleep(15)
    await socket.close()


@app.post("/pause")
async def pause() -> None:
    time.sleep(1.5)  # It stops the loop, as a garbage collector does.


@cache
def own_client() -> httpx.AsyncClient:
    return httpx.AsyncClient(timeout=120, limits=httpx.Limits(max_keepalive_connections=0))


@app.post("/recursive")
async def call_own_server(request: Request, again: bool = False) -> None:
    await query()
    if again:
        url = f"http://127.0.0.1:{request.scope['server'][1]}/recursive"
        (await own_client().post(url)).raise_for_status()


@app.post("/health")
async def health() -> str:
    return "ok"
