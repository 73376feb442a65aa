"""Report mode, the hook, the log, metrics, the inventory and OpenAPI annotations."""

import gc
import gzip
import json
import logging
import os
import subprocess
import sys

import anyio
import httpx
import jsonschema
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

from benchmarks.servers import ROOT, asgi, running
from limits_middleware import (
    ENGINE,
    LimitsMiddleware,
    Policy,
    RoutePolicy,
    Rule,
    annotate_openapi,
    limits,
)
from tests.support.forms import URLENCODED
from tests.support.frameworks import on_fastapi
from tests.support.harness import (
    Spy,
    call,
    dumps,
    route,
    send,
    split,
)

RULES = {"t": Rule(max_bytes=10), "n": Rule(clamp_max=limits.MAX_WHY_HOPS)}


def decisions(registry):
    samples = (sample for metric in registry.collect() for sample in metric.samples)
    return {
        tuple(s.labels.values()): s.value for s in samples if s.name == "limits_decisions_total"
    }


async def test_report_mode_changes_nothing_and_records_everything(caplog):
    spy, registry = Spy(), CollectorRegistry()
    routes = [RoutePolicy("/x", fields=RULES, query={"q": Rule(clamp_max=1)})]
    policy = Policy(routes, mode="report", budget=1, max_wait=0, max_body=100)
    app = LimitsMiddleware(spy, policy, metrics=registry)
    cases = [(b'{"t":"12345678901"}', "max_bytes"), (b"{", "malformed"), (b" " * 101, "max_body")]
    for body, rule in (*cases, ('{"n":99}'.encode("utf-16"), None)):
        for chunks in (body, split(body, 3)):
            answer = await call(app, chunks, request="POST /x?q=1")
            admission = spy.scope["limits"]
            assert (answer.status, answer.headers, spy.body, admission.clamped) == (
                200,
                {},
                body,
                {},
            )
            assert (admission.would_refuse and admission.would_refuse.rule) == rule
    await call(
        app,
        zipped := gzip.compress(b"{}"),
        request="POST /x?q=9",
        headers={"content-encoding": "gzip"},
    )
    assert (spy.body, spy.scope["query_string"]) == (zipped, b"q=9")
    assert decisions(registry) == {
        **{("/x", "would_refuse", rule): 2 for _, rule in cases},
        ("/x", "would_clamp", "MAX_WHY_HOPS"): 2,
        ("/x", "would_clamp", "clamp"): 1,
        ("/x", "admitted", ""): 3,
    }
    assert "would refuse /x: 413 max_bytes" in caplog.text
    assert "would clamp on /x: MAX_WHY_HOPS" in caplog.text
    assert policy.check("POST /x", {"t": "12345678901", "n": 99})["n"] == 99


def test_report_mode_sees_into_rpc_and_skips_no_line():
    body = dumps({"params": {"arguments": {"t": "x" * 99}, "name": "n"}, "method": "tools/call"})
    _, spy = send(route(tools={"n": RULES}, mode="report"), split(body, 9))
    assert (spy.body, spy.scope["limits"].would_refuse.pointer) == (body, "/t")
    _, spy = send(
        route(format="jsonl", max_line=2, oversized_lines="skip", mode="report"), b"123\n1"
    )
    assert (spy.body, spy.scope["limits"].skipped_lines) == (b"123\n1", [])


async def test_a_failing_hook_cannot_affect_a_request(caplog):
    def hook(refusal, scope):
        raise KeyError(refusal.rule, scope["path"])

    answer = await call(LimitsMiddleware(Spy(), Policy(max_body=1), on_refusal=hook), b"12")
    assert answer.status == 413
    assert "KeyError: ('max_body', '/x')" in caplog.text
    with pytest.raises(TypeError, match="plain function"):
        LimitsMiddleware(Spy(), on_refusal=call)


async def test_how_close_requests_come_to_each_cap(caplog):
    registry = CollectorRegistry()
    app = LimitsMiddleware(Spy(), route(fields=RULES), metrics=registry)
    for size in (1, 7, 8):
        await call(app, dumps({"t": "x" * size}))
        assert len(caplog.records) == (size == 8)
    labels = {"route": "/x", "path": "t", "limit": "max_bytes"}
    assert b"admitted" in generate_latest(registry.restricted_registry(["limits_decisions_total"]))
    assert registry.get_sample_value("limits_cap_usage_ratio_sum", labels) == pytest.approx(1.6)
    assert registry.get_sample_value("limits_near_cap_total", labels) == 1
    assert "t used 80% of max_bytes" in caplog.text


