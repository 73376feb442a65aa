"""Long work lets other requests run."""

import asyncio
import gzip
import zlib

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy, Rule
from tests.support.guarded import MIB, Guarded
from tests.support.harness import (
    Spy,
    call,
    converse,
    route,
)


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


@pytest.mark.parametrize(
    ("policy", "body", "query"),
    [
        (route(query={"*": Rule(max_chars=9)}), b"", "a=1&" * 16_000),
        (route(fields={"n": Rule(clamp_max=5)}), b'{%b"z":0}' % (b'"n":11,' * 9000), ""),
        (route(format="jsonrpc"), b"[%b0]" % (b'{"method":"m","params":1},' * 2400), ""),
    ],
    ids=["query", "clamps", "batch"],
)
async def test_work_on_one_chunk_takes_turns(policy, body, query):
    task = asyncio.create_task(
        call(LimitsMiddleware(Spy(), policy), body, request=f"POST /x?{query}")
    )
    turns = 0
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert (task.result().status, turns > 5) == (200, True)


async def test_many_long_scans_take_one_turn_in_each_round_of_the_loop(monkeypatch):
    class Counted:
        def __init__(self, bits):
            self.real = real(bits)

        def decompress(self, *arguments):
            working.add(asyncio.current_task())
            return self.real.decompress(*arguments)

        def __getattr__(self, name):
            return getattr(self.real, name)

    real, working, most = zlib.decompressobj, set(), 0
    app, bomb = LimitsMiddleware(Spy()), gzip.compress(b" " * MIB)
    monkeypatch.setattr(zlib, "decompressobj", Counted)
    tasks = [
        asyncio.create_task(call(app, bomb, headers={"content-encoding": "gzip"}))
        for _ in range(20)
    ]
    while not all(task.done() for task in tasks):
        await asyncio.sleep(0)
        most = max(most, len(working))
        working.clear()
    assert most == 1


@pytest.mark.parametrize(
    "settings", [{"quota": "1000000/hour"}, {"format": "jsonrpc", "max_body": 1}]
)
async def test_a_flood_of_tiny_websocket_messages_takes_turns(settings):
    async def listen(scope, receive, send):
        while (await receive())["type"] == "websocket.receive":
            pass

    app, turns = LimitsMiddleware(listen, Policy(**settings)), 0
    task = asyncio.create_task(converse(app, ["{}"] * 3000))
    while not task.done():
        turns += 1
        await asyncio.sleep(0)
    assert (task.exception(), turns > 10) == (None, True)
