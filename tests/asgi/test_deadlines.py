"""When a slow client is cut off, and how long a refusal waits for it. Time is virtual."""

import asyncio

import pytest

from benchmarks.simulator.loop import VirtualLoop
from limits_middleware import LimitsMiddleware, Policy
from tests.support.harness import Spy, call


def timed(chunks, *, settings, **scope):
    """The answer, and when each of its messages was sent. A float among the chunks is a pause."""

    async def noting(scope, receive, send):
        async def note(message):
            sent.append((asyncio.get_running_loop().time(), message.get("body")))
            await send(message)

        await guard(scope, receive, note)

    guard, sent = LimitsMiddleware(Spy(), Policy(**settings)), []
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(call(noting, chunks, **scope)), sent


def trickle(size, seconds):
    return [b"x" * size, 1.0] * seconds + [b"x"]


@pytest.mark.parametrize(
    ("chunks", "settings", "rule", "moment"),
    [
        (trickle(10, 60), {}, "min_rate", 10),
        ([b"x" * 4800, *trickle(1, 60)], {}, "min_rate", 20),
        (trickle(300, 60), {}, None, 60),
        (trickle(1, 60), {"min_rate": None}, None, 60),
        (trickle(0, 60), {"min_rate": None}, "idle_timeout", 30),
        ([b"x", 20.0, b"x", 40.0, b"x"], {"min_rate": None}, "idle_timeout", 50),
    ],
)
def test_a_slow_body_is_cut_off_when_its_time_is_up(chunks, settings, rule, moment):
    answer, sent = timed(chunks, settings=settings)
    assert (answer.json["rule"] if answer.status == 408 else None) == rule
    assert sent[0][0] == pytest.approx(moment, abs=0.5)


@pytest.mark.parametrize(("version", "last"), [("1.1", b"\n"), ("2", b"")])
def test_a_refusal_goes_out_at_once_and_ends_after_the_drain(version, last):
    chunks = [b"x" * 500, 0.5] * 100 + [b"x"]
    _, [_, (first_at, _), (last_at, end)] = timed(
        chunks, settings={"max_body": 10}, http_version=version
    )
    assert (first_at, last_at) == pytest.approx((0, 10), abs=0.3)
    assert end == last
