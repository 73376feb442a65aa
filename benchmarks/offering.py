"""Requests at random moments, whether or not earlier ones have been answered."""

import asyncio
import random
import resource
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import NamedTuple

from benchmarks.clients import GREEDY, ask, request
from benchmarks.servers import Server, asgi, running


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
    path: str | Callable[[float], str],
    rate: float,
    seconds: float,
    patience: float = 120,
    addresses: Sequence[str] = (GREEDY,),
) -> list[Outcome]:
    """Each has a connection of its own. ``path`` may depend on the time."""

    async def one(sent: float) -> None:
        status, data = 0, request(path if isinstance(path, str) else path(sent), b"")
        with suppress(TimeoutError, OSError):
            async with asyncio.timeout(begun + sent + patience - perf_counter()):
                status = await ask(server, rng.choice(addresses), data)
        outcomes.append(Outcome(sent, status, perf_counter() - begun - sent))

    outcomes: list[Outcome] = []
    rng, begun, sent = random.Random(0), perf_counter(), 0.0
    async with asyncio.TaskGroup() as tasks:
        while (sent := sent + rng.expovariate(rate)) < seconds:
            await asyncio.sleep(max(begun + sent - perf_counter(), 0))
            tasks.create_task(one(sent))
    return outcomes


async def capacity_of(server: Server, path: str) -> float:
    """What it serves each second to 80 clients that each wait for their answer."""

    async def client() -> None:
        for _ in range(rounds):
            assert await ask(server, GREEDY, request(path, b"")) == 200

    await ask(server, GREEDY, request(path, b""))
    rounds, started = 6, perf_counter()
    await asyncio.gather(*(client() for _ in range(80)))
    return rounds * 80 / (perf_counter() - started)
