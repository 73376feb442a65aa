"""What an operator has: the switches, the client's name, spans, and where requests wait."""

import asyncio
import json
import threading
from typing import Annotated

import anyio
import pytest
from fastapi import Depends, FastAPI, Header, Request
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from benchmarks.servers import asgi, running
from limits_middleware import (
    LimitsMiddleware,
    Policy,
    PolicyError,
    RoutePolicy,
    Rule,
    __version__,
    guard_of,
    protect,
)
from limits_middleware.cli.main import main
from limits_middleware.observe.places import where_waiting
from tests.support.guarded import until
from tests.support.harness import Spy, call

SECRET = "sk-" + "0123456789"


def service(policy=None, **options):
    app = protect(FastAPI(), policy, **options)

    @app.post("/notes")
    async def add_note(q: Annotated[str, Rule(max_bytes=1)] = "", seconds: float = 0):
        await asyncio.sleep(seconds)

    return app


def test_a_switch_overrides_every_route_and_plan_and_is_logged(monkeypatch, caplog):
    monkeypatch.setenv("LIMITS_MODE", " Report ")
    monkeypatch.setenv("LIMITS_MAX_CONCURRENT", "none")
    monkeypatch.setenv("LIMITS_MAX_MEMORY", "3 GiB")
    plan = Policy([RoutePolicy("/notes", mode="enforce", max_concurrent=1)], max_memory="none")
    with TestClient(service(policy_for=lambda scope: plan)) as http:
        assert "LIMITS_MODE=Report overrides mode in every policy and plan" in caplog.messages
        assert caplog.text.count("overrides") == 3
        assert http.post("/notes?q=long").status_code == 200
    assert "would refuse" in caplog.text
    rows = {row["rule"]: row for row in plan.inventory()}
    assert (rows["max_memory"]["value"], rows["max_memory"]["source"]) == (3 * 2**30, "environment")
    assert rows["max_concurrent"]["value"] is None


def test_protect_starts_in_a_new_process_under_the_switches():
    env = {"LIMITS_MODE": "report", "GUARD": "ours"}
    with running(asgi("uvicorn", "benchmarks.hungry_app:app"), env) as server:
        assert "LIMITS_MODE=report overrides" in server.log


def test_a_wrong_switch_stops_a_server_whose_middleware_is_made_late(tmp_path):
    (tmp_path / "main.py").write_text(
        "from fastapi import FastAPI\nfrom limits_middleware import LimitsMiddleware\n"
        "app = FastAPI()\napp.add_middleware(LimitsMiddleware)"
    )
    starting = running(asgi("uvicorn", "main:app"), {"LIMITS_MODE": "off"}, cwd=tmp_path)
    with pytest.raises(RuntimeError, match="LIMITS_MODE: unknown value"), starting:
        pass


def test_a_refusal_names_the_apps_route_even_if_that_has_no_rules(caplog):
    app = service(Policy(max_body=1))
    app.put("/plain/{id}")(lambda: "ok")
    assert TestClient(app).put("/plain/7", content="12").status_code == 413
    assert "refused PUT /plain/{id}: 413" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [("LIMITS_MODE", "off"), ("LIMITS_MAX_CONCURRENT", "-1"), ("LIMITS_MAX_MEMORY", "512")],
)
def test_a_wrong_switch_is_named(name, value, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(PolicyError, match=f"^{name}: "):
        Policy()


@pytest.mark.parametrize(
    ("client", "peer", "shown"),
    [
        ("address", "10.1.2.3", "10.1.2.3"),
        ("address", "2001:db8::7", "2001:db8::/64"),
        (lambda scope: {"id": 42}, "", "42"),
        (lambda scope: "acme\nrefused /fake", "", "acme\nrefused /fake"),
        ("header:authorization", "", "#"),
        (lambda scope: SECRET, "", "#"),
        (lambda scope: f"key:{SECRET}", "", "#"),
        (lambda scope: "a basic user", "", "#"),
        (lambda scope: "in=a cookie", "", "#"),
        (lambda scope: "in a query", "", "#"),
        (lambda scope: "a-long-token-in-the-path", "", "#"),
        (lambda scope: "acme", "", "acme"),
    ],
)
def test_a_refusal_names_its_client_but_no_secret(client, peer, shown, caplog):
    names = []
    policy = Policy(max_body=1, client=client)
    guard = LimitsMiddleware(
        Spy(), policy, on_refusal=lambda _, s: names.append(s["limits"].client)
    )
    headers = {"authorization": f"Bearer {SECRET}"}
    headers |= {
        "proxy-authorization": "Basic YSBiYXNpYyB1c2VyOg==",
        "cookie": r's="in\075a cookie"',
    }
    request = "POST /acme/a-long-token-in-the-path?k=in+a+query"
    asyncio.run(call(guard, b"12", request=request, headers=headers, client=(peer, 1)))
    [name], [line] = names, caplog.messages
    assert name == shown or (name[0] == shown and len(name) == 9)
    assert line.endswith(f"[client {json.dumps(name)}]")
    assert SECRET not in line


async def test_the_current_span_gets_the_refusal_and_the_wait():
    def tenant(key: str = Header()):
        return key

    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter := InMemorySpanExporter()))
    app = service(Policy(max_concurrent=1, client=Depends(tenant)))
    FastAPIInstrumentor.instrument_app(app, tracer_provider=provider)
    asks = [("seconds=0.2", b""), ("", b""), ("", b"x" * 11 * 2**20)]
    for_spans = {"headers": {"key": SECRET}}
    await asyncio.gather(*(call(app, b, request=f"POST /notes?{q}", **for_spans) for q, b in asks))
    spans = [dict(span.attributes) for span in exporter.get_finished_spans() if span.parent is None]
    [refused] = [span for span in spans if "limits.rule" in span]
    assert (refused["limits.rule"], refused["limits.limit"]) == ("max_body", "DEFAULT_MAX_BODY")
    assert any(span.get("limits.waited", 0) > 0 for span in spans)
    assert SECRET not in repr(spans)


