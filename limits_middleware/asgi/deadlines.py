"""Slow clients. Only time spent waiting in ``receive()`` counts against a client.

A timer for each call would cost more than the rest of a small request. On asyncio, one
sweeper per event loop counts down all the waits instead. It counts at most two ticks at a
time, so a stalled loop times nobody out.
"""

import asyncio
import math
from asyncio import current_task
from typing import Any, TypeAlias

import anyio
from starlette.types import Message, Receive

from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, past

Arrival: TypeAlias = tuple[Message | None, float]
"""A message (None if it didn't come in time), and how long it took."""

_TICK = 0.05  # seconds


_Wait: TypeAlias = tuple["asyncio.Task[Any]", int]
"""One call of ``receive()``, by its task and its id: stacked guards share a task."""
_CANCELLED = -math.inf

_waits: dict[asyncio.AbstractEventLoop, dict[_Wait, float]] = {}
"""The seconds that each has left."""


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
    waits[wait := (task, id(receive))] = seconds
    try:
        message = await receive()
    except asyncio.CancelledError:
        if waits[wait] == _CANCELLED and not task.uncancel():
            return None, seconds
        raise
    finally:
        left = waits.pop(wait)
    if left == _CANCELLED:
        task.uncancel()
        return message, seconds + _TICK
    return message, seconds - left


def _start_sweeper(loop: asyncio.AbstractEventLoop) -> dict[_Wait, float]:
    for other in list(_waits):
        if other.is_closed():
            _waits.pop(other, None)
    _waits[loop] = {}
    loop.call_later(_TICK, _sweep, loop, loop.time())
    return _waits[loop]


def _sweep(loop: asyncio.AbstractEventLoop, last: float) -> None:
    if not _waits[loop]:
        del _waits[loop]
        return
    now = loop.time()
    passed = min(now - last, 2 * _TICK)
    for wait, left in (waits := _waits[loop]).items():
        # Its first count may include time from before it began, so judge before counting.
        if _CANCELLED < left <= 0:
            wait[0].cancel()
        waits[wait] = _CANCELLED if left <= 0 else left - passed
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
