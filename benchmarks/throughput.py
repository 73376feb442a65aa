"""What the guard costs an ordinary FastAPI app of 100 routes, with overlapping requests.

The contenders share one process and alternate in short rounds, since processes differ by several
percent.
"""

import asyncio
import json
import socket
from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Annotated, Any

from fastapi import FastAPI
from pydantic import BaseModel
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from benchmarks.report import table
from benchmarks.servers import asgi, running
from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, Rule, protect

CONNECTIONS = 32
ROUNDS = 60
SECONDS = 0.1
GUARDS = {
    b"none": "No guard",
    b"starlette": "Starlette's limiter",
    b"ours": "`LimitsMiddleware`",
    b"protect": "`protect(app)`",
}


def _order(lines: int) -> bytes:
    line = {
        "name": "An ordinary line of an order " * 2,
        "count": 3,
        "price": 9.5,
        "tags": ["a", "b"],
    }
    return json.dumps({"customer": "Ada Lovelace", "lines": [line] * lines}).encode()


BODIES = {"A GET": b"", "300 B": _order(2), "9 KB": _order(76)}


class Line(BaseModel):
    name: Annotated[str, Rule(max_bytes="1 KiB")]
    count: int
    price: float
    tags: list[str] = []


class Order(BaseModel):
    customer: str
    lines: list[Line]


def _service() -> FastAPI:
    """Each handler lets others run, as one that calls a database does."""

    async def read(number: int) -> int:
        await asyncio.sleep(0)
        return 4

    async def write(number: int, order: Order) -> int:
        await asyncio.sleep(0)
        return 4

    app = FastAPI()
    for index in range(50):
        app.get(f"/things{index}/{{number}}")(read)
        app.post(f"/things{index}/{{number}}")(write)
    return app


def build() -> ASGIApp:
    rules = {"lines[*].name": Rule(max_bytes="1 KiB")}
    routes = [RoutePolicy(f"POST /things{index}/{{number}}", fields=rules) for index in range(50)]
    bare = _service()
    apps: dict[bytes, ASGIApp] = {
        b"starlette": RequestBodyLimitMiddleware(bare, 2**20),
        b"ours": LimitsMiddleware(bare, Policy(routes)),
        b"protect": protect(_service()),
    }

    async def switching(scope: Scope, receive: Receive, send: Send) -> None:
        await apps.get(scope.get("query_string", b""), bare)(scope, receive, send)

    return switching


def rate(port: int, target: bytes, body: bytes) -> float:
    """Each connection keeps one request under way, so the server is never idle."""
    head = b"%b %b HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: %d"
    request = head % (b"POST" if body else b"GET", target, len(body)) + b"\r\n\r\n" + body
    connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(CONNECTIONS)]
    for connection in connections:
        connection.sendall(request)
    done = 0
    start = perf_counter()
    while (passed := perf_counter() - start) < SECONDS:
        for connection in connections:
            answer = connection.recv(4096)
            while not answer.endswith(b"\r\n\r\n4"):
                assert answer.startswith(b"HTTP/1.1 200"), answer
                answer += connection.recv(4096)
            connection.sendall(request)
        done += CONNECTIONS
    for connection in connections:
        with connection:
            connection.recv(4096)  # This lets the next round find the server idle.
    return done / passed


async def _rate_in_process(app: ASGIApp, guard: bytes, body: bytes) -> float:
    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    async def send(message: Message) -> None:
        assert message.get("status", 200) == 200

    async def client() -> None:
        for _ in range(20):
            await app({**scope}, receive, send)

    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
    scope: dict[str, Any] = {
        "type": "http",
        "method": "POST" if body else "GET",
        "headers": headers,
    }
    scope |= {"path": "/things25/7", "query_string": guard, "client": ("127.0.0.1", 1)}
    start = perf_counter()
    await asyncio.gather(*(client() for _ in range(10)))
    return 200 / (perf_counter() - start)


def _report(title: str, measure: Callable[[bytes, bytes], float]) -> None:
    columns = []
    for body in BODIES.values():
        rounds = [[measure(guard, body) for guard in GUARDS] for _ in range(ROUNDS)]
        kept = [median(rates[n] / rates[0] for rates in rounds) for n in range(1, len(GUARDS))]
        bare = median(rates[0] for rates in rounds)
        columns.append([f"{bare:,.0f} a second", *(f"{share:.1%}" for share in kept)])
    table(title, ["Guard", *BODIES], [*zip(GUARDS.values(), *columns, strict=True)])


def main() -> None:
    with running(asgi("uvicorn", "benchmarks.throughput:build", "--factory")) as server:
        _report(
            "Throughput kept, on uvicorn",
            lambda guard, body: rate(server.port, b"/things25/7?" + guard, body),
        )
    with asyncio.Runner() as runner:
        app = build()
        _report(
            "Throughput kept, in process",
            lambda guard, body: runner.run(_rate_in_process(app, guard, body)),
        )
