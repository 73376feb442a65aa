"""What the simulator can't show: real threads, a real pool, a real allocator and real sockets."""

import asyncio
import signal
import sys

import pytest

from benchmarks.clients import GREEDY, THIRD, ask, request
from benchmarks.hungry import at_once, bursts, hungry_app
from benchmarks.offering import answered, offer, overload_app
from benchmarks.report import MIB

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.mark.parametrize("guard", ["ours", "lookup"])
async def test_the_sql_tutorial_survives_a_burst_and_answers_its_probes(guard):
    with overload_app(guard) as server:
        async with asyncio.timeout(20):  # Bare, it is deadlocked for 30 s.
            statuses, probes = await asyncio.gather(
                at_once(server, "/sync/items", 150),
                offer(server, ("GET /health", "GET /readyz"), 10, 1, 10, [THIRD]),
            )
    assert statuses == [200] * 150
    assert answered(probes) == len(probes)


@pytest.mark.parametrize(
    ("server", "mode"), [("uvicorn", "enforce"), ("granian", "enforce"), ("uvicorn", "report")]
)
async def test_clients_that_leave_are_noticed_while_their_requests_run(server, mode, monkeypatch):
    monkeypatch.setenv("LIMITS_MODE", mode)
    with overload_app("ours", server) as running:
        await offer(running, "/pool?size=2&seconds=0.04", 10, 1)
        await offer(running, "/pool?size=2&seconds=0.04", 150, 4, patience=0.5)
        assert f"{'limiting' if mode == 'enforce' else 'would limit'} POST /pool: " in running.log
        assert "lost their clients; most are waiting at upstreams.py:" in running.log
        assert " in use_a_pool" in running.log
        assert await ask(running, GREEDY, request("/trivial/1", b"")) == 200


async def test_buffers_that_glibc_would_keep_for_each_thread_stay_near_the_ceiling():
    with hungry_app("ours") as server:
        assert set(await bursts(server, "/sync", 24 * MIB, is_warm=False)) == {200}
        assert server.memory("VmHWM") < 1.15 * 512 * MIB


@pytest.mark.parametrize(
    ("server", "stop"),
    [
        ("uvicorn", "SIGTERM"),
        ("uvicorn", "SIGINT"),
        ("granian", "SIGTERM"),
        ("gunicorn", "SIGTERM"),
    ],
)
async def test_at_shutdown_nobody_sits_out_max_wait(server, stop, monkeypatch):
    monkeypatch.setenv("LIMITS_MAX_CONCURRENT", "1")
    with overload_app("ours", server) as running:
        asking = asyncio.ensure_future(at_once(running, "/upstream?seconds=0.7", 20))
        await asyncio.sleep(0.5)
        running.process.send_signal(signal.Signals[stop])
        async with asyncio.timeout(6):  # max_wait is 10 s.
            assert set(await asking) == {200, 503}
