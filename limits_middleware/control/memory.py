"""Letting a request in when the memory that it has been seen to need is free.

We see only the total, so a lane is charged for two things, and for each only once it has happened
more than once:

    need    Memory fell as one of its requests ended. So it was the request's.
    rise    Memory rose as some of its requests went in, and then stopped rising.

All other memory is the *base*: a model, a cache, a background job. Until a lane has shown either,
or shown that it takes nothing, a burst goes in by steps, which double while memory doesn't rise.
"""

import math
from typing import Protocol

from limits_middleware import machine
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.control import constants
from limits_middleware.control.constants import MEMORY_SAMPLE, MEMORY_TICK, NEGLIGIBLE
from limits_middleware.control.demand import Demand
from limits_middleware.control.gauge import Gauge
from limits_middleware.control.lane import Lane
from limits_middleware.control.lanes import Lanes
from limits_middleware.limits.limit import KIB, MIB
from limits_middleware.loops import Ticker
from limits_middleware.rules.table import Cap

_SMALLEST_CLASS = 4 * KIB  # Each class of bodies is four times as wide as the one before.


class Report(Protocol):
    def __call__(self, detail: str, *, is_enforced: bool) -> None: ...


class Memory:
    """``report`` gets a line for the log."""

    def __init__(self, capacity: Capacity, lanes: Lanes, gauge: Gauge, report: Report) -> None:
        self._capacity = capacity
        self._lanes = lanes
        self.gauge = gauge
        self._report = report
        self.cap = Cap("max_memory", capacity.settings.max_memory)
        self._ticker = Ticker(MEMORY_TICK, self._tick)
        self._active: set[Demand] = set()
        self._of_families: dict[tuple[str, int], Demand] = {}
        self._in_use = self._base = self._base_at_tick = self._lowest_base = gauge.read(0)
        self._freed = 0.0
        """What has lately been freed, and no request has claimed."""
        self._freed_at = self._trimmed_at = self._short_at = -math.inf
        self._steps = 0
        """Those that have ended, on any lane that is charged."""

    def demand_of(self, lane: Lane, size: int) -> Demand:
        """For a request with a body of this size. Call ``leave`` when it ends."""
        size_class = _class_of(size)
        demand = lane.demands.get(size_class)
        if demand is None:
            demand = lane.demands[size_class] = self._new_demand(lane, size_class)
        demand.visitors += 1
        self.read(self._capacity.clock())
        if demand not in self._active:
            self._active.add(demand)
            demand.lowest = self._in_use
            demand.step_size = max(int(self._room() / constants.FIRST_GUESS), 1)
        if not demand.in_step:
            self._begin_step(demand)
        self._ticker.start()
        return demand

    def _new_demand(self, lane: Lane, size_class: int) -> Demand:
        """A crowd of new names that were guessed from paths is likely to be one route."""
        unknown = [demand for demand in [*self._active] if not demand.returns]
        shared = self._of_families.get((lane.family, size_class))
        if lane.family and (shared in self._active or unknown):
            shared = shared or Demand(self.cap, self._has_room, self._capacity.clock)
            return self._of_families.setdefault((lane.family, size_class), shared)
        demand = Demand(self.cap, self._has_room, self._capacity.clock)
        smaller = [known for known in lane.demands if known < size_class]
        if smaller:
            demand.start_from(lane.demands[max(smaller)])
        return demand

    def leave(self, demand: Demand) -> None:
        demand.visitors -= 1

    def measure(self, lane: Lane, demand: Demand, size: int, *, has_succeeded: bool) -> None:
        """Call it once the app has returned, and before the request's seat is released."""
        now = self._capacity.clock()
        self.read(now)
        returned = min(self._freed, max(demand.held_per_request, demand.need))
        self._freed -= returned
        if max(returned, demand.amount * demand.used) > self.cap.amount * constants.LARGE_BUFFERS:
            self._trim(now)
        if has_succeeded and not demand.has_succeeded:
            demand.has_succeeded = True
            demand.returns.clear()
        may_have_skipped = demand.has_succeeded and not has_succeeded and returned < NEGLIGIBLE
        if not may_have_skipped and demand.used == 1 and demand.in_step:
            self._end_step(demand, now, returned=returned)
        demand.ran_at = now
        if may_have_skipped:
            return
        if returned < NEGLIGIBLE or demand.claimed_fall != self._freed_at:
            demand.note_return(returned)
        if returned >= NEGLIGIBLE:  # One fall is one observation, however many requests end by it.
            demand.claimed_fall = self._freed_at
        size_class = _class_of(size)
        if max(returned, demand.rises[-1] if demand.rises else 0) >= NEGLIGIBLE:
            lane.clean_runs[size_class] = 0
        elif has_succeeded:
            self._note_clean_run(lane, demand, size_class)

    def _note_clean_run(self, lane: Lane, demand: Demand, size_class: int) -> None:
        lane.clean_runs[size_class] += 1
        if demand is self._of_families.get((lane.family, size_class)):
            lane.family = ""
            lane.demands.clear()
        elif lane.clean_runs[size_class] >= MEMORY_SAMPLE and not demand.amount:
            lane.free_below = max(lane.free_below, _SMALLEST_CLASS * 4**size_class)

    def read(self, now: float) -> None:
        before = self._in_use
        self._in_use = self.gauge.read(now, is_urgent=any(d.amount for d in [*self._active]))
        if now - self._freed_at > constants.FREED_BY_THE_END:
            self._freed = 0
        fall = before - self._in_use
        for demand in [*self._active]:
            demand.update_most(now)
            held = (before - demand.lowest) / demand.used if demand.used else 0
            demand.held_per_request = max(demand.held_per_request, held) if self._freed else held
            demand.lowest = min(demand.lowest, self._in_use) if demand.used else self._in_use
        if fall >= NEGLIGIBLE:
            self._freed += fall
            self._freed_at = now
        self._update_base(self._promised())
        for demand in [*self._active]:
            demand.step_base = min(demand.step_base, self._base)
        self._base_at_tick = min(self._base_at_tick, self._base)
        self._lowest_base = min(self._lowest_base, self._base)
        if self._base - self._lowest_base > self.cap.amount * constants.UNEXPLAINED_RISE:
            self._lowest_base = self._base
            self._doubt_the_free_lanes(now)

    def _doubt_the_free_lanes(self, now: float) -> None:
        for lane in [*self._lanes.by_name.values()]:
            lane.free_below = 0
            lane.clean_runs.clear()
        if self._in_use > self.cap.amount * constants.NEARLY_FULL:
            self._trim(now)

    def _trim(self, now: float) -> None:
        """It can take some milliseconds, so it is not done for each request."""
        if now - self._trimmed_at > constants.TICK:
            self._trimmed_at = now
            machine.return_freed_memory()

    # Room

    def _promised(self) -> int:
        return sum(demand.need * demand.used for demand in [*self._active])

    def _update_base(self, promised: int) -> None:
        """The base stays as it was, as far as the promises can explain the rest."""
        self._base = min(max(self._base, self._in_use - promised), self._in_use)

    def _yet_to_take(self) -> float:
        """What the running requests have been promised, and don't have yet."""
        promised = self._promised()
        self._update_base(promised)
        rising = sum(demand.rise * demand.in_step for demand in [*self._active] if not demand.need)
        return self._base + promised + rising - self._in_use

    def _room(self, factor: float = 1) -> float:
        """Every worker sees the same free memory, so each may promise only its part of it."""
        return (self.cap.amount * factor - self._in_use) / self.gauge.workers - self._yet_to_take()

    def _has_room(self, demand: Demand) -> bool:
        room = self._room()
        doubt = demand.most - demand.amount
        if doubt > 0 and demand.in_step and demand.most + doubt * demand.in_step > room:
            return False
        if not demand.amount:
            return demand.in_step < demand.step_size
        if demand.amount <= room:
            return True
        # It doesn't fit. But what we know of it may be wrong, and only a run can show that.
        now = self._capacity.clock()
        nearly_fits = demand.amount <= self._room(constants.OVERSHOOT) * self.gauge.workers
        if demand.need:
            is_due = now - demand.ran_at > constants.TRY_AGAIN_AFTER
            return not demand.used and (nearly_fits or is_due)
        if any(other.in_step and other.amount for other in [*self._active]):
            return False
        is_due = now - demand.risen_alone_at > constants.TRY_AGAIN_AFTER
        if demand.used:
            return nearly_fits and is_due
        # What stayed after its requests ended is not charged, until it has passed the ceiling.
        return is_due or self._in_use <= self.cap.amount

    # Steps

    def _tick(self) -> bool:
        now = self._capacity.clock()
        self.read(now)
        is_rising = self._base - self._base_at_tick >= NEGLIGIBLE
        self._base_at_tick = self._base
        for demand in [*self._active]:
            self._step(demand, now, is_rising=is_rising)
            if not (demand.visitors or demand.in_step):
                self._active.discard(demand)
        with self._capacity.lock:
            self._capacity.changed(None)
        self._note_shortage(now)
        return bool(self._active)

    def _step(self, demand: Demand, now: float, *, is_rising: bool) -> None:
        queue = self._capacity.queues.get(demand)
        age = now - demand.step_began
        if not demand.in_step:
            self._begin_step(demand)
        elif not demand.used or (is_rising and age > constants.LONGEST_STEP):
            self._end_step(demand, now, is_measured=False)
        elif not is_rising and age >= MEMORY_TICK / 2:
            self._end_step(demand, now)
        if queue is not None and not demand.amount and now - queue.began > constants.HURRY_AFTER:
            demand.step_size = 2 * max(demand.step_size, demand.in_step)

    def _begin_step(self, demand: Demand) -> None:
        demand.in_step = 0
        demand.step_base = self._base
        demand.steps_before = self._steps

    def _end_step(
        self, demand: Demand, now: float, *, is_measured: bool = True, returned: float = 0
    ) -> None:
        """What a request has just ``returned`` was a rise too, though it has gone."""
        size = demand.in_step
        rise = max((self._base - demand.step_base) / size, returned)
        others = [other for other in [*self._active] if other.in_step and other is not demand]
        was_alone = self._steps == demand.steps_before and not any(o.amount for o in others)
        # What has ended or been freed meanwhile may hide what the new requests took.
        was_alone = was_alone and max(demand.ran_at, self._freed_at) <= demand.step_began
        self._steps += bool(demand.amount)
        is_measured = is_measured and (rise >= NEGLIGIBLE or not demand.may_be_hidden)
        self._begin_step(demand)  # The room no longer counts what this step was promised.
        if is_measured and was_alone and demand.rise > self._room():
            demand.note_trial(rise, now)
        if is_measured:
            demand.note_rise(rise)
        if rise >= NEGLIGIBLE:  # One more like it would confirm it, so we needn't risk many.
            demand.step_size = max(min(size, int(self._room() / rise)), 1)
        elif demand in self._capacity.queues:
            demand.step_size = max(demand.step_size, 2 * size)

    def _note_shortage(self, now: float) -> None:
        waited_for = [demand for demand in [*self._active] if demand in self._capacity.queues]
        amounts = [d.amount for d in waited_for if d.amount > max(self._room(), 0)]
        if amounts:
            self._trim(now)
            self._tell(max(amounts), now, is_enforced=True)

    def would_hold(self, demand: Demand) -> bool:
        """For a dry run, whose request is about to go in whatever its need."""
        is_short = demand.amount > 0 and not self._has_room(demand)
        if is_short:
            self._tell(demand.amount, self._capacity.clock(), is_enforced=False)
        return is_short

    def _tell(self, amount: int, now: float, *, is_enforced: bool) -> None:
        if now - self._short_at > constants.CALM:
            detail = (
                f"{self._in_use / MIB:,.0f} MiB is in use, of a max_memory of"
                f" {self.cap.amount / MIB:,.0f}, and a request needs {amount / MIB:,.1f}"
            )
            self._report(detail, is_enforced=is_enforced)
        self._short_at = now


def _class_of(size: int) -> int:
    return ((size // _SMALLEST_CLASS).bit_length() + 1) // 2
