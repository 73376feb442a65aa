"""Slow clients. Only time spent waiting in ``receive()`` is held against a client.

A timer for each call would cost more than the rest of a small request. On asyncio, one
sweeper per event loop counts down all the waits instead. It counts at most two ticks at a
time, so a stalled loop times nobody out.
"""

import asyncio
from asyncio import current_task
from time import perf_counter
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel
from starlette.types import Message, Receive

from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, Refusal, citation, format_amount, name_of

Arrival: TypeAlias = tuple[Message | None, float]
"""A message (None if it didn't come in time), and how long it took."""

_TICK = 0.05
_TURN = 0.002  # how long a scan may keep the event loop

# A watch is [the task (None once it is cancelled), the seconds that it has left].
_watches: dict[asyncio.AbstractEventLoop, dict[int, list[Any]]] = {}


def asyncio_task() -> "asyncio.Task[Any] | None":
    """None on trio."""
    try:
        return current_task()
    except RuntimeError:
        return None


async def receive_within(receive: Receive, seconds: float) -> Arrival:
    try:
        task = current_task()
    except RuntimeError:
        task = None
    if task is None:
        start = anyio.current_time()
        with anyio.move_on_after(max(seconds, _TICK)):
            return await receive(), anyio.current_time() - start
        return None, seconds
    watches = _watches.get(loop := task.get_loop())
    if watches is None:
        watches = _start_sweeper(loop)
    watch: list[Any] = [task, seconds]
    watches[id(watch)] = watch
    try:
        message = await receive()
    except asyncio.CancelledError:
        if watch[0] is None and not task.uncancel():
            return None, seconds
        raise
    finally:
        del watches[id(watch)]
    if watch[0] is None:
        task.uncancel()
    return message, seconds - watch[1]


def _start_sweeper(loop: asyncio.AbstractEventLoop) -> dict[int, list[Any]]:
    for other in list(_watches):
        if other.is_closed():
            _watches.pop(other, None)
    _watches[loop] = {}
    loop.call_later(_TICK, _sweep, loop, loop.time())
    return _watches[loop]


def _sweep(loop: asyncio.AbstractEventLoop, last: float) -> None:
    if not _watches[loop]:
        del _watches[loop]
        return
    now = loop.time()
    passed = min(now - last, 2 * _TICK)
    for watch in _watches[loop].values():
        # Its first count may include time from before it began, so judge before counting.
        if watch[1] <= 0 and watch[0] is not None:
            watch[0].cancel()
            watch[0] = None
        watch[1] -= passed
    loop.call_later(_TICK, _sweep, loop, now)


class Clock:
    """``idle_timeout`` and ``min_rate`` for one body."""

    __slots__ = ("_idle", "_received", "_route", "_waited", "seconds")

    def __init__(self, route: Route) -> None:
        self._route = route
        self._waited = self._idle = 0.0
        self._received = 0
        self.seconds = route.first_wait  # how long the next message may take

    def count(self, message: Message | None, seconds: float) -> Message:
        """Takes what ``receive_within`` returned. Raises LimitExceeded (408)."""
        if message is not None:
            size = len(message.get("body", b""))
            self._received += size
            self._waited += seconds
            self._idle = 0.0 if size else self._idle + seconds
        settings = self._route.settings
        idle = slow = settings.idle_timeout - self._idle
        if settings.min_rate:
            earned = self._received / settings.min_rate
            slow = (earned if earned > self._route.grace else self._route.grace) - self._waited
        self.seconds = idle if idle < slow else slow
        # A trickle's waits are each too short for the sweeper, but they add up.
        if message is None or (self.seconds < -_TICK and message.get("more_body")):
            raise LimitExceeded(self._timeout(idle=idle <= slow))
        return message

    def _timeout(self, *, idle: bool) -> Refusal:
        settings = self._route.settings
        if idle:
            rule, amount, unit = "idle_timeout", settings.idle_timeout, "seconds"
        else:
            rule, amount, unit = "min_rate", settings.min_rate, "bytes/s"
        what = "stopped arriving for" if idle else "arrived more slowly than"
        detail = f"The body {what} {format_amount(amount, unit)}{citation(amount)}"
        return Refusal(408, detail, rule, name_of(amount), amount + 0, unit)


class Turns:
    """Lets other requests run during a long scan."""

    __slots__ = ("ends",)

    def __init__(self) -> None:
        self.ends = perf_counter() + _TURN

    async def take_next(self) -> None:
        """Call it once ``perf_counter()`` has passed ``ends``."""
        await anyio.lowlevel.checkpoint()
        self.ends = perf_counter() + _TURN
