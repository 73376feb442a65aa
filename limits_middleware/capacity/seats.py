"""Seats: how many requests of one kind may be in the app at once."""

import math

from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.queue import FairQueue
from limits_middleware.rules.table import Cap

_OVERLOAD_LASTS = 2  # seconds after a request has waited in vain
_MOST_SPACING = 0.01  # seconds between two starts


class Seats(Pool):
    """A pool of which each request takes one. ``cap`` is what a refusal names."""

    def __init__(self, cap: Cap) -> None:
        super().__init__(overtaking=0)  # If the first in line can't go in, nobody can.
        self.cap = cap

    def may_refuse(self) -> bool:
        """Whether a request that has waited ``max_wait`` is refused, or goes on waiting."""
        return True


class FixedSeats(Seats):
    """A route's seats under one limit. Those taken under the route's other limits count too."""

    def __init__(self, size: int, taken: Pool) -> None:
        super().__init__(Cap("max_concurrent", size))
        self.size = size
        self.within = self._taken = taken
        self.refused_at = self._last_start = -math.inf

    def fits(self, client: ClientKey, amount: int, own: int = 0) -> bool:
        return self._taken.used < self.size

    def is_hopeless(self, queue: FairQueue, client: ClientKey, max_wait: float, now: float) -> bool:
        """Whether the client's own backlog would outlast a new wait. Refusing now costs less."""
        return self._is_overloaded(now) and queue.waiting(client) * queue.pace > max_wait

    def delay(self, queue: FairQueue, now: float) -> float:
        """How long a request that has got its seat should wait before it starts.

        Requests that start together end together, and in between no seat may be freed for longer
        than a newcomer can wait. So under overload we spread their starts.
        """
        spacing = min(queue.pace / 2, _MOST_SPACING) if self._is_overloaded(now) else 0
        self._last_start = max(now, self._last_start + spacing) if spacing else now
        return self._last_start - now

    def _is_overloaded(self, now: float) -> bool:
        return now - self.refused_at < _OVERLOAD_LASTS


class RouteSeats:
    """Plans and reloads may give one route several limits, and each has a queue of its own."""

    def __init__(self) -> None:
        self.taken = Pool()
        self.claimed = Pool()
        """Requests that have a seat or wait for one, where each client may have only so many."""
        self.by_limit: dict[int, FixedSeats] = {}

    def up_to(self, limit: int) -> FixedSeats:
        return self.by_limit.get(limit) or self.by_limit.setdefault(
            limit, FixedSeats(limit, self.taken)
        )
