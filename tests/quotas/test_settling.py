"""Reserving and settling, wherever the counts are kept."""

import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import anyio
import httpx
import pytest
import valkey

from benchmarks.redis_server import PASSWORD, StoreServer
from benchmarks.servers import asgi, free_port, running
from limits_middleware import LimitsMiddleware, Policy, PolicyError, RoutePolicy, Rule, machine
from tests.support.guarded import until
from tests.support.harness import COMMAND, Spy, call, converse

ME, PATIENT = "127.0.0.1", {"QUOTA_STORE_TIMEOUT": 2000}


@pytest.fixture
def as_a_worker(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "master", os.getpid)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"limits-middleware-{os.getuid()}"


@pytest.fixture(params=["in_process", "as_a_worker", "store"])
def guard(request):
    place = None if request.param == "in_process" else request.getfixturevalue(request.param)
    url = getattr(place, "url", None)
    return lambda app, *routes, **settings: LimitsMiddleware(
        app, Policy(routes, limits=PATIENT, quota_store=url, **settings)
    )


def settling(before=None, after=None, **amounts):
    async def app(scope, receive, send):
        await (before or anyio.lowlevel.checkpoint)()
        await anyio.to_thread.run_sync(lambda: scope["limits"].settle(**amounts))
        await (after or anyio.lowlevel.checkpoint)()
        await Spy()(scope, receive, send)

    return app


async def used(guard):
    return [row["used"] for row in await guard.usage(ME)]


def test_a_unit_that_nothing_reserves_is_admitted_while_some_is_left(guard, run):
    async def scenario():
        app = guard(settling(Credits=39.5, other=1), quota="100 credits/day")
        answers = [await call(app) for _ in range(4)]
        assert [answer.status for answer in answers] == [200, 200, 200, 429]
        assert answers[0].headers["ratelimit"] == '"credits-per-day";r=60;t=86400'
        assert answers[0].headers["ratelimit-policy"].endswith(';q=100;qu="credits";w=86400')
        [row] = await app.usage(ME)
        assert 86_000 < row.pop("resets_in") <= 86_400
        assert row == {
            "unit": "credits",
            "period": "day",
            "route": None,
            "limit": 100,
            "used": 120,
            "remaining": 0,
        }
        await app.reset(ME)
        assert ((await call(app)).status, await used(app)) == (200, [40])

    run(scenario)


async def test_only_failed_logins_count(guard):
    async def login(scope, receive, send):
        if scope["query_string"] == b"right":
            scope["limits"].settle(requests=0)
        await Spy()(scope, receive, send)

    app, tries = guard(login, quota="2/hour"), ["right"] * 3 + ["wrong", "right", "wrong", "right"]
    assert [(await call(app, request=f"GET /?{t}")).status for t in tries] == [200] * 6 + [429]


@pytest.mark.parametrize("ending", [RuntimeError, asyncio.CancelledError])
async def test_it_is_settled_however_the_request_ends(guard, ending):
    async def fail():
        raise ending

    app = guard(settling(after=fail, credits=7), quota=["9/hour", "99 credits/hour"])
    with pytest.raises(ending):
        await call(app)
    assert await used(app) == [1, 7]


async def test_a_late_or_second_settlement_replaces_the_first(guard):
    app = guard(spy := Spy(), quota="99 credits/hour")
    await call(app)
    for amount in (30, 5):
        spy.scope["limits"].settle(credits=amount)
        assert await used(app) == [amount]
    for wrong in (-1, float("nan"), float("inf"), "3"):
        with pytest.raises(ValueError, match="credits must be a number"):
            spy.scope["limits"].settle(credits=wrong)


async def test_nothing_is_given_back_to_a_newer_window_but_more_is_charged_there(guard):
    app = guard(spy := Spy(), quota=["5/second", "99 credits/second"])
    await call(app)
    await anyio.sleep(1.05)
    await call(app)
    spy.calls[0]["scope"]["limits"].settle(requests=0, credits=8)
    assert await used(app) == [1, 8]


