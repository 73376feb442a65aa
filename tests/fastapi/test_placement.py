"""Under protect, the guard sees the real route, and the app's middleware and limits still work."""

import gc
import gzip
import weakref
from functools import partial
from inspect import signature
from typing import Annotated

import anyio
import pytest
from fastapi import APIRouter, FastAPI, Form, Request, UploadFile
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from limits_middleware import Policy, RoutePolicy, protect
from tests.support.guarded import MIB, until
from tests.support.harness import STALL, call, dumps, split
from tests.support.protected_app import add_routes

JSON = {"content-type": "application/json", "origin": "https://a"}
has_own_limits = pytest.mark.skipif(
    "form_limits" not in signature(FastAPI).parameters, reason="this FastAPI has no such limits"
)


def changing(app, change):
    async def middleware(scope, receive, send):
        if scope["type"] == "http":
            scope, receive = await change(dict(scope), receive)
        await app(scope, receive, send)

    middleware.app = app
    return middleware


async def strip_version(scope, receive):
    return scope | {"path": scope["path"].replace("/v2", "")}, receive


async def pass_on(request, call_next):
    return await call_next(request)


@pytest.mark.parametrize("mounted", [False, True])
def test_rules_apply_behind_a_middleware_that_rewrites_the_path(mounted):
    inner = app = add_routes(FastAPI())
    inner.add_middleware(changing, change=strip_version)
    if mounted:
        app = FastAPI()
        app.mount("/api", inner)
    prefix = "/api" * mounted
    client = TestClient(protect(app, Policy([RoutePolicy(f"{prefix}/vector", max_body=5)])))
    assert client.post(f"{prefix}/v2/notes", json={"title": "large"}).status_code == 413
    assert client.post(f"{prefix}/v2/vector", json=[1, 2, 3]).json()["rule"] == "max_body"


@pytest.mark.parametrize("protected_first", [True, False])
def test_the_client_and_the_plan_come_from_what_middleware_has_set(protected_first):
    async def authenticate(scope, receive):
        return scope | {"user_id": scope["query_string"]}, receive

    plans = {b"pro": Policy(quota="2/hour")}
    policy = Policy(client=lambda scope: scope.get("user_id"), quota="1/hour")
    guard = partial(protect, policy=policy, policy_for=lambda scope: plans.get(scope["user_id"]))
    app = add_routes(guard(FastAPI()) if protected_first else FastAPI())
    app.add_middleware(changing, change=authenticate)
    client = TestClient(app if protected_first else guard(app))
    statuses = [client.get(f"/search?{user}").status_code for user in ("a", "a", "pro", "pro")]
    assert statuses == [200, 429, 200, 200]


@pytest.mark.parametrize("cors_is_outside", [False, True])
@pytest.mark.parametrize("chunked", [False, True])
async def test_no_middleware_reads_more_than_max_body_and_refusals_have_cors(
    cors_is_outside, chunked
):
    async def read_all(request: Request, call_next):
        if request.url.query:
            async for chunk in request.stream():
                read.append(len(chunk))
        await request.body()
        return await call_next(request)

    app, read = add_routes(protect(FastAPI(), Policy(max_body=1000, idle_timeout=0.2))), []
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    app.middleware("http")(read_all)
    if cors_is_outside:
        app.user_middleware.reverse()
    body = dumps({"free": "x" * 9000})
    answers = [
        await call(
            app, split(body, 300) if chunked else body, request="POST /notes?a", headers=JSON
        ),
        await call(app, b'{"title": "large"}', request="POST /notes", headers=JSON),
        await call(app, [b"{", STALL], request="POST /notes", headers=JSON),
    ]
    assert [answer.json["rule"] for answer in answers] == ["max_body", "max_bytes", "idle_timeout"]
    assert {answer.headers["access-control-allow-origin"] for answer in answers} == {"*"}
    assert sum(read) <= 1000
    assert chunked or answers[0].receives_before_answer == 0


async def test_a_middleware_that_copies_the_body_does_not_see_the_drain():
    async def copy(scope, receive):
        async def receive_copied():
            read.append(len((message := await receive()).get("body", b"")))
            return message

        return scope, receive_copied

    app, read = add_routes(protect(FastAPI(), Policy(max_body=1000))), []
    app.add_middleware(changing, change=copy)
    answer = await call(app, split(dumps({"free": "x" * 9000}), 300), request="POST /notes")
    assert (answer.status, answer.receives, sum(read)) == (413, 31, 1200)


