"""A route with a number of seats."""

import asyncio
import time
from functools import partial

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy
from tests.support.guarded import GREEDY, LARGE, POLITE, Guarded, flood, peer, until
from tests.support.harness import Spy, call, converse


def test_a_request_that_waits_for_memory_has_no_seat(play):
    async def scenario(tasks):
        guarded = Guarded(budget="16 MiB", max_concurrent=4)
        await flood(guarded, tasks, 6, LARGE)
        await flood(guarded, tasks, 1, b"{}", "polite", **POLITE)
        await anyio.sleep(0.05)
        assert "polite0" in guarded.running
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 7)
        assert {answer.status for answer in guarded.answers.values()} == {200}

    play(scenario)


async def test_with_seats_free_a_max_wait_of_zero_refuses_nobody():
    app = LimitsMiddleware(Spy(), Policy(max_concurrent=100, max_wait=0))
    assert {a.status for a in await asyncio.gather(*(call(app) for _ in range(5)))} == {200}


@pytest.mark.parametrize("settings", [{}, {"hold": False}, {"errors": "openai"}])
@pytest.mark.parametrize("body", [b"", b"{}", [b"a", b"b"]])
def test_past_its_seats_a_route_makes_requests_wait_then_refuses_them(play, settings, body):
    async def scenario(tasks):
        seated = RoutePolicy("/seated{n}", max_concurrent=2, max_wait=0.05, **settings)
        guarded = Guarded(routes=[seated], max_wait=60)
        await flood(guarded, tasks, 2, body, "seated")
        answer = await call(guarded.app, body, request="POST /seated2")
        assert answer.status == 503
        assert answer.json.get("rule", answer.json.get("error", {}).get("code")) == "max_concurrent"
        await flood(guarded, tasks, 1, body, "elsewhere")
        assert guarded.running == ["seated0", "seated1", "elsewhere0"]
        seats = partial(
            guarded.registry.get_sample_value, "limits_seats_in_use", {"route": seated.match}
        )
        assert seats() == 2
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 3)
        assert seats() == 0
        guarded.assert_idle()

    play(scenario)


def test_an_open_websocket_has_a_seat(play):
    async def app(scope, receive, send):
        opened.append(scope)
        await anyio.sleep_forever()

    async def scenario(tasks):
        guarded = LimitsMiddleware(app, Policy(max_concurrent=1, max_wait=0))
        tasks.start_soon(converse, guarded, [])
        await until(lambda: opened)
        assert [message["code"] for message in await converse(guarded, [])] == [1013]
        assert (await call(guarded)).status == 503

    opened = []
    play(scenario)


async def test_a_dry_run_takes_no_seat_and_a_client_that_leaves_gives_up_its_place():
    guarded, leave = (
        Guarded(routes=[RoutePolicy("/dry{n}", mode="report")], max_concurrent=1),
        anyio.Event(),
    )
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 2, b"{}", "dry")
        await flood(guarded, tasks, 2, b"{}", "enforced", leave=leave)
        leave.set()
        await until(lambda: not guarded.gauge("waiting_requests"))
        guarded.spy.gate.set()
    assert guarded.running == ["dry0", "dry1", "enforced0"]


async def test_retry_after_follows_the_queue():
    guarded, seconds = Guarded(max_concurrent=1, max_wait=0.5), []
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 1, b"", "running")
        for waiting in (1, 20):
            guarded.answers.clear()
            for number in range(waiting):
                guarded.start(tasks, number, b"")
            await until(lambda waiting=waiting: len(guarded.answers) == waiting)
            seconds.append(max(int(a.headers["retry-after"]) for a in guarded.answers.values()))
        guarded.spy.gate.set()
    assert seconds[0] <= 2
    assert seconds[1] >= 9


