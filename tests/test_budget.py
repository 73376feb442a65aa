"""The budget, holding and slow clients, on asyncio and trio. State is read from the metrics."""

import asyncio
import random
import time
import tracemalloc

import anyio
import psutil
import pytest
from prometheus_client import CollectorRegistry

from limits_middleware import LimitsMiddleware, Policy, Rule, limits
from tests.harness import LEAVE, STALL, Spy, call, dumps, route, send, split

MIB = 2**20
LARGE = b"x" * (2 * MIB)  # costs 4 MiB
GAUGES = ("budget_in_use_bytes", "held_bytes", "waiting_requests", "spooled_bytes")


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    def run(scenario):
        async def bounded():
            with anyio.fail_after(30):
                await scenario()

        anyio.run(bounded, backend=request.param)

    return run


class Guarded:
    def __init__(self, app=None, **settings):
        self.registry, self.answers = CollectorRegistry(), {}
        self.spy = app or Spy(anyio.Event())
        self.app = LimitsMiddleware(self.spy, Policy(**settings), metrics=self.registry)

    def gauge(self, name):
        return self.registry.get_sample_value(f"limits_{name}")

    def assert_idle(self):
        assert [self.gauge(name) for name in GAUGES] == [0, 0, 0, 0]

    def start(self, tasks, name, body, **options):
        async def request():
            self.answers[name] = await call(self.app, body, request=f"POST /{name}", **options)

        tasks.start_soon(request)

    @property
    def running(self):
        return [entry["scope"]["path"][1:] for entry in self.spy.calls]


async def until(condition):
    while not condition():
        await anyio.sleep(0.005)


def test_cost_follows_what_was_counted():
    def cost(value, **settings):
        return send(Policy(**settings), dumps(value, ensure_ascii=False))[1].scope["limits"].cost

    plain = cost(["a" * 9999])
    assert 3 * 9999 < plain < 4 * 9999
    assert cost(["a" * 9995 + "😀"]) > 2.5 * plain
    assert cost([[]] * 2500) > 5 * plain
    assert cost(["a" * 9999], cost_factor=2) == 2 * plain
    assert send(Policy(), request="GET /x")[1].scope["limits"].cost == 0


def test_a_full_budget_makes_large_requests_wait_then_refuses_them(run):
    async def scenario():
        guarded = Guarded(budget="6 MiB", max_wait=0.2)
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "first", LARGE)
            await until(lambda: guarded.running)
            answer = await call(guarded.app, LARGE)
            assert (answer.status, answer.json["rule"]) == (503, "budget")
            assert int(answer.headers["retry-after"]) > 0
            guarded.spy.gate.set()
        assert guarded.running == ["first"]
        guarded.assert_idle()

    run(scenario)


def test_small_ones_do_not_queue_behind_large_ones_which_keep_their_order(run):
    async def scenario():
        guarded = Guarded(budget="10 MiB")
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "first", LARGE)
            await until(lambda: guarded.running)
            guarded.start(tasks, "over-budget", LARGE * 4)
            await until(lambda: guarded.gauge("waiting_requests") == 1)
            guarded.start(tasks, "would-fit", LARGE)
            await until(lambda: guarded.gauge("waiting_requests") == 2)
            guarded.start(tasks, "small", b"{}")
            guarded.start(tasks, "bodiless", b"")
            await until(lambda: len(guarded.running) == 3)
            guarded.spy.calls[0]["scope"]["limits"].release()
            await until(lambda: len(guarded.running) == 4)
            assert guarded.running[-1] == "over-budget"
            assert guarded.gauge("waiting_requests") == 1
            await anyio.to_thread.run_sync(guarded.spy.scope["limits"].release)
            await until(lambda: len(guarded.running) == 5)
            guarded.spy.gate.set()
        assert {answer.status for answer in guarded.answers.values()} == {200}
        guarded.assert_idle()

    run(scenario)