async def test_a_busy_workers_metrics_reach_the_others_without_a_scrape(tmp_path):
    (tmp_path / "main.py").write_text(
        "from limits_middleware import LimitsMiddleware\n"
        "from starlette.responses import Response\n"
        "app = LimitsMiddleware(Response(), metrics=True)\n"
    )
    registry, labels = CollectorRegistry(), {"route": "*", "decision": "admitted", "limit": ""}
    MultiProcessCollector(registry, tmp_path)
    env = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    with running(asgi("uvicorn", "main:app", "--lifespan", "off"), env, cwd=tmp_path) as server:
        with httpx.Client() as http:
            for _ in range(300):
                http.post(server.url, json={})
        with anyio.fail_after(10):
            while registry.get_sample_value("limits_decisions_total", labels) != 301:
                await anyio.sleep(0.02)
            while registry.get_sample_value("limits_budget_in_use_bytes"):
                await anyio.sleep(0.02)


@pytest.mark.parametrize("threads", ["", "threading.Thread.start = no_more"])
def test_no_count_is_lost_or_doubled_by_a_fork_an_exit_or_a_lack_of_threads(tmp_path, threads):
    script = f"""
import asyncio, os, threading
from limits_middleware import LimitsMiddleware
from tests.support.harness import Spy, call
def no_more(thread):
    raise RuntimeError("can't start new thread")
{threads}
async def serve():
    for _ in range(200):
        assert (await call(app, b"[]")).status == 200
app = LimitsMiddleware(Spy(), metrics=True)
asyncio.run(serve())
os.wait() if os.fork() else asyncio.run(serve())
"""
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, check=True)
    MultiProcessCollector(registry := CollectorRegistry(), tmp_path)
    assert [*decisions(registry).values()] == [400]


async def test_a_dry_run_judges_the_request_as_it_came():
    async def editing(scope, receive, send):
        scope["query_string"] += b"&q=added"
        await spy(scope, receive, send)

    spy, policy = Spy(), route(query={"q": Rule(max_bytes=3)}, mode="report")
    await call(LimitsMiddleware(editing, policy), [b"[", b"]"], request="POST /x?q=a")
    assert spy.scope["limits"].would_refuse is None


async def test_labels_and_the_log_stay_bounded_under_a_flood(caplog, monkeypatch):
    registry = CollectorRegistry()
    app = LimitsMiddleware(Spy(), Policy(max_string_bytes=1), metrics=registry)
    LimitsMiddleware(Spy(), metrics=registry)  # a second one may share the registry
    for number in range(300):
        await call(app, dumps({f"key{number}": "12"}), request=f"POST /path{number}")
    assert decisions(registry) == {("*", "refused", "max_string_bytes"): 300}
    assert b"key" not in generate_latest(registry)
    assert len(caplog.records) == 50
    monkeypatch.setattr("limits_middleware.observe.log.monotonic", lambda: 1e12)
    await call(app, b'["12"]')
    assert "after 250 that were not logged" in caplog.records[-1].getMessage()


def test_the_inventory_says_where_each_value_came_from(monkeypatch):
    monkeypatch.setenv("LIMITS_MAX_WHY_HOPS", "3")
    policy = route(fields=RULES, max_body=limits.MAX_COMPILE_BODY_BYTES, limits={"OWN": "1 kB"})
    keys = ("route", "path", "rule", "limit", "value", "unit", "overflow", "source")
    rows = [tuple(row[key] for key in keys) for row in policy.inventory()]
    assert (
        "*",
        None,
        "max_depth",
        "DEFAULT_MAX_DEPTH",
        128,
        "levels",
        "refuse 422",
        "default",
    ) in rows
    assert rows[-4:] == [
        (
            "/x",
            None,
            "max_body",
            "MAX_COMPILE_BODY_BYTES",
            80 * 2**20,
            "bytes",
            "refuse 413",
            "derived",
        ),
        ("/x", "t", "max_bytes", None, 10, "bytes", "refuse 413", "policy"),
        ("/x", "n", "clamp_max", "MAX_WHY_HOPS", 3, "hops", "clamp", "environment"),
        (None, None, None, "OWN", 1000, "bytes", "refuse", "policy"),
    ]
    assert {row["limit"] for row in policy.inventory(whole_table=True)} >= set(policy.limits)


