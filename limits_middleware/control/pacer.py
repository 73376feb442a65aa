"""Taking the backlog of a saturated event loop into our queues.

A handler that computes makes no queue inside the app. Its backlog is in the kernel and in the loop,
where nothing can see who has left, or choose who goes next. So we count the loop's turns. Once it
is saturated, lanes with costly handlers stop letting requests in. Each time that the loop has read
all there is, one of them gets a short batch. They open again when the rest would take a moment.

That changes where requests wait, and little else. Their order and any refusal still need evidence.
"""

import math
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.control.constants import (
    BATCH,
    CALM,
    CLEAR_CHANGE,
    QUIET_TURNS,
    SATURATED_AFTER,
    TICK,
    WORTH_PACING,
)
from limits_middleware.control.lane import Lane
from limits_middleware.loops import Loop, running_loop

_TURNS_TO_START = 4  # By then, the handlers of a batch have had their first go.
_LONGEST_READING = 2.5 * BATCH  # A flood never lets the loop catch up, but batches must go on.


@dataclass(slots=True)
class _Cost:
    """What one lane's requests each take of the loop."""

    seconds: float
    """It falls slowly, so that one cheap request doesn't let a whole backlog in."""
    measured_at: float = -math.inf


@dataclass(slots=True)
class _Count:
    """The turns of one loop, since the count began or the last batch went in."""

    loop: Loop
    since: float
    arrivals: int = 0
    turns: int = 0
    quiet_turns: int = 0
    usual_turn: float = 0
    """The seconds that a turn took while no handler started."""
    batch: dict[Lane, int] = field(default_factory=dict)
    """The lanes of the last batch, each with its ``entries`` before that."""


