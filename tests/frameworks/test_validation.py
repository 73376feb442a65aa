"""Under protect, validation is bounded, and an ordinary mistake gets FastAPI's own answer."""

import json
import tracemalloc
from typing import Annotated, Literal

import pytest
from fastapi import Depends, Form, Request
from pydantic import BaseModel, BeforeValidator, Field, Json, create_model
from typing_extensions import TypeAliasType

from limits_middleware import Policy, Rule, limits
from tests.support.harness import dumps
from tests.support.one_parameter import model, serving

JSON = {"content-type": "application/json"}
Line = create_model("Line", **{f"key{n}": (int, ...) for n in range(10)})
Roomy = create_model("Roomy", **{f"key{n}": (int, 0) for n in range(40)})


class Leaf(BaseModel):
    field: str


class And(BaseModel):
    op: Literal["and"]
    args: "list[And | Or | Leaf]"


class Or(BaseModel):
    op: Literal["or"]
    args: "list[And | Or | Leaf]"


And.model_rebuild()


def nested(levels, leaf):
    return {"op": "or", "args": [nested(levels - 1, leaf)]} if levels else leaf


def unguarded(annotation):
    return serving(annotation, guard=lambda app, _: app)


class Order(BaseModel):
    name: Annotated[str, Field(max_length=5)]
    note: Annotated[str, Rule(max_bytes=99)] | list[int] = ""
    lines: Annotated[list[Line], Field(max_length=3)] = []
    counts: dict[str, int] = {}
    keys: dict[Annotated[str, Rule(max_bytes=9)], int | None] = {}
    filter: And | Or | None = None


@pytest.mark.parametrize(
    "body",
    [
        b"{}",
        b'{"name": "too long"}',
        b'{"name": ["a list"], "note": {}}',
        b'{"name": "a", "lines": [{}, {"key0": "x"}], "counts": {"a": "x", "b": []}}',
        b'{"name": "a", "lines": [1, 2, 3, 4], "keys": {"a": "x", "b": "y"}}',
        dumps({"name": "a", "filter": nested(2, {})}),
        dumps({"note": "x", "free": "x" * 20_000}),
        b'{"name": ',
        b"",
    ],
    ids=len,
)
@pytest.mark.parametrize("label", ["application/json", "text/plain"])
def test_an_ordinary_mistake_gets_fastapis_own_answer(body, label):
    clients = unguarded(Order), serving(Order)
    bare, guarded = (c.post("/", content=body, headers={"content-type": label}) for c in clients)
    assert (guarded.status_code, guarded.content) == (422, bare.content)


@pytest.mark.parametrize(
    "body",
    [
        {"k": ["secret" * 99] * 500},
        {"é" * 512: ["secret" * 20_000]},
        {"k": ["\ud800", "secret" * 20_000]},
        {"k": [b"\xff".decode("utf-8", "surrogateescape")]},
    ],
)
def test_an_answer_that_would_be_large_or_unwritable_is_cut(body):
    answer = serving(dict[str, list[int]]).post("/", content=dumps(body), headers=JSON)
    assert (answer.status_code, len(answer.content) <= 8192) == (422, True)
    assert 0 < len(answer.json()["detail"]) <= limits.MAX_VALIDATION_ERRORS
    assert "secret" not in answer.text


class Fork(Line):
    left: "Fork | None" = None
    right: "Fork | None" = None


def forked(levels):
    return dict.fromkeys(("left", "right"), forked(levels - 1)) if levels else {}


Value = TypeAliasType("Value", "dict[str, Value] | list[Value] | str | int | None")
EMPTY = [{}] * 20_000
WRONG = {
    "models that lack their keys": (model(list[Line], Field(max_length=100_000)), {"a": EMPTY}),
    "the same as Json": (model(Json[list[Line]]), {"a": json.dumps(EMPTY)}),
    "a union of them": (model(list[Line | Leaf]), {"a": EMPTY}),
    "a map's values": (dict[str, Line], {str(n): {} for n in range(20_000)}),
    "wrong values under a long key": (dict[str, list[int]], {"k" * 1000: [""] * 50_000}),
    "unknown keys": (model(int, extra="forbid"), {str(n): 0 for n in range(50_000)}),
    "errors that list many choices": (
        list[Literal[tuple(f"Europe/City_{n}" for n in range(600))]],
        [0] * 2000,
    ),
    "a tree of models": (Fork, forked(12)),
    "a recursive union": (And | Or, nested(14, {})),
    "a wide one": (And | Or, nested(7, {"op": "or", "args": [{}] * 5000})),
}


