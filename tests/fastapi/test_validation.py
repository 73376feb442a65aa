"""Under protect, validation is bounded, and an ordinary mistake gets FastAPI's own answer."""

import json
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import make_dataclass
from datetime import date
from typing import Annotated, Literal, NamedTuple

import pytest
from fastapi import Depends, Form, Request
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    OnErrorOmit,
    Secret,
    create_model,
)
from typing_extensions import TypeAliasType, TypedDict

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
        {"k": [[10**998] * 100]},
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
BY_KEY = {str(n): {} for n in range(20_000)}
TEN = [(f"key{n}", int) for n in range(10)]


def under_long_keys(levels, inner):
    return {str(levels) * 500: under_long_keys(levels - 1, inner)} if levels else inner


WRONG = {
    **{
        f"a {kind.__name__}": (model(kind[Line]), {"a": EMPTY})
        for kind in (deque, Sequence, set, frozenset)
    },
    **{
        f"a {kind.__name__}": (model(kind[str, list[Line]]), {"a": {"k": EMPTY}})
        for kind in (OrderedDict, defaultdict, Mapping)
    },
    "a secret": (model(Secret[list[Line]]), {"a": EMPTY}),
    "Json in a strict model": (model(Json[list[Line]], strict=True), {"a": json.dumps(EMPTY)}),
    "a union with numbers for tags": (
        Annotated[
            create_model("One", tag=(Literal[1], ...), a=(list[Line], ...))
            | create_model("Two", tag=(Literal[2], ...)),
            Field(discriminator="tag"),
        ],
        {"tag": 1, "a": EMPTY},
    ),
    "a Counter": (model(Counter[str]), {"a": BY_KEY}),
    "a tuple": (model(tuple[Line, ...]), {"a": EMPTY}),
    "a list in a tuple": (model(tuple[int, list[Line]]), {"a": [1, EMPTY]}),
    "named tuples": (list[NamedTuple("Row", TEN)], EMPTY),
    "dataclasses": (list[make_dataclass("Row", TEN)], EMPTY),
    "typed dicts": (list[TypedDict("Row", dict(TEN))], EMPTY),
    "a map's keys": (dict[int, dict], {f"k{n}": {} for n in range(50_000)}),
    "a union of lists": (list[Line] | list[Leaf], EMPTY),
    "long keys above a few wrong values": (model(Value), {"a": under_long_keys(58, [0.5] * 200)}),
    "costly right items before a wrong one": (list[Roomy], [*EMPTY, 1]),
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


def test_a_recursive_union_is_stopped_once_it_would_take_over_a_second(caplog):
    leaf = {"field": "a"}
    with serving(And | Or) as client:
        assert "POST /: the time to validate And | Or multiplies" in caplog.text
        assert client.post("/", json=nested(12, leaf)).status_code == 200
        for body in (nested(30, leaf), nested(12, {"op": "or", "args": [leaf] * 5000})):
            problem = client.post("/", json=body).json()
            assert (problem["status"], problem["limit"]) == (422, "MAX_VALIDATION_STEPS")
            assert problem["detail"].endswith("Nest it less deeply, or send less in one request.")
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
        (list[list[float]], [[0.12345] * 1536] * 700),
        (dict[str, list[tuple[int, int]]], {"k" * 1100: [[1, 2]] * 400_000}),
        (list[int | Roomy], [1] * 30_000),
        (
            model(Json[list[model(date, strict=True)]]),
            {"a": json.dumps([{"a": "2020-01-01"}] * 9000)},
        ),
        (model(list[OnErrorOmit[int]], Field(max_length=1000)), {"a": [None, 1] * 600}),
        (model(bytes, Field(max_length=99_000), val_json_bytes="base64"), {"a": "AAAA" * 30_000}),
    ],
    ids=[
        "floats",
        "models",
        "a map",
        "a union",
        "a recursive branch that often fails",
        "embeddings",
        "pairs under a long key",
        "numbers beside a large model",
        "strict dates in Json",
        "items that are left out",
        "bytes as base64",
    ],
)
def test_large_valid_bodies_pass_and_give_the_same_values(annotation, body):
    bare, guarded = unguarded(annotation), serving(annotation)
    assert [client.post("/", json=body).status_code for client in (bare, guarded)] == [200, 200]
    assert guarded.got == bare.got


@pytest.mark.parametrize(
    ("annotation", "wrap"),
    [(list[Roomy], list), (model(Json[list[Roomy]]), lambda rows: {"a": json.dumps(rows)})],
    ids=["models", "Json"],
)
def test_instances_are_charged_and_refused_only_past_the_budget(annotation, wrap):
    def note(request: Request):
        admissions.append(request.scope["limits"])

    admissions = []
    client = serving(annotation, policy=Policy(budget="16 MiB"), dependencies=[Depends(note)])
    assert client.post("/", json=wrap([{}] * 5000)).status_code == 200
    assert admissions[0].cost > 5000 * 40 * 40
    problem = client.post("/", json=wrap([{}] * 20_000)).json()
    assert (problem["status"], problem["rule"]) == (413, "budget")


def test_the_parse_of_a_json_string_is_charged_even_if_it_makes_no_models():
    def note(request: Request):
        admissions.append(request.scope["limits"])

    admissions, body = [], {"a": json.dumps([[]] * 50_000)}
    for kind in (str, Json):
        client = serving(model(kind), dependencies=[Depends(note)])
        assert client.post("/", json=body).status_code == 200
    assert admissions[1].cost - admissions[0].cost > 50_000 * 56


def test_a_branch_whose_dropped_errors_would_pass_the_budget_is_refused():
    client = serving(list[Line] | list[dict], policy=Policy(budget="16 MiB"))
    assert [client.post("/", json=[{}] * n).status_code for n in (2000, 20_000)] == [200, 413]


def test_a_large_wrong_body_gets_the_apps_own_first_errors():
    body = [*[{f"key{n}": n for n in range(10)}] * 3, *EMPTY]
    bare, guarded = (c.post("/", json=body) for c in (unguarded(list[Line]), serving(list[Line])))
    assert guarded.json()["detail"] == bare.json()["detail"][:10]


def test_errors_that_only_a_validator_makes_are_not_all_listed():
    def refuse(value):
        raise ValueError("no")

    answer = serving(list[Annotated[int, AfterValidator(refuse)]]).post("/", json=[0] * 6000)
    assert [error["type"] for error in answer.json()["detail"]] == ["too_many_errors"]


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
