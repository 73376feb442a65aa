"""Seats: how many of one route's requests may be in the app at once."""

import math

from limits_middleware.capacity.backlog import Backlog
from limits_middleware.capacity.overload import Controller
from limits_middleware.capacity.pacer import Batch, Pacer
from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.queue import FairQueue
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import Cap

_OVERLOAD_LASTS = 2  # seconds after a request has waited in vain
_MOST_SPACING, _SHORTEST_GROWTH, _LEAST_FRESH = 0.01, 0.2, 0.25  # seconds


class Seats(Pool):
    """A route's seats under one limit. Those taken under the route's other limits count too."""

    def __init__(self, size: int, taken: Pool | None, pacer: Pacer) -> None:
        super().__init__(size, within=taken, overtaking=0)  # If one can't go in, none can.
        self.cap, self.batch, self._pacer = Cap("max_concurrent", size), Batch(), pacer
        self.refused_at = self._last_start = -math.inf

    @property
    def empty(self) -> float:
        return self.size - (self.within or self).used

    def fits(self, client: ClientKey, amount: int, own: int = 0) -> bool:
        return self.empty >= amount and not self._pacer.is_closed

    def _is_overloaded(self, now: float) -> bool:
        return now - self.refused_at < _OVERLOAD_LASTS

    def is_hopeless(self, queue: FairQueue, client: ClientKey, max_wait: float, now: float) -> bool:
        """Whether the client's own backlog would outlast a new wait. Refusing now costs less."""
        return self._is_overloaded(now) and queue.waiting(client) * queue.pace > max_wait

    def may_refuse(self, max_wait: float, now: float) -> bool:
        """Whether a request that has waited ``max_wait`` is refused."""
        return True

    def delay(self, queue: FairQueue, now: float) -> float:
        """How long a request that has got its seat should wait before it starts.

        Requests that start together end together, and in between no seat may be freed for longer
        than a newcomer can wait. So under overload we spread their starts.
        """
        spacing = self._spacing(queue, now)
        self._last_start = max(now, self._last_start + spacing) if spacing else now
        return self._last_start - now

    def _spacing(self, queue: FairQueue, now: float) -> float:
        return min(queue.pace / 2, _MOST_SPACING) if self._is_overloaded(now) else 0


class AutoSeats(Seats):
    """Seats whose number is found by a controller. A guess may delay; only evidence may refuse."""

    def __init__(self, pacer: Pacer, now: float) -> None:
        super().__init__(UNLIMITED, None, pacer)
        self.size, self.controller = math.inf, Controller(now)
        self.is_reported = False
        """The log has said that the route is limited."""
        self._queue: FairQueue | None = None
        self._backlog = Backlog(0, now)

    @property
    def is_behind(self) -> bool:
        return self._backlog.is_growing

    @property
    def limit(self) -> int:
        """For the metrics: how many go in at once, or 0 if there is no limit."""
        return int(self.size) if self.size < math.inf else self.batch.size * self.is_reported

    def tick(self, queue: FairQueue | None, now: float) -> None:
        self.controller.tick(now, self.used, queue.size if queue else 0)
        self.size = self.controller.limit
        unserved = self.used + (queue.unserved if queue else 0)
        if queue is not self._queue:
            self._queue, self._backlog = queue, Backlog(unserved, now)
        if queue is not None:
            self._backlog.note(unserved, queue.size, queue.pace, now)
            # Each seat comes free in the time that an answer takes, so every client has a chance.
            fresh_for = max(self.controller.best, _LEAST_FRESH)
            queue.reorder(now, newest_first=self.is_behind and self._is_sure, fresh_for=fresh_for)

    @property
    def _is_sure(self) -> bool:
        return self.controller.is_sure or self._pacer.is_closed

    def _spacing(self, queue: FairQueue, now: float) -> float:
        return min(0.5 / self.controller.rate, _MOST_SPACING) if self.size < math.inf else 0

    def is_hopeless(self, queue: FairQueue, client: ClientKey, max_wait: float, now: float) -> bool:
        return False

    def may_refuse(self, max_wait: float, now: float) -> bool:
        has_just_grown = now - self._backlog.grew_at < max(max_wait / 10, _SHORTEST_GROWTH)
        return has_just_grown and self._is_sure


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
