"""The seats of one route, and the door to them.

Under overload a backlog forms somewhere. If handlers start as soon as their requests are read,
it forms in the kernel and the event loop, where nothing can time or order it. So requests go in
one at a time, and the loop catches up in between: the backlog then forms in our queue.
"""

import math
from collections.abc import Callable

import anyio
import anyio.lowlevel

from limits_middleware.capacity.ledger import ClientKey, Pool
from limits_middleware.capacity.queue import Lane, WaitQueue
from limits_middleware.refusal import LimitExceeded, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import RouteSettings

_RECENTLY, _MOST_SPACING, _OVERLOAD_LASTS = 0.002, 0.01, 2  # seconds
_STAY_WEIGHT = 1 / 16  # of the latest stay, in the running average
# uvloop accepts one connection in each round, and it takes a few more to become a request.
_QUIET_ROUNDS, _MOST_ROUNDS = 6, 200


class Seats:
    """The limits come with each request, since plans and reloads may give a route other ones."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.taken = Pool(0)
        self.claimed = Pool(0)
        """Requests that have a seat or wait for one."""
        self.queue = WaitQueue(lambda client: self.taken.by_client.get(client, 0), clock)
        self.door_is_busy = False
        self.arrivals = 0
        self.clock = clock
        self._caught_up_at = self._overloaded_at = -math.inf
        self._stay = 0.0  # how long a request has its seat, of late

    def note_overload(self) -> None:
        """A request has waited in vain."""
        self._overloaded_at = self.clock()

    def note_stay(self, seconds: float) -> None:
        self._stay += _STAY_WEIGHT * (seconds - self._stay)

    def is_hopeless(self, client: ClientKey, max_wait: float) -> bool:
        """Whether its own backlog would outlast a new request's wait. Refusing now costs less."""
        return (
            self._is_overloaded
            and self.queue.waiting_in(client, Lane.QUICK) * self.queue.pace > max_wait
        )

    @property
    def _is_overloaded(self) -> bool:
        return self.clock() - self._overloaded_at < _OVERLOAD_LASTS

    async def catch_up(self, seats: int) -> None:
        """Let the loop go round until it brings no more requests."""
        if self._is_overloaded:
            # Requests that go in together come out together, and in between no seat is freed for
            # longer than a newcomer may wait. So we spread them over half of a stay.
            spacing = min(self._stay / seats / 2, _MOST_SPACING)
            if (pause := self._caught_up_at + spacing - self.clock()) > 0 and spacing > _RECENTLY:
                await anyio.sleep(pause)
        if self.clock() - self._caught_up_at < _RECENTLY:
            return
        quiet = 0
        for _ in range(_MOST_ROUNDS):
            before = self.arrivals
            await anyio.lowlevel.checkpoint()
            quiet = quiet + 1 if self.arrivals == before else 0
            if quiet == _QUIET_ROUNDS:
                break
        self._caught_up_at = self.clock()


class Claim:
    """One request's claim to a seat. Use it only with the capacity's lock taken.

    Making one raises LimitExceeded (429) if its client has as many as it may.
    """

    def __init__(self, seats: Seats, client: ClientKey, settings: RouteSettings) -> None:
        seats.arrivals += 1
        if seats.claimed.by_client.get(client, 0) >= (most := settings.max_concurrent_per_client):
            raise LimitExceeded(past("max_concurrent_per_client", most, subject="This client"))
        seats.claimed.book(client, 1)
        self.seats, self._client, self._most = seats, client, settings.max_concurrent
        self.is_at_door = self._is_seated = self._has_left = False

    def try_at_once(self) -> bool:
        if self._most == UNLIMITED:  # only each client is limited, so nobody waits
            self._sit()
            return True
        return not self.seats.queue.size and self.try_door()

    def try_door(self, passing: bool = False) -> bool:
        seats = self.seats
        if seats.door_is_busy or seats.taken.used >= self._most:
            return False
        self.is_at_door = seats.door_is_busy = True
        self._sit()
        return True

    def clear_door(self) -> None:
        """Go in, and let the next one up. Without a seat, give up the claim."""
        if self.is_at_door:
            self.is_at_door = self.seats.door_is_busy = False
            self.seats.queue.advance()
        elif not self._is_seated:
            self.leave()

    def leave(self) -> None:
        if not self._has_left:
            self._has_left = True
            self.seats.claimed.book(self._client, -1)
            if self._is_seated:
                self.seats.note_stay(self.seats.clock() - self._since)
                self.stand_up()

    def stand_up(self) -> None:
        """Give back the seat, and keep the claim."""
        seats, self._is_seated = self.seats, False
        seats.taken.book(self._client, -1)
        seats.queue.note(self._client)
        seats.queue.advance()

    def _sit(self) -> None:
        self._is_seated, self._since = True, self.seats.clock()
        self.seats.taken.book(self._client, 1)
        self.seats.queue.note(self._client)
