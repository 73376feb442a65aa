"""What protect(app) alone makes of bodies that fail validation, and what recording costs."""

import json
import os
import tempfile
import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from types import GenericAlias
from typing import Annotated, Any, Literal, cast

import httpx
from fastapi import Body, Depends, FastAPI, Request, Response
from pydantic import BaseModel, Json, create_model
from starlette.types import ASGIApp, Receive, Scope, Send
from typing_extensions import TypeAliasType

from benchmarks.apps import on_fastapi
from benchmarks.report import mib, show, table, worst_of
from benchmarks.servers import Server, asgi, running
from benchmarks.throughput import ROUNDS, rate
from limits_middleware import Admission, LimitsMiddleware, Policy, protect


def _nested(levels: int, leaf: object) -> object:
    return {"op": "or", "args": [_nested(levels - 1, leaf)]} if levels else leaf


def _tree(levels: int) -> object:
    return {"op": "or", "left": _tree(levels - 1), "right": _tree(levels - 1)} if levels else {}


def _under_keys(levels: int) -> object:
    return {"k" * 1000: _under_keys(levels - 1)} if levels else [0.5] * 2000


Tree = TypeAliasType("Tree", "dict[str, Tree] | list[Tree] | int")
FRAGMENTS = json.dumps({"fragments": [{"content": "x" * 493}] * 4}).encode()
CONTAINERS = {"deque": deque, "set": set, "Sequence": Sequence}
JSON = "application/json"
EMPTY: list[object] = [{}] * 990_000
BODIES: dict[str, tuple[str, object]] = {
    "900,000 wrong values under a key of 1 KB": ("/map", {"k" * 1000: [""] * 900_000}),
    "990,000 models that lack ten required keys": ("/required", EMPTY),
    "`Json[...]` of models that lack keys": ("/json", {"lines": json.dumps(EMPTY)}),
    "The same, for a union of three models": ("/union", EMPTY),
    "A map of 400,000 wrong models": ("/models_by_key", {str(n): {} for n in range(400_000)}),
    "400,000 keys that a model forbids": ("/strict", {str(n): 0 for n in range(400_000)}),
    "24,000 models of 40 defaults, then a wrong one": ("/defaults", [*EMPTY[:24_000], 1]),
    "99,000 models of 40 defaults": ("/defaults", EMPTY[:99_000]),
    "300,000 models of one default, then a wrong one": ("/small", [*EMPTY[:300_000], 1]),
    "`Json[...]` of models, valid but for the last": (
        "/json",
        {"small": json.dumps([*EMPTY[:300_000], 1])},
    ),
    "A recursive union: 14 wrong levels": ("/filter", _nested(14, {})),
    "A recursive union: 19 valid levels": ("/filter", _nested(19, {"field": "a"})),
    "A recursive union: a wrong tree of 8 levels": ("/filter", _tree(8)),
    "A recursive union: 6 valid levels over 1,000 leaves": (
        "/filter",
        _nested(5, {"op": "or", "args": [{"field": "a"}] * 1000}),
    ),
    "300,000 valid floats": ("/floats", [0.5] * 300_000),
    **{
        f"1 MB of models that lack ten keys, in a {name}": (f"/{name}", EMPTY[:250_000])
        for name in CONTAINERS
    },
    "1 MB of models of 40 defaults, then a wrong one": ("/defaults", [*EMPTY[:250_000], 1]),
    "58 keys of 1,000 bytes above 2,000 wrong values": ("/tree", _under_keys(58)),
}


class Leaf(BaseModel):
    field: str


class And(BaseModel):
    op: Literal["and"]
    args: "list[And | Or | Leaf]" = []
    left: "And | Or | Leaf | None" = None
    right: "And | Or | Leaf | None" = None


class Or(And):
    op: Literal["or"]  # type: ignore[assignment]


