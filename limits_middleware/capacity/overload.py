"""Finding how many requests a route can have in the app, from how long its answers take.

A queue inside the app, for a thread or a connection or a lock, delays even the quickest answers.
So we compare a route's quick answers with the best that it has given. The difference is the
*excess*. If that keeps growing with the number inside, while the rate of answers doesn't, we try
a limit.

An upstream that is slowing down looks just the same, so the limit is an experiment. If fewer at
once doesn't soon make answers quicker, there was no queue, and the limit goes. Otherwise we are
*sure*, and steer the limit so that a short queue remains, which keeps the app busy. By Little's
law, the number that wait inside is the rate of answers times the excess.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

_WINDOW_SECONDS, _WINDOW_ANSWERS = 0.25, 12  # the least that is judged at once
_QUICK_SHARE = 0.1  # of the answers; the rest may be slow by nature
_TOLERATED, _TARGET = 0.2, 0.1  # seconds of excess; both are more for a slow route
_FEWEST = 2
_STALL, _UNNEEDED, _USUAL_AFTER = 1, 2, 30  # seconds
_LONGEST_STEP = 0.25  # seconds; a process that was paused has not seen a stall


@dataclass(slots=True)
class _Window:
    """The answers since ``opened``. Only requests that began after ``counts_from`` are timed."""

    opened: float
    counts_from: float = -math.inf
    closes: float = math.inf
    answers: int = 0
    times: list[float] = field(default_factory=list)


class _Suspicion(NamedTuple):
    """How things stood when the excess appeared."""

    since: float
    inside: int
    quick: float
    rate: float


@dataclass(slots=True)
class _Cut:
    """A lower limit, which has helped if answers take less than ``hoped`` within ``time_left``."""

    hoped: float
    time_left: float


class Controller:
    """One route's limit. It has no I/O, and is told the time."""

    def __init__(self, now: float) -> None:
        self.limit = math.inf
        self.is_sure = False
        """Fewer at once has made answers quicker, so there really is a queue inside."""
        self.best = self.quick = math.inf
        self.rate = self._mean = self._silence = 0.0
        self._window, self._needed_at, self._ticked_at = _Window(now), now, now
        self._suspicion: _Suspicion | None = None
        self._cut: _Cut | None = None
        self._has_succeeded, self._has_helped, self._raises = False, False, 0

    def answered(self, began: float, now: float, inside: int, *, failed: bool) -> bool:
        """Note the start of a response. Returns whether the limit has changed."""
        seconds, self._silence = now - began, 0
        if not failed and not self._has_succeeded:
            self._has_succeeded, self.best = True, seconds
            self._window.times.clear()
        elif failed and self._has_succeeded and seconds < self.best / 2:
            return False  # It skipped the work, so it says nothing about the queue.
        window = self._window
        window.answers += 1
        if began < window.counts_from:
            return False
        window.times.append(seconds)
        if window.closes == math.inf:
            window.closes = now + max(_WINDOW_SECONDS, 0.75 * min(self.best, seconds))
        if now < window.closes or len(window.times) < _WINDOW_ANSWERS:
            return False
        limit, former_best, cut = self.limit, self.best, self._cut
        has_helped = cut is not None and self._meets(cut, inside)
        self._measure(window, now)
        self._window, self._cut = _Window(now, window.counts_from), None
        if limit == math.inf:
            self._look_for_a_queue(now, inside)
        elif cut is not None and not has_helped:
            self._give_up(now, inside)
        elif not (has_helped and self._confirm(former_best, now, inside)):
            self._steer(now, inside, was_needed=self._needed_at >= window.opened)
        return self.limit != limit

    def tick(self, now: float, inside: int, waiting: int) -> None:
        """Call it several times a second while there is a limit."""
        step, self._ticked_at = min(now - self._ticked_at, _LONGEST_STEP), now
        if self.limit == math.inf:
            return
        if waiting and inside >= self.limit:
            self._needed_at, self._silence = now, self._silence + step
        if (cut := self._cut) is not None:
            cut.time_left -= step
            if inside <= self.limit:  # The old queue has gone.
                cut.time_left = min(cut.time_left, self._time_to_show(cut.hoped))
        if now - self._needed_at > _UNNEEDED:
            self._lift(now)
        elif cut is not None and cut.time_left < 0 and not self._meets(cut, inside):
            self._give_up(now, inside)
        elif self._has_helped and self._silence > max(_STALL, self._mean, 5 / self.rate):
            # Those inside may be waiting for those outside, as when a handler calls its own server.
            self.is_sure, self._silence = False, 0
            self._set(2 * inside, now)

    def _measure(self, window: _Window, now: float) -> None:
        times, self.rate = sorted(window.times), window.answers / (now - window.opened)
        self.quick, self._mean = times[int(len(times) * _QUICK_SHARE)], sum(times) / len(times)
        self.best = min(self.best, self.quick)

    def _look_for_a_queue(self, now: float, inside: int) -> None:
        excess, then = self.quick - self.best, self._suspicion
        if excess < max(_TOLERATED, self.best / 2, self._mean / 3):
            self._suspicion = None
        elif then is None or self.rate > 1.25 * then.rate:  # A queue's rate is its capacity.
            self._suspicion = _Suspicion(now, inside, self.quick, self.rate)
        elif self.quick > 1.2 * then.quick and inside - then.inside > 3 * math.sqrt(inside):
            self._needed_at, self._suspicion = now, None
            self._try_too_few(now, inside)
        elif now - then.since > max(_USUAL_AFTER, 3 * self._mean):
            self.best, self._suspicion = self.quick, None

    def _meets(self, cut: _Cut, inside: int) -> bool:
        """Those still inside count as slow, since the first to return are always the quickest."""
        times = self._window.times
        return sum(time < cut.hoped for time in times) > (len(times) + inside) * _QUICK_SHARE

    def _confirm(self, former_best: float, now: float, inside: int) -> bool:
        """A cut has helped. Returns whether it showed that another may help too."""
        self.is_sure, self._has_helped, self._raises = True, True, 0
        if has_more := self.quick < 0.9 * former_best - _TARGET / 4:
            self._lower(self.limit / 2, self.quick / 4, now, inside)
        return has_more

    def _give_up(self, now: float, inside: int) -> None:
        """A cut hasn't helped, so the work itself has become slower."""
        self.best, self.is_sure = self.quick, False
        if self._has_helped:
            self._set(2 * max(self.limit, inside), now)
        else:
            self._lift(now)

    def _steer(self, now: float, inside: int, *, was_needed: bool) -> None:
        excess, target = self.quick - self.best, max(_TARGET, self.best / 4, self._mean / 6)
        if excess > 2 * target and self.is_sure:
            fewer = max(self.limit - self.rate * (excess - target), self.limit / 4)
            self._lower(fewer, (excess - target) / 3, now, inside)
        elif excess > 2 * target:
            self._try_too_few(now, inside)
        elif was_needed and (excess < target / 4 or not self.is_sure):
            # Each raise in a row is larger, and if several find no queue we are no longer sure.
            self._raises += 1
            self.is_sure &= self._raises <= 3
            enough = self.rate * (self._mean + target)
            more = max(self.limit * 2 ** min(self._raises - 3, 0), enough - self.limit)
            self._set(self.limit + more, now)
            self._window.counts_from += more / self.rate  # The queue takes that long to build.

    def _try_too_few(self, now: float, inside: int) -> None:
        """Fewer than the work seems to need, in case even the best answers so far had queued."""
        excess = self.quick - self.best
        needed = self.rate * max(self._mean - excess, self.best)
        self._lower(min(0.6 * needed, self.limit / 2), excess / 2, now, inside)

    def _lower(self, limit: float, least_gain: float, now: float, inside: int) -> None:
        self._set(limit, now)
        hoped, draining = self.quick - least_gain, max(inside - self.limit, 0) / self.rate
        self._cut = _Cut(hoped, 2 * draining + self._time_to_show(hoped))

    def _time_to_show(self, hoped: float) -> float:
        return hoped + self.limit / self.rate / 2 + _WINDOW_SECONDS

    def _set(self, limit: float, now: float) -> None:
        self.limit = max(math.ceil(limit), _FEWEST)
        self._window, self._cut = _Window(now, now), None

    def _lift(self, now: float) -> None:
        self.limit, self._window, self._cut = math.inf, _Window(now), None
        self.is_sure, self._has_helped, self._raises = False, False, 0
