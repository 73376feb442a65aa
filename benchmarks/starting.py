"""What protect adds to the start of an app with intricate models, and to a plan's first request."""

import gc
from itertools import pairwise
from time import perf_counter
from typing import Annotated, Any

from fastapi import FastAPI
from fastapi.openapi.models import Schema
from fastapi.testclient import TestClient
from pydantic import create_model

from benchmarks.report import table
from limits_middleware import Policy, Rule, protect

ROUTES = 3


def _linked(count: int, links: int) -> Any:
    """Each model has a Rule, and refers to the next ``links`` models."""
    models: dict[str, Any] = {}
    for number in range(count):
        others = (f"M{(number + step) % count}" for step in range(1, links + 1))
        fields: dict[str, Any] = {name.lower(): (f"list[{name}]", []) for name in others}
        fields["text"] = Annotated[str, Rule(max_bytes=99)], ""
        models[f"M{number}"] = create_model(f"M{number}", **fields)
    models["M0"].model_rebuild(_types_namespace=models)
    return models["M0"]


def _times(model: Any, *, is_protected: bool) -> list[float]:
    """The seconds to start, for the first request, and for the first under a plan."""

    async def take(body: Any) -> None:
        pass

    take.__annotations__["body"] = model
    app = FastAPI()
    plan = Policy(max_body="1 MiB")
    for number in range(ROUTES):
        app.post(f"/{number}")(take)
    gc.collect()
    marks = [perf_counter()]
    if is_protected:
        protect(app, policy_for=lambda scope: plan if scope["query_string"] else None)
    with TestClient(app) as client:
        marks.append(perf_counter())
        for path in ("/0", "/0?plan"):
            client.post(path, json={}).raise_for_status()
            marks.append(perf_counter())
    return [end - start for start, end in pairwise(marks)]


def main() -> None:
    models = {
        "FastAPI's own `Schema`": Schema,
        "12 models that all refer to each other": _linked(12, 12),
        "50 models that each refer to 5": _linked(50, 5),
        "50 models that all refer to each other": _linked(50, 50),
    }
    rows = []
    for name, model in models.items():
        bare = _times(model, is_protected=False)
        ours = _times(model, is_protected=True)
        rows.append(
            [name, *(f"{max(b - a, 0) * 1000:,.0f}" for a, b in zip(bare, ours, strict=True))]
        )
    header = ["Body of three routes", "Start-up", "First request", "First request on a plan"]
    table("Milliseconds that protect adds", header, rows)
