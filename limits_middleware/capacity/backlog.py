"""Telling an overload from a burst: whether more join a queue than it serves."""

import math

_SHORTEST_LULL, _LONGEST_LULL = 0.3, 2  # seconds


class Backlog:
    """It is told how many have joined a queue and not been served, whether or not they still wait.

    That number is growing while it keeps passing its peak, by more than chance would explain.
    """

    def __init__(self, unserved: int, now: float) -> None:
        self.grew_at, self.is_growing = -math.inf, False
        self._low = self._peak = unserved
        self._began_at = self._peaked_at = now

    def note(self, unserved: int, waiting: int, pace: float, now: float) -> None:
        """``pace`` is the seconds from one turn to the next."""
        self._low = min(self._low, unserved)
        if unserved > self._peak:
            self._peak, self._peaked_at = unserved, now
            if unserved - self._low > 5 + 3 * math.sqrt(waiting):
                self.grew_at, self.is_growing = now, True
        # The longer it has grown, the longer a lull must be to show that it has stopped.
        lull = min(max(self._peaked_at - self._began_at, _SHORTEST_LULL), _LONGEST_LULL)
        if now - self._peaked_at > max(lull, 5 * pace):
            self.is_growing = False
            self._low = self._peak = unserved
            self._began_at = self._peaked_at = now
