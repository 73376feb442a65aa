import subprocess
import sys
from contextlib import asynccontextmanager
from typing import Annotated

import pytest
from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.testclient import TestClient

from limits_middleware import Policy, PolicyError, Rule, limits, protect
from tests.support.harness import route
from tests.support.protected_app import PROTECTED, add_routes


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


def test_the_apps_own_refusals(client):
    assert client.get("/pages").json()["limit"] == "MAX_FRAGMENTS"


def test_only_the_protected_apps_own_document_lists_the_limits():
    assert (
        mounted().get("/openapi.json").json()["paths"] == add_routes(FastAPI()).openapi()["paths"]
    )
    rows = TestClient(PROTECTED).get("/openapi.json").json()["paths"]["/notes"]["post"]["x-limits"]
    assert {"title", "parts[*].text"} <= {row.get("path") for row in rows}


def test_the_apps_edits_to_its_document_are_kept():
    app = add_routes(protect(FastAPI()))
    app.openapi()["info"]["x-logo"] = "a"
    app.openapi_schema["info"]["x-owner"] = "b"
    document = TestClient(app).get("/openapi.json").json()
    assert (document["info"]["x-logo"], document["info"]["x-owner"]) == ("a", "b")
    assert "x-limits" in document["paths"]["/notes"]["post"]


def test_a_saved_policy_that_names_a_retired_limit_still_opens(tmp_path):
    (tmp_path / "p.toml").write_text(
        'max_values = "PROTECT_MAX_VALUES"\nmax_key_copies = "PROTECT_MAX_KEY_COPIES"\n'
        '[[route]]\nmatch = "/x"\nmax_key_copies = 9'
    )
    assert Policy.from_toml(tmp_path / "p.toml").compiled.default.settings.max_values == 100_000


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
