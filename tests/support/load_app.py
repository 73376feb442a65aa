"""An app for the load tool to test. GUARD has a policy's settings as JSON, or is empty for none."""

import asyncio
import json
import os
from typing import Annotated

from fastapi import FastAPI, Form, HTTPException, Request, UploadFile, WebSocket
from fastapi.responses import Response
from pydantic import BaseModel

from limits_middleware import Policy, RoutePolicy, Rule, protect


class Tag(BaseModel):
    name: Annotated[str, Rule(max_bytes=20)]
    weight: int


class Note(BaseModel):
    title: str
    text: Annotated[str, Rule(max_bytes=1000)]
    tags: Annotated[list[Tag], Rule(max_items=5)] = []
    image: Annotated[str, Rule(max_pixels=10_000)] | None = None


def build(settings):
    app, downstream = FastAPI(), asyncio.Semaphore(2)

    @app.post("/users/{user}/notes")
    async def add(user: int, note: Note):
        if user != 7:
            raise HTTPException(404)

    @app.post("/upload")
    async def upload(name: Annotated[str, Form(), Rule(max_bytes=9)], file: UploadFile):
        pass

    @app.post("/tags")
    async def tag(request: Request, name: Annotated[str, Form(), Rule(max_bytes=9)]):
        form = await request.form()
        if (form.getlist("tag"), form.get("note")) != (["a", "b"], ""):
            raise HTTPException(422)

    @app.get("/health")
    async def health():
        pass

    @app.post("/query")
    async def query():
        async with downstream:
            await asyncio.sleep(0.05)

    @app.post("/work")
    async def work():
        async with downstream:
            await asyncio.sleep(0.1)

    @app.websocket("/ws")
    async def listen(socket: WebSocket):
        await socket.accept()
        await socket.send_text("hello")
        async for _ in socket.iter_text():
            pass

    if settings is None:
        return app
    routes = [RoutePolicy("WS /ws", fields={"t": Rule(max_bytes=4)})]
    routes += [RoutePolicy("POST /work", max_concurrent=2, max_wait=0.2)]
    return protect(app, Policy(routes, **settings))


guarded = build(json.loads(os.environ.get("GUARD") or "{}"))
inner = guarded if os.environ.get("GUARD") else build(None)


async def app(scope, receive, send):
    """Authentication, outside the guard."""
    if os.environ.get("KEYS") and scope["type"] == "http" and "key" not in Request(scope).headers:
        return await Response(status_code=401)(scope, receive, send)
    await inner(scope, receive, send)
