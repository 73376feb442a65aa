"""Handlers that take far more memory than their requests show. GUARD=ours protects them."""

import asyncio
import os
import time

from fastapi import FastAPI, Request, Response

from limits_middleware import Policy, protect

MIB = 2**20
app = FastAPI()
kept: list[bytes] = []
if os.environ.get("GUARD") == "ours":
    protect(app, Policy(max_memory="512 MiB"))


@app.post("/sync")
def in_a_thread(size: int) -> int:
    report = b"x" * size
    time.sleep(0.3)
    return len(report)


@app.post("/async")
async def in_an_async_handler(size: int) -> int:
    report = b"x" * size
    await asyncio.sleep(0.3)
    return len(report)


@app.post("/late")
async def after_a_wait(size: int) -> int:
    await asyncio.sleep(0.3)
    return await in_an_async_handler(size)


@app.post("/predict")
async def predict() -> None:
    if not kept:
        kept.append(b"x" * (300 * MIB))  # The first request loads a model.
    await asyncio.sleep(1)


@app.post("/wait")
async def take_nothing(seconds: float) -> None:
    await asyncio.sleep(seconds)


@app.post("/export")
async def export() -> Response:
    return Response(b"x" * (30 * MIB))


@app.post("/enqueue")
async def enqueue(request: Request) -> None:
    kept.append(await request.body())


@app.get("/health")
async def health() -> str:
    return "ok"
