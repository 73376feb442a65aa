"""A small request that comes whole takes a shortcut, which must change nothing but the time."""

import random
from collections import Counter

import pytest
from prometheus_client import CollectorRegistry

from limits_middleware import ENGINE, LimitsMiddleware, Rule
from limits_middleware.scan.inspection import Inspection
from tests.support.harness import Spy, call, dumps, route

RULES = {"t": Rule(max_bytes=5), "n": Rule(clamp_max=9), "l[*]": Rule(max_total_bytes=5, cost=7)}
QUERY = {"q": Rule(max_chars=3, max_count=2), "n": Rule(clamp_max=9), "*": Rule(max_total_bytes=12)}
VALUES = [
    "",
    "four",
    "longer",
    3,
    99,
    "99",
    ["ab"],
    ["abc", "def"],
    '["abcdef"]',
    ' ["a"]',
    {},
    None,
]


def arguments(rng):
    return {key: rng.choice(VALUES) for key in rng.sample("tnlx", rng.randrange(3))}


def members(rng, *pairs):
    """In any order, and now and then with one left out or repeated."""
    chosen = [pair for pair in pairs if rng.random() < 0.95] + rng.sample(
        pairs, rng.random() < 0.05
    )
    rng.shuffle(chosen)
    return b"{%b}" % b",".join(b'"%b":%b' % pair for pair in chosen)


def a_call(rng):
    name = rng.choice([b'"t"', b'"t"', b'"\\u0074"', b'"other"', b"5"])
    params = members(rng, (b"name", name), (b"arguments", dumps(arguments(rng))))
    method, id = (
        rng.choice([b'"tools/call"'] * 4 + [b'"t"']),
        rng.choice([b"0", b'"a"', b"1.5", b"null"]),
    )
    return members(rng, (b"method", method), (b"id", id), (b"params", params)), ""


def a_document(rng):
    names = rng.choices(["q", "n", "x", "%71", "q q", ""], [4, 4, 4, 1, 1, 1], k=rng.randrange(4))
    values = ["", "5", "55", "abc", "a+b", "%C3%A9%C3%A9", "%ff", "a=b", "-1", "longer"]
    query = "&".join(f"{name.replace(' ', '+')}={rng.choice(values)}" for name in names)
    return dumps(arguments(rng)), query


async def outcome(policy, body, query):
    registry, spy = CollectorRegistry(), Spy()
    answer = await call(
        LimitsMiddleware(spy, policy, metrics=registry), body, request=f"POST /x?{query}"
    )
    metrics = {
        (s.name, *s.labels.values()): s.value
        for m in registry.collect()
        for s in m.samples
        if "memory" not in s.name
    }
    seen = [
        (c["body"], c["scope"]["query_string"], c["scope"]["limits"].verdict.caller)
        for c in spy.calls
    ]
    admissions = [(c["scope"]["limits"].cost, c["scope"]["limits"].would_refuse) for c in spy.calls]
    return (
        answer.body,
        seen,
        admissions,
        {k: v for k, v in metrics.items() if "created" not in k[0]},
    )


@pytest.mark.parametrize("mode", ["enforce", "report"])
@pytest.mark.parametrize(
    ("rules", "make"),
    [
        ({"tools": {"t": RULES}}, a_call),
        ({"methods": {"t": RULES}}, a_call),
        ({"fields": RULES, "query": QUERY}, a_document),
    ],
)
async def test_it_agrees_with_a_full_inspection(rules, make, mode, monkeypatch):
    rng, policy, inspected = random.Random(0), route(mode=mode, **rules), Counter()
    begin = Inspection.begin
    monkeypatch.setattr(Inspection, "begin", lambda self: inspected.update("x") or begin(self))
    for _ in range(300):
        body, query = make(rng)
        whole = await outcome(policy, [body], query)
        assert whole == await outcome(policy, [body[:1], body[1:]], query), (body, query)
    assert 330 < inspected["x"] < 570, "many should take the shortcut, and many not"


@pytest.mark.skipif(ENGINE != "c", reason="only the compiled scanner crosses many lines at once")
async def test_lines_that_are_crossed_at_once_get_the_same_verdict():
    rng, statuses = random.Random(0), Counter()
    for _ in range(200):
        settings = {"max_line": rng.choice([40, 999]), "max_lines": rng.choice([4, 99])}
        settings["oversized_lines"] = rng.choice(["skip", "refuse"])
        policy = route(format="jsonl", fields=RULES | {"n": Rule()}, **settings)
        lines = [
            rng.choice(
                [
                    b"",
                    b" ",
                    b"7",
                    b'{"l":["abc"]}',
                    dumps(arguments(rng)).ljust(rng.choice([1, 41])),
                ]
            )
            for _ in range(6)
        ]
        body = b"".join(line + rng.choice([b"\n", b"\r\n"]) for line in lines)
        quick = await outcome(policy, [body], "")
        policy.compiled.routes[0].plan.lines = None
        assert quick == await outcome(policy, [body], ""), body
        statuses[quick[0] == b"ok"] += 1
    assert min(statuses.values()) > 30
