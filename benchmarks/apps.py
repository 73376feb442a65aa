"""One service behind each guard, set up as well as the guard's documentation allows.

GUARD is none, fastapi, litestar or ours. Each has the same per-field limits in its schema,
and no validation error echoes its input. SETTINGS has more of our settings, as JSON.
"""

import asyncio
import json
import os
from typing import Annotated, Any

from starlette.types import ASGIApp

from limits_middleware import (
    LimitsMiddleware,
    Policy,
    RoutePolicy,
    Rule,
    aread_batches,
    limits,
)

MAX_BODY = int(limits.MAX_COMPILE_BODY_BYTES)
CONTENT, MEDIA, ITEMS = map(
    int, (limits.MAX_FRAGMENT_BYTES, limits.MAX_MEDIA_BYTES, limits.MAX_FRAGMENTS)
)
COMPILE = RoutePolicy(
    "POST /compile",
    max_body=MAX_BODY,
    max_values=1_000_000,
    fields={
        "fragments": Rule(max_items=ITEMS),
        "fragments[*].content": Rule(max_bytes=CONTENT),
        "fragments[*].metadata": Rule(max_json_bytes=limits.MAX_METADATA_BYTES),
        "fragments[*].media": Rule(max_bytes=MEDIA, max_total_bytes=limits.MAX_TOTAL_MEDIA_BYTES),
    },
)
OTHERS = [
    RoutePolicy("POST /upload", format="form", max_body="1 GiB"),
    RoutePolicy("POST /compressed", format="json"),
    RoutePolicy("POST /lines", format="jsonl", oversized_lines="skip", max_body="1 GiB"),
]


def on_fastapi(**options: Any) -> ASGIApp:
    from fastapi import FastAPI, Request, UploadFile, WebSocket
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse
    from pydantic import BaseModel, Field

    class Fragment(BaseModel):
        content: str = Field(default="", max_length=CONTENT)
        media: str = Field(default="", max_length=MEDIA)
        metadata: Any = None

    class Compile(BaseModel):
        fragments: list[Fragment] = Field(default=[], max_length=ITEMS, fail_fast=True)

    app = FastAPI(**options)

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": error.errors()[0]["msg"]}, 422)

    @app.post("/compile")
    async def compile_context(body: Compile) -> int:
        return len(body.fragments)

    @app.post("/upload")
    async def upload(file: UploadFile) -> int | None:
        return file.size

    @app.post("/lines")
    async def lines(request: Request) -> int:
        return sum([len(batch.events) async for batch in aread_batches(request.stream())])

    @app.websocket("/ws")
    async def talk(socket: WebSocket) -> None:
        await socket.accept()
        items = len(await socket.receive_json())
        await asyncio.sleep(3)
        await socket.send_text(str(items))
        await socket.close()

    @app.get("/health")
    async def health() -> str:
        return "ok"

    return app


def on_litestar() -> Any:
    from litestar import Litestar, get, post
    from msgspec import Meta, Struct

    class Fragment(Struct):
        content: Annotated[str, Meta(max_length=CONTENT)] = ""
        media: Annotated[str, Meta(max_length=MEDIA)] = ""
        metadata: Any = None

    class Compile(Struct):
        fragments: Annotated[list[Fragment], Meta(max_length=ITEMS)] = []

    @post("/compile", status_code=200)
    async def compile_context(data: Compile) -> int:
        return len(data.fragments)

    @get("/health")
    async def health() -> str:
        return "ok"

    return Litestar([compile_context, health], request_max_body_size=MAX_BODY)


def build() -> ASGIApp:
    guard = os.environ["GUARD"]
    if guard == "ours":
        settings = json.loads(os.environ.get("SETTINGS", "{}"))
        return LimitsMiddleware(on_fastapi(), Policy([COMPILE, *OTHERS], **settings))
    if guard == "litestar":
        return on_litestar()  # type: ignore[no-any-return]
    return on_fastapi(max_body_size=MAX_BODY) if guard == "fastapi" else on_fastapi()
