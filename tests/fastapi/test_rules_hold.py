"""Under protect, a Rule holds however it is written."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from fastapi import (
    Body,
    Depends,
    File,
    Form,
    Header,
    Query,
    UploadFile,
)
from pydantic import (
    AfterValidator,
    AliasChoices,
    AliasPath,
    BaseModel,
    BeforeValidator,
    Field,
    Json,
    PlainValidator,
    RootModel,
    SkipValidation,
    WithJsonSchema,
    create_model,
    model_validator,
)
from typing_extensions import TypedDict

from limits_middleware import Policy, PolicyError, RoutePolicy, Rule
from tests.support.one_parameter import model, serving

Short = Annotated[str, Rule(max_bytes=10)]
Filled = Annotated[int, Rule(clamp_max=100, default=20)]
FINE, LONG = "x" * 10, "x" * 99


class Tree(BaseModel):
    name: Short = ""
    children: list["Tree"] = []


def tree(name, levels):
    return {"children": [{}, tree(name, levels - 1)]} if levels else {"name": name}


class Renamed(BaseModel):
    a: Short

    @model_validator(mode="before")
    @classmethod
    def from_old_name(cls, given):
        return {"a": given} if isinstance(given, str) else {"a": given.get("old", given.get("a"))}


class Capped(BaseModel):
    kind: Literal["capped"]
    text: Short


class Free(BaseModel):
    kind: Literal["free"]
    text: str


class OwnInit(BaseModel):
    a: Short

    def __init__(self, **given):
        super().__init__(**given)


@dataclass
class Data:
    a: Short


class Typed(TypedDict):
    a: Short


def split(value):
    return value.split(",") if isinstance(value, str) else value


def sent_as(kind, annotation, make, default=...):
    """``make`` gives the request's JSON, data, files, params or content, around a text."""
    return annotation, default, lambda text: {kind: make(text)}


def in_json(annotation, make=lambda t: {"a": t}, default=...):
    return sent_as("json", annotation, make, default)


def aliased(alias):
    return model(Short, Field(validation_alias=alias))


