"""Quotas: in one process, and in a real store."""

import asyncio
import gzip
import json
import sys
import tracemalloc
from collections import Counter

import anyio
import pytest
import valkey
from prometheus_client import CollectorRegistry

from benchmarks.clients import GREEDY, ask, request
from benchmarks.redis_server import PASSWORD
from benchmarks.servers import asgi, running
from limits_middleware import (
    LimitsMiddleware,
    Policy,
    PolicyError,
    RoutePolicy,
    Rule,
    annotate_openapi,
)
from tests.support.guarded import LARGE, peer, until
from tests.support.harness import Spy, call, converse, route, split

# The tests share their machine, so they give the store longer than a service would.
PATIENT = {"QUOTA_STORE_TIMEOUT": 2000}


@pytest.fixture(params=["in process", "in a store"])
def guard(request):
    def guard(*routes, app=None, options=None, **settings):
        policy = Policy(
            routes, limits=PATIENT | settings.pop("limits", {}), quota_store=url, **settings
        )
        return LimitsMiddleware(app or Spy(), policy, **(options or {}))

    url = request.getfixturevalue("store").url if request.param == "in a store" else None
    return guard


async def statuses(app, *bodies, **options):
    return [(await call(app, body, **options)).status for body in bodies]


def test_requests_are_counted_for_each_client(guard, run):
    async def scenario():
        app = guard(quota=["2 requests/minute", "1 KiB/hour"])
        assert await statuses(app, b"", [b"1", b"23"]) == [200, 200]
        answer = await call(app, b"4")
        assert (answer.status, answer.json["rule"], answer.json["max"]) == (429, "quota", 2)
        assert answer.json["detail"].startswith("The quota of 2 requests/minute is used up, and st")
        assert (
            answer.headers["ratelimit-policy"]
            == '"requests-per-minute";q=2;w=60, "bytes-per-hour";q=1024;qu="content-bytes";w=3600'
        )
        wait = int(answer.headers["retry-after"])
        assert 55 < wait <= 60
        assert answer.headers["ratelimit"].startswith(
            f'"requests-per-minute";r=0;t={wait};a=0;w={wait}, "bytes-per-hour";r=1021;t=3'
        )
        assert await statuses(app, b"", **peer(2)) == [200]

    run(scenario)


async def test_bytes_count_inflated_and_a_refused_request_uses_none(guard):
    app = guard(RoutePolicy("/x", fields={"t": Rule(max_bytes=1)}), quota=["100 B/hour", "3/hour"])
    zipped = {"headers": {"content-encoding": "gzip"}}
    assert await statuses(
        app, gzip.compress(b"{}".ljust(90)), gzip.compress(b"{}".ljust(101)), **zipped
    ) == [200, 413]
    assert await statuses(app, b'{"t":"12"}', b"{}".ljust(11), b"{}".ljust(10), b"1", b"", b"") == [
        413,
        429,
        200,
        429,
        200,
        429,
    ]
    never = await call(app, b"{}".ljust(101))
    assert (never.json["detail"], "retry-after" in never.headers) == (
        "The body is larger than the whole quota of 100 bytes/hour.",
        False,
    )


async def test_a_request_that_finds_no_seat_uses_no_quota(guard):
    spy = Spy(anyio.Event())
    app = guard(app=spy, quota="2/hour", max_concurrent=1, max_wait=0)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, app)
        await until(lambda: spy.calls)
        assert await statuses(app, b"", b"") == [503, 503]
        spy.gate.set()
    assert await statuses(app, b"", b"") == [200, 429]


async def test_a_chunked_body_is_not_read_once_its_quota_is_used_up():
    app = LimitsMiddleware(Spy(), Policy(quota="2 B/hour"))
    assert await statuses(app, b"{}") == [200]
    answer = await call(app, split(LARGE, 1000), headers={"transfer-encoding": "chunked"})
    assert (answer.status, answer.receives_before_answer <= 1) == (429, True)


@pytest.mark.parametrize("spool_after", ["1 MiB", "none"])
async def test_a_large_body_past_its_quota_is_refused_before_it_is_read(guard, spool_after):
    app = guard(quota="3 MiB/hour", spool_after=spool_after)
    first, second = await call(app, LARGE), await call(app, LARGE)
    assert (first.status, second.status, second.receives_before_answer) == (200, 429, 0)


async def test_the_count_starts_again_after_the_period(guard):
    app = guard(quota="1/second")
    assert await statuses(app, b"", b"") == [200, 429]
    await anyio.sleep(1.05)
    assert await statuses(app, b"", b"") == [200, 429]


async def test_a_quota_is_counted_where_it_is_written(guard):
    own = Policy(
        [RoutePolicy("/own/{rest:path}", quota="2/hour"), RoutePolicy("/free", quota="none")]
    )
    routes = (
        Policy([RoutePolicy("/own/a", max_body=9), RoutePolicy("/other", max_body=9)])
        .merge(own)
        .routes
    )
    app = guard(*routes, quota="2/hour")
    paths = ["/own/a", "/own/b", "/own/a", "/other", "/x", "/other", "/free", "/free", "/free"]
    found = [(await call(app, request=f"GET {path}")).status for path in paths]
    assert found == [200, 200, 429, 200, 200, 429, 200, 200, 200]