async def test_under_overload_a_client_with_a_backlog_is_refused_without_waiting():
    async def slow(scope, receive, send):
        await anyio.sleep(0.02)
        await Spy()(scope, receive, send)

    async def timed(options):
        started = anyio.current_time()
        status = (await call(app, **options)).status
        return status, anyio.current_time() - started < 0.2

    async def send_one():
        outcomes.append(await timed(GREEDY))

    app, outcomes = LimitsMiddleware(slow, Policy(max_concurrent=1, max_wait=0.2)), []
    async with anyio.create_task_group() as tasks:
        for _ in range(300):
            tasks.start_soon(send_one)
            await anyio.sleep(0.002)
        assert (await timed(POLITE))[0] == 200
    assert outcomes.count((503, True)) > 30


def test_a_plan_with_more_seats_is_not_held_up_by_one_with_fewer(play):
    async def scenario(tasks):
        spy, plans = Spy(anyio.Event()), {"pro": Policy(max_concurrent=40)}
        app = LimitsMiddleware(
            spy, Policy(max_concurrent=2), policy_for=lambda s: plans.get(s["plan"])
        )
        for number in range(30):
            tasks.start_soon(partial(call, app, plan="free", **peer(number)))
        await anyio.sleep(0.1)
        tasks.start_soon(partial(call, app, plan="pro", **peer(99)))
        await until(lambda: len(spy.calls) == 3)
        assert spy.scope["plan"] == "pro"

    play(scenario)


@pytest.mark.parametrize("settings", [{"max_wait": 0.4}, {"hold": False}])
@pytest.mark.parametrize("body", [b"", b"{}", [b"a", b"b"]])
def test_a_request_whose_client_has_left_never_runs_and_uses_no_quota(play, settings, body):
    async def scenario(tasks):
        guarded, leave = Guarded(max_concurrent=1, quota="2/hour", **settings), anyio.Event()
        await flood(guarded, tasks, 2, body, leave=leave)
        leave.set()
        await until(lambda: guarded.answers)
        assert (guarded.answers["greedy1"].status, guarded.gauge("waiting_requests")) == (None, 0)
        await flood(guarded, tasks, 1, body, "next", leave=anyio.Event())
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 3)
        assert guarded.running == ["greedy0", "next0"]
        assert guarded.spy.body == guarded.spy.calls[0]["body"]
        guarded.assert_idle()

    play(scenario)


def test_a_websocket_whose_client_has_left_never_runs(play):
    async def scenario(tasks):
        guarded = Guarded(max_concurrent=1)
        await flood(guarded, tasks, 1, b"")
        assert await converse(guarded.app, [], connect=True) == []
        assert (len(guarded.spy.calls), guarded.gauge("waiting_requests")) == (1, 0)

    play(scenario)


def test_a_clients_own_count_ends_with_the_response(play):
    async def with_background_task(scope, receive, send):
        await Spy()(scope, receive, send)
        answered.append(scope)
        await anyio.sleep_forever()

    async def scenario(tasks):
        app = LimitsMiddleware(with_background_task, Policy(max_concurrent_per_client=2))
        for count in (1, 2, 3):
            tasks.start_soon(call, app)
            await anyio.wait_all_tasks_blocked()
            assert len(answered) == count

    answered = []
    play(scenario)


async def test_under_overload_requests_that_end_together_do_not_start_together():
    async def app(scope, receive, send):
        starts.append(time.monotonic())
        await gates[scope["path"]].wait()
        await Spy()(scope, receive, send)

    gates, starts = {"/first": asyncio.Event(), "/next": asyncio.Event()}, []
    guarded = LimitsMiddleware(app, Policy(max_concurrent=10, max_wait=0.5))

    def start(path, count):
        return asyncio.gather(*(call(guarded, request=f"GET {path}") for _ in range(count)))

    first = start("/first", 10)
    assert (await start("/next", 1))[0].status == 503
    second = start("/next", 10)
    await asyncio.sleep(0.25)
    gates["/first"].set()
    gates["/next"].set()
    await asyncio.gather(first, second)
    assert starts[-1] - starts[10] > 0.08
