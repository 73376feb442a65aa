"""The one file that tells asyncio from trio, for the few things that anyio lacks or does slowly."""

import asyncio
import math
import threading
from asyncio import current_task
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias, TypeVar

import anyio
import anyio.to_thread

T = TypeVar("T")

TICK = 0.05
"""The seconds by which ``within`` may miss its deadline."""


@dataclass(frozen=True)
class _TrioLoop:
    """As much of an asyncio loop as we use."""

    token: Any

    def call_soon(self, call: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The run is ending, so nothing is left to do.
            self.token.run_sync_soon(call)

    call_soon_threadsafe = call_soon

    def time(self) -> float:
        return anyio.current_time()

    def call_later(self, delay: float, call: Callable[[], object]) -> None:
        async def later() -> None:
            await anyio.sleep(delay)
            call()

        with suppress(RuntimeError):
            import_module("trio").lowlevel.spawn_system_task(later)


Loop: TypeAlias = asyncio.AbstractEventLoop | _TrioLoop


def running_loop() -> Loop:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return _TrioLoop(import_module("trio").lowlevel.current_trio_token())


def lacks_a_task() -> bool:
    """granian's own scheduler runs all requests as one stand-in task, which can't be cancelled."""
    try:
        return type(current_task()).__module__.startswith("granian")
    except RuntimeError:
        return False


in_a_task = asyncio.create_task

_tasks: set[asyncio.Task[None]] = set()
"""asyncio keeps only weak references to its tasks."""


def start_task(function: Callable[[], Coroutine[Any, Any, None]]) -> None:
    """Run it in the background. It must raise nothing, and end by itself."""
    loop = running_loop()
    if isinstance(loop, _TrioLoop):
        import_module("trio").lowlevel.spawn_system_task(function)
    else:
        task = loop.create_task(function())
        _tasks.add(task)
        task.add_done_callback(_tasks.discard)


def coroutines_of_tasks() -> list[Any]:
    """The coroutine of each task on the running loop."""
    if not isinstance(running_loop(), _TrioLoop):
        return [task.get_coro() for task in asyncio.all_tasks()]
    tasks = [import_module("trio").lowlevel.current_root_task()]
    for task in tasks:
        tasks += (child for nursery in task.child_nurseries for child in nursery.child_tasks)
    return [task.coro for task in tasks]


class Ticker:
    """Calls ``tick`` on the running loop every so many seconds, until it returns False."""

    def __init__(self, seconds: float, tick: Callable[[], bool]) -> None:
        self._seconds = seconds
        self._tick = tick
        self._loop: Loop | None = None

    def start(self) -> None:
        loop = running_loop()
        if loop != self._loop:  # Another loop may have ended in mid-run.
            self._loop = loop
            loop.call_later(self._seconds, partial(self._run, loop))

    def _run(self, loop: Loop) -> None:
        if loop is self._loop:
            self._loop = None
            if self._tick():
                self.start()


class Threads:
    """Threads of our own, since the default pool may be full of the app's handlers."""

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._executor = ThreadPoolExecutor(count, name)
        self._limiter: anyio.CapacityLimiter | None = None

    async def run(self, call: Callable[..., T], *arguments: Any) -> T:
        loop = running_loop()
        if not isinstance(loop, _TrioLoop):
            # anyio's threads fail under granian's own scheduler.
            return await loop.run_in_executor(self._executor, call, *arguments)
        limiter = self._limiter = self._limiter or anyio.CapacityLimiter(self._count)
        return await anyio.to_thread.run_sync(call, *arguments, limiter=limiter)


class _Sweeper:
    """Counts down all the waits of one loop, and ends when there are none.

    A timer for each wait would cost more than the rest of a small request. It counts at most two
    ticks at a time, so a stalled loop times nobody out.
    """

    def __init__(self, loop: Loop) -> None:
        self.loop: Any = loop
        self.is_running = True
        self.waits: dict[tuple[asyncio.Task[Any] | anyio.CancelScope, int], float] = {}
        """The seconds left, by what to cancel and by call: stacked guards share a task."""
        loop.call_later(TICK, partial(self._sweep, loop.time()))

    def _sweep(self, last: float) -> None:
        if not self.waits:
            self.is_running = False
            return
        now = self.loop.time()
        passed = min(now - last, 2 * TICK)
        for wait, left in self.waits.items():
            # A wait's first count may include time from before it began, so judge before counting.
            if _CANCELLED < left <= 0:
                wait[0].cancel()
            self.waits[wait] = _CANCELLED if left <= 0 else left - passed
        self.loop.call_later(TICK, partial(self._sweep, now))


class _ThisThread(threading.local):
    sweeper: _Sweeper | None = None
    """It knows the loop, and asking asyncio for that is a system call before Python 3.12."""
    sweeper_of_scopes: _Sweeper | None = None


_CANCELLED = -math.inf
_this_thread = _ThisThread()


async def within(seconds: float, call: Callable[[], Awaitable[T]]) -> tuple[T | None, float]:
    """The call's result, or None if it didn't come in time; and how long it took."""
    sweeper = _this_thread.sweeper
    if sweeper is None or not sweeper.is_running or (task := current_task(sweeper.loop)) is None:
        loop = running_loop()
        if isinstance(loop, _TrioLoop) or (task := current_task()) is None:
            return await _within_a_scope(loop, seconds, call)
        sweeper = _this_thread.sweeper = _Sweeper(loop)
    waits = sweeper.waits
    wait = (task, id(call))
    waits[wait] = seconds
    try:
        result = await call()
    except asyncio.CancelledError:
        if waits[wait] == _CANCELLED and not task.uncancel():
            return None, seconds
        raise
    finally:
        left = waits.pop(wait)
    if left == _CANCELLED:
        task.uncancel()
        return result, seconds + TICK
    return result, seconds - left


async def _within_a_scope(
    loop: Loop, seconds: float, call: Callable[[], Awaitable[T]]
) -> tuple[T | None, float]:
    """``within``, where there is no asyncio task to cancel."""
    sweeper = _this_thread.sweeper_of_scopes
    if sweeper is None or not sweeper.is_running or sweeper.loop != loop:
        sweeper = _this_thread.sweeper_of_scopes = _Sweeper(loop)
    with anyio.CancelScope() as scope:
        wait = (scope, id(call))
        sweeper.waits[wait] = seconds
        try:
            result = await call()
        finally:
            left = sweeper.waits.pop(wait)
        return result, seconds - max(left, -TICK)
    return None, seconds
