"""The budget and slow clients: FastAPI with pydantic on uvicorn, behind its own cap and ours."""

import asyncio
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.report import MIB, mib, table
from benchmarks.traffic import compiling, guarded, measure
from limits_middleware.load.client import Outcome, Target, send
from limits_middleware.load.payloads import Payload, array, string

BUDGET = 256 * MIB
STALLED = 1000
IDLE_TIMEOUT = 8
PATIENCE = 20


def member(key: bytes, value: Payload) -> Payload:
    return b'{"%b":' % key, value, b"}"


# A name, the request, and how many at once.
CASES = [
    (
        "320 legal requests of 6 MiB",
        compiling(member(b"media", string(3 * MIB)), 2),
        320,
    ),
    (
        "32 legal requests of 900,000 `[]`",
        compiling(member(b"metadata", array(b"[]", 20_000)), 45),
        32,
    ),
]


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8 * STALLED), hard))
    rows = []
    for name, scenario, clients in CASES:
        with guarded("fastapi") as server:
            theirs = measure(server, scenario, clients)
        with guarded("ours", budget=BUDGET, max_wait=300) as server:
            ours = measure(server, scenario, clients)
        assert theirs.status == ours.status == "200"
        rows.append([name, mib(theirs.growth), mib(ours.growth)])
    table("Many legal requests", ["Load", "FastAPI's cap, MiB", "Ours, MiB"], rows)
    header = [
        "Guard",
        "Served meanwhile, of 100",
        "Slowest, ms",
        f"Cut within {PATIENCE} s",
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
        idle = server.memory("VmRSS")
        answers = pool.submit(asyncio.run, stall_all(server.port))
        time.sleep(IDLE_TIMEOUT / 2)  # by now they have all stalled
        for _ in range(100):
            served.append(
                asyncio.run(
                    send(Target("127.0.0.1", server.port), ordinary, chunked=False, timeout=10)
                )
            )
        cut = answers.result().count(b"HTTP/1.1 408")
        return [
            "Ours" if guard == "ours" else "FastAPI's cap",
            f"{sum(outcome.status == 200 for outcome in served)}",
            f"{1000 * max(outcome.seconds for outcome in served):.0f}",
            f"{cut:,}",
            mib(server.memory("VmHWM") - idle),
        ]
