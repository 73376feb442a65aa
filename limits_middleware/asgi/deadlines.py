"""Slow clients. Only time spent waiting in ``receive()`` counts against a client.

A timer for each call would cost more than the rest of a small request. On asyncio, one
sweeper per event loop counts down all the waits instead. It counts at most two ticks at a
time, so a stalled loop times nobody out.
"""

import asyncio
from asyncio import current_task
from typing import Any, TypeAlias

import anyio
from starlette.types import Message, Receive

from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, past

Arrival: TypeAlias = tuple[Message | None, float]
"""A message (None if it didn't come in time), and how long it took."""

_TICK = 0.05  # seconds


class _Wait:
    """One call of ``receive()``. It has no constructor, because every request would pay for it."""

    __slots__ = ("cancelled", "seconds_left", "task")
    task: "asyncio.Task[Any]"
    seconds_left: float
    cancelled: bool


_waits: dict[asyncio.AbstractEventLoop, set[_Wait]] = {}


def lacks_a_task() -> bool:
    """granian's own scheduler runs all requests as one stand-in task, which can't be cancelled."""
    try:
        return type(current_task()).__module__.startswith("granian")
    except RuntimeError:
        return False


async def receive_within(receive: Receive, seconds: float) -> Arrival:
    try:
        task = current_task()
    except RuntimeError:
        task = None
    if task is None:  # on trio
        start = anyio.current_time()
        with anyio.move_on_after(max(seconds, _TICK)):
            return await receive(), anyio.current_time() - start
        return None, seconds
    waits = _waits.get(loop := task.get_loop())
    if waits is None:
        waits = _start_sweeper(loop)
    wait = _Wait()
    wait.task, wait.seconds_left, wait.cancelled = task, seconds, False
    waits.add(wait)
    try:
        message = await receive()
    except asyncio.CancelledError:
        if wait.cancelled and not task.uncancel():
            return None, seconds
        raise
    finally:
        waits.remove(wait)
    if wait.cancelled:
        task.uncancel()
    return message, seconds - wait.seconds_left


def _start_sweeper(loop: asyncio.AbstractEventLoop) -> set[_Wait]:
    for other in list(_waits):
        if other.is_closed():
            _waits.pop(other, None)
    _waits[loop] = set()
    loop.call_later(_TICK, _sweep, loop, loop.time())
    return _waits[loop]


def _sweep(loop: asyncio.AbstractEventLoop, last: float) -> None:
    if not _waits[loop]:
        del _waits[loop]
        return
    now = loop.time()
    passed = min(now - last, 2 * _TICK)
    for wait in _waits[loop]:
        # Its first count may include time from before it began, so judge before counting.
        if wait.seconds_left <= 0 and not wait.cancelled:
            wait.cancelled = True
            wait.task.cancel()
        wait.seconds_left -= passed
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
            rule = "idle_timeout" if idle <= slow else "min_rate"
            raise LimitExceeded(past(rule, getattr(settings, rule)))
        return message
