"""Finding a queue inside the app, and keeping it short.

Each lane is in one of three states:

    WATCHING    It has no limit. Its requests are timed, and the late ones' clients are watched.
    MEASURING   It has a limit on trial, which refuses nobody.
    LIMITING    Its limit has made answers quicker. Each answer now adjusts the limit.

    WATCHING   -> MEASURING   clients are being failed (see evidence.py)
    MEASURING  -> LIMITING    fewer at once is clearly quicker, so there was a queue
    MEASURING  -> WATCHING    it is no quicker, so the work is just slow
    LIMITING   -> MEASURING   clients are being failed in spite of the limit
    LIMITING   -> WATCHING    nobody waits

Lanes that are slow at the same time may share a pool, and a limit on one of those shows nothing
while the others keep the queue full. So they all begin to measure together.

The seats come from Little's law: the number inside is the rate of answers times the time of one.
The rate is that which the lane had behind its queue, since that is all that it can do.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from limits_middleware.control.constants import (
    CALM,
    CLEAR_CHANGE,
    DRAINED,
    GAIN,
    HEADROOM,
    NEW_USUAL_AFTER,
    RETRIAL_FACTOR,
    SAMPLE,
    TOLERATED_LOSS,
    TOLERATED_LOSS_ON_TRIAL,
    TREND,
    TRIAL_ROUNDS,
)
from limits_middleware.control.evidence import evidence_in, rate_since_slowing
from limits_middleware.control.lane import LIMITING, MEASURING, WATCHING, Lane


@dataclass(slots=True)
class _Limit:
    """What is known of a lane that is not WATCHING."""

    began: float
    full_rate: float
    """The answers in a second that the lane gave with no limit."""
    target: float
    """The time that an answer should take."""
    slow_time: float
    """The time that an answer took with no limit."""
    needed_at: float
    answered_at: float
    answers: int
    """The lane's count at the last tick."""
    least_seats: float = 1
    shortfall: float = 0
    """How many fewer have been answered than the full rate allows, while requests waited."""
    drained_at: float = -math.inf
    """When the last of the old queue's requests was answered, so far."""
    timed_from: float = math.inf
    """The old queue had gone by then, so later requests show the time that the work takes."""
    timed: int = 0
    timed_mean: float = 0


