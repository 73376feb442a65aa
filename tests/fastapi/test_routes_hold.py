"""Under protect, a Rule holds however its route is reached."""

import json
from typing import Annotated

import fastapi
import pytest
from fastapi import (
    APIRouter,
    Depends,
    FastAPI,
    Header,
    HTTPException,
    Query,
    Request,
    Response,
    UploadFile,
    WebSocket,
)
from fastapi.routing import APIRoute
from fastapi.testclient import TestClient
from pydantic import BeforeValidator, Field, StringConstraints
from pydantic.json_schema import SkipJsonSchema
from starlette.websockets import WebSocketDisconnect

from limits_middleware import Policy, PolicyError, Rule, protect
from tests.fastapi.test_rules_hold import FINE, LONG, Few, Short, Tree, tree
from tests.support.one_parameter import model, serving


def test_the_method_query_a_dependency_and_a_websocket():
    client = serving(model(Short), method="QUERY")
    assert client.request("QUERY", "/", json={"a": LONG}).status_code == 413
    app = protect(FastAPI())

    def name(q: Short = Query()):
        return q

    @app.get("/", dependencies=[Depends(name)])
    def get():
        pass

    @app.websocket("/ws")
    async def talk(socket: WebSocket, q: Short):
        await socket.accept()

    client = TestClient(app)
    assert [client.get("/", params={"q": q}).status_code for q in (FINE, LONG)] == [200, 413]
    with pytest.raises(WebSocketDisconnect), client.websocket_connect(f"/ws?q={LONG}"):
        pass


@pytest.mark.parametrize("included", [False, True])
def test_a_route_that_is_added_late(included):
    app, router = protect(FastAPI()), APIRouter()
    app.include_router(router)
    with TestClient(app) as client:
        assert client.post("/late").status_code == 404

        @(router if included else app).post("/late")
        def late(tree: Tree):
            pass

        if client.post("/late").status_code == 404:  # An earlier FastAPI copies a router's routes.
            app.include_router(router)
        assert client.post("/late", json={"name": LONG}).status_code == 413


def test_each_of_two_routes_that_look_alike_has_its_own_rules():
    app, one, other = protect(FastAPI()), FastAPI(), FastAPI()

    @app.post("/n/{id:int}")
    @one.post("/x")
    def capped(tree: Tree):
        pass

    @app.post("/n/{id}")
    @other.post("/x")
    def free(anything: dict):
        pass

    app.host("one.test", one)
    app.host("other.test", other)
    urls = ("/n/1", "/n/a", "http://one.test/x", "http://other.test/x")
    statuses = [TestClient(app).post(url, json={"name": LONG}).status_code for url in urls]
    assert statuses == [413, 200, 413, 200]


def test_a_route_class_that_decodes_the_body():
    class Reversed(Request):
        async def body(self):
            return (await super().body())[::-1]

    class Decoding(APIRoute):
        def get_route_handler(self):
            async def handle(request):
                return await handler(Reversed(request.scope, request.receive))

            handler = super().get_route_handler()
            return handle

    client = serving(Tree, route_class_override=Decoding)
    client.headers["content-type"] = "application/json"
    bodies = (json.dumps({"name": name})[::-1] for name in (FINE, LONG))
    assert [client.post("/", content=body).status_code for body in bodies] == [200, 413]


@pytest.mark.skipif(not hasattr(FastAPI, "mcp"), reason="this FastAPI has no MCP server")
def test_the_tools_of_the_apps_mcp_server():
    app = protect(FastAPI())

    @app.mcp().tool
    def save(text: Short, tree: Tree | None = None) -> str:
        return text

    def call(**arguments):
        params = {"name": "save", "arguments": arguments}
        body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return client.post(
            "/mcp", json=body, headers={"accept": "application/json, text/event-stream"}
        )

    with TestClient(app, base_url="http://localhost") as client:
        assert FINE in call(text=FINE).text
        assert (
            call(text=LONG).json()["result"]["content"][0]["text"]
            == "text is larger than 10 bytes."
        )
        assert call(text="", tree=tree(LONG, 9)).json()["result"]["isError"]


def test_a_late_route_with_such_a_rule_breaks_no_other():
    with serving(Short, Query()) as client:

        @client.app.get("/late")
        def late(v: Short = Header()): ...

        assert client.post("/?v=a").status_code == 200
        with pytest.raises(PolicyError, match="the header parameter"):
            client.get("/late")


def test_rules_hold_in_dependencies_while_some_are_overridden():
    def keys(v: dict[Short, int]): ...
    def original(): ...
    def override(q: Short = Query("")): ...

    client = serving(int, 0, dependencies=[Depends(keys), Depends(original)])
    client.app.dependency_overrides[original] = override
    answers = (
        client.post(f"/?q={query}", json={key: 1})
        for key, query in ((FINE, FINE), (LONG, FINE), (FINE, LONG))
    )
    assert [answer.status_code for answer in answers] == [200, 413, 413]


def test_a_plan_that_streams_bodies_still_holds_one_that_has_a_clamp():
    def guard(app, _):
        return protect(app, policy_for=lambda scope: Policy(hold=False))

    client = serving(model(Few), guard=guard)
    assert (client.post("/", json={"a": 99}).status_code, client.got[0].a) == (200, 10)