STYLES = {
    "= File()": sent_as(
        "files", Annotated[UploadFile, Rule(max_bytes=10)], lambda t: {"v": t.encode()}, File()
    ),
    "= Query()": sent_as("params", Short, lambda t: {"v": t}, Query()),
    "a hidden query": sent_as(
        "params", Short, lambda t: {"w": t}, Query(alias="w", include_in_schema=False)
    ),
    "a repeated query": sent_as("params", list[Short], lambda t: {"v": ["", t]}, Query()),
    "a query's model": sent_as("params", model(Short), lambda t: {"a": t}, Query()),
    "= Form()": sent_as("data", Short, lambda t: {"v": t}, Form()),
    "a form's model": sent_as("data", model(Short), lambda t: {"a": t}, Form()),
    "a form's renamed field": sent_as("data", Renamed, lambda t: {"old": t}, Form()),
    "= Body(embed=True)": in_json(Short, lambda t: {"v": t}, Body(embed=True)),
    "= Body()": in_json(Short, str, Body()),
    "raw bytes": sent_as(
        "content", Annotated[bytes, Rule(max_bytes=10)], lambda t: t[1:] + "\x01", Body()
    ),
    "populate_by_name": in_json(model(Short, Field(alias="A"), populate_by_name=True)),
    "AliasChoices": in_json(aliased(AliasChoices("b", "c")), lambda t: {"c": t}),
    "AliasPath": in_json(aliased(AliasPath("b", "c")), lambda t: {"b": {"c": t}}),
    "AliasPath to an item": in_json(aliased(AliasPath("b", 1)), lambda t: {"b": [LONG, t]}),
    "WithJsonSchema": in_json(model(Annotated[Short, WithJsonSchema({"type": "string"})])),
    "x-limits": in_json(model(str, Field(json_schema_extra={"x-limits": {"max_bytes": 10}}))),
    "Json in a form": sent_as(
        "data", Annotated[Json[model(Short)] | None, Form()], lambda t: {"v": json.dumps({"a": t})}
    ),
    "Json in JSON": in_json(model(Json[list[Short]]), lambda t: {"a": json.dumps([t])}),
    "a recursive model": in_json(Tree, lambda t: tree(t, 20)),
    "a validator that splits": in_json(
        model(Annotated[list[Short], BeforeValidator(split)]), lambda t: {"a": f"{FINE},{t}"}
    ),
    "a validator that renames": in_json(Renamed, lambda t: {"old": t}),
    "a string for a model": in_json(list[Renamed], lambda t: [t]),
    "one branch of a union": in_json(
        list[Capped | Free],
        lambda t: [{"kind": "free", "text": LONG}, {"kind": "capped", "text": t}],
    ),
    "a map's keys": in_json(dict[Short, int], lambda t: {t: 1}),
    "one item of a tuple": in_json(model(tuple[str, Short]), lambda t: {"a": [LONG, t]}),
    "a model's own __init__": in_json(OwnInit),
    "a dataclass": in_json(Data),
    "a TypedDict": in_json(list[Typed], lambda t: [{"a": t}]),
    "a RootModel": in_json(RootModel[Sequence[Short]], lambda t: [t]),
    "a model that is built late": in_json(model(Short, defer_build=True)),
    "SkipValidation": in_json(model(SkipValidation[list[Short]]), lambda t: {"a": [t]}),
    "PlainValidator": in_json(
        model(Annotated[list[Short], PlainValidator(list)]), lambda t: {"a": [t]}
    ),
    "a union beside a model's own __init__": in_json(
        list[Capped | Free | list[OwnInit]],
        lambda t: [{"kind": "free", "text": LONG}, {"kind": "capped", "text": t}],
    ),
    "Any": in_json(model(Annotated[Any, Rule(max_bytes=10)])),
}


@pytest.mark.parametrize(("annotation", "default", "request_with"), STYLES.values(), ids=STYLES)
def test_a_rule_holds_in_every_style(annotation, default, request_with):
    client = serving(annotation, default)
    client.headers.update({"content-type": "a/b"} if "content" in request_with("") else {})
    assert client.post("/", **request_with(FINE)).status_code == 200
    answer = client.post("/", **request_with(LONG))
    assert (answer.status_code, answer.json()["max"], len(client.got)) == (413, 10, 1)


def test_a_refusal_during_validation_names_the_place_and_a_dry_run_only_reports(caplog):
    body = [{"kind": "capped", "text": LONG}]
    problem = serving(list[Capped | Free]).post("/", json=body).json()
    assert (problem["pointer"], problem["detail"]) == (
        "/0/text",
        "[0].text is larger than 10 bytes.",
    )
    dry = serving(list[Capped | Free], policy=Policy(mode="report"))
    assert dry.post("/", json=body).status_code == 200
    assert "would refuse POST /: 413" in caplog.text


def test_a_policy_replaces_a_rule_wherever_that_is_checked():
    own = Policy([RoutePolicy("POST /", fields={"a": Rule(max_bytes=99)})])
    assert serving(Renamed, policy=own).post("/", json={"a": LONG}).status_code == 200


def test_a_list_is_no_way_round_a_rule_on_any_value():
    client = serving(model(Annotated[Any, Rule(max_bytes=10)]))
    assert client.post("/", json={"a": [LONG]}).json()["rule"] == "shape"


def test_the_scanner_refuses_at_any_depth_before_a_dependency_runs():
    ran = []
    client = serving(Tree, dependencies=[Depends(lambda: ran.append(1))])
    assert client.post("/", json=tree(LONG, 3)).json()["pointer"] == "/children/1" * 3 + "/name"
    assert not ran