class Pacer:
    """``lanes`` has those that are in use. ``report`` gets the lanes that a dry run would pace."""

    def __init__(
        self, capacity: Capacity, lanes: Collection[Lane], report: Callable[[list[Lane]], None]
    ) -> None:
        self._capacity = capacity
        self._lanes = lanes
        self._report = report
        self.arrivals = 0
        """Every request adds one."""
        self._count: _Count | None = None
        self._count_at = -math.inf
        self._costs: dict[Lane, _Cost] = {}
        self._paced: set[Lane] = set()
        self._answers_before: dict[Lane, int] = {}
        self._thread_time_before = 0.0
        self._costs_in_threads: dict[Lane, float] = {}

    def check(self, now: float) -> None:
        """Call it from a request, several times in a tick."""
        loop = running_loop()
        if self._count is None or self._count.loop != loop:  # A loop may have ended in mid-count.
            if now >= self._count_at:
                self._count = _Count(loop, now)
                self._start_measuring()
                loop.call_soon(partial(self._count_turn, self._count))
        elif self._paced:
            self._pace(self._costly(now))
        elif now - self._count.since > SATURATED_AFTER:
            self._begin(self._count, now)

    def _begin(self, count: _Count, now: float) -> None:
        self._charge_for_threads(now - count.since)
        lanes = self._costly(now)
        answers = self._answers_of(lanes)
        if answers * WORTH_PACING < now - count.since:  # Else they are too many to be costly.
            self._pace(lanes)
            if answers and not self._paced:
                self._report(lanes)
        count.since = now
        count.turns = 0
        self._start_measuring()

    def _charge_for_threads(self, seconds: float) -> None:
        """A thread that computes takes the interpreter's lock from the loop.

        A ``def`` handler surely runs in one. An async handler may have handed its work to one, or
        the thread may be a background job's. So that is charged only once its clients are leaving.
        """
        thread_time = _time_in_other_threads() - self._thread_time_before
        charged = []
        for lane in (lane for lane in [*self._lanes] if lane.usual >= WORTH_PACING):
            if lane.within is not None or lane.lost > self._answers_of([lane]) / 2:
                charged.append(lane)
            lane.watches_all = thread_time > seconds / 2
        each = thread_time / (self._answers_of(charged) or math.inf)
        self._costs_in_threads = {lane: min(each, lane.usual) for lane in charged}

    def _start_measuring(self) -> None:
        for lane in [*self._lanes]:
            lane.lost = 0
        self._answers_before = {lane: lane.answers for lane in [*self._lanes]}
        self._thread_time_before = _time_in_other_threads()

    def _answers_of(self, lanes: list[Lane]) -> int:
        return sum(lane.answers - self._answers_before.get(lane, 0) for lane in lanes)

    def _costly(self, now: float) -> list[Lane]:
        """A request can't take more of the loop than it takes in all."""
        self._costs = {
            lane: cost
            for lane, cost in self._costs.items()
            if lane in self._paced or now - cost.measured_at < CALM
        }
        return [
            lane
            for lane in [*self._lanes]
            if self._costs.get(lane, _Cost(lane.usual)).seconds >= WORTH_PACING
            or self._costs_in_threads.get(lane, 0) >= WORTH_PACING
        ]

    def _pace(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            if lane.is_enforced:
                lane.batch = 0
                cost = self._costs.setdefault(lane, _Cost(min(lane.usual, BATCH)))
                cost.seconds = max(cost.seconds, self._costs_in_threads.get(lane, 0))
                self._paced.add(lane)

    def _count_turn(self, count: _Count) -> None:
        if count is not self._count:
            return
        now = self._capacity.clock()
        count.turns += 1
        count.quiet_turns = count.quiet_turns + 1 if count.arrivals == self.arrivals else 0
        count.arrivals = self.arrivals
        if count.batch and count.turns == _TURNS_TO_START:
            self._time_batch(count, now)
        has_caught_up = count.quiet_turns >= QUIET_TURNS
        is_overdue = count.turns > _TURNS_TO_START and now - count.since > _LONGEST_READING
        if self._paced and (has_caught_up or is_overdue):
            self._let_in(count, now, has_caught_up=has_caught_up)
        elif has_caught_up:
            self._count = None
            for lane in [*self._lanes]:
                lane.watches_all = False
            self._count_at = now + TICK
            return
        count.loop.call_soon(partial(self._count_turn, count))

    def _time_batch(self, count: _Count, now: float) -> None:
        """Only those that ran count. A client may turn out to have left just as its turn comes."""
        own_time = now - count.since - _TURNS_TO_START * count.usual_turn
        ran = {lane: lane.entries - before for lane, before in count.batch.items()}
        for lane in (lane for lane in ran if ran[lane] and lane in self._costs):
            each = own_time / sum(ran.values())
            cost = self._costs[lane]
            cost.seconds = each if cost.measured_at < 0 else max(each, cost.seconds / CLEAR_CHANGE)
            cost.seconds = max(cost.seconds, self._costs_in_threads.get(lane, -math.inf))
            cost.measured_at = now
        count.since = now

    def _let_in(self, count: _Count, now: float, *, has_caught_up: bool) -> None:
        turns = count.turns - (_TURNS_TO_START if count.batch else 0)
        count.usual_turn = (now - count.since) / max(turns, 1)
        ready = {lane: self._ready(lane) for lane in self._paced}
        work = sum(self._costs[lane].seconds * number for lane, number in ready.items())
        # Our queues may be empty while the kernel's is full of clients that have left.
        is_over = has_caught_up and work < SATURATED_AFTER / 2
        for lane in [*self._paced]:
            if is_over or self._costs[lane].seconds < WORTH_PACING:
                lane.batch = math.inf
                self._paced.remove(lane)
        waiting = [lane for lane in self._paced if ready[lane]]
        waiting.sort(key=lambda lane: self._costs[lane].measured_at)
        # New lanes go in together, so that we learn at once if the load is not their doing.
        chosen = [lane for lane in waiting if self._costs[lane].measured_at < 0] or waiting[:1]
        count.batch = {}
        for lane in chosen:
            size = math.ceil(BATCH / self._costs[lane].seconds)
            lane.batch = min(size, ready[lane])
            count.batch[lane] = lane.entries
        with self._capacity.lock:
            self._capacity.changed(None)
        count.turns = count.quiet_turns = 0
        count.since = now

    def _ready(self, lane: Lane) -> int:
        """How many of a lane's requests wait only for us."""
        return int(max(min(self._capacity.waiting_for(lane), lane.free()), 0))


def _time_in_other_threads() -> float:
    return time.process_time() - time.thread_time()
