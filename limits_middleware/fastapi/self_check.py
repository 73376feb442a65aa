"""Protecting a tiny app of our own, to show that Rules are still found and still hold."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query
from fastapi.applications import FastAPI
from pydantic import BaseModel
from starlette.types import Message

from limits_middleware.fastapi.protection import Protection
from limits_middleware.policy import switches
from limits_middleware.policy.policy import Policy
from limits_middleware.rules.rule import Rule

_Short = Annotated[str, Rule(max_bytes=1)]

# Each is a query, a body, and the status that it must get.
_REQUESTS = {
    "an ordinary request": (b"q=a", {"text": "a", "counts": {"a": 1}}, 200),
    "a Rule in a model": (b"", {"text": "long"}, 413),
    "a Rule that is checked during validation": (b"", {"counts": {"long": 1}}, 413),
    "a Rule in an included router's dependency": (b"q=long", {}, 413),
}


class _Note(BaseModel):
    text: _Short = ""
    counts: dict[_Short, int] = {}


def check() -> None:
    """Raises an exception that says what failed. It has a thread, since a loop may be running."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, _check()).result()


async def _check() -> None:
    switches.are_ignored.set(True)
    lookups: list[None] = []

    async def client() -> str:
        lookups.append(None)
        return "anyone"

    async def query(q: _Short = Query("")) -> None:
        pass

    async def handler(note: _Note, name: Annotated[str, Depends(client)]) -> None:
        pass

    app = FastAPI(openapi_url=None)
    router = APIRouter()
    router.add_api_route("/", handler, methods=["POST"])
    app.include_router(router, dependencies=[Depends(query)])
    policy = Policy(client=Depends(client), max_concurrent=None, max_memory=None)
    Protection(app, policy, {}, is_silent=True)
    stack = app.build_middleware_stack()  # Calling the app itself would show in its telemetry.
    for name, (query_string, body, expected) in _REQUESTS.items():
        status = await _status_of(stack, {"app": app, "query_string": query_string}, body)
        if status != expected:
            raise AssertionError(f"{name} got {status}")
    if len(lookups) != len(_REQUESTS):
        raise AssertionError("the dependency for client ran more than once")
    # An earlier FastAPI copies a router's routes when it is included, and so answers 404.
    router.add_api_route("/late", handler, methods=["POST"])
    if await _status_of(stack, {"app": app, "path": "/late"}, {"text": "long"}) == 200:
        raise AssertionError("a Rule on a route that was added later got 200")


async def _status_of(app: Any, given: dict[str, Any], body: object) -> int:
    async def receive() -> Message:
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message: Message) -> None:
        sent.append(message)

    sent: list[Message] = []
    headers = [(b"content-type", b"application/json")]
    given = {"query_string": b""} | given
    await app(
        {"type": "http", "method": "POST", "path": "/", "headers": headers} | given, receive, send
    )
    return int(sent[0]["status"])
