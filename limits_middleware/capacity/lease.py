"""One request's handle on what is shared."""

import threading
from collections.abc import Callable
from functools import partial

import anyio

from limits_middleware.capacity.ledger import SMALL_BODY, Ledger, Pool
from limits_middleware.capacity.queue import Lane, Waiter, WaitQueue
from limits_middleware.capacity.spool import Spool
from limits_middleware.refusal import LimitExceeded, Refusal, name_of
from limits_middleware.rules.options import ProcessSettings


def busy(rule: str, amount: int | None = None) -> LimitExceeded:
    detail = "The server is too busy to take this body now. Try again shortly."
    if amount is None:
        return LimitExceeded(Refusal(503, detail, rule))
    return LimitExceeded(Refusal(503, detail, rule, name_of(amount), int(amount), "bytes"))


class Capacity:
    """A ledger and its queue, under one lock, since a handler may release from a worker thread."""

    def __init__(self, settings: ProcessSettings, small_cost: int) -> None:
        self.settings, self.lock = settings, threading.Lock()
        self.ledger, self.queue = Ledger(settings, small_cost), WaitQueue()
        self.spool = Spool(settings.spool_dir)
        self.on_change: Callable[[Capacity], None] | None = None
        self.finisher: Lease | None = None
        """The one body that may overdraw its pool, so that some body always finishes."""

    def changed(self) -> None:
        if self.queue.size:
            self.queue.advance()
        if self.on_change is not None:
            self.on_change(self)


class Lease:
    """The methods that wait raise LimitExceeded (503) after max_wait."""

    trouble = ""
    """For the log: the cause of a refusal that is the server's fault."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self._running: Pool | None = None
        self._cost = self._body_size = 0
        self._kept: dict[Pool, int] = {}

    def try_run(self, cost: int) -> bool:
        """Take the whole cost, in place of the memory that the body has, if it is our turn."""
        capacity = self.capacity
        with capacity.lock:
            if capacity.queue.size and capacity.queue.lanes[self._lane_to_run(cost)]:
                return self._running is not None
            if taken := self._book_cost(cost):
                capacity.changed()
            return taken

    async def run(self, cost: int) -> None:
        await self._wait(self._lane_to_run(cost), partial(self._book_cost, cost))

    def release(self) -> None:
        """Return the cost. This is safe to repeat, from any thread."""
        with self.capacity.lock:
            if self._running is not None:
                self._running.used -= self._cost
                self._running, self._body_size = None, 0
                self.capacity.changed()

    def try_keep(self, size: int) -> bool:
        """Charge for bytes that stay in memory. False means that they should go to disk."""
        with self.capacity.lock:
            if taken := self._book_bytes(size, can_spill=True):
                self.capacity.changed()
            return taken

    async def pin(self, size: int) -> None:
        """Charge for bytes that can't go to disk, waiting for room if need be."""
        capacity, lanes = self.capacity, self.capacity.queue.lanes
        lane = Lane.BEGUN if self._kept else Lane.NEW
        with capacity.lock:
            skips_queue = capacity.finisher is self or self._body_size + size <= SMALL_BODY
            if (skips_queue or not lanes[lane]) and self._book_bytes(size):
                return capacity.changed()
        await self._wait(lane, partial(self._book_bytes, size))

    def let_go(self, size: int) -> None:
        """End the charge for ``size`` bytes that were kept or pinned."""
        with self.capacity.lock:
            self._unbook_bytes(size)
            self.capacity.changed()

    def spool(self, size: int) -> None:
        """Count ``size`` more bytes on disk, or fewer. Raises LimitExceeded past max_spool."""
        with self.capacity.lock:
            disk = self.capacity.ledger.disk
            if disk.used + size > disk.size:
                raise busy("max_spool", self.capacity.settings.max_spool)
            disk.used += size
            self.capacity.changed()

    def close(self) -> None:
        self.release()
        if self._kept:
            self.let_go(sum(self._kept.values()))

    async def _wait(self, lane: Lane, attempt: Callable[[], bool]) -> None:
        capacity, waiter = self.capacity, Waiter(lane, attempt)
        with capacity.lock:
            capacity.queue.join(waiter)
            capacity.changed()
        try:
            with anyio.move_on_after(capacity.settings.max_wait):
                await waiter.turn.wait()
        finally:
            with capacity.lock:
                if not waiter.granted:
                    capacity.queue.leave(waiter)
                    capacity.changed()
        if not waiter.granted:
            raise busy("budget", capacity.settings.budget)

    def _lane_to_run(self, cost: int) -> Lane:
        return Lane.SMALL if cost <= self.capacity.ledger.small_cost else Lane.DEAR

    def _book_cost(self, cost: int) -> bool:
        if self._running is None:  # else a wait was cancelled just as its turn came
            ledger, queue = self.capacity.ledger, self.capacity.queue
            replaced = self._kept.get(ledger.large_bodies, 0) if self._kept else 0
            may_borrow = not (queue.size and queue.lanes[Lane.DEAR])
            if (pool := ledger.pool_to_run(cost, replaced, may_borrow=may_borrow)) is None:
                return False
            pool.used += cost
            self._running, self._cost = pool, cost
            if self._kept:
                self._unbook_bytes(sum(self._kept.values()))
                self._kept.clear()
        return True

    def _book_bytes(self, size: int, *, can_spill: bool = False) -> bool:
        capacity, body_size = self.capacity, self._body_size + size
        pool = capacity.ledger.pool_to_keep(size, body_size, can_spill=can_spill)
        if pool is None and not can_spill and capacity.finisher in (None, self):
            capacity.finisher, pool = self, capacity.ledger.large_bodies
        if pool is not None or can_spill:
            self._body_size = body_size
        if pool is not None:
            self._kept[pool] = self._kept.get(pool, 0) + size
            pool.used += size
        return pool is not None

    def _unbook_bytes(self, size: int) -> None:
        kept = self._kept
        for pool in reversed(kept):
            amount = min(size, kept[pool])
            pool.used, kept[pool], size = pool.used - amount, kept[pool] - amount, size - amount
        if self.capacity.finisher is self and not any(kept.values()):
            self.capacity.finisher = None