@pytest.mark.parametrize(
    ("errors", "media_type"), [("problem", "problem+json"), ("openai", "json")]
)
def test_annotations_describe_the_refusals_that_are_sent(errors, media_type):
    policy, document = route("POST /echo", fields=RULES, errors=errors), on_fastapi().openapi()
    annotated = annotate_openapi(document, policy)
    assert "413" not in document["paths"]["/echo"]["post"]["responses"]
    assert annotate_openapi(annotated, policy) == annotated
    operation = annotated["paths"]["/echo"]["post"]
    assert {
        "path": "t",
        "rule": "max_bytes",
        "value": 10,
        "unit": "bytes",
        "overflow": "refuse 413",
    } in operation["x-limits"]
    for body in (b'{"t":"12345678901"}', b"[]"):
        answer, _ = send(policy, body, request="POST /echo")
        response = operation["responses"][str(answer.status)]
        if "$ref" in response:
            response = annotated["components"]["responses"][response["$ref"].rpartition("/")[2]]
        schema = response["content"][f"application/{media_type}"]["schema"]
        jsonschema.validate(answer.json, schema | {"components": annotated["components"]})


def test_the_scanner_and_the_budget_are_logged_once(caplog):
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            send(Policy(budget="123 MiB"), b"a=1", headers=URLENCODED)
    assert caplog.messages == [
        f"The {ENGINE} scanner is loaded, and the budget is 123.0 MiB for each worker process."
    ]


FORKS = """
import os, time
from prometheus_client import CollectorRegistry, multiprocess
from limits_middleware import LimitsMiddleware, Policy

app = LimitsMiddleware(None, Policy(budget=1000), metrics=True)
for _ in range(3):
    if os.fork() == 0:
        os._exit(0)
    os.wait()
multiprocess.MultiProcessCollector(registry := CollectorRegistry())
print(registry.get_sample_value("limits_budget_bytes"))
"""


def test_each_forked_worker_counts_its_budget(tmp_path):
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert json.loads(subprocess.check_output([sys.executable, "-c", FORKS], env=env)) == 3000


def test_a_dead_workers_gauges_go(tmp_path):
    def budgets():
        return registry.get_sample_value("limits_budget_bytes")

    MultiProcessCollector(registry := CollectorRegistry(), tmp_path)
    script = (
        "import asyncio; from limits_middleware import LimitsMiddleware, Policy\n"
        "from tests.support.harness import Spy, call\n"
        "asyncio.run(call(LimitsMiddleware(Spy(), Policy(budget=10**8), metrics=True)))"
    )
    env = os.environ | {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    for _ in range(2):
        subprocess.run([sys.executable, "-c", script], env=env, check=True)
        assert budgets() == 10**8


async def test_a_long_list_of_matches_is_labelled_by_its_first():
    app = LimitsMiddleware(
        Spy(), Policy.preset("openai"), metrics=(registry := CollectorRegistry())
    )
    for body in (b'{"n": 1}', b'{"n": 999}'):
        await call(app, body, request="POST /api/chat/completions")
    (decisions,) = (metric for metric in registry.collect() if metric.name == "limits_decisions")
    assert {
        (sample.labels["route"], sample.labels["decision"]) for sample in decisions.samples
    } == {
        ("POST /v1/chat/completions | ...", "admitted"),
        ("POST /v1/chat/completions | ...", "refused"),
    }


def test_a_middleware_that_is_gone_leaves_the_gauges():
    registry = CollectorRegistry()
    guards = [LimitsMiddleware(Spy(), Policy(budget=2**30), metrics=registry) for _ in range(2)]
    assert registry.get_sample_value("limits_budget_bytes") == 2 * 2**30
    guards.pop()
    gc.collect()
    assert registry.get_sample_value("limits_budget_bytes") == 2**30
