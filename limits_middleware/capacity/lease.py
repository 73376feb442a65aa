"""One request's handle on what is shared."""

from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.ledger import SMALL_BODY, ClientKey, Pool
from limits_middleware.capacity.queue import Lane, Waiter, WaitQueue
from limits_middleware.capacity.seats import Claim
from limits_middleware.capacity.waking import from_any_thread
from limits_middleware.refusal import LimitExceeded, Refusal, name_of
from limits_middleware.rules.options import OPTIONS, RouteSettings

_DOOR_WAIT = 0.05  # seconds; with seats free, even a max_wait of 0 allows for going in one by one


def busy(rule: str, amount: int | None = None, retry_after: int = 1) -> LimitExceeded:
    detail = "The server is too busy to take this request now. Try again shortly."
    headers = (("retry-after", str(retry_after)),)
    if amount is None:
        return LimitExceeded(Refusal(503, detail, rule, headers=headers))
    name, unit = name_of(amount), OPTIONS[rule].unit
    return LimitExceeded(Refusal(503, detail, rule, name, int(amount), unit, headers=headers))


class Lease:
    """Memory and disk while its body arrives; then a seat, and its cost while it runs.

    The methods that wait raise LimitExceeded (503) after ``max_wait``. If one is cancelled, the
    lease may or may not have got the room, and ``close`` returns it either way.
    """

    __slots__ = (
        "__weakref__", "_body_size", "_claim", "_cost", "_is_closed", "_kept", "_max_wait",
        "_on_disk", "_running", "capacity", "client", "trouble", "wait_for", "waited",
    )  # fmt: skip

    def __init__(self, capacity: Capacity, client: ClientKey, max_wait: float) -> None:
        self.capacity = capacity
        self.client = client
        self.trouble = ""
        """For the log: the cause of a refusal that is the server's fault."""
        self.wait_for: Callable[[anyio.Event], Awaitable[None]] | None = None
        """How to wait for a turn, where the transport has something to watch meanwhile."""
        self.waited = 0.0
        self._max_wait = max_wait
        self._running: Pool | None = None
        self._cost = self._body_size = self._on_disk = 0
        self._kept: dict[Pool, int] = {}
        self._claim: Claim | None = None
        self._is_closed = False  # a reader that the app has left behind may still be in line
        if capacity.counts_leases:
            with capacity.lock:
                capacity.leases.book(client, 1)

    def close(self) -> None:
        """Return everything, once. A Buffer returns its own disk, since that takes a thread."""
        capacity = self.capacity
        with capacity.lock:
            self._is_closed = True
            if self._running is not None:
                self._unbook_cost(self._running)
            if self._kept:
                self._unbook_bytes(sum(self._kept.values()))
            if self._claim is not None:
                self._claim.leave()
            if capacity.counts_leases:
                capacity.leases.book(self.client, -1)
            if capacity.to_run.size or capacity.to_arrive.size or capacity.on_change is not None:
                capacity.changed(self.client, freed=True)

    # While the body arrives.

    def try_keep(self, size: int) -> bool:
        """Charge for bytes that stay in memory. False means that they should go to disk."""
        capacity, self._body_size = self.capacity, self._body_size + size
        with capacity.lock:
            pool = capacity.ledger.pool_to_keep(self.client, size, self._body_size, can_spill=True)
            return self._is_closed or (pool is not None and self._book_bytes(pool, size))

    async def pin(self, size: int) -> None:
        """Charge for bytes that can't go to disk, waiting for room if need be."""
        capacity, queue = self.capacity, self.capacity.to_arrive
        is_small = self._body_size + size <= SMALL_BODY
        lane = Lane.QUICK if self._kept or is_small else Lane.SLOW  # those under way go first
        with capacity.lock:
            if capacity.finishers.get(self.client) is self:
                lane = Lane.FINISHING  # the others may be waiting for it to finish
            skips_line = is_small or lane is Lane.FINISHING or not queue.size
            if skips_line and self._try_pin(size, passing=False):
                return
        if not await self._wait(queue, lane, partial(self._try_pin, size), self._max_wait):
            raise busy("budget", capacity.settings.budget, queue.retry_after())

    def let_go(self, size: int) -> None:
        """End the charge for ``size`` bytes that were kept or pinned."""
        with self.capacity.lock:
            self._unbook_bytes(size)
            self.capacity.changed(self.client, freed=True)

    def spool(self, size: int) -> None:
        """Count ``size`` more bytes on disk, or fewer. Raises LimitExceeded if they don't fit."""
        capacity = self.capacity
        with capacity.lock:
            if size > 0 and not capacity.ledger.has_disk_for(self.client, size, self._on_disk):
                raise busy("max_spool", capacity.settings.max_spool)
            capacity.ledger.disk.book(self.client, size)
            self._on_disk += size
            capacity.changed(self.client)

    def expect_to_spool(self, size: int) -> None:
        """Raises LimitExceeded if this client's other bodies leave no disk for this one."""
        capacity, ledger = self.capacity, self.capacity.ledger
        with capacity.lock:
            if self.client in ledger.disk.by_client and not ledger.has_disk_for(
                self.client, size, 0
            ):
                raise busy("max_spool", capacity.settings.max_spool)

    # While it runs.

    def covers(self, size: int) -> bool:
        """Whether it has taken a cost of at least that."""
        return self._running is not None and self._cost >= size

    async def take_seat(self, route: str, settings: RouteSettings, cost: int) -> None:
        """Take a seat and the cost. It is 429 at once if the client has its most here already."""
        capacity = self.capacity
        deadline = capacity.clock() + self._max_wait
        with capacity.lock:
            claim = self._claim = Claim(capacity.seats[route], self.client, settings)
        await self._sit(claim, settings.max_concurrent, self._max_wait)
        if cost and not self.try_run(cost):
            # Else one client's requests, waiting for its own share, could have every seat.
            with capacity.lock:
                claim.stand_up()
            await self.run(cost, deadline - capacity.clock())
            await self._sit(claim, settings.max_concurrent, deadline - capacity.clock())

    async def _sit(self, claim: Claim, most: int, patience: float) -> None:
        capacity, seats = self.capacity, claim.seats
        with capacity.lock:
            if seats.claimed.used <= most:
                patience = max(patience, _DOOR_WAIT)
            is_seated = claim.try_at_once()
            is_hopeless = not is_seated and seats.is_hopeless(self.client, patience)
        try:
            if is_hopeless:
                raise busy("max_concurrent", most, seats.queue.retry_after())
            if not is_seated and not await self._wait(
                seats.queue, Lane.QUICK, claim.try_door, patience
            ):
                seats.note_overload()
                raise busy("max_concurrent", most, seats.queue.retry_after())
            if claim.is_at_door:
                await seats.catch_up(most)
        finally:
            with capacity.lock:
                claim.clear_door()
                capacity.changed(self.client)

    def try_run(self, cost: int) -> bool:
        """Take the whole cost, in place of the memory that the body has, if that needs no wait."""
        capacity, queue = self.capacity, self.capacity.to_run
        with capacity.lock:
            if queue.size and queue.waiting_in(self.client, self._lane_to_run(cost)):
                return self._running is not None
            had_body = bool(self._kept)
            if not self._book_cost(cost, queue.size > 0):
                return False
            if had_body or capacity.on_change is not None:
                capacity.changed(self.client, freed=had_body)
            return True

    async def run(self, cost: int, patience: float | None = None) -> None:
        patience = self._max_wait if patience is None else patience
        queue, attempt = self.capacity.to_run, partial(self._book_cost, cost)
        if not self.try_run(cost) and not await self._wait(
            queue, self._lane_to_run(cost), attempt, patience
        ):
            raise busy("budget", self.capacity.settings.budget, queue.retry_after())

    def release(self) -> None:
        """Return the cost. This is safe to repeat, from any thread."""
        with self.capacity.lock:
            if self._running is not None:
                self._unbook_cost(self._running)
                self.capacity.changed(self.client, freed=True)

    async def _wait(
        self, queue: WaitQueue, lane: Lane, attempt: Callable[[bool], bool], patience: float
    ) -> bool:
        capacity, turn = self.capacity, anyio.Event()
        waiter, since = (
            Waiter(self.client, lane, attempt, from_any_thread(turn.set)),
            capacity.clock(),
        )
        with capacity.lock:
            queue.join(waiter)
            self._stir(queue)
        try:
            if not waiter.granted:
                with anyio.move_on_after(patience):
                    await (self.wait_for(turn) if self.wait_for else turn.wait())
        finally:
            self.waited += capacity.clock() - since
            with capacity.lock:
                if not waiter.granted:
                    queue.leave(waiter)
                    self._stir(queue)
        return waiter.granted

    # The rest is called with the lock taken.

    def _stir(self, queue: WaitQueue) -> None:
        """The line has changed, so it may be someone's turn."""
        is_for_memory = queue in (self.capacity.to_run, self.capacity.to_arrive)
        if not is_for_memory:
            queue.advance()
        self.capacity.changed(self.client, freed=is_for_memory)

    def _lane_to_run(self, cost: int) -> Lane:
        return Lane.QUICK if cost <= self.capacity.ledger.small_cost else Lane.SLOW

    def _book_cost(self, cost: int, passing: bool) -> bool:
        # It has a cost already if a wait was cancelled just as its turn came.
        if self._running is None and not self._is_closed:
            capacity, ledger = self.capacity, self.capacity.ledger
            replaced = self._kept.get(ledger.large_bodies, 0) if self._kept else 0
            if (pool := ledger.pool_to_run(self.client, cost, replaced, passing)) is None:
                return False
            if cost > ledger.whole_share:
                ledger.very_dear_is_running = True
            pool.book(self.client, cost if cost <= ledger.whole_share else ledger.whole_share)
            self._running, self._cost = pool, cost
            if self._kept:
                self._unbook_bytes(sum(self._kept.values()))
            if capacity.to_run.size:
                capacity.to_run.note(self.client)
        return True

    def _unbook_cost(self, pool: Pool) -> None:
        ledger, cost = self.capacity.ledger, self._cost
        if cost > ledger.whole_share:
            ledger.very_dear_is_running, cost = False, ledger.whole_share
        pool.book(self.client, -cost)
        self._running, self._body_size = None, 0

    def _try_pin(self, size: int, passing: bool) -> bool:
        if self._is_closed:
            return True
        capacity, ledger = self.capacity, self.capacity.ledger
        pool = ledger.pool_to_keep(self.client, size, self._body_size + size, can_spill=False)
        if pool is None:
            if capacity.finishers.get(self.client, self) is not self:
                return False
            if not ledger.has_memory_for(size):
                if capacity.overdrawn_by not in (None, self):
                    return False
                capacity.overdrawn_by = self
            capacity.finishers[self.client], pool = self, ledger.large_bodies
        self._body_size += size
        return self._book_bytes(pool, size)

    def _book_bytes(self, pool: Pool, size: int) -> bool:
        pool.book(self.client, size)
        self._kept[pool] = self._kept.get(pool, 0) + size
        self.capacity.changed(self.client)
        return True

    def _unbook_bytes(self, size: int) -> None:
        capacity, kept = self.capacity, self._kept
        for pool in reversed([*kept]):
            amount = min(size, kept[pool])
            pool.book(self.client, -amount)
            kept[pool], size = kept[pool] - amount, size - amount
            if not kept[pool]:
                del kept[pool]
        if not kept and capacity.finishers.get(self.client) is self:
            del capacity.finishers[self.client]
            if capacity.overdrawn_by is self:
                capacity.overdrawn_by = None
        if capacity.to_arrive.size:
            capacity.to_arrive.note(self.client)