@pytest.mark.parametrize(
    ("encode", "decode", "headers"),
    [
        (lambda b: b[::-1], lambda b: b[::-1], {}),
        (gzip.compress, gzip.decompress, {"content-encoding": "gzip"}),
    ],
)
def test_a_middleware_may_decode_the_body(encode, decode, headers):
    async def decoding(scope, receive):
        messages = [{"type": "http.request", "body": decode(await Request(scope, receive).body())}]

        async def receive_decoded():
            return messages.pop() if messages else await receive()

        return scope, receive_decoded

    app = add_routes(protect(FastAPI()))
    app.add_middleware(changing, change=decoding)
    client = TestClient(app, headers=JSON | headers)
    bodies = (encode(dumps({"title": title})) for title in ("four", "large"))
    assert [client.post("/notes", content=body).status_code for body in bodies] == [200, 413]


def test_a_compressed_body_is_inflated_for_the_app():
    client, headers = (
        TestClient(add_routes(protect(FastAPI()))),
        JSON | {"content-encoding": "gzip"},
    )
    assert client.post("/vector", content=gzip.compress(b"[1,2]"), headers=headers).json() == 2


@pytest.mark.parametrize(("path", "body"), [("/vector", b"[1,2]"), ("/notes", b'{"copies":2}')])
def test_a_coding_that_is_no_coding_is_ignored_as_the_app_ignores_it(path, body):
    client = TestClient(
        add_routes(protect(FastAPI())), headers=JSON | {"content-encoding": "UTF-8"}
    )
    assert client.post(path, content=body).json() == 2
    assert client.post("/notes", content=b'{"title":"large"}').status_code == 413
    assert client.post("/notes", content=b'{"copies":999999}').status_code == 422


def test_many_files_with_captions():
    app = protect(FastAPI())

    @app.post("/")
    def take(files: list[UploadFile], captions: Annotated[list[str], Form()]):
        return len(files) + len(captions)

    sent = {"files": [("files", b"x")] * 600, "data": {"captions": ["x"] * 600}}
    assert TestClient(app).post("/", **sent).json() == 1200


async def test_a_route_of_the_policy_has_one_set_of_seats_and_a_client_may_leave():
    async def work(body: dict):
        running.append(body)
        await gate.wait()

    running, gate, leave = [], anyio.Event(), anyio.Event()
    app = protect(FastAPI(), Policy([RoutePolicy("POST /api/{rest:path}", max_concurrent=2)]))
    app.middleware("http")(pass_on)
    for name in "abcd":
        app.post(f"/api/{name}")(work)
    async with anyio.create_task_group() as tasks:
        for name in "abcd" * 2:
            tasks.start_soon(
                partial(call, app, b"{}", request=f"POST /api/{name}", headers=JSON, leave=leave)
            )
        await until(lambda: len(running) >= 2)
        await anyio.sleep(0.2)
        leave.set()
        await anyio.sleep(0.2)
        gate.set()
    assert len(running) == 2


@has_own_limits
@pytest.mark.parametrize("has_middleware", [False, True])
def test_the_apps_own_body_limits_are_the_routes(has_middleware):
    def status(path, size, policy=None):
        app, router = FastAPI(max_body_size=MIB), APIRouter(max_body_size=100 * MIB)

        @app.post("/usual")
        @app.post("/larger", max_body_size=5 * MIB)
        @router.post("/huge")
        def take(body: dict):
            pass

        app.include_router(router)
        if has_middleware:
            app.middleware("http")(pass_on)
        return TestClient(protect(app, policy)).post(path, json={"a": "x" * size * MIB}).status_code

    sent = (("/usual", 2), ("/larger", 2), ("/larger", 6), ("/huge", 20))
    assert [status(*one) for one in sent] == [413, 200, 413, 200]
    assert status("/larger", 2, Policy(max_body="1 MiB")) == 413


@has_own_limits
def test_the_apps_own_form_limits_are_the_routes():
    app = protect(FastAPI(form_limits={"max_fields": 3000, "max_part_size": 20 * MIB}))

    @app.post("/")
    def take(a: Annotated[list[str], Form()]):
        return len(a)

    assert TestClient(app).post("/", data={"a": ["x"] * 3000}).json() == 3000
    assert TestClient(app).post("/", files={"a": (None, "x" * 12 * MIB)}).json() == 1


async def test_a_request_is_freed_without_the_garbage_collector():
    class Connection:
        """Like uvicorn's, it keeps the scope."""

        async def serve(self, scope, receive, send):
            self.scope, self._receive = scope, receive
            await app(scope, self.receive, send)

        async def receive(self):
            return await self._receive()

    app = protect(FastAPI())

    @app.post("/x")
    async def handler():
        pass

    reference = weakref.ref(connection := Connection())
    gc.disable()
    try:
        assert (await call(connection.serve, b"{}")).status == 200
        del connection
        await anyio.sleep(0.1)
        assert reference() is None
    finally:
        gc.enable()
