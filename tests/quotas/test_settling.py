"""Reserving and settling, wherever the counts are kept."""

import asyncio
import itertools
import subprocess
import time

import anyio
import pytest
import valkey

from benchmarks.redis_server import PASSWORD, StoreServer
from benchmarks.servers import free_port
from limits_middleware import LimitsMiddleware, Policy, PolicyError, RoutePolicy, Rule
from tests.support.harness import Spy, call, converse

ME, PATIENT = "127.0.0.1", {"QUOTA_STORE_TIMEOUT": 2000}


@pytest.fixture(params=["in memory", "in a file", "in a store"])
def guard(request, tmp_path):
    def guard(app, *routes, **settings):
        place = {"in a file": tmp_path / f"{next(numbers)}.sqlite", "in a store": url}
        policy = Policy(routes, limits=PATIENT, quota_store=place.get(request.param), **settings)
        return LimitsMiddleware(app, policy)

    numbers = itertools.count()
    url = request.getfixturevalue("store").url if request.param == "in a store" else None
    return guard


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
        assert answers[0].headers["ratelimit"] == '"credits-per-day";r=60;t=86400;a=60;w=86400'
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


@pytest.mark.parametrize(
    ("period", "now", "left"),
    [
        ("month", 1798761590, 10),  # the last seconds of 2026
        ("month", 1835308800, 2 * 86_400),  # 28 February in a leap year
        ("calendar day", 1835308800 - 90, 90),
        ("day", 1835308800 - 90, 86_400),
    ],
)
async def test_a_window_ends_by_the_wall_clock(period, now, left, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: now)
    app = LimitsMiddleware(Spy(), Policy(quota=f"1/{period}"))
    assert [(await call(app)).headers.get("retry-after") for _ in range(2)] == [None, str(left)]
    now += left
    assert [(await call(app)).status for _ in range(2)] == [200, 429]


async def test_a_clock_that_is_set_back_locks_nobody_out(monkeypatch):
    app = LimitsMiddleware(Spy(), Policy(quota="1/minute"))
    await call(app)
    monkeypatch.setattr(time, "time", lambda now=time.time(): now - 3600)
    assert [(await call(app)).status for _ in range(2)] == [200, 429]


@pytest.mark.parametrize(("written", "meant"), [("10k/day", 10000), ("2.5 M tokens/day", 2500000)])
def test_an_abbreviated_number_is_spelled_out(written, meant):
    with pytest.raises(PolicyError, match=f"write {meant} in place of"):
        Policy(quota=written)


async def test_a_unit_that_nothing_counts_is_logged_once_it_could_have_run_out(caplog):
    app = LimitsMiddleware(settling(credits=0), Policy(quota=["5 widgets/day", "5 credits/day"]))
    for number in range(1, 20):
        await call(app)
        assert len(caplog.messages) == (number >= 5)
    assert caplog.messages[0].startswith("a quota in widgets is limiting nothing")


async def test_another_word_for_requests_counts_them_unless_the_app_settles():
    for app, admitted in ((Spy(), 4), (settling(calls=2), 2)):
        guard = LimitsMiddleware(app, Policy(quota="4 calls/minute"))
        assert [(await call(guard)).status for _ in range(6)].count(200) == admitted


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
    rights = "+eval +evalsha +get +set +incrby +pttl +select ~limits:quota:*"
    valkey.from_url(store.url).execute_command(f"ACL SETUSER limits on >{PASSWORD} {rights}")
    url = store.url.replace("//:", "//limits:")[:-1] + "1"
    policy = Policy(quota="4/hour", quota_store=url, limits=PATIENT)
    one, other = (LimitsMiddleware(Spy(), policy) for _ in range(2))
    assert [(await call(app)).status for app in (one, other) * 3] == [200] * 4 + [429] * 2
    await one.reset(ME)
    assert (await call(other)).status == 200


@pytest.mark.parametrize(
    ("name", "query", "is_trusted"),
    [
        ("IP:127.0.0.1", "", True),
        ("DNS:a.test", "", False),
        ("DNS:a.test", "&ssl_cert_reqs=none", True),
        ("DNS:a.test", "&ssl_check_hostname=false", True),
    ],
)
async def test_a_certificate_must_be_the_hosts_own_unless_the_url_says_otherwise(
    store, name, query, is_trusted, tmp_path, caplog
):
    key, certificate, port = tmp_path / "key", tmp_path / "certificate", free_port()
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=store"
    subprocess.run(
        [*make.split(), "-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate],
        check=True,
    )
    options = f"--tls-port {port} --tls-cert-file {certificate} --tls-key-file {key}"
    with StoreServer(*options.split(), "--tls-auth-clients", "no") as server:
        url = f"rediss://:{PASSWORD}@127.0.0.1:{port}/0?ssl_ca_certs={certificate}{query}"
        app = LimitsMiddleware(Spy(), Policy(quota="9/day", quota_store=url, limits=PATIENT))
        assert [(await call(app)).status for _ in range(3)] == [200] * 3
        assert valkey.from_url(server.url).dbsize() == 2 * is_trusted
    assert ("certificate is not valid for" in caplog.text) != is_trusted