@pytest.mark.parametrize(
    ("annotation", "default", "place"),
    [
        (Short, Header(), "the header parameter 'v'"),
        (model(Annotated[list[str], Rule(max_bytes=1)]), ..., "a, which is no string"),
        (model(Annotated[int, Rule(max_items=1)]), ..., "a, which has no items"),
        (Short, Depends(lambda: ""), "'v', which no client sends"),
        (Annotated[bytes, Rule(max_pixels=1)], Body(), "the image in a body of raw bytes"),
        (
            model(Json[list[Annotated[str, Rule(max_total_bytes=9, pool="p")]]]),
            ...,
            "a map's keys or Json",
        ),
        (model(Filled, Field(0, alias="b"), populate_by_name=True), ..., "a field in a union or"),
        (model(Filled, 0) | Free, ..., "a field in a union or"),
    ],
)
def test_a_rule_that_cannot_be_enforced_stops_the_start(annotation, default, place):
    said = f"POST /: a Rule can't be applied to {place}"
    with pytest.raises(PolicyError, match=said), serving(annotation, default):
        pass


Few = Annotated[int, Rule(clamp_max=10)]


@pytest.mark.parametrize(
    ("kind", "value"), [(tuple[Few, int], (1, 5000)), (Few | str, "100")], ids=["tuple", "union"]
)
def test_a_clamp_changes_no_value_that_it_is_not_for(kind, value):
    client = serving(model(kind))
    assert client.post("/", json={"a": value}).status_code == 200
    assert client.got[0].a == value


def test_the_rules_of_two_parameters_with_one_name_both_hold():
    def wide(v: Annotated[UploadFile, Rule(max_bytes=1000)], n: Few): ...
    def plain(n: int):
        client.got.append(n)

    dependencies = [Depends(wide), Depends(plain)]
    client = serving(Annotated[UploadFile, Rule(max_bytes=10)], dependencies=dependencies)
    answers = (client.post("/?n=99", files={"v": text.encode()}) for text in (FINE, LONG))
    assert ([answer.status_code for answer in answers], client.got[0]) == ([200, 413], 10)


def test_a_total_counts_a_value_once_however_many_branches_try_it():
    texts = list[Annotated[str, Rule(max_total_bytes=10)]]
    one, two = (create_model(name, a=(texts, ...), b=(Literal[name], ...)) for name in "xy")
    client = serving(Annotated[one | two, BeforeValidator(dict)])
    answers = (client.post("/", json={"a": ["abcdef"] * n, "b": "y"}) for n in (1, 2))
    assert [answer.status_code for answer in answers] == [200, 413]


def made_up(rng, depth):
    """A type, and a function from the text at its capped place to a valid value."""
    if not depth:
        return Short, str
    inner, make = made_up(rng, depth - 1)

    def tagged(name, kind):
        return create_model(name.title(), tag=(Literal[name], ...), a=(kind, ...))

    def union():
        either = tagged("x", inner) | tagged("y", Any)
        return list[Annotated[either, Field(discriminator=rng.choice(["tag", None]))]]

    by_path = Field(validation_alias=AliasPath("p", 0, "q"))
    styles = [
        lambda: (list[inner], lambda t: [make(FINE), make(t)]),
        lambda: (dict[str, inner], lambda t: {"k": make(t)}),
        lambda: (inner | None, make),
        lambda: (tuple[inner, str], lambda t: [make(t), LONG]),
        lambda: (model(Json[inner]), lambda t: {"a": json.dumps(make(t))}),
        lambda: (
            create_model("M", a=(inner, ...), b=(str, "")),
            lambda t: {"a": make(t), "b": LONG},
        ),
        lambda: (model(inner, Field(alias="b")), lambda t: {"b": make(t), "a": LONG}),
        lambda: (model(inner, Field(alias="b"), populate_by_name=True), lambda t: {"a": make(t)}),
        lambda: (model(inner, extra="allow"), lambda t: {"a": make(t), "other": LONG}),
        lambda: (model(inner, by_path), lambda t: {"p": [{"q": make(t)}, {"q": LONG}]}),
        lambda: (Annotated[inner, BeforeValidator(lambda v: v["w"])], lambda t: {"w": make(t)}),
        lambda: (union(), lambda t: [{"tag": "y", "a": make(LONG)}, {"tag": "x", "a": make(t)}]),
    ]
    return rng.choice(styles)()