async def test_guard_of_gives_usage_reset_and_reloading(recwarn):
    app = protect(FastAPI(), Policy([RoutePolicy("GET /", quota="1/day")]))
    guard = guard_of(app)
    app.get("/")(lambda: "ok")

    async def statuses():
        return [(await call(app, request="GET /")).status for _ in range(2)]

    assert await statuses() == [200, 429]
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 1
    await guard.reset("127.0.0.1")
    assert await statuses() == [200, 429]
    guard.policy = Policy([RoutePolicy("GET /", quota="2/day")])
    assert await statuses() == [200, 429]
    assert not recwarn.list
    with pytest.raises(TypeError, match="no guard"):
        guard_of(FastAPI())


def test_the_document_gains_little_and_no_quota_or_is_left_alone():
    app = service(Policy.preset("openai", quota="12345/day"))
    app.post("/v1/chat/completions")(lambda: "ok")
    app.get("/things")(lambda: "ok")
    document = app.openapi()
    assert "12345" not in json.dumps(document)
    assert len(json.dumps(document["paths"]["/v1/chat/completions"])) < 4000
    responses = document["paths"]["/things"]["get"]["responses"]
    assert [*responses] == ["200", "429", "503"]
    assert responses["503"] == {"$ref": "#/components/responses/LimitProblem503"}
    assert "LimitProblem503" in document["components"]["responses"]
    with TestClient(service(openapi=False)) as http:
        assert "503" not in http.get("/openapi.json").text


def test_the_inventory_of_an_app_has_every_route(capsys):
    assert main(["inventory", "benchmarks.throughput:build", "--json"]) == 2
    assert main(["inventory", "tests.observe.test_operating:INVENTORIED", "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    routes = {row.pop("route"): row for row in found["routes"]}
    assert (routes["POST /notes"]["rules"], routes["POST /notes"]["quota"]) == (1, "9 requests/day")
    assert routes["GET /healthz"] == {
        "mode": "enforce",
        "max_body": "10 MiB",
        "rules": 0,
        "seats": "auto, and a thread",
        "memory": "not held",
        "client": "address",
        "quota": "none",
        "validation": "unchanged",
    }
    assert routes["POST /lists"]["validation"] == "bounded"
    assert ("POST /notes", "?q") in {(row["route"], row["path"]) for row in found["limits"]}


INVENTORIED = service(Policy(quota="9/day", client="header:key"))
INVENTORIED.get("/healthz")(lambda: "ok")


@INVENTORIED.post("/lists")
def add_lists(lists: list[list[int]]): ...


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"limits-middleware {__version__}\n"


@pytest.mark.parametrize("guard", [protect, LimitsMiddleware])
@pytest.mark.parametrize(
    ("paths", "function"),
    [
        (["/dependency"] * 3, "get_session"),
        (["/thread"] * 3, "in_a_thread"),
        (["/stream"] * 3, "events"),
        (["/stream", "/thread", "/dependency"], None),
    ],
)
async def test_the_place_where_requests_wait(guard, paths, function):
    async def get_session(request: Request):
        scopes.append(request.scope)
        await is_over.wait()
        yield

    def in_a_thread(request: Request):
        scopes.append(request.scope)
        thread_may_go.wait(10)

    async def stream(request: Request):
        async def events():
            scopes.append(request.scope)
            await is_over.wait()
            yield b""

        return StreamingResponse(events())

    api = FastAPI()
    api.get("/dependency", dependencies=[Depends(get_session)])(lambda: "ok")
    api.get("/thread")(in_a_thread)
    api.get("/stream")(stream)

    @api.middleware("http")
    async def in_another_task(request, call_next):
        return await call_next(request)

    app, scopes = guard(api), []
    is_over, thread_may_go = anyio.Event(), threading.Event()
    asking = asyncio.gather(*(call(app, request=f"GET {path}") for path in paths))
    await until(lambda: len(scopes) == 3)
    await asyncio.sleep(0.05)
    place = where_waiting(scopes)
    is_over.set()
    thread_may_go.set()
    await asking
    file, _, name = place.partition(" in ")
    assert (file.partition(":")[0], name) == (
        ("test_operating.py", function) if function else ("", "")
    )