def build() -> ASGIApp:
    def model(name: str, count: int, default: object, **config: Any) -> Any:
        fields: dict[str, Any] = {f"key_{number}": (int, default) for number in range(count)}
        return create_model(name, __config__=config, **fields)  # type: ignore[call-overload]

    def list_of(item: object) -> Any:
        return GenericAlias(list, item)

    def note_cost(request: Request) -> None:
        admissions[:] = [request.scope["limits"]]

    And.model_rebuild()
    admissions: list[Admission] = []
    line = model("Line", 10, ...)
    small = model("Small", 1, 0)
    text = cast(Any, Json)
    kinds: dict[str, Any] = {
        "/map": dict[str, list[int]],
        "/floats": list[float],
        "/required": list_of(line),
        "/json": create_model(
            "Texts", lines=(text[list_of(line)], []), small=(text[list_of(small)], [])
        ),
        "/union": list_of(line | model("Other", 10, ...) | Leaf),
        "/models_by_key": GenericAlias(dict, (str, line)),
        "/strict": model("Strict", 1, 0, extra="forbid"),
        "/defaults": list_of(model("Roomy", 40, 0)),
        "/small": list_of(small),
        "/filter": And | Or,
        "/tree": Tree,
        **{f"/{name}": GenericAlias(kind, line) for name, kind in CONTAINERS.items()},
    }
    app = protect(FastAPI())
    app.get("/cost")(lambda: admissions[0].cost if admissions else 0)
    for path, kind in kinds.items():

        async def take(body: Any) -> None:
            pass

        take.__annotations__["body"] = Annotated[kind, Body()]
        app.post(path, dependencies=[Depends(note_cost)])(take)
    return app


def build_recording() -> ASGIApp:
    """One app in one process, which records if the query says so."""

    async def read(request: Request) -> Response:
        return Response(str(len(await request.body())))

    app = on_fastapi()
    policy = Policy(mode="report")
    cast(FastAPI, app).add_route("/read", read, ["POST"])
    plain, recording = (
        LimitsMiddleware(app, policy, record=f) for f in (None, os.environ["SIZES"])
    )

    async def switching(scope: Scope, receive: Receive, send: Send) -> None:
        await (recording if scope.get("query_string") == b"on" else plain)(scope, receive, send)

    return switching


def _beside_probes(
    server: Server, path: str, content: bytes, label: str
) -> tuple[httpx.Response, int, float]:
    """The answer, the RSS growth, and the longest that another request had to wait."""
    with httpx.Client(base_url=server.url, timeout=60) as client, ThreadPoolExecutor(1) as pool:
        before = server.memory("VmRSS")
        stall = 0.0
        until = time.perf_counter() + 3
        sent = pool.submit(client.post, path, content=content, headers={"content-type": label})
        while not sent.done() or time.perf_counter() < until:
            start = time.perf_counter()
            client.get("/health")
            stall = max(stall, time.perf_counter() - start)
        return sent.result(), server.memory("VmHWM") - before, stall


def _validate(path: str, body: object) -> list[object]:
    with running(asgi("uvicorn", "benchmarks.adoption:build", "--factory")) as server:
        answer, growth, stall = _beside_probes(server, path, json.dumps(body).encode(), JSON)
        cost = httpx.get(f"{server.url}/cost").json()
    return [
        answer.status_code,
        mib(cost),
        mib(growth),
        f"{stall * 1000:,.0f}",
        f"{len(answer.content):,}",
    ]


def _record(content: bytes, label: str) -> list[object]:
    command = asgi("uvicorn", "benchmarks.adoption:build_recording", "--factory")
    with tempfile.TemporaryDirectory() as folder, running(command, {"SIZES": folder}) as server:
        _, growth, stall = _beside_probes(server, "/read?on", content, label)
    return [mib(growth), f"{stall * 1000:,.0f}"]


def main() -> None:
    header = [
        "Body",
        "Status",
        "Charged, MiB",
        "RSS growth, MiB",
        "Longest stall, ms",
        "Reply, bytes",
    ]
    rows = [[name, *_validate(*sent)] for name, sent in BODIES.items()]
    show("All of the bodies", header, rows)
    table("Behind protect(app) alone", header, worst_of(rows, 3, 4))
    rows = [
        [
            "6 MB of urlencoded escapes",
            *_record(b"a=" + b"%D0%B0" * 10**6, "application/x-www-form-urlencoded"),
        ],
        ["4.5 MB of short JSON strings", *_record(b"[%b0]" % (b'"ab",' * 900_000), JSON)],
    ]
    table("Recording a large body", ["Body", "RSS growth, MiB", "Longest stall, ms"], rows)
    command = asgi("uvicorn", "benchmarks.adoption:build_recording", "--factory")
    with tempfile.TemporaryDirectory() as folder, running(command, {"SIZES": folder}) as server:
        for _ in range(ROUNDS // 2):  # it looks at every request until its first CPU time is spent
            rate(server.port, b"/compile?on", FRAGMENTS)
        rounds = [
            [rate(server.port, b"/compile?" + guard, FRAGMENTS) for guard in (b"no", b"on")]
            for _ in range(ROUNDS)
        ]
    kept = median(recording / plain for plain, recording in rounds)
    table("Recording, FastAPI on uvicorn, 2 KiB bodies", ["Throughput kept"], [[f"{kept:.1%}"]])
