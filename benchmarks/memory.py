"""The budget and slow clients: FastAPI with pydantic on uvicorn, behind its own cap and ours."""

import asyncio
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.report import MIB, against, mib, table
from benchmarks.traffic import compiling, guarded, measure
from limits_middleware.cli.load.client import Outcome, Target, send
from limits_middleware.cli.load.payloads import Payload, array, string

BUDGET = 256 * MIB
STALLED, IDLE_TIMEOUT, PATIENCE = 1000, 8, 20


def member(key: bytes, value: Payload) -> Payload:
    return b'{"%b":' % key, value, b"}"


# A name, the request, how many at once, and the most that our RSS may grow.
CASES = [
    (
        "32 legal requests of 60 MiB",
        compiling(member(b"media", string(4 * MIB)), 15),
        32,
        1.25 * BUDGET,
    ),
    (
        "320 legal requests of 6 MiB",
        compiling(member(b"media", string(3 * MIB)), 2),
        320,
        1.25 * BUDGET,
    ),
    (
        "32 legal requests of 900,000 `[]`",
        compiling(member(b"metadata", array(b"[]", 20_000)), 45),
        32,
        1.25 * BUDGET,
    ),
    (
        "a 70 MiB string under a 1 MiB rule",
        compiling(member(b"content", string(70 * MIB)), 1),
        1,
        10 * MIB,
    ),
    (
        "70 MiB of `[],` under a 64 KiB rule",
        compiling(member(b"metadata", array(b"[]", 70 * MIB // 3)), 1),
        1,
        10 * MIB,
    ),
]


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * STALLED), hard))
    rows = []
    for name, scenario, clients, bound in CASES:
        with guarded("fastapi") as server:
            theirs = measure(server, scenario, clients)
        with guarded("ours", budget=BUDGET, max_wait=300) as server:
            ours = measure(server, scenario, clients)
        growth = against(mib(ours.growth), ours.growth <= bound)
        rows.append([name, mib(theirs.growth), theirs.answers, growth, ours.answers, mib(bound)])
    header = ["Load", "`max_body_size`", "Answers", "Ours", "Answers", "Target"]
    table("RSS growth in MiB, with a budget of 256 MiB", header, rows)
    header = [
        "Guard",
        "Ordinary requests meanwhile",
        "Slowest",
        "Stalled uploads",
        "RSS growth, MiB",
    ]
    table(
        f"{STALLED:,} uploads stalled at 512 KiB", header, [_stalled("fastapi"), _stalled("ours")]
    )


def _stalled(guard: str) -> list[str]:
    async def stall(port: int) -> bytes:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(head + b"A" * (MIB // 2))
            return await asyncio.wait_for(reader.read(12), PATIENCE)
        except TimeoutError:
            return b""
        finally:
            writer.transport.abort()

    async def stall_all(port: int) -> list[bytes]:
        return await asyncio.gather(*(stall(port) for _ in range(STALLED)))

    head = b"POST /compile HTTP/1.1\r\nHost: a\r\nContent-Length: 1000000\r\n\r\n"
    head += b'{"fragments":[{"content":"'
    ordinary = replace(compiling(member(b"content", string(100_000)), 2), kind="at cap")
    served: list[Outcome] = []
    with (
        guarded(guard, budget=BUDGET, idle_timeout=IDLE_TIMEOUT) as server,
        ThreadPoolExecutor() as pool,
    ):
        idle, answers = server.memory("VmRSS"), pool.submit(asyncio.run, stall_all(server.port))
        time.sleep(IDLE_TIMEOUT / 2)  # by now they have all stalled
        for _ in range(100):
            served.append(
                asyncio.run(
                    send(Target("127.0.0.1", server.port), ordinary, chunked=False, timeout=10)
                )
            )
        cut = answers.result().count(b"HTTP/1.1 408")
        return [
            guard.replace("fastapi", "`max_body_size`"),
            f"{sum(outcome.status == 200 for outcome in served)} of {len(served)} served",
            f"{1000 * max(outcome.seconds for outcome in served):.0f} ms",
            f"{cut:,} cut with 408 within {PATIENCE} s",
            mib(server.memory("VmHWM") - idle),
        ]
