"""A dependency for ``client`` or ``policy_for`` runs once, as if the route had run it."""

from functools import partial
from inspect import signature
from itertools import count
from typing import Annotated

import anyio
import pytest
from fastapi import (
    BackgroundTasks,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Request,
    Response,
    Security,
    WebSocket,
)
from fastapi.params import Depends as DependsClass
from fastapi.security import OAuth2PasswordBearer
from fastapi.testclient import TestClient

from limits_middleware import Policy, Rule, protect
from tests.support.harness import STALL, call

JSON = {"content-type": "application/json", "code": "a"}


def service(guarded, overridden=False):
    def session():
        events.append("open")
        try:
            yield events
        except HTTPException:
            events.append("rollback")
            raise
        events.append("commit")

    def redeem(code: Annotated[str, Header()], log=Depends(session)):
        log.append(f"redeem {code}")
        if log.count(f"redeem {code}") > 1 or code == "wrong":
            raise HTTPException(401)
        return code

    async def user(
        request: Request, response: Response, tasks: BackgroundTasks, code=Depends(redeem)
    ):
        request.state.seen = request.scope["seen"] = code
        response.set_cookie("renewed", "yes")
        tasks.add_task(events.append, "audit")
        return {"id": code, "request": request, "response": response}

    def throttle():
        events.append("throttle")

    app, events = FastAPI(), []
    if guarded:
        protect(
            app, Policy(client=Depends(user)), policy_for=Depends(lambda _=Depends(redeem): None)
        )
    if overridden:
        app.dependency_overrides[print] = print

    @app.post("/", dependencies=[Depends(throttle)])
    async def handler(request: Request, body: dict, log=Depends(session), who=Depends(user)):
        log.append("handler")
        if body.get("fail"):
            raise HTTPException(409)
        who["response"].headers["late"] = "yes"
        return [request.state.seen, request.scope["seen"], await who["request"].json()]

    return app, events


@pytest.mark.parametrize("overridden", [False, True])
@pytest.mark.parametrize(("code", "body"), [("a", {}), ("a", {"fail": True}), ("wrong", {})])
def test_the_route_gets_all_that_it_would_have_got(code, body, overridden):
    def outcome(guarded):
        app, events = service(guarded, overridden)
        answer = TestClient(app).post("/", json=body, headers={"code": code})
        assert events.count("throttle") == 1
        return (
            answer.status_code,
            answer.headers,
            answer.text,
            [e for e in events if e != "throttle"],
        )

    assert outcome(guarded=True) == outcome(guarded=False)


async def test_no_session_is_open_while_a_body_is_on_its_way():
    (app, events), leave = service(guarded=True), anyio.Event()
    headers = JSON | {"content-length": "9"}
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(
            partial(call, app, [b"{", STALL], request="POST /", headers=headers, leave=leave)
        )
        await anyio.sleep(0.2)
        leave.set()
    assert events == []
    body = [b'{"a":"', b"x" * 2_000_000, b'"}']
    answer = await call(app, body, request="POST /", headers=JSON | {"content-length": "2000008"})
    assert len(answer.json[2]["a"]) == 2_000_000


def test_a_session_is_closed_when_the_request_is_refused():
    app, events = service(guarded=True)
    assert TestClient(app).post("/", content=b"[" * 200, headers=JSON).status_code == 422
    assert events == ["open", "redeem a", "commit"]


def test_a_dependency_that_reads_the_body_is_left_to_the_route(caplog):
    async def signed(request: Request):
        return (await request.body()).decode()

    app = protect(FastAPI(), Policy(client=Depends(signed)))
    app.post("/")(lambda who=Depends(signed): who)
    assert TestClient(app).post("/", content=b"ada").json() == "ada"
    assert "the dependency for client reads the body" in caplog.text


@pytest.mark.skipif(
    "lifespan" not in str(signature(DependsClass)), reason="this FastAPI has no such scope"
)
def test_a_plan_may_come_from_a_dependency_that_starts_with_the_app():
    async def plans():
        yield {"acme": Policy(plan="pro")}

    def plan_of(tenant: str, known=Depends(plans, scope="lifespan")):
        return known.get(tenant)

    app, inner = protect(FastAPI(), policy_for=Depends(plan_of)), FastAPI()
    app.mount("/in", inner)

    @app.get("/")
    @inner.get("/")
    def plan(request: Request):
        return request.scope["limits"].plan

    routes = [*app.routes]
    with TestClient(app) as client:
        assert [client.get(f"{path}?tenant=acme").json() for path in ("/", "/in/")] == ["pro"] * 2
        assert app.routes == routes


def redeeming():
    """A dependency that takes each code once."""

    def redeem(code: Annotated[str, Depends(OAuth2PasswordBearer("token"))]):
        if code in seen:
            raise HTTPException(401)
        seen.add(code)
        return code

    seen = set()
    return redeem


@pytest.mark.parametrize(
    "use",
    [
        partial(Security, scopes=["read"]),
        partial(Depends, use_cache=False),
        *[partial(Depends, scope="request")] * ("scope" in signature(DependsClass).parameters),
    ],
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_it_runs_once_however_the_route_asks_for_it(use, is_nested):
    redeem = redeeming()
    hook = (lambda code=Depends(redeem): code) if is_nested else redeem
    app = protect(FastAPI(), Policy(client=Depends(hook)))

    @app.get("/")
    def read(request: Request, code=use(redeem)):
        return [code, request.scope["limits"].client]

    code, client = TestClient(app).get("/", headers={"authorization": "Bearer a"}).json()
    assert (code, client[0]) == ("a", "#")


def test_a_route_that_asks_twice_without_the_cache_gets_two_results():
    numbers = count(1)
    ticket = lambda: next(numbers)  # noqa: E731
    app = protect(FastAPI(), Policy(client=Depends(ticket)))
    app.get("/")(lambda a=Depends(ticket), b=Depends(ticket, use_cache=False): [a, b])
    assert TestClient(app).get("/").json() == [1, 2]


def test_it_gets_the_query_as_the_rules_leave_it():
    def page(size: Annotated[int, Rule(clamp_max=10)] = 1):
        return size

    def user(key: Annotated[str, Rule(max_bytes=5)] = "", size=Depends(page)):
        keys.append(key)

    app, keys = protect(FastAPI(), Policy(client=Depends(user))), []
    app.get("/")(lambda size=Depends(page): size)
    answer = TestClient(app).get("/?size=1000&key=a")
    assert (answer.json(), answer.headers["limits-clamped"]) == (10, "?size=10")
    assert TestClient(app).get("/?key=too+long").status_code == 413
    assert keys == ["a"]


def test_one_that_needs_a_request_leaves_a_websocket_alone():
    def user(request: Request):
        return "ada"

    app = protect(FastAPI(), Policy(client=Depends(user)))

    @app.websocket("/")
    async def greet(socket: WebSocket):
        await socket.accept()
        await socket.send_text(socket.scope["limits"].client)

    with TestClient(app).websocket_connect("/") as socket:
        assert socket.receive_text() == "testclient"


@pytest.mark.parametrize(("status", "then"), [(503, 503), (401, 429)])
def test_an_error_that_the_app_handles_is_counted_only_if_it_is_the_clients(status, then):
    def user():
        raise LookupError

    app = protect(FastAPI(), Policy(client=Depends(user), quota="2/month"))
    app.add_exception_handler(LookupError, lambda request, error: Response(status_code=status))
    app.get("/")(lambda who=Depends(user): who)
    assert [TestClient(app).get("/").status_code for _ in range(3)] == [status, status, then]