async def test_plans_and_reloads_keep_the_counts(guard):
    plans = {"pro": Policy(quota="3/hour")}
    app = guard(quota="1/hour", options={"policy_for": lambda scope: plans.get(scope.get("plan"))})
    assert await statuses(app, b"", b"") == [200, 429]
    app.policy = Policy(quota="2/hour")
    assert await statuses(app, b"", b"") == [200, 429]
    assert await statuses(app, b"", b"", plan="pro") == [200, 429]


async def test_a_websocket_message_is_a_request(guard):
    async def listen(scope, receive, send):
        while (message := await receive())["type"] == "websocket.receive":
            heard.append(json.loads(message["text"])["id"])

    heard, calls = [], [json.dumps({"method": "m", "id": n}) for n in range(3)]
    [reply] = await converse(
        guard(app=listen, quota="3/hour", format="jsonrpc", max_concurrent=1), calls
    )
    assert (heard, json.loads(reply["text"])["error"]["data"]["status"]) == ([0, 1], 429)
    [close] = await converse(guard(app=listen, quota="2/day"), calls)
    assert (close["code"], close["reason"][:6]) == (1013, "quota:")


async def test_in_report_mode_a_quota_only_reports_and_takes_nothing_from_other_routes(
    guard, caplog
):
    spy = Spy()
    app = guard(RoutePolicy("/dry", mode="report"), app=spy, quota="1/hour")
    assert await statuses(app, b"1", b"2", request="POST /dry") == [200, 200]
    assert [entry["scope"]["limits"].would_refuse is None for entry in spy.calls] == [True, False]
    assert "would refuse /dry: 429 quota" in caplog.text
    assert await statuses(app, b"", b"") == [200, 429]


async def test_a_streamed_body_is_charged_for_what_it_turns_out_to_have(guard):
    app = guard(quota="100 B/hour", hold=False)
    assert await statuses(app, b"x" * 101, b"x" * 10, split(b"x" * 80, 9), b"x" * 11) == [
        413,
        200,
        200,
        429,
    ]
    assert await statuses(app, split(b"x" * 80, 9), split(b"x" * 80, 9)) == [200, 429]


@pytest.mark.parametrize(("quota", "advice"), [("1/minute", None), ("1/hour", "false")])
async def test_a_vendors_client_is_told_not_to_retry_after_a_long_wait(quota, advice):
    app = LimitsMiddleware(Spy(), Policy(quota=quota, errors="openai"))
    answer = [await call(app) for _ in range(2)][-1]
    assert (answer.json["error"]["type"], answer.headers.get("x-should-retry")) == (
        "rate_limit_error",
        advice,
    )


