"""Handlers that take memory, with max_memory = "512 MiB" and no cost written anywhere.

The allocator can't be simulated, so this sweeps the size of a handler's buffer on a real server. A
warm route has had four requests, one after another. The peak is the kernel's own count.
"""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from benchmarks.clients import GREEDY, Connection, ask, request
from benchmarks.offering import offer
from benchmarks.report import MIB, mib, table
from benchmarks.servers import Server, asgi, running

SIZES = (MIB // 16, 4 * MIB, 16 * MIB, 30 * MIB, 60 * MIB, 200 * MIB)
_ASKED_FOR = 1600 * MIB  # by one burst, unless that takes more requests than the next
_MOST_AT_ONCE = 400


@contextmanager
def hungry_app(guard: str) -> Iterator[Server]:
    with running(asgi("uvicorn", "benchmarks.hungry_app:app"), {"GUARD": guard}) as server:
        yield server
        server.kill()  # It would wait for the clients that don't read.


async def at_once(server: Server, path: str, count: int) -> list[int]:
    return await asyncio.gather(*(ask(server, GREEDY, request(path, b"")) for _ in range(count)))


async def bursts(server: Server, path: str, size: int, *, is_warm: bool) -> list[int]:
    """There are two, since what the allocator keeps of the first shows only in the second."""
    path += f"?size={size}"
    for _ in range(4 * is_warm):
        await at_once(server, path, 1)
    count = min(_ASKED_FOR // size, _MOST_AT_ONCE, 80 if "/sync" in path else _MOST_AT_ONCE)
    return await at_once(server, path, count) + await at_once(server, path, count)


async def lazy_model(server: Server) -> list[int]:
    return [outcome.status for outcome in await offer(server, "/predict", 10, 6, patience=2.5)]


async def slow_readers(server: Server) -> list[int]:
    connections = [await Connection.open(server, GREEDY) for _ in range(40)]
    for connection in connections:
        await connection.send(request("/export", b""))
    await asyncio.sleep(3)
    return await asyncio.gather(*(connection.ask(b"") for connection in connections))


async def growing_queue(server: Server) -> list[int]:
    async def client() -> None:
        while 503 not in statuses and len(statuses) < 500:
            statuses.append(await ask(server, GREEDY, request("/enqueue", b"x" * 2 * MIB)))

    statuses: list[int] = []
    await asyncio.gather(*(client() for _ in range(4)))
    return statuses


Traffic = Callable[[Server], Coroutine[Any, Any, list[int]]]
CASES: dict[str, Traffic] = {
    "The first request loads a model of 300 MiB": lazy_model,
    "A cold burst of calls of 3 s that take nothing": lambda server: at_once(
        server, "/wait?seconds=3", 500
    ),
    "A known route allocates 60 MiB after a wait": lambda server: bursts(
        server, "/late", 60 * MIB, is_warm=True
    ),
    "Clients wait 3 s before they read responses of 30 MiB": slow_readers,
    "A handler keeps each body of 2 MiB for ever": growing_queue,
}


def _result(guard: str, traffic: Traffic) -> str:
    with hungry_app(guard) as server:
        statuses = asyncio.run(traffic(server))
        peak = mib(server.memory("VmHWM"))
    served = statuses.count(200)
    return peak if served == len(statuses) else f"{peak} ({served} of {len(statuses)} served)"


def _sweep(path: str, size: int) -> list[str]:
    return [
        _result("none", lambda server: bursts(server, path, size, is_warm=False)),
        _result("ours", lambda server: bursts(server, path, size, is_warm=False)),
        _result("ours", lambda server: bursts(server, path, size, is_warm=True)),
    ]


def main() -> None:
    rows = [[f"{size / MIB:g}", *_sweep("/sync", size), *_sweep("/async", size)] for size in SIZES]
    header = [f"{kind}: {run}" for kind in ("def", "async") for run in ("bare", "cold", "warm")]
    table("Peak RSS by the size of a buffer", ["Buffer, MiB", *header], rows)
    rows = [[name, _result("none", one), _result("ours", one)] for name, one in CASES.items()]
    table("Peak RSS of other services", ["Service", "Bare FastAPI", "protect(app)"], rows)
