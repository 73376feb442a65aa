"""Handlers that take far more memory than their requests show. GUARD=ours protects them."""

import asyncio
import io
import os
import time
import zlib
from typing import Annotated

from fastapi import FastAPI, File
from PIL import Image

from limits_middleware import Policy, protect

MIB = 2**20
app, cache = FastAPI(), list[bytes]()
if os.environ.get("GUARD") == "ours":
    protect(app, Policy(max_memory=os.environ.get("MAX_MEMORY") or ...))


@app.post("/thread")
def in_a_thread() -> int:
    report = b"x" * (60 * MIB)
    time.sleep(0.4)
    return len(report)


@app.post("/late")
async def late_in_an_async_handler() -> int:
    await asyncio.sleep(0.3)
    report = b"x" * (60 * MIB)
    await asyncio.sleep(0.3)
    return len(report)


@app.post("/unzip")
def unzip(file: Annotated[bytes, File()]) -> int:
    content = zlib.decompress(file, bufsize=60 * MIB)
    time.sleep(0.4)
    return len(content)


@app.post("/decode")
def decode(file: Annotated[bytes, File()]) -> int:
    with Image.open(io.BytesIO(file)) as image:
        image.load()
        time.sleep(0.2)
        return image.width


@app.post("/cache")
async def fill_the_cache() -> None:
    cache.append(b"x" * (600 * MIB))


@app.get("/health")
async def health() -> str:
    return "ok"
