"""One client can't shut out another: shares and fair order."""

from functools import partial

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy
from tests.support.guarded import (
    GREEDY,
    KIB,
    LARGE,
    MIB,
    POLITE,
    THIRD,
    Guarded,
    flood,
    peer,
    until,
)
from tests.support.harness import call, converse


@pytest.mark.parametrize(("share", "running", "is_served"), [(0.75, 5, True), (1, 7, False)])
def test_long_requests_leave_room_for_another_client(play, share, running, is_served):
    async def scenario(tasks):
        guarded = Guarded(budget="32 MiB", client_share=share)
        await flood(guarded, tasks, 9, LARGE)
        assert len(guarded.running) == running
        await flood(guarded, tasks, 1, LARGE, "polite", **POLITE)
        assert ("polite0" in guarded.running) == is_served
        assert guarded.gauge("active_clients") == 2

    play(scenario)


def test_small_requests_leave_room_in_the_reserve(play):
    async def scenario(tasks):
        guarded = Guarded(budget="8 MiB")
        await flood(guarded, tasks, 40, b"x" * 100_000)
        assert guarded.gauge("waiting_requests")
        await flood(guarded, tasks, 1, b"x" * 100_000, "polite", **POLITE)
        assert "polite0" in guarded.running

    play(scenario)


def test_with_one_address_small_requests_never_wait_behind_large_ones(play):
    async def scenario(tasks):
        guarded = Guarded(budget="16 MiB")
        await flood(guarded, tasks, 1, LARGE, "running")
        await flood(guarded, tasks, 1, LARGE * 4, "waiting")
        await flood(guarded, tasks, 8, b"x" * 300_000, "small")  # more than the reserve
        assert (len(guarded.running), guarded.gauge("waiting_requests")) == (9, 1)

    play(scenario)


def test_a_request_that_cannot_fit_holds_back_only_dear_ones(play):
    async def scenario(tasks):
        guarded = Guarded(budget="96 MiB", max_body="40 MiB")
        await flood(guarded, tasks, 1, LARGE * 8, "running", **THIRD)
        await flood(guarded, tasks, 1, LARGE * 20, "costly")
        await flood(guarded, tasks, 2, LARGE, "modest", **POLITE)
        assert guarded.running == ["running0", "modest0"]
        guarded.spy.calls[0]["scope"]["limits"].release()
        await until(lambda: "costly0" in guarded.running)
        assert guarded.gauge("budget_in_use_bytes") <= 96 * MIB

    play(scenario)


def test_the_client_that_has_used_least_goes_first(play):
    async def scenario(tasks):
        guarded = Guarded(max_concurrent=1)
        await flood(guarded, tasks, 4, b"")
        await flood(guarded, tasks, 1, b"", "polite", **POLITE)
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 5)
        assert guarded.running[1:] == ["polite0", "greedy1", "greedy2", "greedy3"]
        waits = [entry["scope"]["limits"].waited for entry in guarded.spy.calls]
        assert (waits[0], waits[3] > 0) == (0, True)
        assert guarded.registry.get_sample_value("limits_wait_seconds_count", {"route": "*"}) == 4
        assert guarded.gauge("active_clients") == 0

    play(scenario)


def test_websocket_messages_have_a_share_too(play):
    async def app(scope, receive, send):
        await receive()
        served.append(scope["client"])
        await anyio.sleep_forever()

    async def scenario(tasks):
        guarded = Guarded(app, budget="32 MiB")
        for _ in range(9):
            tasks.start_soon(partial(converse, guarded.app, [LARGE], **GREEDY))
        await until(lambda: len(served) + guarded.gauge("waiting_requests") == 9)
        tasks.start_soon(partial(converse, guarded.app, [LARGE], **POLITE))
        await until(lambda: POLITE["client"] in served)

    served = []
    play(scenario)


async def test_small_requests_past_their_reserve_do_not_starve_a_waiting_large_one():
    guarded, small = Guarded(budget="8 MiB"), b"x" * (400 * KIB)
    async with anyio.create_task_group() as tasks:
        for number in range(4):
            guarded.start(tasks, number, small, **peer(1))
        await until(lambda: len(guarded.running) == 4)
        guarded.start(tasks, "large", b"x" * (3 * MIB), **peer(2))
        await until(lambda: guarded.gauge("waiting_requests"))
        guarded.start(tasks, "late", small, **peer(1))
        await anyio.sleep(0.1)
        assert len(guarded.running) == 4
        guarded.spy.gate.set()
    assert {answer.status for answer in guarded.answers.values()} == {200}


@pytest.mark.parametrize(("size", "cost"), [(300_000, "small"), (600_000, "modest")])
def test_whoever_fits_goes_in_however_many_wait_for_more(play, size, cost):
    async def scenario(tasks):
        guarded = Guarded(budget="32 MiB", client_share=1, max_wait=60)
        await flood(guarded, tasks, 1, b"x" * (13 * MIB // 2), "big", **peer(1))
        await flood(guarded, tasks, 1, b"x" * (13 * MIB // 2), "other", **peer(2))
        while not guarded.gauge("waiting_requests"):
            await flood(guarded, tasks, 1, b"x" * size, f"{cost}{len(guarded.running)}-", **THIRD)
        last = len(guarded.running)
        for number in range(10, 30):
            await flood(guarded, tasks, 1, LARGE, f"costly{number}-", **peer(number))
        await flood(guarded, tasks, 1, b"x" * size, "late", **peer(4))
        for entry in guarded.spy.calls[2:last]:
            entry["scope"]["limits"].release()
        await until(lambda: "late0" in guarded.running)
        assert not any(name.startswith("costly") for name in guarded.running)

    play(scenario)


def test_a_small_request_does_not_take_the_room_that_an_earlier_one_waits_for(play):
    async def scenario(tasks):
        guarded = Guarded(budget="8 MiB", client_share=1)
        await flood(guarded, tasks, 1, b"x" * (7 * MIB // 2), "large", **THIRD)
        await flood(guarded, tasks, 2, b"x" * 300_000, "first")
        await flood(guarded, tasks, 1, b"{}", "second")
        assert guarded.running == ["large0", "first0"]

    play(scenario)


@pytest.mark.parametrize(("weight", "least", "most"), [(1, 0.4, 0.6), (4, 0.7, 0.9)])
async def test_weight_multiplies_a_clients_turn_and_starves_nobody(
    weight, least, most, monkeypatch
):
    async def work(scope, receive, send):
        await anyio.lowlevel.checkpoint()
        served.append(scope["client"][0])  # Each takes a second of the clock below.

    served, batch = [], Policy(max_concurrent=1, max_wait=9999)
    monkeypatch.setattr("limits_middleware.capacity.capacity.monotonic", lambda: len(served))
    plans = {"chat": batch.merge(Policy(weight=weight))}
    app = LimitsMiddleware(work, batch, policy_for=lambda scope: plans.get(scope["client"][0]))
    async with anyio.create_task_group() as tasks:
        for name in ["batch", "chat"] * 60:
            tasks.start_soon(partial(call, app, client=(name, 1)))
    assert least <= served[:50].count("chat") / 50 <= most
