"""Protections that polite traffic never needs. Each test fails if its protection is removed."""

import asyncio
import gzip
from contextlib import suppress

import anyio
import brotli
import pytest

from limits_middleware import LimitsMiddleware, Policy
from tests.harness import STALL, Spy, call, dumps
from tests.test_budget import MIB, Guarded, until

KIB = 1024


def peer(number):
    return {"client": (f"127.0.1.{number}", 1)}


async def stall(guarded, tasks, numbers, size):
    """Each of these clients sends ``size`` bytes, and then nothing."""
    for number in numbers:
        guarded.start(tasks, number, [b"x" * size, STALL], **peer(number))
        await anyio.sleep(0.004)
    await anyio.sleep(0.1)


async def test_large_bodies_go_to_disk_once_they_hold_an_eighth_of_the_budget():
    guarded = Guarded(budget="8 MiB", spool_after="1 GiB")
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(4), 400 * KIB)
        assert guarded.gauge("held_bytes") == guarded.gauge("spooled_bytes") == 800 * KIB
        tasks.cancel_scope.cancel()


async def test_small_bodies_stay_in_memory_beside_large_ones_up_to_a_quarter():
    guarded = Guarded(budget="8 MiB", spool_after="1 GiB")
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(2), 510 * KIB)
        await stall(guarded, tasks, range(2, 10), 60 * KIB)
        assert guarded.gauge("spooled_bytes") == 0
        await stall(guarded, tasks, range(10, 40), 60 * KIB)
        assert guarded.gauge("held_bytes") <= 2 * MIB
        tasks.cancel_scope.cancel()


async def test_without_a_spool_small_bodies_get_past_large_ones_up_to_three_quarters():
    guarded = Guarded(Spy(), budget="8 MiB", max_spool=0)
    async with anyio.create_task_group() as tasks:
        await stall(guarded, tasks, range(20), 256 * KIB)
        with anyio.fail_after(2):
            assert (await call(guarded.app, [b"a" * KIB, b"b"], **peer(20))).status == 200
        await stall(guarded, tasks, range(21, 100), 60 * KIB)
        assert guarded.gauge("held_bytes") <= 6 * MIB
        tasks.cancel_scope.cancel()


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


async def test_a_decoders_window_is_charged_while_its_body_arrives():
    guarded = Guarded(budget="256 MiB")
    unfinished = brotli.compress(b" " * (3 * MIB), lgwin=22)
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "a", [unfinished, STALL], headers={"content-encoding": "br"})
        await anyio.sleep(0.3)
        assert guarded.gauge("held_bytes") >= 3 * MIB
        tasks.cancel_scope.cancel()
    guarded.assert_idle()


async def with_anyio(receive):
    with anyio.move_on_after(0.001):
        return await receive()


async def with_asyncio(receive):
    """This cancels the task itself, which anyio's shields don't stop."""
    with suppress(TimeoutError):
        return await asyncio.wait_for(receive(), 0.001)


@pytest.mark.parametrize("briefly", [with_anyio, with_asyncio])
@pytest.mark.parametrize("settings", [{"mode": "report"}, {"hold": False}])
async def test_an_app_that_cancels_its_receive_loses_no_bytes(briefly, settings):
    async def impatient(scope, receive, send):
        async def polling():
            while (message := await briefly(receive)) is None:
                pass
            return message

        await spy(scope, polling, send)

    spy, body = Spy(), gzip.compress(dumps([[]] * 750_000))
    app = LimitsMiddleware(impatient, Policy(**settings))
    with anyio.fail_after(30):
        await call(app, body, headers={"content-encoding": "gzip"})
    assert spy.body == body


@pytest.mark.parametrize("briefly", [with_anyio, with_asyncio])
async def test_a_message_survives_a_receive_that_is_cancelled_while_it_waits(briefly):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            return await spy(scope, receive, send)
        assert [await briefly(receive) for _ in range(3)] == [None] * 3
        spy.gate.set()
        got.append(await receive())

    spy, got, inbox = Spy(anyio.Event()), [], asyncio.Queue()
    guarded = LimitsMiddleware(app, Policy(budget=1))
    inbox.put_nowait(message := {"type": "websocket.receive", "text": '["é"]'})
    with anyio.fail_after(5):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, guarded, b"{}")
            await until(lambda: spy.calls)
            await guarded({"type": "websocket", "path": "/", "headers": []}, inbox.get, None)
    assert got == [message]
