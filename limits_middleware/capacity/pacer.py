"""Keeping the backlog of a saturated event loop in our queues.

If handlers start as soon as their requests are read, a backlog forms in the kernel and in the
loop, where nothing can time or order it. So we watch whether the loop ever catches up, which it
has when a few of its turns in a row bring no request. If it doesn't, the seats close. They then
open for a small batch each time that the loop has read all there is, until nobody is left waiting.
"""

from collections.abc import Callable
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


@dataclass(slots=True)
class _Watch:
    """The count of one loop's turns, since the watch began or the last batch went in."""

    loop: Loop
    since: float
    arrivals: int = 0
    turns: int = 0
    quiet: int = 0
    batch: int = 1


class Pacer:
    """``admit`` lets in up to so many on each route, and returns whether any went in."""

    def __init__(self, admit: Callable[[int], bool], clock: Callable[[], float]) -> None:
        self._admit, self._clock = admit, clock
        self._watch: _Watch | None = None
        self.arrivals, self.check_at, self.is_closed = 0, 0.0, False

    async def arrive(self, max_wait: float) -> None:
        self.arrivals += 1
        if (now := self._clock()) < self.check_at:
            return
        loop, watch = running_loop(), self._watch
        if watch is None or watch.loop != loop:  # Another loop may have ended in mid-watch.
            self._watch = watch = _Watch(loop, now)
            loop.call_soon(partial(self._count_turn, watch))
        if self.is_closed:
            return
        self.check_at = now + _CHECK_EVERY
        if now - watch.since > max(min(_PATIENCE, max_wait / 2), _BATCH_SECONDS):
            self.is_closed, self.check_at, watch.since = True, 0.0, now
            # If nothing else is coming, the seats are open again after this, and nobody has queued.
            for _ in range(_QUIET_TURNS + _TURNS_TO_START):
                await anyio.lowlevel.checkpoint()

    def _count_turn(self, watch: _Watch) -> None:
        if watch is not self._watch:
            return
        watch.quiet = watch.quiet + 1 if watch.arrivals == self.arrivals else 0
        watch.arrivals, watch.turns, now = self.arrivals, watch.turns + 1, self._clock()
        if self.is_closed and watch.turns == _TURNS_TO_START:
            is_quick = now - watch.since < _BATCH_SECONDS
            watch.batch, watch.since = watch.batch * 2 if is_quick else watch.batch // 2 or 1, now
        is_overdue = watch.turns > _TURNS_TO_START and now - watch.since > _LONGEST_CATCH_UP
        if watch.quiet >= _QUIET_TURNS or (self.is_closed and is_overdue):
            was_closed, self.is_closed = self.is_closed, False
            if not (was_closed and self._admit(watch.batch)):
                self._watch, self.check_at = None, now + _WATCH_EVERY
                return
            self.is_closed, watch.turns, watch.quiet, watch.since = True, 0, 0, now
        watch.loop.call_soon(partial(self._count_turn, watch))