@pytest.mark.parametrize("seed", range(4))
def test_no_value_over_its_cap_reaches_a_handler_and_no_other_is_refused(seed):
    rng = random.Random(seed)
    for _ in range(30):
        kind, make = made_up(rng, rng.randrange(1, 5))
        embedded = Body(embed=True)
        styles = [
            (model(kind), ..., "a"),
            (kind, embedded, "v"),
            (Annotated[kind, embedded], ..., "v"),
        ]
        if BeforeValidator in map(type, getattr(kind, "__metadata__", ())):
            del styles[1]  # In this style, FastAPI drops the validator too.
        annotation, default, key = rng.choice(styles)
        client, padding = serving(annotation, default), {"pad": [{}] * rng.choice([0, 9000])}
        answers = [client.post("/", json={key: make(text)} | padding) for text in (FINE, LONG)]
        assert [answer.status_code for answer in answers] == [200, 413], (kind, make(LONG))
        assert len(client.got) == 1


def test_a_late_rule_is_for_the_value_as_it_was_sent():
    escaped = Annotated[Short, AfterValidator(lambda text: text * 9)]
    client = serving(
        list[create_model("One", kind=(Literal["one"], ...), text=(escaped, ...)) | Free]
    )
    answers = (client.post("/", json=[{"kind": "one", "text": text}]) for text in (FINE, LONG))
    assert [answer.status_code for answer in answers] == [200, 413]


def test_where_either_model_fits_the_rule_of_the_one_that_is_made_holds():
    client = serving(model(Short) | create_model("Other", a=(str, ...), b=(int, 0)))
    bodies = ({"a": FINE}, {"a": LONG}, {"a": LONG, "b": 1})
    assert [client.post("/", json=body).status_code for body in bodies] == [200, 413, 200]


def test_max_chars_counts_a_form_as_starlette_decodes_it():
    client = serving(Annotated[str, Form(), Rule(max_chars=3)])
    assert client.post("/", data={"v": "日本語"}).status_code == 200
    as_a_form = {"content-type": "application/x-www-form-urlencoded"}
    refused = client.post("/", content="v=日本語".encode(), headers=as_a_form)
    assert (refused.json()["rule"], refused.json()["pointer"]) == ("max_chars", "/v")
    assert client.got == ["日本語"]


def test_a_body_that_may_be_plain_text_is_capped_as_that_too():
    client = serving(Annotated[Short | Free, Body()])
    answers = (
        client.post("/", content=text, headers={"content-type": "text/plain"})
        for text in (FINE, LONG)
    )
    assert [answer.status_code for answer in answers] == [200, 413]


def test_the_extra_fields_of_a_query_are_capped():
    class Open(BaseModel, extra="allow"):
        __pydantic_extra__: dict[str, Short]

    client = serving(Annotated[Open, Query()])
    assert [client.post(f"/?new={text}").status_code for text in (FINE, LONG)] == [200, 413]


def test_a_decimal_behind_a_validator_is_capped():
    client = serving(model(Annotated[Decimal, Rule(max_value=5), BeforeValidator(len)]))
    assert [client.post("/", json={"a": "x" * n}).status_code for n in (5, 6)] == [200, 422]


@pytest.mark.parametrize(
    ("cap", "coding"), [(Field(max_length=50), "none"), (Rule(max_bytes=5), "UTF-8")]
)
def test_a_form_with_a_mistaken_coding_passes(cap, coding):
    client = serving(Annotated[str, Form(), cap])
    assert (
        client.post("/", data={"v": "a"}, headers={"content-encoding": coding}).status_code == 200
    )
