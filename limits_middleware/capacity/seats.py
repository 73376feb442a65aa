"""Seats: how many of one route's requests may be in the app at once."""

import math

from limits_middleware.capacity.pacer import Pacer
from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.queue import FairQueue
from limits_middleware.rules.table import Cap

_OVERLOAD_LASTS = 2  # seconds after a request has waited in vain
_MOST_SPACING = 0.01  # seconds


class Seats(Pool):
    """A route's seats under one limit. Those taken under the route's other limits count too."""

    within: Pool

    def __init__(self, size: int, taken: Pool, pacer: Pacer) -> None:
        super().__init__(size, within=taken)
        self.cap, self._pacer = Cap("max_concurrent", size), pacer
        self.refused_at = self._last_start = -math.inf

    def free(self) -> float:
        return 0 if self._pacer.is_closed else self.size - self.within.used

    @property
    def is_full(self) -> bool:
        return self.within.used >= self.size

    def is_hopeless(self, queue: FairQueue, client: ClientKey, max_wait: float, now: float) -> bool:
        """Whether the client's own backlog would outlast a new wait. Refusing now costs less."""
        is_overloaded = now - self.refused_at < _OVERLOAD_LASTS
        return is_overloaded and queue.waiting(client) * queue.pace > max_wait

    def delay(self, queue: FairQueue, now: float) -> float:
        """How long a request that has got its seat should wait before it starts.

        Requests that start together end together, and in between no seat may be freed for longer
        than a newcomer can wait. So under overload we spread their starts.
        """
        if now - self.refused_at >= _OVERLOAD_LASTS:
            return 0
        self._last_start = max(now, self._last_start + min(queue.pace / 2, _MOST_SPACING))
        return self._last_start - now


class RouteSeats:
    """Plans and reloads may give one route several limits, and each has a queue of its own."""

    def __init__(self, pacer: Pacer) -> None:
        self.taken = Pool()
        self.claimed = Pool()
        """Requests that have a seat or wait for one, where each client may have only so many."""
        self._pacer = pacer
        self.by_limit: dict[int, Seats] = {}

    def up_to(self, limit: int) -> Seats:
        if (seats := self.by_limit.get(limit)) is None:
            seats = self.by_limit.setdefault(limit, Seats(limit, self.taken, self._pacer))
        return seats