@pytest.mark.parametrize(("annotation", "body"), WRONG.values(), ids=WRONG)
def test_a_wrong_body_takes_little_more_than_it_is_charged(annotation, body):
    def note(request: Request):
        admissions.append(request.scope["limits"])

    admissions, content = [], dumps(body)
    client = serving(annotation, dependencies=[Depends(note)])
    client.post("/", json={})
    tracemalloc.start()
    try:
        assert client.post("/", content=content, headers=JSON).status_code == 422
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < min(3 * admissions[-1].cost + 10 * 2**20, 15 * 2**20)


def test_a_recursive_union_is_stopped_once_its_tries_multiply():
    client, leaf = serving(And | Or), {"field": "a"}
    assert client.post("/", json=nested(6, leaf)).status_code == 200
    assert client.post("/", json=nested(30, leaf)).json()["limit"] == "MAX_UNION_TRIES"
    wide = nested(6, {"op": "or", "args": [leaf] * 50})
    assert serving(And | Or, policy=Policy(max_values=9000)).post("/", json=wide).status_code == 422
    in_a_form = serving(model(Json[And | Or]), Form())
    answers = (in_a_form.post("/", data={"a": json.dumps(nested(n, leaf))}) for n in (6, 30))
    assert [answer.status_code for answer in answers] == [200, 422]


@pytest.mark.parametrize(
    ("annotation", "body"),
    [
        (list[float], [0.5] * 300_000),
        (list[Line], [{f"key{n}": n for n in range(10)}] * 12_000),
        (dict[int, int], {str(n): n for n in range(9000)}),
        (And | Or, nested(2, {"op": "and", "args": [{"field": "a"}] * 9000})),
        (list[Value | list[float]], [[0.5]] * 1500),
    ],
    ids=["floats", "models", "a map", "a union", "a recursive branch that often fails"],
)
def test_large_valid_bodies_pass_and_give_the_same_values(annotation, body):
    bare, guarded = unguarded(annotation), serving(annotation)
    assert [client.post("/", json=body).status_code for client in (bare, guarded)] == [200, 200]
    assert guarded.got == bare.got


def test_defaults_are_charged_and_capped():
    def cost(request: Request):
        costs.append(request.scope["limits"].cost)

    costs = []
    client = serving(list[Roomy], dependencies=[Depends(cost)])
    assert client.post("/", json=[{}] * 1000).status_code == 200
    assert costs[0] > 1000 * 40 * 50
    assert client.post("/", json=[{}] * 99_000).json()["rule"] == "max_count"
    lower = serving(list[Roomy], policy=Policy(max_values=4000))
    assert [lower.post("/", json=[{}] * n).status_code for n in (100, 101)] == [200, 422]
    as_text = serving(model(Json[list[Roomy]]), policy=Policy(max_values=4000))
    answers = (as_text.post("/", json={"a": json.dumps([{}] * n)}) for n in (100, 101))
    assert [answer.status_code for answer in answers] == [200, 422]


def take_out(given):
    return {"a": given.pop("old")}


@pytest.mark.parametrize(
    ("annotation", "body"),
    [
        (
            Annotated[model(Annotated[str, Rule(max_bytes=9)]), BeforeValidator(take_out)],
            {"old": 1},
        ),
        (model(Value), {"a": [[0.5]]}),
    ],
    ids=["a validator that changes its input", "a recursive alias"],
)
def test_our_checks_leave_no_trace_in_the_answer(annotation, body):
    bare, guarded = (c.post("/", json=body) for c in (unguarded(annotation), serving(annotation)))
    assert (guarded.status_code, guarded.text) == (422, bare.text)


def test_a_schemas_own_bound_becomes_a_cap_far_past_it():
    client = serving(Order)
    assert client.post("/", json={"name": "x" * 100_000}).json()["rule"] == "max_chars"
    assert client.post("/", json={"k" * 1025: 0}).json()["limit"] == "PROTECT_MAX_KEY_BYTES"
