"""A body that stalls or trickles is cut off."""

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


def test_a_stalled_event_loop_is_not_held_against_the_client(play):
    async def stall():
        await anyio.sleep(0.01)
        time.sleep(0.7)

    async def scenario(tasks):
        app = LimitsMiddleware(Spy(), Policy(idle_timeout=0.3))
        tasks.start_soon(stall)
        assert (await call(app, [b"a", 0.75, b"b"])).status == 200

    play(scenario)


async def test_a_first_chunk_that_is_a_whole_document_earns_time_like_any_other():
    app = LimitsMiddleware(Spy(), Policy(limits={"MIN_RATE_GRACE": 1}))
    assert (await call(app, [dumps(["x" * 20_000]), 1.3, b"\n"])).status == 200