async def test_counts_in_process_are_bounded():
    app = LimitsMiddleware(Spy(), Policy(quota="1/day", limits={"MAX_QUOTA_COUNTS": 50}))
    assert await statuses(app, b"") == [200]
    tracemalloc.start()
    for number in range(3000):
        await call(app, client=(str(number), 1))
        app.app.calls.clear()
        if number % 20 == 0:
            assert await statuses(app, b"") == [429], "a crowd erases only itself"
    kept = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/quotas/*")])
    tracemalloc.stop()
    assert sum(trace.size for trace in kept.traces) < 50_000


@pytest.mark.parametrize(
    ("written", "value", "unit"),
    [
        ("600 requests/minute", 600, "requests/minute"),
        (" 1,000 Requests per Hour ", 1000, "requests/hour"),
        ("100 per Calendar Day", 100, "requests/calendar day"),
        ("100/calendar month", 100, "requests/month"),
        ("5/10 s", 5, "requests/10 seconds"),
        ("1.5mb / 24h", 1_500_000, "bytes/day"),
        ("MAX_FACT_BYTES/min", 2**20, "bytes/minute"),
        ("CALLS requests/2 days", 7, "requests/2 days"),
    ],
)
def test_quotas_as_people_write_them(written, value, unit, tmp_path):
    (tmp_path / "p.toml").write_text(f'quota = ["{written}"]\nlimits.CALLS = 7\n')
    policy = Policy.from_toml(tmp_path / "p.toml")
    [row] = [row for row in policy.inventory() if row["rule"] == "quota"]
    assert (row["value"], row["unit"], row["overflow"]) == (value, unit, "refuse 429")
    document = annotate_openapi({"openapi": "3.1.0", "paths": {"/x": {"get": {}}}}, policy)
    assert "429" in document["paths"]["/x"]["get"]["responses"]


@pytest.mark.parametrize(
    "written",
    [
        "100 MiB",
        600,
        "0/hour",
        "5/0 s",
        "5/2 months",
        "5/ms",
        "5/calendar week",
        "5 requets/hour",
        "NOPE/hour",
        "/hour",
        [None],
    ],
)
def test_a_wrong_quota_is_named(written):
    with pytest.raises(PolicyError, match="route '/x': quota: "):
        route(quota=written)


@pytest.mark.parametrize(
    "url",
    [
        "http://:SECRET@h",
        "redis://:SECRET/x@h",
        "redis://:SECRET#@h",
        "redis://:SECRET@h:port",
        "SECRET",
        "redis://:SECRET@h?SECRET=1",
    ],
)
def test_a_wrong_url_is_named_without_its_password(url):
    with pytest.raises(PolicyError, match="quota_store: ") as caught:
        LimitsMiddleware(Spy(), Policy(quota_store=url))
    assert "SECRET" not in str(caught.value)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    monkeypatch.delitem(sys.modules, "limits_middleware.quotas.in_valkey", raising=False)
    with pytest.raises(ImportError, match=r"pip install '.\[quota\]'"):
        LimitsMiddleware(Spy(), Policy(quota_store="valkey://127.0.0.1"))


async def test_keys_expire_and_name_nobody_and_other_routes_never_touch_the_store(store):
    client = valkey.from_url(store.url)
    policy = Policy(
        [RoutePolicy("/x", quota="9/minute")],
        quota_store=store.url,
        client="header:key",
        limits=PATIENT,
    )
    app = LimitsMiddleware(Spy(), policy)
    await call(app, b"{}", request="POST /free")
    assert client.info()["connected_clients"] == 1
    await call(app)
    await call(app, headers={"key": "SECRET"})
    [latest_call] = client.keys("*caller*")
    keys = {*client.keys()} - {latest_call}
    assert client.ttl(latest_call) > 0
    assert [0 < client.ttl(key) <= 60 for key in keys] == [True, True]
    assert not any(b"127.0.0.1" in key or b"SECRET" in key for key in keys)
    assert (
        PASSWORD not in f"{policy!r} {policy.inventory(whole_table=True)} {policy.compiled.process}"
    )


@pytest.mark.parametrize(("sicken", "heal"), [("freeze", "thaw"), ("kill", "start")])
async def test_a_sick_store_is_left_alone_until_it_is_back(store, sicken, heal, caplog):
    def is_down():
        return registry.get_sample_value("limits_quota_store_down")

    registry, limits = CollectorRegistry(), {"QUOTA_STORE_TIMEOUT": 300, "QUOTA_STORE_PAUSE": 1}
    policy = Policy(quota="20/hour", quota_store=store.url, limits=limits)
    app = LimitsMiddleware(Spy(), policy, metrics=registry)
    assert await statuses(app, *[b""] * 5) == [200] * 5
    getattr(store, sicken)()
    with anyio.fail_after(3):  # twenty deadlines would take six seconds
        assert await statuses(app, *[b""] * 20) == [200] * 15 + [429] * 5
    assert is_down() == 1
    getattr(store, heal)()
    for number in range(200):
        assert (await call(app, client=(str(number), 1))).status == 200
        await anyio.sleep(0.05 * is_down())
    assert is_down() == 0
    assert valkey.from_url(store.url).dbsize() > 100
    lines = [line for line in caplog.messages if "quota store" in line]
    assert [line.split()[4].strip(",") for line in lines] == ["failing", "back"]
    assert PASSWORD not in caplog.text


async def test_a_wrong_password_is_logged_without_it(store, caplog):
    policy = Policy(
        quota="9/hour", quota_store=store.url.replace(PASSWORD, "WRONG-ONE"), limits=PATIENT
    )
    assert await statuses(LimitsMiddleware(Spy(), policy), *[b""] * 4) == [200] * 4
    assert "quota store is failing" in caplog.text
    assert "WRONG-ONE" not in caplog.text


async def test_two_replicas_of_two_workers_admit_the_quota_and_no_more(store):
    settings = {"quota": "200/hour", "quota_store": store.url, "limits": PATIENT}
    env = {"GUARD": "ours", "SETTINGS": json.dumps(settings), "PYTHONPATH": "."}
    command = asgi("uvicorn", "benchmarks.busy_app:build", "--factory", "--workers", "2")
    with running(command, env) as one, running(command, env) as other:
        await until(lambda: (one.log + other.log).count("startup complete") == 4)
        asks = [ask(server, GREEDY, request("/parse", b"[]")) for server in (one, other) * 200]
        assert Counter(await asyncio.gather(*asks)) == {200: 200, 429: 200}


def test_a_named_quota_must_say_what_it_counts():
    with pytest.raises(PolicyError, match="say what DAILY counts"):
        Policy(quota="DAILY/day", limits={"DAILY": 1000})
    Policy(quota="DAILY/day", limits={"DAILY": "1000 B"})


async def test_a_message_is_charged_once_however_often_its_receive_is_cancelled(store):
    async def impatient(scope, receive, send):
        while len(received) < 3:
            reading = asyncio.ensure_future(receive())
            for _ in range(5):
                await asyncio.sleep(0)
            if not reading.cancel():
                received.append(reading.result()["type"])
            await asyncio.sleep(0.01)

    received, policy = [], Policy(quota="4/minute", quota_store=store.url, limits=PATIENT)
    store.freeze()
    asyncio.get_running_loop().call_later(0.1, store.thaw)
    await converse(LimitsMiddleware(impatient, policy), ["1", "2", "3"])
    assert received == ["websocket.receive"] * 3
