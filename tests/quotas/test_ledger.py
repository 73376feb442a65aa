"""However requests end and stores fail, each client is charged what it used, once."""

import asyncio
import random
import sqlite3
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress

import anyio
import pytest
import valkey

from benchmarks.redis_server import PASSWORD, StoreServer
from limits_middleware import LimitsMiddleware, Policy
from tests.support.harness import call, dumps

PROMPT = 100  # tokens
CHAT = dumps({"messages": [{"content": "word" * PROMPT}], "max_tokens": 60_000})
PATH = "/v1/chat/completions"
EVENTS = (b"content-type", b"text/event-stream")
WORD = b'data: {"choices": [{"delta": {"content": "word"}}]}\n\n'
# Each has its status, headers and body, and then the requests and the tokens that it uses.
ENDINGS = {
    "an answer": (200, [], b'{"usage": {"total_tokens": 30}}', 1, 30),
    "a redirect to itself": (307, [(b"location", b"http://a%b/?a" % PATH.encode())], b"", 0, 0),
    "a redirect elsewhere": (307, [(b"location", b"/login")], b"", 1, 0),
    "an error": (500, [], b"", 1, 0),
    "an error in a stream": (200, [EVENTS], b'data: {"error": {"message": "no"}}\n\n', 1, 0),
    "an exception": (None, [], b"", 1, 0),
    "cancelled at once": (None, [], b"", 1, PROMPT),
    "cancelled in a stream": (200, [EVENTS], WORD, 1, PROMPT + 1),
}


async def model(scope, receive, send):
    if scope["type"] == "lifespan":
        for step in ("startup", "shutdown"):
            await receive()
            await send({"type": f"lifespan.{step}.complete"})
        return
    ending = scope["ending"]
    status, headers, body, requests, tokens = ENDINGS[ending]
    scope["ledger"].update({(scope["client"][0], 0): requests, (scope["client"][0], 1): tokens})
    await asyncio.sleep(scope.get("seconds", 0))
    if status is not None:
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": "cancel" in ending})
    if "cancel" in ending or status is None:
        raise asyncio.CancelledError if "cancel" in ending else RuntimeError


@asynccontextmanager
async def started(place, quota=("9999/month", "500000 tokens/month"), timeout=50):
    limits = {"QUOTA_STORE_PAUSE": 1, "QUOTA_STORE_TIMEOUT": timeout}
    policy = Policy.preset("openai", quota=quota, quota_store=place, limits=limits)
    guard = LimitsMiddleware(model, policy)
    to_app = asyncio.Queue()
    from_app = asyncio.Queue()
    lifespan = asyncio.create_task(guard({"type": "lifespan"}, to_app.get, from_app.put))
    await to_app.put({"type": "lifespan.startup"})
    await from_app.get()
    yield guard
    await to_app.put({"type": "lifespan.shutdown"})
    await lifespan


async def ask(guard, ledger, ending="an answer", client="a", **options):
    with suppress(RuntimeError, asyncio.CancelledError):
        scope = {"ending": ending, "ledger": ledger, "client": (client, 1), **options}
        return await call(guard, CHAT, request=f"POST {PATH}", **scope)


async def charged(guard, clients="abc"):
    rows = {client: await guard.usage(client) for client in clients}
    return +Counter({(c, n): row["used"] for c in clients for n, row in enumerate(rows[c])})


@pytest.mark.parametrize("ending", ENDINGS)
async def test_each_ending(ending):
    async with started(None) as guard:
        await ask(guard, ledger := Counter(), ending)
        assert await charged(guard) == +ledger


async def freeze(store):
    store.freeze()
    await asyncio.sleep(0.2)
    store.thaw()


async def lock(path):
    with closing(sqlite3.connect(path, isolation_level=None, timeout=0)) as database:
        with suppress(sqlite3.OperationalError):
            database.execute("BEGIN IMMEDIATE")
        await asyncio.sleep(0.1)


async def read_only(store):
    client = valkey.from_url(store.url)
    client.config_set("min-replicas-to-write", 1)
    await asyncio.sleep(0.05)
    client.config_set("min-replicas-to-write", 0)


