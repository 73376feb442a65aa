"""The order in which the requests that wait for one pool get their turn.

The client that has used least goes first. Use is what a client holds, times how long it has held
it, counted while it waits and divided by its weight; a newcomer starts level with the least of
those waiting. If the first in line doesn't fit, it holds back all but those that the pool allows to
overtake. Of those, only the one that needs least is tried, since no other can fit if it doesn't. So
the work of one step doesn't grow with the queue.

Under overload a queue may take the newest first, since not all can be served and an old request
would get a late answer. A client that has used under a quarter of what the busiest has, since it
came, then goes before all others. Of the rest, those whose requests are all stale go last.
"""

import math
import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import count

from limits_middleware.capacity.pool import ClientKey, Pool

_PACE_MEMORY = 256  # turns
_MAX_RETRY_AFTER = 30  # seconds; some clients sleep for however long they are told
_LIGHT_USE = 1 / 4  # of the busiest client's

_jitter = random.SystemRandom()  # The app may have seeded the shared generator.


@dataclass(eq=False, slots=True)
class Waiter:
    client: ClientKey
    amount: int
    own: int
    """What its request already holds of the pool."""
    grant: Callable[[], object]
    """Takes the amount from the pool, and wakes the request."""
    weight: float = 1


@dataclass(eq=False, slots=True)
class _Line:
    """One client's waiters, oldest first, each with the time at which it came."""

    number: float
    used: float
    counted_at: float
    held: int = 0
    weight: float = 1
    waiters: OrderedDict[Waiter, float] = field(default_factory=OrderedDict)
    began_with: float = 0
    """Its ``used`` when it came."""

    def count_use(self, now: float) -> None:
        self.used += self.held * (now - self.counted_at) / self.weight
        self.counted_at = now


class _Ranking:
    """A heap of lines, in which a line can be moved or removed."""

    def __init__(self) -> None:
        self._heap: list[tuple[tuple[float, ...], int, _Line]] = []
        self._entries: dict[_Line, tuple[tuple[float, ...], int, _Line]] = {}
        self._serial = count()

    def put(self, line: _Line, key: tuple[float, ...]) -> None:
        entry = self._entries[line] = key, next(self._serial), line
        heappush(self._heap, entry)
        if len(self._heap) > 2 * len(self._entries):  # Most entries are out of date.
            self._heap = [*self._entries.values()]
            heapify(self._heap)

    def remove(self, line: _Line) -> None:
        self._entries.pop(line, None)

    def lowest(self) -> tuple[tuple[float, ...], _Line] | None:
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heappop(heap)
        return (heap[0][0], heap[0][2]) if heap else None


class FairQueue:
    """It exists only while somebody waits."""

    def __init__(self, pool: Pool, now: float) -> None:
        self.pool = pool
        self.began = now
        self.size = 0
        self.lines: dict[ClientKey, _Line] = {}
        self._by_use = _Ranking()
        self._by_need = _Ranking()
        self._joined = self._granted = 0
        self._moved_at = now
        self.is_newest_first = False
        self._fresh_for = self._most_used = 0.0
        self.pace = 0.0
        """The average seconds from one turn to the next."""

    def serve_newest_first(self, now: float, fresh_for: float) -> None:
        """It lasts until the queue is empty. A request is stale after ``fresh_for`` seconds."""
        if self.is_newest_first:
            return
        self.is_newest_first = True
        self._fresh_for = fresh_for
        self._most_used = 0
        for client, line in self.lines.items():
            line.used = line.began_with = 0
            line.counted_at = now
            self.update(client, now)

    def waiting(self, client: ClientKey) -> int:
        return len(self.lines[client].waiters) if client in self.lines else 0

    def join(self, waiter: Waiter, now: float, *, first: bool = False) -> None:
        """With ``first``, it goes before its own client's other waiters."""
        self.size += 1
        self._joined += 1
        line = self.lines.get(waiter.client)
        if line is None:
            level = self._most_used
            if self.lines and not self.is_newest_first:
                level = self._first_in_line(now).used
            # Among clients that are level, twice the weight waits half as long.
            number = self._joined - len(self.lines) * (1 - 1 / waiter.weight)
            line = self.lines[waiter.client] = _Line(number, level, now, began_with=level)
        line.waiters[waiter] = now
        line.waiters.move_to_end(waiter, last=not first)
        self.update(waiter.client, now)

    def leave(self, waiter: Waiter, now: float) -> None:
        line = self.lines[waiter.client]
        del line.waiters[waiter]
        self.size -= 1
        if not line.waiters:
            del self.lines[waiter.client]
            self._by_use.remove(line)
            self._by_need.remove(line)
        self.update(waiter.client, now)

    def update(self, client: ClientKey, now: float) -> None:
        """Call it when what a client holds may have changed."""
        line = self.lines.get(client)
        if line is None:
            return
        line.count_use(now)
        line.held = self.pool.by_client.get(client, 0)
        head = self._head(line)
        line.weight = head.weight
        self._by_use.put(line, self._rank(line, now))
        if line.held + head.amount <= self.pool.overtaking:
            self._by_need.put(line, (self.pool.needed(client, head.amount, head.own),))
        else:
            self._by_need.remove(line)

    def admit_next(self, now: float) -> bool:
        """Grant the waiter whose turn it is. False means that nobody can go."""
        if not self.size:
            return False
        overtaker = self._by_need.lowest()
        for line in (self._first_in_line(now), *(overtaker[1:] if overtaker else ())):
            head = self._head(line)
            if self.pool.fits(head.client, head.amount, head.own):
                self._granted += 1
                self.pace += (now - self._moved_at - self.pace) / min(self._granted, _PACE_MEMORY)
                self._moved_at = now
                self._most_used = max(self._most_used, line.used)
                head.grant()
                return True
        return False

    def retry_after(self, now: float) -> int:
        """The seconds in which those who wait now should be through, or up to twice that.

        Without the jitter, clients that were refused together would all come back together.
        """
        pace = max(self.pace, now - self._moved_at)
        seconds = min(max(math.ceil(self.size * pace), 1), _MAX_RETRY_AFTER // 2)
        return _jitter.randint(seconds, 2 * seconds)

    def _head(self, line: _Line) -> Waiter:
        return next(reversed(line.waiters) if self.is_newest_first else iter(line.waiters))

    def _rank(self, line: _Line, now: float) -> tuple[float, ...]:
        line.count_use(now)
        if not self.is_newest_first:
            return line.used, line.held, line.number
        came = line.waiters[self._head(line)]
        if line.used - line.began_with <= _LIGHT_USE * (self._most_used - line.began_with):
            return 0, line.held, -came
        return 1 + (now - came > self._fresh_for), line.used, -came

    def _first_in_line(self, now: float) -> _Line:
        # Use and age only grow, so an entry that is out of date never stands later than it should.
        while (lowest := self._by_use.lowest()) is not None:
            key, line = lowest
            if self._rank(line, now) == key:
                return line
            self._by_use.put(line, self._rank(line, now))
        raise LookupError("nobody waits")
