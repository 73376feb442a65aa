"""The order in which waiting requests get their turn.

The waiting client that has used least goes first. Use is what it has, times how long it has had
it, counted while it waits; a newcomer starts level with the least of those waiting. Within one
client, each lane is first come, first served. A client that is first in line and doesn't fit
holds back those behind it, except where the ledger lets them pass.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from enum import IntEnum
from heapq import heapify, heappop, heappush
from itertools import count

from limits_middleware.capacity.ledger import ClientKey

_LOOK_AHEAD = 16  # clients; so that the work of one step doesn't grow with the queue
_PACE_WEIGHT = 1 / 16  # of the latest interval, in the running average
_MAX_RETRY_AFTER = 30  # seconds; some clients sleep for however long they are told


class Lane(IntEnum):
    """A client's lanes are tried in this order, and none waits behind another."""

    FINISHING = 0
    QUICK = 1
    SLOW = 2


class Waiter:
    """``attempt`` takes what it waits for, or returns False. It is told if it overtakes."""

    __slots__ = ("attempt", "client", "granted", "lane", "wake")

    def __init__(
        self,
        client: ClientKey,
        lane: Lane,
        attempt: Callable[[bool], bool],
        wake: Callable[[], object],
    ) -> None:
        self.client, self.lane, self.attempt, self.wake = client, lane, attempt, wake
        self.granted = False


class _Place:
    """A waiting client's place in line."""

    __slots__ = ("has", "lanes", "since", "used")

    def __init__(self, used: float, has: int, now: float) -> None:
        self.used, self.has, self.since = used, has, now
        self.lanes: tuple[OrderedDict[Waiter, None], ...] = (
            OrderedDict(),
            OrderedDict(),
            OrderedDict(),
        )

    def settle(self, now: float) -> float:
        self.used, self.since = self.used + self.has * (now - self.since), now
        return self.used


class WaitQueue:
    """``amount_of`` says how much a client has, of whatever is waited for here."""

    def __init__(self, amount_of: Callable[[ClientKey], int], clock: Callable[[], float]) -> None:
        self.size = 0
        self._amount_of, self._clock, self._arrivals = amount_of, clock, count()
        self._places: dict[ClientKey, _Place] = {}
        # Use only grows, so an entry may be out of date, but never stands later than it should.
        self._heap: list[tuple[float, int, int, _Place]] = []
        self._last_moved = self.pace = 0.0
        """The seconds from one turn to the next, of late."""

    def waiting_in(self, client: ClientKey, lane: Lane) -> int:
        return len(self._places[client].lanes[lane]) if client in self._places else 0

    def join(self, waiter: Waiter) -> None:
        now, client = self._clock(), waiter.client
        if not self.size:
            self._last_moved = now
        if client not in self._places:
            level = self._heap[0][0] if self._refresh_front(now) else 0.0
            place = self._places[client] = _Place(level, self._amount_of(client), now)
            heappush(self._heap, (level, place.has, next(self._arrivals), place))
        self._places[client].lanes[waiter.lane][waiter] = None
        self.size += 1

    def leave(self, waiter: Waiter) -> None:
        lanes = self._places[waiter.client].lanes
        del lanes[waiter.lane][waiter]
        self.size -= 1
        if not any(lanes):
            del self._places[waiter.client]
            if len(self._heap) > 2 * len(self._places):  # most entries are of clients that left
                self._heap = [entry for entry in self._heap if any(entry[-1].lanes)]
                heapify(self._heap)

    def note(self, client: ClientKey) -> None:
        """Call it when what a client has changes."""
        if (place := self._places.get(client)) is not None:
            place.settle(self._clock())
            place.has = self._amount_of(client)

    def advance(self) -> None:
        """Let in every waiter whose turn it is."""
        while self.size and (waiter := self._next_that_fits(now := self._clock())) is not None:
            self.leave(waiter)
            self.pace += _PACE_WEIGHT * (now - self._last_moved - self.pace)
            self._last_moved, waiter.granted = now, True
            waiter.wake()

    def retry_after(self) -> int:
        """The seconds in which those who wait now should be through, at the pace of late."""
        pace = max(self.pace, self._clock() - self._last_moved)
        return min(max(math.ceil(self.size * pace), 1), _MAX_RETRY_AFTER)

    def _next_that_fits(self, now: float) -> Waiter | None:
        ahead: list[tuple[float, int, int, _Place]] = []
        try:
            while len(ahead) < _LOOK_AHEAD and self._refresh_front(now):
                for lane in self._heap[0][-1].lanes:
                    if lane and (waiter := next(iter(lane))).attempt(bool(ahead)):
                        return waiter
                ahead.append(heappop(self._heap))
            return None
        finally:
            for entry in ahead:
                heappush(self._heap, entry)

    def _refresh_front(self, now: float) -> bool:
        """Put the client that is first in line on top of the heap. False if there is none."""
        heap = self._heap
        while heap:
            used, has, arrival, place = heap[0]
            if any(place.lanes) and (place.settle(now), place.has) == (used, has):
                return True
            heappop(heap)
            if any(place.lanes):
                heappush(heap, (place.used, place.has, arrival, place))
        return False
