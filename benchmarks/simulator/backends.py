"""What handlers wait for. Each notes in a call how much of its time the call had."""

import asyncio
import math
from random import Random

import anyio.to_thread

from benchmarks.simulator.world import Call, World


def spread(random: Random, mean: float, sigma: float) -> float:
    """A time with a long tail. ``sigma`` is that of its logarithm."""
    return mean * math.exp(random.gauss(0, sigma) - sigma**2 / 2)


def log_uniform(random: Random, low: float, high: float) -> float:
    return low * math.pow(high / low, random.random())


class Backend:
    """It can work on ``size`` calls at once."""

    def __init__(self, size: int) -> None:
        self.size = size

    async def work(self, call: Call, seconds: float) -> None:
        raise NotImplementedError


class ConnectionPool(Backend):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.connections = asyncio.Semaphore(size)

    async def work(self, call: Call, seconds: float) -> None:
        async with self.connections:
            await asyncio.sleep(seconds)
        call.work[self] = seconds


class TimeSharing(Backend):
    """It has no queue. Past its size, everything in it slows down alike."""

    _inside = 0

    async def work(self, call: Call, seconds: float) -> None:
        self._inside += 1
        for _ in range(slices := 5):
            await asyncio.sleep(seconds / slices * max(self._inside / self.size, 1))
        self._inside -= 1
        call.work[self] = seconds


class Threads(Backend):
    """They are anyio's own tokens, as for a ``def`` handler, but no real thread runs."""

    def __init__(self) -> None:
        super().__init__(40)

    async def work(self, call: Call, seconds: float) -> None:
        async with anyio.to_thread.current_default_thread_limiter():
            await asyncio.sleep(seconds)
        call.work[self] = seconds


class Sessions(ConnectionPool):
    """A sync dependency takes a connection in one thread, and the handler uses it in another."""

    async def work(self, call: Call, seconds: float) -> None:
        threads = anyio.to_thread.current_default_thread_limiter()
        async with threads:
            await self.connections.acquire()
            await asyncio.sleep(seconds / 4)
        async with threads:
            await asyncio.sleep(seconds * 3 / 4)
        self.connections.release()
        call.work[self] = seconds


class EventLoop(Backend):
    def __init__(self, world: World) -> None:
        super().__init__(1)
        self._world = world

    async def work(self, call: Call, seconds: float) -> None:
        self._world.loop.block(seconds)
        call.work[self] = seconds
