"""One client beside another, on uvicorn with a budget of 256 MiB; and crowds, in process."""

import asyncio
import gc
import gzip
import tracemalloc
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import httpx
from starlette.types import Message, Receive, Scope, Send
from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

from benchmarks.clients import GREEDY, POLITE, THIRD, Connection, ask, busy_app, request
from benchmarks.report import MIB, mib, table
from benchmarks.servers import Server
from limits_middleware import LimitsMiddleware, Policy

BUDGET = 256 * MIB
HEAD_START = 2
SECONDS = 6
Job = Callable[[Server], Coroutine[Any, Any, object]]


def prompt(size: int) -> bytes:
    return b'["%b"]' % (b"x" * (size - 4))


def looping(data: bytes, address: str = GREEDY, pause: float = 0.01) -> Job:
    async def job(server: Server) -> None:
        while True:
            await ask(server, address, data)
            await asyncio.sleep(pause)

    return job


def never_reading(data: bytes) -> Job:
    async def job(server: Server) -> None:
        connection = await Connection.open(server, GREEDY)
        try:
            with suppress(OSError):
                await connection.send(data)
            await asyncio.Event().wait()
        finally:
            connection.close()

    return job


async def subscribing(server: Server) -> None:
    url = f"ws://127.0.0.1:{server.port}/subscribe"
    options: dict[str, Any] = {"local_addr": (GREEDY, 0), "close_timeout": 0}
    with suppress(ConnectionClosed):
        async with connect(url, proxy=None, compression=None, **options) as socket:
            await socket.send(prompt(8 * MIB).decode())
            await socket.wait_closed()


def neighbours() -> dict[str, list[Job]]:
    stream, upload = (request(path, prompt(8 * MIB)) for path in ("/stream", "/parse"))
    costliest = gzip.compress(b'[%b"%b"]' % (b"[]," * 990_000, "😀".encode().rjust(7 * MIB)))
    never_fits = request("/nowhere", costliest, b"Content-Encoding: gzip")
    return {
        "12 long streams with 8 MiB prompts": [looping(stream)] * 12,
        "400 with 200 KiB": [looping(request("/stream", prompt(200 * 1024)))] * 400,
        "12 that pipeline and never read": [
            never_reading(request("/stream?size=4000000", prompt(8 * MIB)) * 2)
        ]
        * 12,
        "12 WebSockets that subscribe with 8 MiB": [subscribing] * 12,
        "60 stalled uploads, to fill the spool": [never_reading(upload[:-1])] * 60,
        "40 looping uploads of 8 MiB": [looping(upload)] * 40,
        "a request that can never fit, beside a stream": [
            looping(stream),
            *[looping(never_fits, pause=1)] * 3,
        ],
    }


