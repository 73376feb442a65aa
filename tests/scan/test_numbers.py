"""The options max_value, forbid and default, on every way in."""

import asyncio
import json
from typing import Annotated

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel

from limits_middleware import LimitsMiddleware, Policy, PolicyError, Rule, protect
from tests.support.harness import Spy, call, converse, dumps, passes, refused, route, send, split

RULES = {"n": Rule(max_value=5), "t": Rule(forbid=True), "k": Rule(clamp_max=9, default=7)}
FORM = {"content-type": "application/x-www-form-urlencoded"}


@pytest.mark.parametrize("number", ["6", "5.01", '"6"', '" 0_6 "', "1e999", '"nan"', '"inf"'])
@pytest.mark.parametrize("hold", [True, False])
def test_a_number_above_max_value_is_refused_however_it_is_written(number, hold):
    policy = route(fields={"n": RULES["n"]}, hold=hold)
    answer = asyncio.run(call(LimitsMiddleware(Spy(), policy), b'{"n": %b}' % number.encode()))
    assert (answer.status, answer.json["detail"]) == (422, "n must be a number of at most 5.")
    for fine in (5, "5", -9, None, "many"):
        assert send(policy, dumps({"n": fine}))[0].status == 200


@pytest.mark.parametrize("value", ["", 0, False, [], {}])
def test_a_forbidden_field_may_only_be_null(value):
    policy = route(fields={"t": RULES["t"]})
    assert refused(policy, dumps({"t": value})) == (422, "forbid", "/t")
    assert passes(policy, b'{"t": null}')


@pytest.mark.parametrize(("pair", "rule"), [("n=6", "max_value"), ("t=1", "forbid"), ("n=5", None)])
def test_in_a_query_and_a_form(pair, rule):
    rules = {"n": RULES["n"], "t": RULES["t"]}
    in_query = send(route(query=rules), b"", request=f"GET /x?{pair}")[0]
    in_form = send(route(fields=rules, format="form"), pair.encode(), headers=FORM)[0]
    assert [a.json["rule"] if a.status != 200 else None for a in (in_query, in_form)] == [rule] * 2


@pytest.mark.parametrize(
    ("sent", "seen"),
    [
        (b"{}", b'{"k":7}'),
        (b"{ \n }\n", b'{ \n "k":7}\n'),
        (b'{"a": {} , "b": "{" }', b'{"a": {} , "b": "{" ,"k":7}'),
        (b'{"k": null}', b'{"k": 7}'),
        (b'{"k": 1, "k": null}', b'{"k": 1, "k": 7}'),
        (b'{"k": 3}', b'{"k": 3}'),
        (b'{"a": {"k": 1}}', b'{"a": {"k": 1},"k":7}'),
    ],
)
async def test_a_default_is_put_in_however_the_body_is_cut(sent, seen):
    for body in (sent, split(sent, 1), split(sent, 3)):
        answer = await call(LimitsMiddleware(spy := Spy(), route(fields=RULES)), body)
        assert spy.body == seen
        assert answer.headers.get("limits-clamped") == (None if sent == seen else "/k=7")
    assert sent == seen or spy.headers["content-length"] == str(len(seen))


@pytest.mark.parametrize(
    ("query", "seen"), [("", "k=7"), ("a=1", "a=1&k=7"), ("k=", "k=7"), ("k=2", "k=2")]
)
def test_a_default_in_a_query(query, seen):
    spy = send(route(query=RULES), b"", request=f"GET /x?{query}")[1]
    assert spy.scope["query_string"] == seen.encode()


async def test_a_default_on_lines_calls_sockets_and_in_process(tmp_path):
    async def listen(scope, receive, send):
        heard.append((await receive())["text"])

    await call(
        LimitsMiddleware(spy := Spy(), route(fields=RULES, format="jsonl")), b'{}\n{"k":1}\n{}'
    )
    assert spy.body == b'{"k":7}\n{"k":1}\n{"k":7}'
    request = {"method": "tools/call", "params": {"arguments": {}, "name": "t"}, "id": 1}
    await call(LimitsMiddleware(spy, route(tools={"t": RULES})), dumps(request))
    assert json.loads(spy.body)["params"]["arguments"] == {"k": 7}
    heard = []
    await converse(LimitsMiddleware(listen, route(fields=RULES)), ["{}"])
    assert heard == ['{"k":7}']
    (file := tmp_path / "limits.toml").write_text(route(fields=RULES).to_toml())
    assert (policy := Policy.from_toml(file)).check("POST /x", {}) == {"k": 7}
    assert {"max_value", "forbid", "default"} <= {row["rule"] for row in policy.inventory()}


def test_beside_a_model():
    class Ask(BaseModel):
        n: Annotated[int, RULES["n"]] = 1
        t: Annotated[str | None, RULES["t"]] = None
        k: Annotated[int | None, RULES["k"]] = None

    @(app := protect(FastAPI())).post("/")
    def ask(body: Ask):
        return body.k

    http = TestClient(app)
    assert [http.post("/", json=body).json() for body in ({}, {"k": None, "t": None})] == [7, 7]
    assert [http.post("/", json=body).json()["rule"] for body in ({"n": 6}, {"t": ""})] == [
        "max_value",
        "forbid",
    ]


@pytest.mark.parametrize(
    ("path", "rule", "cause"),
    [
        ("k", {"default": 1}, "goes with clamp_max"),
        ("k", {"default": 2, "clamp_max": 1}, "above clamp_max"),
        ("k[*]", {"default": 1, "clamp_max": 1}, "ends in a field's name"),
        ("k", {"except_keys": ["a"]}, r"ends in \*"),
    ],
)
def test_a_rule_that_cant_work_is_named(path, rule, cause):
    with pytest.raises(PolicyError, match=cause):
        route(fields={path: rule})
