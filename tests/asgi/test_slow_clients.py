"""A body that stalls or trickles is cut off."""

import asyncio
import time

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy
from tests.support.harness import STALL, Spy, call, dumps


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


async def test_a_first_chunk_that_is_a_whole_document_earns_time_like_any_other():
    app = LimitsMiddleware(Spy(), Policy(limits={"MIN_RATE_GRACE": 1}))
    assert (await call(app, [dumps(["x" * 20_000]), 1.3, b"\n"])).status == 200


def test_on_trio_a_first_chunk_that_is_late_after_a_stall_gets_408():
    async def receive():
        time.sleep(0.4)
        return {"type": "http.request", "body": b"{}", "more_body": True}

    async def send(message):
        sent.append(message)

    sent, scope = [], {"type": "http", "method": "POST", "path": "/", "headers": []}
    app = LimitsMiddleware(Spy(), Policy(min_rate=100, limits={"MIN_RATE_GRACE": 0}))
    anyio.run(app, scope, receive, send, backend="trio")
    assert sent[0]["status"] == 408
