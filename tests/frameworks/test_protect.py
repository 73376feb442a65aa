import subprocess
import sys
from contextlib import asynccontextmanager
from typing import Annotated, Any

import pytest
from fastapi import Body, FastAPI, Header, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient

from limits_middleware import Policy, PolicyError, Rule, limits, protect
from tests.support.harness import dumps, route
from tests.support.protected_app import PROTECTED, Four, Link, add_routes


def mounted():
    outer = protect(FastAPI())
    outer.mount("/api", CORSMiddleware(add_routes(FastAPI())))
    return TestClient(outer, base_url="http://testserver/api")


@pytest.fixture(params=["before", "after", "mounted"])
def client(request):
    if request.param == "mounted":
        return mounted()
    return TestClient(PROTECTED if request.param == "before" else protect(add_routes(FastAPI())))


def test_rules_beside_the_model_apply(client):
    text, link = {"kind": "text", "text": "ééé"}, {"kind": "link", "url": "x" * 99}
    for path in ("/notes", "/hidden/a/b"):
        assert client.post(path, json={"title": "ééé"}).json()["pointer"] == "/title"
    assert client.post("/notes", json={"parts": [text]}).json()["pointer"] == "/parts/0/text"
    assert client.post("/notes", json={"parts": [link] * 3}).json()["rule"] == "max_items"
    answer = client.post("/notes", json={"title": None, "parts": [link], "copies": 10**6})
    assert answer.json() == limits.MAX_RECALL_LIMIT
    assert (client.get("/search?limit=99").json(), client.get("/search?q=large").status_code) == (
        9,
        413,
    )
    for name, size, status in (("four", 5, 200), ("large", 5, 413), ("four", 6, 413)):
        answer = client.post("/upload", data={"name": name}, files={"file": b"x" * size})
        assert answer.status_code == status


def test_the_document_and_the_apps_own_refusals(client):
    rows = client.get("/openapi.json").json()["paths"]["/notes"]["post"]["x-limits"]
    assert {"title", "parts[*].text"} <= {row.get("path") for row in rows}
    assert client.get("/pages").json()["limit"] == "MAX_FRAGMENTS"


def test_the_tighter_defaults_are_for_where_a_schema_says_nothing(client):
    def limit(counts):
        return client.post("/notes", json={"counts": counts}).json()["limit"]

    assert limit({"k" * 1025: []}) == "PROTECT_MAX_KEY_BYTES"
    assert limit({"k": [0] * 100_000}) == "PROTECT_MAX_VALUES"
    assert limit({"k" * 1024: [""] * 90_000}) == "PROTECT_MAX_KEY_COPIES"
    assert limit({"k" * 1024: [[[[[[]]]]], *[0] * 30_000]}) == "PROTECT_MAX_KEY_COPIES"
    assert client.post("/notes", json={"counts": {"k" * 200: [0] * 99_000}}).status_code == 200
    assert client.post("/links", json=[{}] * 40_000).json()["rule"] == "max_count"
    assert client.post("/links", json=[{"kind": "link", "url": ""}] * 33_333).json() == 33_333
    assert client.post("/vector", json=[0] * 200_000).json() == 200_000


@pytest.mark.parametrize(
    ("settings", "rules"),
    [
        ({"max_values": 65_536}, ["max_key_copies", "max_count"]),
        ({"max_values": 131_072}, ["max_key_copies", "max_count"]),
        ({"max_key_copies": "1 GiB"}, [None, "max_count"]),
        ({"max_values": None}, [None, None]),
    ],
)
def test_a_max_values_of_its_own_keeps_the_bounds_on_validation(settings, rules):
    """A learned policy has one for each route."""
    app = protect(FastAPI(), Policy(**settings))

    @app.post("/")
    def take(body: dict[str, list[Link]]):
        pass

    with TestClient(app) as client:
        bodies = ({"k" * 1024: [None] * 50_000}, {"k": [{}] * 50_000})
        assert [client.post("/", json=body).json().get("rule") for body in bodies] == rules


@pytest.mark.parametrize("key", ["k", "é" * 512, "\ud800" * 300, "\x00" * 1024])
def test_validation_errors_are_few_and_short(client, key):
    body, headers = dumps({"counts": {key: ["secret"] * 500}}), {"content-type": "application/json"}
    answer = client.post("/notes", content=body, headers=headers)
    assert (answer.status_code, len(answer.content) <= 8192) == (422, True)
    assert 0 < len(answer.json()["detail"]) <= limits.MAX_VALIDATION_ERRORS
    assert "secret" not in answer.text