@pytest.mark.parametrize(
    ("size", "status"), [(limits.SMALL_REQUEST_COST // 2, 200), (MIB // 2 + 1, 503)]
)
async def test_the_reserve_is_for_requests_up_to_a_small_cost(size, status):
    guarded = Guarded(budget="8 MiB", max_wait=0)
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "over-budget", LARGE * 4)
        await until(lambda: guarded.running)
        guarded.start(tasks, "next", b"x" * size)
        await until(lambda: guarded.answers or len(guarded.running) == 2)
        guarded.spy.gate.set()
    assert guarded.answers["next"].status == status


def test_a_waiter_whose_client_has_left_gives_up_its_place(run):
    async def scenario():
        guarded, leave = Guarded(budget="6 MiB"), anyio.Event()
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "first", LARGE)
            await until(lambda: guarded.running)
            guarded.start(tasks, "leaver", LARGE, leave=leave)
            await until(lambda: guarded.gauge("waiting_requests"))
            leave.set()
            await until(lambda: "leaver" in guarded.answers)
            assert guarded.gauge("waiting_requests") == 0
            guarded.spy.gate.set()
        assert guarded.running == ["first"]

    run(scenario)


def test_a_declared_length_is_never_charged(run):
    async def scenario():
        guarded = Guarded(Spy(), budget="6 MiB", max_spool=0)
        async with anyio.create_task_group() as tasks:
            for name in "ab":
                guarded.start(tasks, name, [STALL], headers={"content-length": str(9 * MIB)})
            await anyio.wait_all_tasks_blocked()
            assert (await call(guarded.app, LARGE)).status == 200
            tasks.cancel_scope.cancel()

    run(scenario)


def test_a_spooled_body_is_replayed_whole_from_an_unlinked_file(run, tmp_path):
    async def scenario():
        body = random.Random(0).randbytes(3 * MIB)
        guarded = Guarded(spool_dir=tmp_path)
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "a", [*split(body, 50_001), 0.3, b""])
            await until(lambda: guarded.gauge("spooled_bytes") > 2 * MIB)
            assert not list(tmp_path.iterdir())
            await until(lambda: guarded.running and guarded.spy.body == body)
            assert guarded.gauge("spooled_bytes") == 0, "it is freed once read, not at the end"
            guarded.spy.gate.set()
        guarded.assert_idle()

    run(scenario)


def test_without_a_spool_bodies_take_turns_in_memory(run):
    async def scenario():
        guarded, peak = Guarded(Spy(), budget="6 MiB", max_spool=0, spool_dir="/nowhere"), 0
        async with anyio.create_task_group() as tasks:
            for name in range(8):
                guarded.start(tasks, name, [p for c in split(LARGE, 200_000) for p in (0.001, c)])
            while len(guarded.answers) < 8:
                peak = max(peak, guarded.gauge("held_bytes"))
                await anyio.sleep(0.001)
        assert {answer.status for answer in guarded.answers.values()} == {200}
        assert 0 < peak <= 6 * MIB
        guarded.assert_idle()

    run(scenario)


def test_a_spool_that_is_full_or_broken_gives_503(tmp_path, caplog, monkeypatch):
    assert send(Policy(max_spool="1 MiB"), LARGE)[0].json["rule"] == "max_spool"
    caplog.clear()
    answer, _ = send(Policy(spool_dir=tmp_path / "gone"), LARGE)
    assert (answer.status, answer.headers["retry-after"]) == (503, "1")
    assert "gone" not in answer.body.decode()
    [record] = caplog.records
    assert "gone: No such file or directory" in record.getMessage()
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: SIM115
    assert send(Policy(), LARGE)[0].status == 503
    assert "No space left on device" in caplog.text


async def test_one_byte_chunks_cost_no_more_than_their_bytes():
    count, sent = 30_000, 0

    async def receive():
        nonlocal sent
        sent += 1
        if sent == count:
            held.append(tracemalloc.get_traced_memory()[0])
        return {"type": "http.request", "body": b"x", "more_body": sent < count}

    async def discard(message):
        pass

    held, spy = [], Spy()
    app = LimitsMiddleware(spy)
    await anyio.sleep(0)
    tracemalloc.start()
    try:
        await app({"type": "http", "method": "POST", "path": "/", "headers": []}, receive, discard)
    finally:
        tracemalloc.stop()
    assert len(spy.body) == count
    assert held[0] < 2 * count


