import httpx
import pytest
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from limits_middleware import LimitExceeded, LimitsMiddleware, Policy, Rule, limit_exceeded_handler
from tests.support import frameworks
from tests.support.frameworks import FRAMEWORKS, on_fastapi, on_starlette, ran
from tests.support.harness import call, route

every_framework = pytest.mark.parametrize("build", FRAMEWORKS)
RULES = {"t": Rule(max_bytes=4), "n": Rule(clamp_max=5)}


@pytest.fixture(autouse=True)
def nothing_has_run():
    ran.clear()


def client(app):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")


@every_framework
async def test_refused_means_never_ran(build):
    app = LimitsMiddleware(build(), route("POST /{any}", fields=RULES, max_body=30))
    for path in ("/echo", "/ignore"):
        for chunks, status in (
            ([b'{"t":"12', b'345"}'], 413),
            ([b" " * 30, b" "], 413),
            ([b"[]"], 422),
        ):
            assert (await call(app, chunks, request=f"POST {path}")).status == status
    assert not ran
    answer = await client(app).post("/echo", json={"t": "1234", "n": 99})
    assert (answer.json(), answer.headers["limits-clamped"]) == ({"t": "1234", "n": 5}, "/n=5")


@every_framework
async def test_with_the_default_policy_an_app_behaves_as_before(build):
    upload = {"data": {"note": "é"}, "files": {"file": bytes(range(256)) * 8000}}
    requests = [
        ("/echo", {"json": {"a": ["é"]}}),
        ("/echo", {"content": b'{"a":'}),
        ("/ignore", {}),
    ]
    for path, options in (*requests, ("/sse", {"json": {}}), ("/upload", upload)):
        before = await client(build()).post(path, **options)
        after = await client(LimitsMiddleware(build())).post(path, **options)
        assert before.is_success != ("content" in options)
        assert (after.status_code, after.headers, after.text) == (
            before.status_code,
            before.headers,
            before.text,
        )
        assert path != "/sse" or after.text.count("data:") == 3


@every_framework
async def test_without_holding_the_client_gets_our_refusal_not_the_apps(build):
    app = LimitsMiddleware(build(), Policy(hold=False, max_body=8))
    answer = await call(app, [b"[1,2,", b"3,4]"], request="POST /echo", headers={"host": "a"})
    assert (answer.status, answer.json["rule"]) == (413, "max_body")


@pytest.mark.parametrize("hold", [True, False])
@pytest.mark.parametrize("position", range(3))
async def test_the_same_refusal_in_any_order_of_middleware(position, hold, caplog):
    async def catch_all(request, call_next):
        try:
            return await call_next(request)
        except Exception:
            return PlainTextResponse("oops", 500)

    stack = [Middleware(BaseHTTPMiddleware, dispatch=catch_all)] * 2
    stack.insert(position, Middleware(LimitsMiddleware, policy=Policy(max_body=8, hold=hold)))
    app = on_starlette(middleware=stack)
    answer = await call(app, [b"[1,2,", b"3,4]", b" "], request="POST /echo")
    assert (answer.status, answer.json["rule"]) == (413, "max_body")
    assert [record.exc_info for record in caplog.records] == [False]
    assert (await call(app, [b"[1,", b"2]"], request="POST /echo")).json == [1, 2]


async def test_a_refusal_has_cors_headers_when_we_are_added_first():
    app = on_fastapi()
    app.add_middleware(LimitsMiddleware, policy=Policy(max_body=8))
    app.add_middleware(CORSMiddleware, allow_origins=["https://a.example"], allow_methods=["*"])
    origin = {"origin": "https://a.example"}
    refused = await client(app).post("/echo", content=b"x" * 9, headers=origin)
    preflight = await client(app).options(
        "/echo", headers=origin | {"access-control-request-method": "POST"}
    )
    assert (refused.status_code, preflight.status_code) == (413, 200)
    assert refused.headers["access-control-allow-origin"] == origin["origin"]


@pytest.mark.parametrize("errors", ["problem", "openai"])
async def test_a_handlers_own_refusal_looks_like_ours(errors):
    app, policy = on_fastapi(), route("POST /{any}", fields=RULES, errors=errors)
    app.add_exception_handler(LimitExceeded, limit_exceeded_handler)
    app.post("/own")(lambda: policy.check("POST /own", {"t": "12345"}))
    seen = []
    http = client(
        LimitsMiddleware(app, policy, on_refusal=lambda refusal, scope: seen.append(refusal))
    )
    own, ours = await http.post("/own"), await http.post("/echo", json={"t": "12345"})
    assert (own.status_code, own.text) == (413, ours.text)
    assert own.headers["content-type"] == ours.headers["content-type"]
    assert seen == [seen[0]] * 2


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("build", [on_starlette, on_fastapi, frameworks.on_litestar])
def test_a_route_that_the_app_lacks_is_a_warning(build):
    for match in ("POST /ecko", "PUT /echo"):
        with pytest.warns(UserWarning, match="matches none of the app's routes. Did you mean"):
            LimitsMiddleware(build(), route(match))
    for match in ("POST /echo/", "/echo", "/{rest:path}"):
        LimitsMiddleware(build(), route(match))


@pytest.mark.filterwarnings("error")
def test_mounted_apps_and_unseen_routes_give_no_warning():
    app = on_starlette()
    app.mount("/inner", on_fastapi())
    app.mount("/opaque", frameworks.bare())
    for match in ("POST /inner/echo", "/opaque", "PUT /opaque/a/b"):
        LimitsMiddleware(app, route(match))
    LimitsMiddleware(frameworks.on_django(), route("POST /anything"))
