"""One lifecycle: the same input gets the same outcome, whichever way it comes in."""

import gzip
import json
from dataclasses import dataclass, field

import pytest
from prometheus_client import CollectorRegistry

from limits_middleware import (
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    Rule,
)
from limits_middleware.cli.derive import to_toml
from limits_middleware.cli.main import main
from tests.support.forms import MULTIPART, multipart
from tests.support.harness import (
    Spy,
    call,
    converse,
    dumps,
    route,
    split,
)

RULES = {"t": Rule(max_bytes=4), "n": Rule(clamp_max=5)}
QUERY = {"q": Rule(max_chars=2), "limit": Rule(clamp_max=9)}
LATE_NAME = b'{"params":{"arguments":%b,"name":"save"},"method":"tools/call","id":1}'


@dataclass
class Case:
    settings: dict
    body: bytes
    rule: str | None = None
    clamped: dict = field(default_factory=dict)
    query: str = ""
    headers: dict = field(default_factory=dict)


CASES = {
    "a small document": Case({"fields": RULES}, b'{"t":"1234","n":5}'),
    "a large one": Case({}, dumps([{"é": 1.5}] * 9000)),
    "text": Case({}, b"some text"),
    "over a rule": Case({"fields": RULES}, b'{"t":"12345"}', "max_bytes"),
    "over max_body": Case({"max_body": 4}, b"12345", "max_body"),
    "malformed": Case({"format": "json"}, b'{"t":', "malformed"),
    "a clamp": Case({"fields": RULES}, b'{"n":99}', clamped={"/n": 5}),
    "UTF-16": Case({"fields": RULES}, '{"t":"12345"}'.encode("utf-16"), "max_bytes"),
    "gzip": Case(
        {"fields": RULES},
        gzip.compress(b'{"n":99}'),
        clamped={"/n": 5},
        headers={"Content-Encoding": "gzip"},
    ),
    "UTF-7": Case(
        {"format": "json"}, b"{}", "encoding", headers={"Content-Type": "a/b; charset=utf-7"}
    ),
    "lines": Case({"format": "jsonl", "max_lines": 2}, b"1\n2\n3\n", "max_lines"),
    "a skipped line": Case(
        {"format": "jsonl", "max_line": 2, "oversized_lines": "skip"}, b"1\n123\n"
    ),
    "a form": Case({"format": "form", "fields": {"t": Rule(max_bytes=4)}}, b"t=1234&u="),
    "a file": Case(
        {"format": "form", "fields": {"file": Rule(max_bytes=3)}},
        multipart((b"file", b"x" * 99)),
        "max_bytes",
        headers=MULTIPART,
    ),
    "a tool's clamp": Case({"tools": {"save": RULES}}, LATE_NAME % b'{"n":99}', clamped={"/n": 5}),
    "a tool's rule": Case({"tools": {"save": RULES}}, LATE_NAME % b'{"t":"12345"}', "max_bytes"),
    "over a query's cap": Case({"query": QUERY}, b"", "max_chars", query="q=abc"),
    "a query's clamp": Case({"query": QUERY}, b"", clamped={"?limit": 9}, query="limit=99"),
}


async def through_middleware(case, transport, **settings):
    """The refusal, the cost, the clamps and the counts, as if the route were enforced."""

    async def app(scope, receive, send):
        scopes.append(scope)
        if scope["type"] == "http":
            await Spy()(scope, receive, send)
        elif case.body:
            await receive()

    scopes, refusals, registry = [], [], CollectorRegistry()
    guarded = LimitsMiddleware(
        app,
        route(**case.settings, **settings),
        metrics=registry,
        on_refusal=lambda refusal, _: refusals.append(refusal.to_problem()),
    )
    await transport(guarded)
    counts = {
        (sample.name, *(as_enforced(label) for label in sample.labels.values())): sample.value
        for metric in registry.collect()
        for sample in metric.samples
        if sample.name.endswith(("_total", "_sum"))
    }
    admission = None if refusals else scopes[0]["limits"]
    return refusals, admission and admission.cost, admission and admission.clamped, counts


def as_enforced(label):
    return {"would_refuse": "refused", "would_clamp": "clamped", "would_skip": "skipped"}.get(
        label, label
    )


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
async def test_every_way_in_gives_the_same_outcome(case, tmp_path, capsys):
    request, policy = f"POST /x?{case.query}", route(**case.settings)

    def http(chunks):
        return lambda app: call(app, chunks, request=request, headers=case.headers)

    def websocket(app):
        return converse(app, [case.body], query=case.query)

    whole, chunked = http(case.body), http([*split(case.body, 7), b""])
    expected = refusals, cost, clamped, counts = await through_middleware(case, whole)
    assert [problem["rule"] for problem in refusals] == ([case.rule] if case.rule else [])
    assert case.rule or clamped == case.clamped
    assert await through_middleware(case, chunked) == expected
    if not case.headers:
        assert await through_middleware(case, websocket) == expected
    rewrites = "tools" in case.settings or "oversized_lines" in case.settings
    if not rewrites and case.settings.get("fields") is not RULES:
        assert await through_middleware(case, chunked, hold=False) == expected
    reported = await through_middleware(case, chunked, mode="report")
    assert reported == (refusals, cost, clamped and {}, counts)

    try:
        checked = policy.check(request, case.body, headers=case.headers)
    except LimitExceeded as error:
        assert [error.refusal.to_problem()] == refusals
    else:
        spy = Spy()
        await whole(LimitsMiddleware(spy, policy))
        assert checked == spy.body

    (tmp_path / "p.toml").write_text(to_toml(policy.routes))
    (tmp_path / "body").write_bytes(case.body)
    flags = [f"-H{name}: {value}" for name, value in case.headers.items()]
    main(["check", str(tmp_path / "p.toml"), request, str(tmp_path / "body"), "--json", *flags])
    report = json.loads(capsys.readouterr().out)
    assert (report["refusal"], report["cost"]) == (refusals[0] if refusals else None, cost)
    assert case.rule or report["clamped"] == clamped


@pytest.mark.parametrize("settings", [{}, {"hold": False}, {"mode": "report"}])
async def test_headers_may_be_any_iterable(settings):
    async def server(scope, receive, send):
        scope["headers"] = (list(pair) for pair in scope["headers"])
        await LimitsMiddleware(spy, Policy(**settings))(scope, receive, send)

    spy = Spy()
    await call(server, b"{}", headers={"x-a": "1"})
    assert spy.headers == {"x-a": "1", "content-length": "2"}
