"""The controllers of one middleware, and the clock that drives them while requests are running."""

import math
from typing import Protocol

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.control import shutdown
from limits_middleware.control.constants import (
    CALM,
    MEMORY_TICK,
    SAMPLE,
    STOPPING_GRACE,
    TICK,
    TREND,
)
from limits_middleware.control.gauge import Gauge
from limits_middleware.control.lane import WATCHING, Lane
from limits_middleware.control.lanes import Lanes
from limits_middleware.control.memory import Memory
from limits_middleware.control.overload import Overload
from limits_middleware.control.pacer import Pacer
from limits_middleware.control.threads import Threads
from limits_middleware.loops import Ticker
from limits_middleware.rules.amounts import UNLIMITED


class Listener(Protocol):
    """Who is told what the controllers do."""

    def limit_began(self, lanes: list[Lane], evidence: str) -> None: ...

    def limit_ended(self, lane: Lane) -> None: ...

    def memory_is_short(self, detail: str, *, is_enforced: bool) -> None: ...

    def memory_is_unreadable(self, error: Exception) -> None: ...


class Control:
    """With ``shares_memory``, ``max_memory`` is for the whole container."""

    def __init__(self, capacity: Capacity, listener: Listener, *, shares_memory: bool) -> None:
        self.capacity = capacity
        self._listener = listener
        self.lanes = Lanes()
        self.active: dict[Lane, None] = {}
        """The lanes that have had a request since the last tick, or still have one."""
        self.threads = Threads()
        self.overload = Overload(self._tell)
        self.pacer = Pacer(capacity, self.active, self._tell_of_the_loop)
        self.memory: Memory | None = None
        if capacity.settings.max_memory < UNLIMITED:
            gauge = Gauge(listener.memory_is_unreadable, is_shared=shares_memory)
            self.memory = Memory(capacity, self.lanes, gauge, listener.memory_is_short)
        self.check_at = -math.inf
        """The first request after this time calls ``check``."""
        self._ticker = Ticker(TICK, self._tick)
        self._ticked_at = -math.inf
        self._closes_at = math.inf
        self._reported: dict[Lane, float] = {}
        """The lanes that the log calls limited, and when each last was."""

    def check(self, now: float) -> None:
        """It is called from a request, since a long turn of the loop would hold back a timer."""
        self.check_at = now + MEMORY_TICK
        self._ticker.start()
        self.threads.find()
        self.pacer.check(now)
        if self.memory is not None:
            self.memory.read(now)

    def _tick(self) -> bool:
        capacity = self.capacity
        now = capacity.clock()
        passed = min(now - self._ticked_at, 2 * TICK)  # A pause of the process counts for little.
        self._ticked_at = now
        self.threads.tick()
        if capacity.waiting and shutdown.is_stopping():
            self._closes_at = min(self._closes_at, now + STOPPING_GRACE)
        if now >= self._closes_at:
            capacity.close()
        if self.memory is not None:  # A lane that took nothing may have begun to.
            self.memory.read(now)
        waiting = {lane: capacity.waiting_for(lane) for lane in [*self.active]}
        for lane, number in waiting.items():
            lane.tick(now, passed, number, self.overload.late_after(lane))
        self.overload.tick(waiting, now, passed)
        for lane in waiting:
            self._follow_queue(lane, now)
            if lane.is_idle and lane.state is WATCHING and lane not in self._reported:
                self.active.pop(lane, None)
        with capacity.lock:
            capacity.changed(None)
        is_in_use = bool(self.active or capacity.waiting)
        if not is_in_use:
            self.check_at = -math.inf
        return is_in_use

    def _follow_queue(self, lane: Lane, now: float) -> None:
        """Our own queue is first come, first served, until that is failing people."""
        with self.capacity.lock:
            queue = self.capacity.queues.get(lane)
            if queue is not None and lane.is_failing_those_who_wait:
                # A seat comes free in the time that an answer takes, so every client has a chance.
                queue.serve_newest_first(now, fresh_for=max(lane.usual, TREND / 4))
        if queue is not None and queue.is_newest_first and lane.has_seats:
            place = "the event loop" if lane.batch < math.inf else "a thread"
            self._tell([lane], f"clients give up while they wait for {place}")
        elif not lane.is_enforced and self._is_stuck_for_threads(lane, now):
            self._tell([lane], "every thread is taken, and requests wait too long for one")
        elif lane.state is WATCHING and now - self._reported.get(lane, now) > CALM:
            self._tell([lane], "")

    def _is_stuck_for_threads(self, lane: Lane, now: float) -> bool:
        """For a dry run, which has no seats. A deadlock gives no answers to judge by."""
        if lane.within is None or not self.threads.are_all_busy or lane.inside <= 1:
            return False
        began = next(iter(lane.late.values() or lane.on_time.values()), now)
        lost = sum(request.has_left for request in [*lane.late])
        return lane.state is WATCHING and (now - began > lane.max_wait or lost > SAMPLE / 2)

    def _tell_of_the_loop(self, lanes: list[Lane]) -> None:
        self._tell(lanes, "the event loop is saturated")

    def _tell(self, lanes: list[Lane], evidence: str) -> None:
        """With no ``evidence``, the lanes' limits have ended."""
        for lane in () if evidence else lanes:
            if self._reported.pop(lane, None) is not None:
                self._listener.limit_ended(lane)
        if evidence:
            new = [lane for lane in lanes if lane not in self._reported]
            self._reported |= dict.fromkeys(lanes, self.capacity.clock())
            if new:
                self._listener.limit_began(new, evidence)
