"""Requests at random moments, whether or not earlier ones have been answered."""

import asyncio
import math
import random
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

from benchmarks.clients import GREEDY, Connection, ask, request
from benchmarks.servers import Server, asgi, running

Paths = str | tuple[str, ...] | Callable[[float], str]
"""One path, several to choose from at random, or a function of the time. "GET /x" is a GET."""


class Outcome(NamedTuple):
    sent: float
    """Seconds from the start of the offer."""
    status: int
    """It is 0 if the client gave up, or the connection broke."""
    seconds: float


@contextmanager
def overload_app(guard: str, server: str = "uvicorn", *flags: str) -> Iterator[Server]:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 16000), hard))
    with running(asgi(server, "benchmarks.overload_app:app", *flags), {"GUARD": guard}) as running_:
        yield running_
        running_.kill()  # It would finish its backlog first.


async def offer(
    server: Server,
    path: Paths,
    rate: float,
    seconds: float,
    patience: float = 120,
    addresses: Sequence[str] = (GREEDY,),
) -> list[Outcome]:
    """Each has a connection of its own."""

    async def one(sent: float) -> None:
        status = 0
        data = _request(path, sent, rng)
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(begun + sent + patience - perf_counter()):
                status = await ask(server, rng.choice(addresses), data)
        outcomes.append(Outcome(sent, status, perf_counter() - begun - sent))

    outcomes: list[Outcome] = []
    rng = random.Random(0)
    begun = perf_counter()
    sent = 0.0
    async with asyncio.TaskGroup() as tasks:
        while (sent := sent + rng.expovariate(rate)) < seconds:
            await asyncio.sleep(max(begun + sent - perf_counter(), 0))
            tasks.create_task(one(sent))
    return outcomes


def _request(paths: Paths, moment: float, rng: random.Random) -> bytes:
    if callable(paths):
        paths = paths(moment)
    path = paths if isinstance(paths, str) else rng.choice(paths)
    data = request(path.removeprefix("GET "), b"")
    return data.replace(b"POST", b"GET", 1) if path.startswith("GET ") else data


async def keep_calling(server: Server, path: Paths, clients: int, seconds: float) -> list[Outcome]:
    """Each client keeps its connection, and waits for an answer before it calls again."""

    async def client() -> None:
        connection = await Connection.open(server, GREEDY)
        while (sent := perf_counter() - begun) < seconds:
            status = await connection.ask(_request(path, sent, rng))
            outcomes.append(Outcome(sent, status, perf_counter() - begun - sent))
            assert status, "the connection broke"
        connection.close()

    outcomes: list[Outcome] = []
    rng = random.Random(0)
    begun = perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return outcomes


def answered(outcomes: Sequence[Outcome], start: float = 0, end: float = math.inf) -> int:
    """How many successes came in this span."""
    return sum(one.status == 200 and start <= one.sent + one.seconds < end for one in outcomes)
