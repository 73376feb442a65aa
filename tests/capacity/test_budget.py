"""Requests wait for the budget, and return what they took however they end."""

import asyncio
import io
import random
import time

import anyio
import psutil
import pytest

from limits_middleware import limits
from tests.support.guarded import LARGE, MIB, Guarded, until
from tests.support.harness import LEAVE, STALL, Spy, call, split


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
        # On trio a timer is a task, which ends at its next tick.
        await until(lambda: len(anyio.get_running_tasks()) <= tasks_before)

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


def test_a_request_that_turns_late_while_its_body_is_freed_leaves_no_watcher(run, monkeypatch):
    class SlowToClose(io.BytesIO):
        def close(self):
            time.sleep(0.6)

    async def app(scope, receive, send):
        if scope["query_string"]:
            raise ZeroDivisionError
        await Spy()(scope, receive, send)

    async def scenario():
        guarded = Guarded(app, spool_after=1000)
        tasks_before = len(anyio.get_running_tasks())
        await call(guarded.app)  # This gives the route a usual time.
        with pytest.raises(ZeroDivisionError):
            await call(guarded.app, split(LARGE, 70_000), request="POST /x?fail")
        with anyio.fail_after(10):
            await until(lambda: len(anyio.get_running_tasks()) <= tasks_before)

    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: SlowToClose())
    run(scenario)
