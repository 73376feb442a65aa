"""What a quota adds to a request, and what a sick store does to a service. It needs Redis."""

import asyncio
import json
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import valkey

from benchmarks.clients import GREEDY, Connection, busy_app
from benchmarks.clients import request as http_request
from benchmarks.redis_server import StoreServer
from benchmarks.report import mib, table
from benchmarks.servers import Server, asgi, running
from benchmarks.speed import prose, race, reader, request
from limits_middleware import LimitsMiddleware, Policy

ROOMY = ["1,000,000,000 requests/hour", "1 TiB/hour"]
SHORT = ["1,000,000,000 requests/minute", "1 TiB/minute"]
TIMES = 100
PHASE = 4
WORKERS = 4


async def added(store: StoreServer, file: Path) -> list[list[str]]:
    async def ping() -> None:
        for _ in range(TIMES):
            client.ping()

    async def at_once() -> None:
        await asyncio.gather(*(request(apps[-1], body)() for _ in range(TIMES)))

    def calls() -> tuple[int, int]:
        stats = client.info("commandstats")["cmdstat_evalsha"]
        return stats["calls"], stats["usec"]

    client, body = valkey.from_url(store.url), prose(2, 93)  # type: ignore[no-untyped-call]
    policies = (
        Policy(quota=ROOMY, quota_store=str(file)),
        Policy(),
        Policy(quota=SHORT),
        Policy(quota=ROOMY, quota_store=store.url),
    )
    apps = [LimitsMiddleware(reader, policy) for policy in policies]
    in_file, none, local, stored, burst, round_trip = await race(
        *(request(app, body, times=TIMES) for app in apps), at_once, ping, seconds=3
    )
    before = calls()
    await request(apps[-1], body, times=1000)()
    count, microseconds = (after - was for after, was in zip(calls(), before, strict=True))
    assert count == 1000, "each request takes one round trip"
    return [
        ["added in process", f"{1e6 * (local - none) / TIMES:.0f}"],
        ["added with the file", f"{1e6 * (in_file - none) / TIMES:.0f}"],
        ["added with the store", f"{1e6 * (stored - none) / TIMES:.0f}"],
        ["the same, for each of 100 requests at once", f"{1e6 * (burst - none) / TIMES:.0f}"],
        ["a bare PING", f"{1e6 * round_trip / TIMES:.0f}"],
        ["the store's own time for it", f"{microseconds / 1000:.0f}"],
    ]


async def under_load(server: Server, store: StoreServer) -> list[list[str]]:
    async def client(end: float) -> None:
        connection = await Connection.open(server, GREEDY)
        while (started := perf_counter()) < end:
            statuses[await connection.ask(http_request("/parse", b"[]"))] += 1
            times.append(perf_counter() - started)
            await asyncio.sleep(0.01)
        connection.close()

    rows = []
    phases: dict[str, Callable[[], object]] = {
        "healthy": int,
        "frozen": store.freeze,
        "thawed": store.thaw,
        "killed": store.kill,
        "restarted": store.start,
    }
    for name, event in phases.items():
        statuses = Counter[int]()
        times = list[float]()
        clients = asyncio.gather(*(client(perf_counter() + PHASE) for _ in range(16)))
        await asyncio.sleep(0.2)
        await asyncio.to_thread(event)
        await clients
        answers = [f"{statuses.total():,}", f"{statuses.total() - statuses[200]}"]
        slowest = f"{1000 * max(times):.0f}"
        rows.append([name, *answers, slowest, mib(server.memory("VmRSS"))])
    return rows


async def over_workers(server: Server) -> list[str]:
    """Each of 32 connections asks 250 times, against a quota of 5,000."""

    async def client() -> None:
        connection = await Connection.open(server, GREEDY)
        for _ in range(250):
            statuses[await connection.ask(http_request("/parse", b"[]"))] += 1
        connection.close()

    while server.log.count("startup complete") < WORKERS:
        await asyncio.sleep(0.1)
    statuses = Counter[int]()
    await asyncio.gather(*(client() for _ in range(32)))
    return [f"{count:,}" for count in (statuses.total(), statuses[200], statuses[429])]


def counted(store: StoreServer, file: Path) -> list[list[str]]:
    rows = []
    command = asgi("uvicorn", "benchmarks.busy_app:build", "--factory", "--workers", str(WORKERS))
    for name, url in (("the file", str(file)), ("the store", store.url)):
        settings = json.dumps({"quota": "5000/day", "quota_store": url})
        with running(command, {"GUARD": "ours", "SETTINGS": settings, "PYTHONPATH": "."}) as server:
            rows.append([name, *asyncio.run(over_workers(server))])
    return rows


def main() -> None:
    with StoreServer() as store, TemporaryDirectory() as folder:
        costs = asyncio.run(added(store, Path(folder, "one.sqlite")))
        table("Two quotas on a 300 B request", ["", "µs"], costs)
        table(
            "A quota of 5,000 over four workers",
            ["Counted in", "Sent", "Admitted", "429"],
            counted(store, Path(folder, "four.sqlite")),
        )
        with busy_app("ours", quota=ROOMY, quota_store=store.url) as server:
            rows = asyncio.run(under_load(server, store))
    table(
        "16 clients on uvicorn",
        ["The store is", "Requests", "Not served", "Slowest, ms", "RSS, MiB"],
        rows,
    )