async def test_a_refused_stream_uses_none_and_a_handshake_is_a_request(guard):
    rules = RoutePolicy("POST /x", fields={"t": Rule(max_bytes=1)}, hold=False)
    app = guard(Spy(), rules, quota=["3/hour", "1 KiB/hour"])
    assert [(await call(app, b'{"t": "12"}')).status for _ in range(4)] == [413] * 4
    assert await used(app) == [0, 0]

    async def accept(scope, receive, send):
        await send({"type": "websocket.accept"})

    app = guard(accept, quota="2/minute")
    sent = [(await converse(app, [], connect=True))[0] for _ in range(3)]
    assert [one["type"] for one in sent] == ["websocket.accept"] * 2 + ["websocket.close"]
    assert dict(sent[1]["headers"])[b"ratelimit"].startswith(b'"requests-per-minute";r=0')


@pytest.mark.parametrize(("now", "left"), [(1798761590, 10), (1835308800, 2 * 86_400)])
async def test_a_month_is_the_calendars(now, left, monkeypatch):
    """The last seconds of 2026, and 28 February in a leap year."""
    monkeypatch.setattr(time, "time", lambda: now)
    app = LimitsMiddleware(Spy(), Policy(quota="1/month"))
    assert [(await call(app)).headers.get("retry-after") for _ in range(2)] == [None, str(left)]


@pytest.mark.parametrize(("written", "meant"), [("10k/day", 10000), ("2.5 M tokens/day", 2500000)])
def test_an_abbreviated_number_is_spelled_out(written, meant):
    with pytest.raises(PolicyError, match=f"write {meant} in place of"):
        Policy(quota=written)


async def test_a_unit_that_nothing_counts_is_logged_once(caplog):
    app = LimitsMiddleware(settling(credits=0), Policy(quota=["5 calls/day", "5 credits/day"]))
    for _ in range(210):
        await call(app)
    assert [line[:20] for line in caplog.messages] == ["a quota is in calls,"]


async def test_one_round_trip_reserves_and_at_most_one_settles(store):
    client = valkey.from_url(store.url)
    policy = Policy(quota=["99/day", "999 credits/day"], quota_store=store.url, limits=PATIENT)
    for app, trips in ((Spy(), 1), (settling(credits=3, requests=2), 2)):
        await call(guard := LimitsMiddleware(app, policy))
        await used(guard)
        client.config_resetstat()
        await call(guard)
        await anyio.sleep(0.1)  # Otherwise one call may carry the settlement and the reading.
        await used(guard)
        assert client.info("commandstats")["cmdstat_evalsha"]["calls"] == trips + 1


async def test_a_request_that_is_cancelled_while_it_reserves_uses_none(store):
    app = LimitsMiddleware(Spy(), Policy(quota="9/day", quota_store=store.url, limits=PATIENT))
    await call(app)
    store.freeze()
    with anyio.move_on_after(0.1):
        await call(app)
    store.thaw()
    await used(app)
    assert await used(app) == [1]


async def test_counts_that_the_first_release_stored_still_apply(store):
    client = valkey.from_url(store.url)
    client.set("limits:quota:1:f3be1637105b79f339716b6c7dc80ab8", 4, ex=99)
    client.set("limits:quota:1:1e827c006a50090d5d5ff9616d63df3e", 1000, ex=99)
    routes = [RoutePolicy("POST /x", quota="1 kB/day")]
    policy = Policy(
        routes, quota="5/hour", client="header:key", quota_store=store.url, limits=PATIENT
    )
    app = LimitsMiddleware(Spy(), policy)
    assert [(await call(app, request="GET /")).status for _ in range(2)] == [200, 429]
    assert (await call(app, b"1", headers={"key": "acme"})).status == 429


async def test_the_manuals_acl_is_enough(store, caplog):
    rights = "+eval +evalsha +get +set +del +incrby +pttl +select ~limits:quota:*"
    valkey.from_url(store.url).execute_command(f"ACL SETUSER limits on >{PASSWORD} {rights}")
    url = store.url.replace("//:", "//limits:")[:-1] + "1"
    policy = Policy(quota="4/hour", quota_store=url, limits=PATIENT)
    one, other = (LimitsMiddleware(Spy(), policy) for _ in range(2))
    assert [(await call(app)).status for app in (one, other) * 3] == [200] * 4 + [429] * 2
    await one.reset(ME)
    assert (await call(other)).status == 200


