"""Keeping the backlog of a saturated event loop in our queues.

If handlers start as soon as their requests are read, a backlog forms in the kernel and in the
loop, where nothing can time or order it. So we watch whether the loop ever catches up, which it
has when a few of its turns in a row bring no request. If it doesn't, all seats close. Each time
that the loop has read all there is, one route then gets a short batch. The routes take turns, and
the seats open again once the loop has caught up, and the rest could be served in a moment.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import anyio.lowlevel

from limits_middleware.loops import Loop, running_loop

# uvloop accepts one connection in each turn, and it takes a few more to become a request.
_QUIET_TURNS = 6
_TURNS_TO_START = 4  # By then, the handlers of a batch have had their first go.
_BATCH_SECONDS, _LONGEST_CATCH_UP = 0.02, 0.05
_CHECK_EVERY, _WATCH_EVERY = 0.01, 0.1  # seconds
_PATIENCE = 0.5  # seconds without catching up, or half of max_wait if that is less


@dataclass(eq=False, slots=True)
class Batch:
    """A route's latest batch."""

    size: int = 1
    began: float = -math.inf
    seconds_each: float = _BATCH_SECONDS
    """It falls slowly, so that one cheap request doesn't let a whole backlog in."""
    next_size: int = 1

    def took(self, seconds: float, of_others: float) -> None:
        self.seconds_each = max(seconds / self.size, 0.75 * self.seconds_each)
        own = max(seconds - of_others, _BATCH_SECONDS / 2)
        self.next_size = math.ceil(self.size * _BATCH_SECONDS / own)


@dataclass(slots=True)
class _Watch:
    """The count of one loop's turns, since the watch began or the last batch went in."""

    loop: Loop
    since: float
    arrivals: int = 0
    turns: int = 0
    quiet: int = 0
    batch: Batch | None = None
    usual_turn: float = 0
    """The seconds that a turn took while no handler started: the cost of reading requests."""


class Pacer:
    """``ready`` says how many on each route wait only for us. ``admit`` lets in some, or all."""

    def __init__(
        self,
        ready: Callable[[], Mapping[Batch, int]],
        admit: Callable[[Batch | None], None],
        clock: Callable[[], float],
    ) -> None:
        self._ready, self._admit, self._clock = ready, admit, clock
        self._watch: _Watch | None = None
        self.check_at, self._patience = 0.0, _PATIENCE
        self.arrivals, self.is_closed = 0, False

    async def check(self, max_wait: float) -> None:
        """Call it for a request that comes after ``check_at``. Count every one in ``arrivals``."""
        loop, watch, now = running_loop(), self._watch, self._clock()
        if watch is None or watch.loop != loop:  # Another loop may have ended in mid-watch.
            self._watch = watch = _Watch(loop, now)
            loop.call_soon(partial(self._count_turn, watch))
        if self.is_closed:
            return
        self.check_at = now + _CHECK_EVERY
        self._patience = max(min(_PATIENCE, max_wait / 2), _BATCH_SECONDS)
        if now - watch.since > self._patience:
            self.is_closed, self.check_at, watch.since = True, 0.0, now
            # If nothing else is coming, the seats are open again after this, and nobody has queued.
            for _ in range(_QUIET_TURNS + _TURNS_TO_START):
                await anyio.lowlevel.checkpoint()

    def _count_turn(self, watch: _Watch) -> None:
        if watch is not self._watch:
            return
        watch.quiet = watch.quiet + 1 if watch.arrivals == self.arrivals else 0
        watch.arrivals, watch.turns, now = self.arrivals, watch.turns + 1, self._clock()
        if watch.batch is not None and watch.turns == _TURNS_TO_START:
            watch.batch.took(now - watch.since, _TURNS_TO_START * watch.usual_turn)
            watch.since = now
        is_overdue = watch.turns > _TURNS_TO_START and now - watch.since > _LONGEST_CATCH_UP
        has_caught_up = watch.quiet >= _QUIET_TURNS
        if has_caught_up or (self.is_closed and is_overdue):
            if self.is_closed:
                watch.batch = self._next_batch(now)
                # Our queues may be empty while the kernel's is full of clients that have left.
                self.is_closed = watch.batch is not None or not has_caught_up
            if not self.is_closed:
                self._watch, self.check_at = None, now + _WATCH_EVERY
                return
            watch.usual_turn = (now - watch.since) / max(watch.turns - _TURNS_TO_START, 1)
            watch.turns, watch.quiet, watch.since = 0, 0, now
        watch.loop.call_soon(partial(self._count_turn, watch))

    def _next_batch(self, now: float) -> Batch | None:
        """Open the seats for one route's batch, or for all who wait if they are few."""
        ready, batch = self._ready(), None
        if sum(b.seconds_each * count for b, count in ready.items()) > self._patience / 2:
            batch = min(ready, key=lambda batch: batch.began)
            batch.size, batch.began = min(batch.next_size, ready[batch]), now
        self.is_closed = False
        self._admit(batch)
        return batch