def test_head_gets_the_rules_and_the_client_of_the_get_that_it_runs():
    class AlsoHead(APIRoute):
        async def handle(self, scope, receive, send):
            await self.app(scope, receive, send)

    app, got = protect(FastAPI(), Policy(quota="1/hour", client=Depends(lambda org: org))), []
    if tuple(map(int, fastapi.__version__.split(".")[:2])) < (0, 170):  # From then on, it does.
        app.router.route_class = AlsoHead

    @app.get("/orgs/{org}/rows")
    def rows(limit: Few = 1):
        got.append(limit)

    answers = [TestClient(app).head(f"/orgs/{org}/rows?org=b&limit=1000000") for org in "aba"]
    assert ([answer.status_code for answer in answers], got) == ([200, 200, 429], [10, 10])


def test_a_middleware_that_dispatches_a_second_time():
    def try_under_v1(app):
        async def middleware(scope, receive, send):
            async def discard(message): ...

            await app(dict(scope), receive, discard)
            await app({**scope, "path": "/v1" + scope["path"]}, receive, send)

        return middleware

    app = protect(FastAPI())
    app.add_middleware(try_under_v1)

    @app.post("/v1/trees")
    def plant(tree: Tree): ...

    answers = (TestClient(app).post("/trees", json={"name": name}) for name in (FINE, LONG))
    assert [answer.status_code for answer in answers] == [200, 413]


def test_a_route_that_matches_its_own_way_and_is_asked_once():
    class AnyCase(APIRoute):
        def matches(self, scope):
            asked.append(scope["path"])
            return super().matches({**scope, "path": scope["path"].lower()})

    def handler(v: Annotated[UploadFile, Rule(max_bytes=10)]): ...

    app, asked = protect(FastAPI()), []
    app.router.add_api_route("/a", handler, methods=["POST"], route_class_override=AnyCase)
    assert TestClient(app).post("/A", files={"v": LONG.encode()}).status_code == 413
    assert asked == ["/A"]


def test_a_router_that_is_included_twice_and_in_an_app_without_a_guard():
    def short(q: Short = ""): ...

    router, app, other = APIRouter(), protect(FastAPI()), FastAPI()
    router.get("/get")(lambda: None)

    @router.websocket("/ws")
    async def talk(socket: WebSocket):
        await socket.accept()

    app.include_router(router, prefix="/free")
    for one in (app, other):
        one.include_router(router, prefix="/capped", dependencies=[Depends(short)])
    asked = ((app, "/free"), (app, "/capped"), (other, "/capped"))
    assert [TestClient(a).get(f"{p}/get?q={LONG}").status_code for a, p in asked] == [200, 413, 200]
    with (
        pytest.raises(WebSocketDisconnect),
        TestClient(app).websocket_connect(f"/capped/ws?q={LONG}"),
    ):
        pass


def test_a_route_that_a_middleware_adds_for_the_request_itself():
    app = protect(FastAPI())

    @app.middleware("http")
    async def load_lazily(request, call_next):
        @app.post("/late")
        def late(tree: Tree): ...

        return await call_next(request)

    assert TestClient(app).post("/late", json={"name": LONG}).status_code == 413


def test_an_app_that_takes_all_other_requests_is_guarded():
    app = protect(FastAPI(), Policy(quota="1/hour"))
    app.router.default = FastAPI()
    assert [TestClient(app).get("/other").status_code for _ in range(2)] == [404, 429]


def takes_a_map(body: dict[Short, int]): ...


def test_a_route_class_that_catches_crashes_lets_a_refusal_through():
    class Careful(APIRoute):
        def get_route_handler(self):
            async def careful(request):
                try:
                    return await handler(request)
                except HTTPException:
                    raise
                except Exception:
                    return Response(status_code=500)

            handler = super().get_route_handler()
            return careful

    app = protect(FastAPI())
    app.router.route_class = Careful
    app.post("/")(takes_a_map)
    assert TestClient(app).post("/", json={LONG: 1}).json()["rule"] == "max_bytes"


def test_a_router_of_ones_own_and_an_app_that_is_mounted_in_itself():
    class Logging(APIRouter):
        async def __call__(self, *arguments):
            await super().__call__(*arguments)

    app, router = protect(FastAPI()), Logging()
    router.post("/map")(takes_a_map)
    app.mount("/own", router)
    app.mount("/again", app)
    with TestClient(app) as client:
        for path in ("/own/map", "/again/own/map"):
            assert [client.post(path, json={key: 1}).status_code for key in (FINE, LONG)] == [
                200,
                413,
            ]


@pytest.mark.skipif(not hasattr(FastAPI, "mcp"), reason="this FastAPI has no MCP server")
@pytest.mark.parametrize(
    ("kind", "value", "runs"),
    [
        (Annotated[str, StringConstraints(strip_whitespace=True, max_length=3)], " ADA ", True),
        (Annotated[list[Short], BeforeValidator(str.split)], "a b", True),
        (model(Short, Field(alias="b"), populate_by_name=True), {"a": LONG}, False),
        (Short, FINE, True),
        (model(SkipJsonSchema[Short], ""), {"a": LONG}, False),
    ],
)
def test_a_tool_is_read_as_its_function_validates(kind, value, runs):
    app, ran = protect(FastAPI()), []

    @app.mcp().tool
    def save(given: kind, note: Annotated[str, Rule(max_bytes="MAX_FACT_BYTES")] = "") -> None:
        ran.append(given)

    params = {"name": "save", "arguments": {"given": value}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with TestClient(app, base_url="http://localhost") as client:
        client.post("/mcp", json=body, headers={"accept": "application/json, text/event-stream"})
    assert bool(ran) == runs
