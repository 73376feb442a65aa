"""More routes for overload_app.py: those that wait for something other than its database."""

import asyncio
import random
import time
from collections.abc import AsyncIterator
from functools import cache

import anyio
from fastapi import APIRouter
from fastapi.responses import StreamingResponse

router = APIRouter()
_decoding: set[object] = set()
_jobs: set[asyncio.Task[None]] = set()


def compute(seconds: float) -> None:
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


@cache
def _slots(size: int) -> anyio.Semaphore:
    return anyio.Semaphore(size)


@router.post("/trivial/{number}")
async def do_nothing(number: int) -> None:
    pass


@router.post("/upstream")
async def call_upstream(seconds: float) -> None:
    await anyio.sleep(seconds * random.uniform(0.9, 1.1))


@router.post("/pool")
async def use_a_pool(size: int, seconds: float) -> None:
    async with _slots(size):
        await anyio.sleep(seconds)


@router.post("/batching")
async def decode() -> None:
    """Each step serves all who are inside. It can serve 100 requests a second."""
    _decoding.add(request := object())
    for _ in range(10):
        await anyio.sleep(0.03 + 0.001 * len(_decoding))
    _decoding.remove(request)


@router.post("/stream")
async def stream() -> StreamingResponse:
    """It waits for a slot only after its headers have gone. It can serve 100 a second."""

    async def events() -> AsyncIterator[bytes]:
        yield b": waiting\n\n"
        async with _slots(20):
            await anyio.sleep(0.2)
        yield b"data: done\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@router.post("/pause")
async def pause() -> None:
    time.sleep(0.7)  # It stops the loop, as a garbage collector does.


@router.post("/background")
async def start_computing() -> None:
    async def job() -> None:
        while True:
            compute(0.02)
            await asyncio.sleep(0)

    _jobs.add(asyncio.create_task(job()))
