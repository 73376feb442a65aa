"""Bursts that aim at the guard's own memory, on uvicorn, beside the bare app."""

import asyncio
import gzip
import resource
from collections import Counter
from contextlib import suppress
from pathlib import Path

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from benchmarks.costliest import zstd
from benchmarks.report import MIB, mib, table
from benchmarks.servers import Server
from benchmarks.traffic import compiling, guarded, measure
from limits_middleware.load.payloads import string
from limits_middleware.load.scenario import Scenario

BUDGET = 256 * MIB
SPACES = b" " * (64 * MIB)
WIDE = {zstd.CompressionParameter.window_log: 23}


def bombs(coding: bytes, bomb: bytes) -> Scenario:
    return Scenario("", "POST", "/nowhere", bomb, encoding=coding)


def talk(server: Server) -> tuple[int, str]:
    """25 sockets send 7.8 MiB of text with one emoji in turn, to a handler that takes its time."""

    async def one(number: int) -> str:
        await asyncio.sleep(number * 0.15)
        async with connect(
            f"ws://127.0.0.1:{server.port}/ws", proxy=None, compression=None
        ) as socket:
            await socket.send(text)
            with suppress(ConnectionClosed):
                return "served" if await socket.recv() else ""
            return "closed"

    async def everyone() -> list[str]:
        return await asyncio.gather(*map(one, range(25)))

    text = '["%s😀"]' % ("x" * int(7.8 * MIB))
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")
    idle = server.memory("VmRSS")
    answers = Counter(asyncio.run(everyone()))
    return server.memory("VmHWM") - idle, ", ".join(answers)


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8000), hard))
    cases = [
        ("150 br bombs", bombs(b"br", bytes.fromhex("9f9cffff00a440b6e2b240aaeeff03")), 150, {}),
        ("150 zstd bombs", bombs(b"zstd", zstd.compress(SPACES, options=WIDE)), 150, {}),
        ("150 gzip bombs", bombs(b"gzip", gzip.compress(SPACES)), 150, {}),
        ("25 WebSocket messages of 7.8 MiB", None, 25, {}),
        (
            "1,000 uploads of 1.5 MiB, `max_spool = 0`",
            compiling((b'{"media":', string(3 * MIB // 2), b"}"), 1),
            1000,
            {"max_spool": 0},
        ),
    ]
    rows = []
    for name, scenario, clients, settings in cases:
        results = []
        for guard in ("none", "ours"):
            with guarded(guard, "build", budget=BUDGET, max_wait=120, **settings) as server:
                if scenario is None:
                    results.append((*talk(server), ""))
                else:
                    measured = measure(server, scenario, clients)
                    results.append(
                        (measured.growth, measured.status, f"{1000 * measured.probe:,.0f}")
                    )
        (bare, *_), (ours, answers, probe) = results
        rows.append([name, mib(bare), mib(ours), answers, probe])
    header = ["Load", "Bare app, MiB", "Guarded, MiB", "Status", "Its worst probe, ms"]
    table("Bursts", header, rows)
