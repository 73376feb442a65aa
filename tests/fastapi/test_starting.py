"""An app that starts bare starts protected, and a FastAPI that we can't guard is named."""

import subprocess
import sys
import textwrap
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Annotated

import fastapi
import pydantic
import pytest
from fastapi import FastAPI
from fastapi.openapi.models import Schema
from fastapi.testclient import TestClient
from pydantic import BaseModel, create_model

from limits_middleware import Limit, PolicyError, Rule, protect
from tests.support.one_parameter import model, serving

Short = Annotated[str, Rule(max_bytes=4)]


def run(script):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=100)


def test_models_that_all_refer_to_each_other():
    names = [f"M{n}" for n in range(12)]
    links = {name.lower(): (f"list[{name}]", []) for name in names}
    models = {name: create_model(name, text=(Short, ""), **links) for name in names}
    for one in models.values():
        one.model_rebuild(_types_namespace=models)
    with serving(models["M0"]) as client:
        body = {"m3": [{"m7": [{"m3": [{"m11": [{"m5": [{"text": "large"}]}]}]}]}]}
        assert client.post("/", json=body).json()["pointer"] == "/m3/0/m7/0/m3/0/m11/0/m5/0/text"


def test_fastapis_own_schema_model():
    with serving(Schema) as client:
        body = {"properties": {"a": {"anyOf": [{"items": {"type": "string"}}, True]}}}
        assert client.post("/", json=body).status_code == 200


def test_an_endpoint_that_cannot_be_hashed():
    @dataclass
    class Endpoint:
        greeting: str

        def __call__(self, name: Short):
            return f"{self.greeting} {name}"

    app = protect(FastAPI())
    app.get("/")(Endpoint("Hello"))
    with TestClient(app) as client:
        assert [client.get(f"/?name={name}").status_code for name in ("Ada", "Grace")] == [200, 413]


@pytest.mark.skipif(pydantic.VERSION.startswith("2.9."), reason="FastAPI itself fails")
def test_a_type_that_is_defined_only_after_the_start():
    class Early(BaseModel):
        late: "Late"  # noqa: F821

    with serving(Early) as client:
        Early.model_rebuild(_types_namespace={"Late": model(Short)})
        adapter = client.app.routes[-1].dependant.body_params[0]._type_adapter
        adapter.rebuild(_types_namespace={"Late": model(Short)})
        assert client.post("/", json={"late": {"a": "large"}}).status_code == 413


def test_a_limit_of_the_apps_own():
    client = serving(model(Annotated[str, Rule(max_bytes=Limit("MAX_TITLE", 4))]))
    assert client.post("/", json={"a": "large"}).json()["limit"] == "MAX_TITLE"


@pytest.mark.skipif(
    not find_spec("fastapi._compat").submodule_search_locations
    or not find_spec("fastapi._compat.v1"),
    reason="this FastAPI takes no such models",
)
def test_a_model_of_pydantic_1():
    from pydantic import v1

    with serving(v1.create_model("Old", a=(int, ...))) as client:
        assert client.post("/", json={"a": 1}).status_code == 200

    class Ruled(v1.BaseModel):
        a: Short

    with pytest.raises(PolicyError, match=r"pydantic\.v1"), serving(Ruled):
        pass


MOVED = {
    "an old FastAPI": ("fastapi.__version__ = '0.110.0'", "needs at least FastAPI 0.115"),
    "pydantic's metadata": (
        "rename('fastapi.types', 'pydantic_js_annotation_functions')",
        "a Rule in a model got 200",
    ),
    "a route's dependant": (
        "rename('fastapi.route_rules', 'dependant')",
        "a Rule in a model got 200",
    ),
    "the cache of dependencies": ("rename('fastapi.lookup', 'dependency_cache')", "can't enforce"),
}
if hasattr(fastapi.routing, "_IncludedRouter"):
    MOVED["included routers"] = (
        "rename('fastapi.routes', 'effective_route_context')",
        "can't enforce",
    )
    MOVED["their routers"] = ("rename('fastapi.routes', 'original_router')", "added later got 200")


@pytest.mark.parametrize(("change", "said"), MOVED.values(), ids=MOVED)
def test_it_fails_loudly_when_its_ground_moves(change, said):
    """Looking for a name that doesn't exist is the same as the name having been changed."""
    result = run(f"""
        import importlib, inspect, fastapi, limits_middleware

        def rename(module, name):
            module = importlib.import_module("limits_middleware." + module)
            exec(inspect.getsource(module).replace(f'"{{name}}"', '"moved"'), vars(module))

        {change}
        limits_middleware.protect(fastapi.FastAPI())
    """)
    last = result.stderr.splitlines()[-1]
    assert last.startswith("RuntimeError: protect()")
    assert said in last
    assert f"and pydantic {pydantic.VERSION}" in last


def test_the_self_check_logs_nothing_and_patches_nothing():
    result = run("""
        import logging, fastapi, fastapi.dependencies.utils as utils, limits_middleware

        logging.basicConfig(level=logging.INFO)
        before = dict(vars(utils)), dict(vars(fastapi.routing))
        limits_middleware.protect(fastapi.FastAPI())
        assert before == (vars(utils), vars(fastapi.routing))
    """)
    assert (result.returncode, result.stderr) == (0, "")


INSTRUMENTS = {
    "Sentry": "sentry_sdk.init('http://a@127.0.0.1:9/1', transport=Kept, traces_sample_rate=1)",
    "OpenTelemetry": "FastAPIInstrumentor.instrument_app(app, tracer_provider=provider)",
    "OpenTelemetry for all": "FastAPIInstrumentor().instrument(tracer_provider=provider)",
}


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("instrument", INSTRUMENTS.values(), ids=INSTRUMENTS)
def test_beside_instrumentation(instrument, is_first):
    guard = "protect(app, Policy(client=Depends(who)))"
    steps = [instrument, guard] if is_first else [guard, instrument]
    is_global = "instrument_app" not in instrument
    steps.insert(int(is_first and is_global), "app = fastapi.FastAPI()")
    is_traced = is_first or "()." not in instrument
    result = run(f"""
        from __future__ import annotations
        from typing import Annotated
        import fastapi, sentry_sdk
        from fastapi import Depends, File, UploadFile
        from fastapi.testclient import TestClient
        from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
        from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
        from limits_middleware import Policy, Rule, protect

        class Kept(sentry_sdk.Transport, SpanProcessor):
            def capture_envelope(self, envelope):
                traced.append(envelope)
            on_end = capture_envelope

        def who():
            lookups.append("ada")
            return "ada"

        traced, lookups, provider = [], [], TracerProvider()
        provider.add_span_processor(Kept())
        {"; ".join(steps)}
        assert not traced

        @app.post("/", dependencies=[Depends(who)])
        def upload(file: Annotated[UploadFile, Rule(max_bytes=4)] = File()):
            pass

        with TestClient(app) as client:
            answers = [client.post("/", files={{"file": data}}) for data in (b"four", b"large")]
        assert [answer.status_code for answer in answers] == [200, 413]
        assert len(lookups) == 2 and bool(traced) == {is_traced}
    """)
    assert result.returncode == 0, result.stderr