@asynccontextmanager
async def meanwhile(server: Server, jobs: list[Job]) -> AsyncIterator[None]:
    tasks = [asyncio.create_task(job(server)) for job in jobs]
    await asyncio.sleep(HEAD_START)
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def polite_beside(server: Server, jobs: list[Job]) -> tuple[str, float, int]:
    """What was served, the 99th percentile in seconds, and the growth of RSS."""

    async def send_each_tenth(data: bytes) -> None:
        while (started := perf_counter()) < end:
            results.append((await ask(server, POLITE, data), perf_counter() - started))
            await asyncio.sleep(0.1)

    idle = server.memory("VmRSS")
    results: list[tuple[int, float]] = []
    async with meanwhile(server, jobs):
        end = perf_counter() + SECONDS
        await asyncio.gather(
            *(send_each_tenth(request("/parse", prompt(n))) for n in (2 * MIB, 100))
        )
        growth = server.memory("VmHWM") - idle
    served = sum(status == 200 for status, _ in results)
    p99 = sorted(seconds for _, seconds in results)[len(results) * 99 // 100]
    return f"{served / len(results):.0%}", p99, growth


async def shares(
    server: Server, one: tuple[int, int, int], other: tuple[int, int, int]
) -> list[str]:
    """Each client has a size, its milliseconds in the handler, and its connections."""
    jobs = []
    for who, (size, milliseconds, connections) in ((GREEDY, one), (POLITE, other)):
        data = request(f"/hold?milliseconds={milliseconds}&who={who}", prompt(size))
        jobs += [looping(data, who)] * connections
    async with meanwhile(server, jobs), httpx.AsyncClient(base_url=server.url) as http:
        before = (await http.get("/used")).json()
        await asyncio.sleep(2 * SECONDS)
        after = (await http.get("/used")).json()
        started = perf_counter()
        status = await ask(server, THIRD, request("/costly", b"[]"))
        costly = f"{perf_counter() - started:.1f}" if status == 200 else f"refused ({status})"
    ratio = (after[GREEDY] - before.get(GREEDY, 0)) / (after[POLITE] - before.get(POLITE, 0))
    return [f"{ratio:.2f}", costly]


async def crowds() -> list[list[str]]:
    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == "/wait":
            running.put_nowait(done := asyncio.Event())
            await done.wait()
        await asyncio.sleep(0)

    async def call(number: int, path: str) -> None:
        messages = [{"type": "http.request", "body": b"{}"}]

        async def receive() -> Message:
            return messages.pop() if messages else await asyncio.Future()

        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        await guarded(
            scope | {"client": (f"client {number}", 1)}, receive, partial(asyncio.sleep, 0)
        )

    running: asyncio.Queue[asyncio.Event] = asyncio.Queue()
    guarded = LimitsMiddleware(app, Policy(budget="8 MiB", max_wait=600, cost_factor=50_000))
    await call(0, "/")
    tracemalloc.start()
    for start in range(0, 100_000, 20):
        await asyncio.gather(*(call(number, "/") for number in range(start, start + 20)))
    gc.collect()
    rows = [["memory left after 100,000 clients, bytes", f"{tracemalloc.get_traced_memory()[0]:,}"]]
    tracemalloc.stop()
    for waiting in (100, 10_000):
        tasks = [asyncio.create_task(call(number, "/wait")) for number in range(waiting + 50)]
        await asyncio.sleep(0.1)
        times = []
        done = await running.get()
        for _ in range(50):
            started = perf_counter()
            done.set()
            done = await running.get()
            times.append(perf_counter() - started)
        rows.append([f"to admit the next of {waiting:,} waiting, µs", f"{1e6 * median(times):.0f}"])
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        running = asyncio.Queue()
    return rows


def main() -> None:
    rows = []
    for name, jobs in neighbours().items():
        results = []
        for guard in ("none", "ours"):
            with busy_app(guard, budget=BUDGET, max_spool=BUDGET) as server:
                results.append(asyncio.run(polite_beside(server, jobs)))
        (_, bare_p99, bare_growth), (served, p99, growth) = results
        rows.append(
            [
                name,
                served,
                f"{1000 * p99:,.0f}",
                f"{1000 * bare_p99:,.0f}",
                mib(growth),
                mib(bare_growth),
            ]
        )
    header = [
        "The other client",
        "Served",
        "p99, ms",
        "Bare app's p99",
        "RSS growth, MiB",
        "Bare app's growth",
    ]
    table("A polite client's requests of 2 MiB and 100 B", header, rows)
    rows = []
    for name, one, other in (
        ("8 MiB against 1 MiB", (8 * MIB, 1000, 12), (MIB, 1000, 80)),
        ("1 MiB against 128 KiB", (MIB, 1000, 80), (MIB // 8, 1000, 500)),
        ("2 s against 0.2 s", (2 * MIB, 2000, 40), (2 * MIB, 200, 40)),
    ):
        with busy_app("ours", budget=BUDGET) as server:
            rows.append([name, *asyncio.run(shares(server, one, other))])
    table(
        "Two busy clients",
        [
            "Their requests",
            "Ratio of the memory that each got",
            "The third is served in, s",
        ],
        rows,
    )
    table("Crowds", ["", "In process"], asyncio.run(crowds()))
