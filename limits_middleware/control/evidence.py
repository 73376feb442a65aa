"""Whether a queue inside the app is failing clients. Slow answers alone are no evidence."""

from collections.abc import Sequence
from statistics import median

from limits_middleware.control.constants import CLEAR_CHANGE, LATE_STREAK, SAMPLE, TREND
from limits_middleware.control.lane import WATCHING, Lane, Outcome


def evidence_in(lanes: Sequence[Lane], now: float) -> str:
    """What shows that these lanes, taken together, are failing clients. It may be empty."""
    slowdowns = [lane.slowdown for lane in lanes if lane.slowdown is not None]
    latest = sorted(one for slowdown in slowdowns for one in slowdown.outcomes)[-SAMPLE:]
    if sum(slowdown.late for slowdown in slowdowns) < LATE_STREAK or len(latest) < SAMPLE:
        return ""
    lost = sum(outcome.is_lost for outcome in latest)
    if lost > SAMPLE / 2:
        return f"{lost} of the last {SAMPLE} late requests lost their clients"
    wait = _growing_wait(lanes, latest, now)
    if wait > max(lane.max_wait for lane in lanes):
        return f"a growing queue would make a new request wait {wait:,.0f} s"
    return ""


def rate_since_slowing(lane: Lane, now: float) -> float:
    """While a lane has a queue, this is all that it can do."""
    if lane.slowdown is None:
        return lane.rate
    return (lane.answers - lane.slowdown.answers_before) / max(now - lane.slowdown.began, TREND)


def _growing_wait(lanes: Sequence[Lane], latest: Sequence[Outcome], now: float) -> float:
    """What a new request would wait in a queue that keeps growing, or 0 if there is none."""
    busiest = max(lanes, key=lambda lane: lane.inside)
    if not (busiest.is_growing and busiest.late and busiest.state is WATCHING):
        return 0
    # In a queue, nobody who is still inside has been passed by a prompt answer.
    if busiest.slowdown is None or busiest.slowdown.late < len(busiest.late):
        return 0
    # Work that has only become slower is answered at a rising rate. A queue's rate is flat.
    rate = sum(rate_since_slowing(lane, now) for lane in lanes)
    recent_rate = sum(lane.rate for lane in lanes)
    if not rate or recent_rate > CLEAR_CHANGE * rate:
        return 0
    # A queue answers those who have waited longest. Long polls end at any age.
    age = now - median(busiest.late.values())
    if min(outcome.seconds for outcome in latest) < min(age / CLEAR_CHANGE, busiest.max_wait / 2):
        return 0
    return sum(lane.inside for lane in lanes) / max(rate, recent_rate)