@pytest.mark.parametrize(("name", "is_trusted"), [("IP:127.0.0.1", True), ("DNS:a.test", False)])
async def test_a_certificate_must_be_the_hosts_own(store, name, is_trusted, tmp_path, caplog):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store"
    subprocess.run(
        [*make.split(), "-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate],
        check=True,
    )
    options = f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key}"
    with StoreServer(*options.split(), "--tls-auth-clients", "no") as server:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}"
        app = LimitsMiddleware(Spy(), Policy(quota="9/day", quota_store=url, limits=PATIENT))
        assert [(await call(app)).status for _ in range(3)] == [200] * 3
        assert valkey.from_url(server.url).dbsize() == is_trusted
    assert ("certificate is not valid for" in caplog.text) != is_trusted


def ask_at_once(url, times):
    with httpx.Client(headers={"connection": "close"}) as http, ThreadPoolExecutor(8) as threads:
        return [*threads.map(http.get, [url] * times)]


def wait_for_both_workers(server):
    pids = set()
    while len(pids) < 2:
        pids.update(answer.json() for answer in ask_at_once(f"{server.url}/pid", 16))


@pytest.mark.parametrize("name", ["uvicorn", "gunicorn", "granian", "hypercorn"])
def test_a_servers_workers_share_one_count(name, tmp_path):
    command = asgi(name, "tests.support.workers:app", "--workers", "2")
    with running(command, {"TMPDIR": str(tmp_path)}) as server:
        wait_for_both_workers(server)
        for _ in range(2):
            answers = ask_at_once(f"{server.url}/work", 130)
            assert Counter(answer.status_code for answer in answers) == {200: 60, 429: 70}
            assert httpx.get(f"{server.url}/usage").json() == [60, 120]
            assert httpx.delete(f"{server.url}/usage").json() == [0, 0]


def test_serve_has_workers_which_reload_their_policy(tmp_path):
    (file := tmp_path / "limits.toml").write_text('[[route]]\nmatch = "/work"\nquota = "9/hour"')
    serve = [*COMMAND, "serve", "tests.support.workers:plain", "--port", "{port}"]
    with running([*serve, "--workers", "2", "--policy", file]) as server:
        wait_for_both_workers(server)
        assert sum(answer.is_success for answer in ask_at_once(f"{server.url}/work", 40)) == 9
        for text, line in ((file.read_text().replace("9", "12"), "Reloaded"), ("[", "old policy")):
            file.write_text(text)
            server.process.send_signal(signal.SIGHUP)
            asyncio.run(until(lambda line=line: server.log.count(line) == 2))
        assert sum(answer.is_success for answer in ask_at_once(f"{server.url}/work", 40)) == 3


def test_processes_that_are_no_servers_workers_share_nothing():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(machine.master).result() is None


async def test_two_middlewares_of_one_worker_count_apart_in_private_files(as_a_worker):
    apps = [LimitsMiddleware(Spy(), Policy(quota="1/day")) for _ in range(2)]
    assert [(await call(app)).status for app in apps * 2] == [200, 200, 429, 429]
    assert as_a_worker.stat().st_mode & 0o777 == 0o700
    assert not any(ME.encode() in file.read_bytes() for file in as_a_worker.iterdir())


@pytest.mark.parametrize("trouble", ["is not private", "disk is full"])
async def test_without_its_file_a_worker_counts_for_itself(
    trouble, as_a_worker, monkeypatch, caplog
):
    def connect_to_a_full_disk(*arguments, connect=sqlite3.connect, **options):
        (database := connect(*arguments, **options)).execute("PRAGMA max_page_count = 1")
        return database

    as_a_worker.mkdir()
    as_a_worker.chmod(0o777 if trouble == "is not private" else 0o700)
    monkeypatch.setattr(sqlite3, "connect", connect_to_a_full_disk)
    app = LimitsMiddleware(Spy(), Policy(quota="5/day"))
    assert [(await call(app)).status for _ in range(6)] == [200] * 5 + [429]
    assert trouble in caplog.text
    with pytest.raises(ConnectionError):
        await app.reset(ME)


async def test_the_file_is_bounded_and_keeps_those_that_used_most(as_a_worker):
    app = LimitsMiddleware(Spy(), Policy(quota="2/day", limits={"MAX_QUOTA_COUNTS": 40}))
    for client in [ME, ME, *map(str, range(300))]:
        await call(app, client=(client, 1))
    [file] = as_a_worker.glob("*.sqlite")
    assert sqlite3.connect(file).execute("SELECT count(*) FROM counts").fetchone()[0] <= 46
    assert (await call(app)).status == 429