def test_other_answers_are_as_before():
    bare, guarded = TestClient(add_routes(FastAPI())), TestClient(PROTECTED)
    for method, path, body in (
        ("POST", "/notes", {"copies": 0, "free": 5, "parts": [{"kind": "other"}]}),
        ("POST", "/notes", None),
        ("POST", "/notes", {}),
        ("PUT", "/notes", {}),
        ("GET", "/nowhere", None),
        ("GET", "/search?limit=x", None),
    ):
        before, after = (client.request(method, path, json=body) for client in (bare, guarded))
        expected = before.json()
        for error in expected["detail"] if before.status_code == 422 else ():
            del error["input"]
        assert (after.status_code, after.json()) == (before.status_code, expected)


@pytest.mark.parametrize("protected_first", [True, False])
def test_it_sits_inside_cors_and_outside_other_middleware(protected_first):
    app, read = add_routes(FastAPI()), []
    if protected_first:
        protect(app)

    @app.middleware("http")
    async def log(request: Request, call_next):
        read.append(await request.body())
        return await call_next(request)

    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    app.add_exception_handler(RequestValidationError, lambda *_: JSONResponse("mine", 400))
    client = TestClient(app if protected_first else protect(app), headers={"origin": "https://a"})
    answer = client.post("/notes", json={"title": "large"})
    assert (answer.status_code, answer.headers["access-control-allow-origin"], read) == (
        413,
        "*",
        [],
    )
    assert client.post("/notes", json={"free": 1}).json() == "mine"


def test_ones_own_policy_and_each_plan_lie_over_the_derived_rules():
    own, plan = (route("POST /notes", fields={"free": Rule(max_bytes=n)}) for n in (1, 2))
    app = protect(
        add_routes(FastAPI()), own, policy_for=lambda s: plan if s["query_string"] else None
    )
    for path, status in (("/notes", 413), ("/notes?paid", 200)):
        assert TestClient(app).post(path, json={"free": "ab"}).status_code == status
        assert TestClient(app).post(path, json={"title": "large"}).status_code == 413


def test_routes_added_at_start_up_count_and_a_mistake_stops_it():
    @asynccontextmanager
    async def lifespan(app):
        add_routes(app)
        yield

    with TestClient(protect(FastAPI(lifespan=lifespan))) as client:
        assert client.post("/notes", json={"title": "large"}).status_code == 413
    app = protect(FastAPI())

    @app.get("/")
    def named(q: Annotated[str, Rule(max_bytes="NOWHERE")]):
        pass

    with pytest.raises(PolicyError, match="NOWHERE"), TestClient(app):
        pass


def test_what_cannot_be_derived_is_said_and_the_rest_still_is():
    app = add_routes(protect(FastAPI(), Policy()))

    @app.post("/odd", openapi_extra={"requestBody": {"content": {"a": object()}}})
    def odd():
        pass

    @app.get("/who")
    def who(name: Annotated[Four, Header()]):
        pass

    @app.post("/tags")
    def tags(tags: Annotated[list[dict[Four, int]], Rule(max_bytes=4)]):
        pass

    @app.post("/any")
    def anything(text: Annotated[Any, Body()]):
        pass

    with pytest.warns(UserWarning) as caught:
        assert (
            TestClient(app)
            .post("/any", content="plain", headers={"content-type": "text/plain"})
            .status_code
            == 200
        )
        assert TestClient(app).post("/notes", json={"title": "large"}).status_code == 413
    said = " ".join(str(warning.message) for warning in caught)
    for words in ("/odd has no schema", "header parameter 'name'", "is no string", "keys of [*]"):
        assert words in said


def test_mistakes_are_raised_at_the_call():
    for mistake in (lambda: protect(object()), lambda: protect(FastAPI(), recrd="x")):
        with pytest.raises(TypeError):
            mistake()
    with pytest.raises(TypeError, match=r"Pass Policy\(max_body=\.\.\.\) after the app"):
        protect(FastAPI(), max_body="1 MiB")
    with pytest.raises(RuntimeError, match="once"):
        protect(PROTECTED)


def test_importing_the_package_does_not_import_fastapi():
    script = "import sys, limits_middleware; sys.exit('fastapi' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