async def cut_connections(store):
    valkey.from_url(store.url).client_kill_filter(_type="normal")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["memory", "file", "store"])
async def test_the_totals_are_right_after_any_requests_faults_and_restarts(
    kind, seed, request, tmp_path
):
    async def traffic(guards):
        asks = []
        for _ in range(100):
            options = rng.choice([*ENDINGS]), rng.choice("abc")
            seconds = rng.choice([0, 0.01, 0.1])
            asks.append(
                asyncio.create_task(ask(rng.choice(guards), ledger, *options, seconds=seconds))
            )
            await asyncio.sleep(rng.choice([0, 0.006]))
        await asyncio.gather(*asks)

    async def trouble():
        await asyncio.sleep(rng.uniform(0, 0.2))
        await rng.choice(faults)(target)

    rng = random.Random(seed)
    ledger = Counter()
    target = request.getfixturevalue("store") if kind == "store" else tmp_path / "counts.sqlite"
    place, faults = {
        "memory": (None, [lambda _: asyncio.sleep(0)]),
        "file": (target, [lock]),
        "store": (getattr(target, "url", ""), [freeze, read_only, cut_connections]),
    }[kind]
    for _ in range(3 if place else 1):
        async with AsyncExitStack() as running:
            guards = [
                await running.enter_async_context(started(place)) for _ in range(1 + bool(place))
            ]
            await asyncio.gather(traffic(guards), trouble())
            if not place:
                assert await charged(guards[0]) == +ledger
    if place:
        async with started(place, timeout=2000) as guard:
            assert await charged(guard) == +ledger
    assert ledger.total() > 1000


async def test_what_was_used_during_an_outage_reaches_the_store_with_no_further_request(store):
    async with started(store.url) as guard, started(store.url, timeout=2000) as other:
        store.freeze()
        await asyncio.gather(ask(guard, ledger := Counter()), asyncio.sleep(0.3))
        store.thaw()
        with anyio.fail_after(10):
            while await charged(other) != {("a", 0): 1, ("a", 1): 30}:
                await asyncio.sleep(0.1)
    assert ledger == {("a", 0): 1, ("a", 1): 30}


async def test_a_request_that_is_cancelled_as_the_server_stops_is_charged(tmp_path):
    async with started(file := tmp_path / "counts.sqlite") as guard:
        running = asyncio.create_task(ask(guard, Counter(), seconds=9))
        await asyncio.sleep(0.1)
        asyncio.get_running_loop().call_later(0.05, running.cancel)
    assert running.done()
    async with started(file) as guard:
        assert await charged(guard) == {("a", 0): 1, ("a", 1): PROMPT}


async def test_one_that_is_short_only_by_another_workers_reservation_may_retry_soon(tmp_path):
    options = tmp_path / "counts.sqlite", "100000 tokens/month"
    async with started(*options) as one, started(*options) as other:
        running = asyncio.create_task(ask(one, Counter(), seconds=0.3))
        await asyncio.sleep(0.1)
        refused = await ask(other, Counter())
        assert (refused.status, refused.headers["retry-after"]) == (429, "5")
        assert "x-should-retry" not in refused.headers
        assert (await running).status == (await ask(other, Counter())).status == 200


async def test_after_a_failover_that_leaves_the_old_primary_up_the_quota_is_still_shared(store):
    async def forward(reader, writer):
        async def copy(source, sink):
            with suppress(OSError), closing(sink):
                while data := await source.read(65536):
                    sink.write(data)

        upstream = await asyncio.open_connection("127.0.0.1", primary.port)
        await asyncio.gather(copy(reader, upstream[1]), copy(upstream[0], writer))

    primary = store
    proxy = await asyncio.start_server(forward, "127.0.0.1", 0)
    url = f"redis://:{PASSWORD}@127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
    async with AsyncExitStack() as stack:
        stack.callback(proxy.close)
        successor = stack.enter_context(StoreServer())
        guards = [await stack.enter_async_context(started(url, "10/day", 2000)) for _ in range(3)]
        primary = successor
        valkey.from_url(store.url).replicaof("127.0.0.1", successor.port)
        answers = [await ask(guard, Counter()) for guard in guards * 10]
        assert [answer.status for answer in answers].count(200) == 10
