"""Taking turns on the event loop.

Yielding is not enough: sixty requests that each work for 2 ms between yields keep the loop for
120 ms in every round. So long work waits in one line, and one turn is taken in each round.
"""

from time import perf_counter

import anyio
from anyio.lowlevel import RunVar

_FIRST_TURN = 0.00025  # seconds; most requests need no more, and never join the line
_TURN = 0.002

_line: RunVar[anyio.Lock] = RunVar("limits_middleware.turns")


class Turns:
    """One request's time on the loop. Call ``start`` before some work, and ``is_over`` after it."""

    __slots__ = ("_left", "_since")

    def __init__(self) -> None:
        self._left = _FIRST_TURN
        self._since = perf_counter()

    def start(self) -> None:
        self._since = perf_counter()

    def is_over(self) -> bool:
        now = perf_counter()
        self._left = self._left - (now - self._since)
        self._since = now
        return self._left < 0

    async def take_next(self) -> None:
        line = _line.get(None)
        if line is None:
            line = anyio.Lock()
            _line.set(line)
        self._left = _FIRST_TURN  # an app that cancels this wait and comes back still gets on
        async with line:  # taking it always yields
            self._left = _TURN
            self._since = perf_counter()
