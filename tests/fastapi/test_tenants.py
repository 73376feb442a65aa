"""Clients and plans that come from the app's own authentication."""

from dataclasses import dataclass
from typing import Annotated

import pytest
from fastapi import Body, Depends, FastAPI, Header, HTTPException, Request, WebSocket
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from limits_middleware import LimitsMiddleware, Policy, PolicyError, protect
from tests.support.harness import Spy, call

PRO = Policy(quota="3/hour", max_body=100, plan="pro")


@dataclass
class User:
    id: str


def session():
    yield EVENTS.append("open")
    EVENTS.append("close")


def current_user(key: Annotated[str, Header()], _=Depends(session)):
    if key == "crash":
        raise KeyError(key)
    if not key.startswith("key-"):
        raise HTTPException(401)
    return User(key.split("-")[1])


async def plan_of(user: Annotated[User, Depends(current_user)]):
    return PRO if user.id == "acme" else None


EVENTS = []


def service(**options):
    policy = Policy(quota="1/hour", max_body=10, client=Depends(current_user))
    app = protect(FastAPI(), policy, policy_for=Depends(plan_of), **options)
    app.get("/public")(lambda: "hello")

    @app.post("/private")
    def private(user: Annotated[User, Depends(current_user)]):
        EVENTS.append("handler")

    @app.get("/usage")
    async def usage(request: Request):
        limits = request.scope["limits"]
        return [await limits.usage(), await limits.guard.usage("acme"), limits.plan]

    @app.websocket("/socket")
    async def socket(socket: WebSocket):
        await socket.accept()
        await socket.send_text(socket.scope["limits"].plan)

    return app


def statuses(http, *keys, content=b""):
    return [http.post("/private", headers={"key": k}, content=content).status_code for k in keys]


def test_each_tenant_has_its_own_count_and_plan(caplog):
    plans = []
    http = TestClient(service(on_refusal=lambda _, scope: plans.append(scope["limits"].plan)))
    assert statuses(http, "key-bob-1", "key-bob-2", "key-eve-1") == [200, 429, 200]
    assert statuses(http, *["key-acme-1"] * 4, content=b"x" * 50) == [200] * 3 + [429]
    assert plans == [None, "pro"]
    assert "(plan pro): 429 quota" in caplog.text
    assert '[client "acme"]' in caplog.text
    assert "key-" not in caplog.text


def test_a_stranger_goes_on_by_address_and_gets_the_apps_own_answer(caplog):
    assert statuses(TestClient(service()), "made-up", "another") == [401, 429]
    assert TestClient(service()).get("/public").status_code == 200
    assert TestClient(service()).post("/private").status_code == 422
    assert "failed" not in caplog.text


def test_a_lookup_that_breaks_gives_the_apps_own_error_and_counts_nobody():
    http = TestClient(service(), raise_server_exceptions=False)
    assert statuses(http, "crash", "crash", "made-up") == [500, 500, 401]


def test_they_run_once_for_both_and_for_the_route():
    EVENTS.clear()
    statuses(TestClient(service()), "key-acme")
    assert EVENTS == ["open", "handler", "close"]
    EVENTS.clear()
    TestClient(service()).get("/public", headers={"key": "key-acme"})
    assert EVENTS == ["open", "close"]


def test_overrides_are_honoured_and_usage_is_the_plans():
    (app := service()).dependency_overrides[current_user] = lambda: User("acme")
    with (http := TestClient(app)).websocket_connect("/socket") as socket:
        assert socket.receive_text() == "pro"
    [own], [by_name], plan = http.get("/usage").json()
    assert (own["used"], own["limit"], own["remaining"], plan) == (2, 3, 1, "pro")
    assert (by_name["used"], by_name["limit"]) == (2, None)


def test_a_middleware_that_reads_the_body_gets_the_plans_cap():
    @(app := service()).middleware("http")
    async def peek(request, call_next):
        await request.body()
        return await call_next(request)

    assert statuses(TestClient(app), "key-acme", "key-bob", content=b"x" * 50) == [200, 413]


def test_a_dependency_may_take_a_path_parameter():
    app = protect(FastAPI(), Policy(quota="1/hour", client=Depends(lambda org: {"id": org})))
    app.get("/{org}/items")(lambda org: org)
    http = TestClient(app)
    assert [http.get(f"/{org}/items?org=z").status_code for org in "aba"] == [200, 200, 429]


def test_a_dependency_that_cant_work_stops_the_start():
    def from_body(name: Annotated[str, Body()]):
        return name

    with pytest.raises(PolicyError, match="before the body is read"):
        protect(FastAPI(), Policy(client=Depends(from_body)))
    with pytest.raises(TypeError, match=r"needs protect\(app\)"):
        LimitsMiddleware(Spy(), Policy(client=Depends(current_user)))


def test_a_client_that_is_known_too_late_is_logged_with_the_fix(caplog):
    def authenticate(request: Request):
        request.scope["user_id"] = "acme"

    app = protect(FastAPI(), Policy(client=lambda scope: scope.get("user_id")))
    app.get("/", dependencies=[Depends(authenticate)])(lambda: "hello")
    for _ in range(3):
        TestClient(app).get("/")
    assert caplog.text.count("use client=Depends(...)") == 1


async def test_both_may_be_async_functions_of_the_scope():
    async def client(scope):
        return scope["name"]

    async def policy_for(scope):
        return PRO if scope["name"] == "acme" else None

    app = LimitsMiddleware(Spy(), Policy(quota="1/hour", client=client), policy_for=policy_for)
    found = [(await call(app, name=name)).status for name in ("a", "b", "acme") * 2]
    assert found == [200, 200, 200, 429, 429, 200]
    assert (await app.usage(User("acme"), PRO))[0]["remaining"] == 1


@pytest.mark.parametrize("own", [[], ["X-Own"]])
def test_another_origin_can_read_the_headers(own):
    (app := service()).add_middleware(CORSMiddleware, allow_origins=["*"], expose_headers=own)
    http = TestClient(app, headers={"origin": "https://app.example"})
    for status in (200, 429):
        answer = http.get("/public")
        exposed = answer.headers["access-control-expose-headers"].split(", ")
        assert (answer.status_code, answer.headers["ratelimit"][:24]) == (
            status,
            '"requests-per-hour";r=0;',
        )
        assert {"RateLimit", "RateLimit-Policy", "Retry-After", *own} == {*exposed}


def test_a_session_is_open_while_the_id_is_read_and_rolls_back_for_a_stranger():
    def transaction():
        record = User("acme")
        try:
            yield record
        except HTTPException:
            endings.append("rollback")
            raise
        endings.append("commit")
        del record.id  # So an ORM expires its records.

    def user(key: Annotated[str, Header()], record: Annotated[User, Depends(transaction)]):
        if key == "wrong":
            raise HTTPException(401)
        record.id = key
        return record

    endings, app = [], protect(FastAPI(), Policy(quota="1/hour", client=Depends(user)))
    app.post("/private")(lambda: "hello")
    assert statuses(TestClient(app), "a", "b", "wrong") == [200] * 3
    assert endings == ["commit", "commit", "rollback"]