class Overload:
    """It has no I/O, and is told the time.

    ``report`` gets the lanes that are to be limited with the evidence, or one whose limit has
    ended with none.
    """

    def __init__(self, report: Callable[[list[Lane], str], None]) -> None:
        self._report = report
        self._limits: dict[Lane, _Limit] = {}
        self._earlier_means: dict[Lane, float] = {}
        self._review_at = -math.inf

    def late_after(self, lane: Lane) -> float:
        limit = self._limits.get(lane)
        return lane.late_after if limit is None else max(lane.late_after, limit.target)

    def tick(self, waiting: Mapping[Lane, int], now: float, passed: float) -> None:
        """``waiting`` has every lane that is in use, with the number who wait for its seats."""
        for lane, limit in [*self._limits.items()]:
            self._check(lane, limit, now, passed, waiting.get(lane, 0))
        self._look_for_evidence([lane for lane in waiting if _is_slow(lane, now)], now)
        if now >= self._review_at:
            self._review_at = now + NEW_USUAL_AFTER
            self._review_usual_times(waiting)

    def answered(self, lane: Lane, seconds: float, now: float) -> None:
        """Call it for each request of a lane that is not WATCHING."""
        limit = self._limits[lane]
        limit.answered_at = now
        began = now - seconds
        if began < limit.began:
            limit.drained_at = now
            limit.slow_time = max(limit.slow_time, lane.mean)
        if began < limit.began or not lane.is_enforced:
            return
        if lane.state is MEASURING:
            self._time(lane, limit, seconds, now)
            return
        error = max(1 - seconds / limit.target, -1)
        if error < 0 or lane.used + 1 > lane.size:  # Seats that aren't used prove nothing.
            lane.size = max(lane.size + GAIN * error, limit.least_seats)

    # WATCHING

    def _look_for_evidence(self, slow: list[Lane], now: float) -> None:
        untried = [lane for lane in slow if lane.state is not MEASURING]
        # A lane is also judged alone, since one that is slow but healthy could hide it.
        suspects = [lane for lane in untried if now >= lane.left_alone_until]
        groups = [suspects, *([lane] for lane in suspects)]
        evidence = next(filter(None, (evidence_in(group, now) for group in groups)), "")
        watched = [lane for lane in untried if lane.state is WATCHING]
        if not evidence and len(untried) < len(slow):
            evidence = "it slowed down together with a route that is failing its clients"
            untried = watched = [lane for lane in watched if lane in suspects]
        if evidence and watched:
            self._report(watched, evidence)
        for lane in untried if evidence else ():
            self._measure(lane, now)

    def _review_usual_times(self, lanes: Mapping[Lane, int]) -> None:
        for lane in lanes:
            earlier = self._earlier_means.get(lane, 0)
            if lane.state is WATCHING and lane.mean < earlier * (1 + TOLERATED_LOSS):
                lane.usual = max(lane.usual, lane.mean)
        self._earlier_means = {lane: lane.mean for lane in lanes}

    # MEASURING

    def _measure(self, lane: Lane, now: float) -> None:
        earlier = self._limits.get(lane)
        target = lane.late_after
        if earlier is not None:
            target = min(target, earlier.target * RETRIAL_FACTOR)
        full_rate = rate_since_slowing(lane, now)
        self._limits[lane] = _Limit(now, full_rate, target, lane.mean, now, now, lane.answers)
        lane.state = MEASURING
        if lane.is_enforced:
            lane.size = max(math.ceil(full_rate * target), 1)

    def _time(self, lane: Lane, limit: _Limit, seconds: float, now: float) -> None:
        # Some old requests may never end. But a prompt answer alone doesn't show that the rest
        # have gone, since a pool may let a newcomer jump its queue.
        is_prompt = seconds < limit.target and now - max(limit.drained_at, limit.began) > TREND
        if now - seconds >= limit.timed_from:
            limit.timed += 1
            limit.timed_mean += (seconds - limit.timed_mean) / limit.timed
        elif limit.timed_from == math.inf and (is_prompt or not _is_crowded(lane)):
            limit.timed_from = now
            limit.full_rate = max(limit.full_rate, rate_since_slowing(lane, now))

    def _conclude(self, lane: Lane, limit: _Limit, now: float) -> None:
        # Those that are still inside count too, as if they were halfway through.
        began = (*lane.on_time.values(), *lane.late.values())
        ages = [now - moment for moment in began if moment >= limit.timed_from]
        total = limit.timed * limit.timed_mean + sum(ages)
        mean = total / (limit.timed + len(ages) / 2) if limit.timed else math.inf
        if mean * CLEAR_CHANGE < limit.slow_time:
            lane.state = LIMITING
            is_slower_work = mean > limit.target * HEADROOM
            limit.target = mean * HEADROOM if is_slower_work else max(limit.target, mean)
            limit.least_seats = max(math.ceil(limit.full_rate * limit.target), 1)
            limit.shortfall = 0
            lane.size = limit.least_seats
            lane.slowdown = None
        else:
            lane.left_alone_until = now + NEW_USUAL_AFTER
            self._lift(lane)

    # MEASURING and LIMITING

    def _check(self, lane: Lane, limit: _Limit, now: float, passed: float, waiting: int) -> None:
        if waiting or (lane.slowdown and not lane.is_enforced):
            limit.needed_at = now
        if now - limit.needed_at > CALM:
            self._lift(lane)
            return
        # While the old queue drains the app has all the work that it can do, whatever the limit.
        is_draining = lane.state is MEASURING and limit.timed_from == math.inf and _is_crowded(lane)
        is_binding = waiting > 0 and lane.used >= 1 and not is_draining
        _count_shortfall(lane, limit, passed, is_binding=is_binding)
        is_short = limit.shortfall > max(SAMPLE, limit.full_rate * TREND)
        if lane.state is LIMITING and is_short:
            # Some apps do more with more inside, and one that calls itself may need another seat.
            limit.least_seats = max(math.ceil(lane.used * HEADROOM), limit.least_seats)
            limit.shortfall = 0
            lane.size = max(lane.size, limit.least_seats)
        elif lane.state is MEASURING and lane.is_enforced:
            trial = max(TREND, TRIAL_ROUNDS * limit.timed_mean)
            has_timed = limit.timed and now - limit.timed_from > trial
            is_silent = now - limit.answered_at > lane.max_wait + TREND
            if has_timed or is_silent or (is_short and not _is_timing(limit, now)):
                self._conclude(lane, limit, now)

    def _lift(self, lane: Lane) -> None:
        del self._limits[lane]
        lane.state = WATCHING
        lane.size = math.inf
        lane.slowdown = None
        self._report([lane], "")


def _is_slow(lane: Lane, now: float) -> bool:
    """A lane whose requests usually outlast ``max_wait`` has clients who don't mind waiting."""
    if lane.slowdown is None or not (lane.is_automatic and lane.is_established and lane.answers):
        return False
    return now - lane.slowdown.began >= TREND / 2 and lane.usual < max(lane.max_wait, TREND)


def _is_crowded(lane: Lane) -> bool:
    return lane.inside > DRAINED * lane.size


def _count_shortfall(lane: Lane, limit: _Limit, passed: float, *, is_binding: bool) -> None:
    """Count how many fewer requests the limit gets answered than no limit did."""
    answered = lane.answers - limit.answers
    limit.answers = lane.answers
    loss = TOLERATED_LOSS if lane.state is LIMITING else TOLERATED_LOSS_ON_TRIAL
    expected = limit.full_rate * (1 - loss) * passed if is_binding else 0
    limit.shortfall = max(limit.shortfall + expected - answered, 0)


def _is_timing(limit: _Limit, now: float) -> bool:
    """Whether the first timed request could still come back clearly quicker than before."""
    return not limit.timed and 0 <= (now - limit.timed_from) * CLEAR_CHANGE < limit.slow_time