def test_silence_and_trickles_are_cut_but_a_slow_handler_is_not(run):
    async def slow_stream(scope, receive, send):
        await receive()
        with anyio.move_on_after(0.5):
            await receive()
            pytest.fail("the app was told of a disconnect that never happened")
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    async def scenario():
        app = LimitsMiddleware(slow_stream, Policy(idle_timeout=0.2))
        for chunks in ([STALL], [b"a", STALL], [b"a", *[0.05, b""] * 100]):
            answer = await call(app, chunks)
            assert (answer.status, answer.json["rule"], answer.complete) == (
                408,
                "idle_timeout",
                True,
            )
        assert (await call(app, b"{}")).status == 200
        app = LimitsMiddleware(Spy(), Policy(min_rate=100, limits={"MIN_RATE_GRACE": 1}))
        assert (await call(app, [b"a", 0.03] * 200)).json["rule"] == "min_rate"
        assert (await call(app, [0.03, b"a" * 30] * 40)).status == 200

    run(scenario)


async def test_a_stalled_event_loop_is_not_held_against_the_client():
    app = LimitsMiddleware(Spy(), Policy(idle_timeout=0.3))
    request = asyncio.create_task(call(app, [b"a", 0.75, b"b"]))
    await asyncio.sleep(0.01)
    time.sleep(0.7)
    assert (await request).status == 200


def test_a_long_scan_takes_turns(run):
    async def scenario():
        guarded, turns = Guarded(Spy(), max_values=None, spool_after="1 GiB"), 0
        async with anyio.create_task_group() as tasks:
            guarded.start(tasks, "a", b"[" + b"[]," * 1_000_000 + b"0]")
            while not guarded.answers:
                turns += 1
                await anyio.lowlevel.checkpoint()
        assert turns > 3

    run(scenario)


def test_nothing_is_left_after_any_mix_of_endings(run, tmp_path):
    async def app(scope, receive, send):
        await anyio.sleep(rng.random() * 0.01)
        if scope["path"] == "/fail":
            raise ZeroDivisionError
        if scope["path"] == "/release":
            scope["limits"].release()
        await Spy()(scope, receive, send)

    async def request(guarded, path, ending):
        chunks = [*split(b"x" * rng.choice([10, 100_000, 900_000]), 70_000), *ending]
        with anyio.move_on_after(rng.choice([0, 0.002, 0.02, 0.1, 5, 5, 5])):
            try:
                outcomes.add((await call(guarded.app, chunks, request=f"POST {path}")).status)
            except ZeroDivisionError:
                outcomes.add("error")

    async def scenario():
        settings = {"budget": "2 MiB", "max_body": "1 MiB", "max_wait": 0.03, "idle_timeout": 0.1}
        guarded = Guarded(app, spool_after=50_000, spool_dir=tmp_path, **settings)
        tasks_before = len(anyio.get_running_tasks())
        async with anyio.create_task_group() as tasks:
            for _ in range(200):
                ending = rng.choice([[], [], [], [LEAVE], [STALL], [LARGE]])
                tasks.start_soon(request, guarded, rng.choice(["/", "/fail", "/release"]), ending)
        guarded.assert_idle()
        assert len(anyio.get_running_tasks()) == tasks_before

    rng, outcomes = random.Random(0), set()
    run(scenario)
    assert outcomes >= {200, 408, 413, None, "error"}
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]


async def test_nothing_is_left_after_a_native_cancellation():
    guarded, rng = Guarded(budget="6 MiB"), random.Random(0)
    requests = [asyncio.create_task(call(guarded.app, split(LARGE, 70_000))) for _ in range(30)]
    for request in rng.sample(requests, len(requests)):
        await asyncio.sleep(0.002)
        request.cancel()
    results = await asyncio.gather(*requests, return_exceptions=True)
    assert {type(result) for result in results} == {asyncio.CancelledError}
    guarded.assert_idle()


def test_without_holding_chunks_go_on_as_they_are_checked(run):
    async def scenario():
        spy = Spy()
        app = LimitsMiddleware(
            spy, route(hold=False, fields={"t": Rule(max_bytes=4)}, idle_timeout=0.1)
        )
        assert (await call(app, [b'{"t":', b'"1234"}'])).status == 200
        for rest, status in (([b'"12345"', b"}"], 413), ([b'"1"'], 400), ([STALL], 408)):
            assert (await call(app, [b'{"t":', *rest])).status == status
            assert (spy.body, spy.calls[-1]["disconnected"]) == (b'{"t":', True)
        assert (await call(app, [b"{}"], headers={"content-length": "99999999"})).status == 413
        assert len(spy.calls) == 4

    run(scenario)
