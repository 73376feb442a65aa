"""The ASGI app: every route, behind the middleware."""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.resources import files

from mcp.server.streamable_http_manager import StreamableHTTPASGIApp
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route, WebSocketRoute

from demo_app.errors import Problem
from demo_app.service import OPERATIONS, Memory
from demo_app.web.access import Access, AccessCheck
from demo_app.web.calls import Calls
from demo_app.web.http import (
    export_endpoint,
    import_endpoint,
    operation_endpoint,
    problem_handler,
    reply,
)
from demo_app.web.mcp import session_manager
from demo_app.web.watch import Timing, count_cuts, limits_document, of_all_workers
from demo_app.web.websocket import websocket_endpoint
from limits_middleware import LimitExceeded, LimitsMiddleware, limit_exceeded_handler


def create_app(memory: Memory, access: Access | None = None) -> Starlette:
    """The app takes over ``memory``, and closes it at shutdown."""
    calls = Calls(memory)
    registry = CollectorRegistry()
    mcp = session_manager(calls)
    count_cuts(memory, registry)
    page = _page()

    @asynccontextmanager
    async def lifespan(app: Starlette) -> AsyncIterator[None]:
        with memory:
            async with mcp.run():
                yield

    async def health(request: Request) -> Response:
        return reply({"status": "ok"})

    return Starlette(
        routes=[
            *(
                Route(f"/{name}", operation_endpoint(calls, name), methods=["POST"])
                for name in OPERATIONS
            ),
            Route("/import", import_endpoint(calls), methods=["POST"]),
            Route("/export", export_endpoint(calls)),
            Route("/mcp", StreamableHTTPASGIApp(mcp)),
            WebSocketRoute("/ws", websocket_endpoint(calls)),
            Route("/health", health),
            # Starlette runs plain functions in a thread.
            Route("/status", lambda request: reply(memory.status())),
            Route("/limits", lambda request: reply(limits_document(memory.policy, registry))),
            Route(
                "/metrics",
                lambda request: Response(
                    generate_latest(of_all_workers(registry)), media_type=CONTENT_TYPE_LATEST
                ),
            ),
            Route("/", lambda request: HTMLResponse(page)),
        ],
        middleware=[
            Middleware(AccessCheck, access or Access()),
            Middleware(Timing, registry),
            Middleware(LimitsMiddleware, policy=memory.policy, metrics=registry),
        ],
        exception_handlers={
            LimitExceeded: limit_exceeded_handler,
            Problem: problem_handler,
            HTTPException: problem_handler,
        },
        lifespan=lifespan,
    )


def _page() -> str:
    def read(*names: str) -> str:
        folder = files(__package__) / "page"
        return "".join(folder.joinpath(name).read_text("utf-8") for name in names)

    script = read("common.js", "memories.js", "saving.js", "tries.js", "guard.js")
    html = read("index.html").replace("<style>", f"<style>\n{read('style.css')}")
    return html.replace("<script>", f"<script>\n{script}")


def from_environment() -> Starlette:
    """For any server that takes a factory.

    LIMITS_DEMO has Memory's arguments as JSON, and LIMITS_DEMO_ACCESS those of Access.
    LIMITS_DEMO_TOKEN is the token.
    """
    given = json.loads(os.environ.get("LIMITS_DEMO_ACCESS", "{}"))
    access = Access(**{"token": os.environ.get("LIMITS_DEMO_TOKEN"), **given})
    memory = Memory(**json.loads(os.environ.get("LIMITS_DEMO", '{"db": "memory.db"}')))
    return create_app(memory, access)
