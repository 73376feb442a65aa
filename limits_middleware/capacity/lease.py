"""What one request has taken from the pools."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Protocol

import anyio

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.queue import FairQueue, Waiter
from limits_middleware.loops import running_loop
from limits_middleware.refusal import LimitExceeded, Refusal, name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.table import Cap

_JUDGED_EVERY = 1  # seconds until a request that couldn't be refused is judged again


class Transport(Protocol):
    """A request's transport, while the request waits in line."""

    async def store(self) -> None:
        """Charge or spool the bytes that have arrived, if that hasn't been done."""

    async def watch(self) -> None:
        """Raise an exception when the client leaves. Return if that can't be seen."""


def busy(rule: str, amount: int | None = None, retry_after: int = 1) -> LimitExceeded:
    detail = "The server is too busy to take this request now. Try again shortly."
    headers = (("retry-after", str(retry_after)),)
    if amount is None or amount == UNLIMITED:
        return LimitExceeded(Refusal(503, detail, rule, headers=headers))
    name = name_of(amount)
    unit = OPTIONS[rule].unit
    return LimitExceeded(Refusal(503, detail, rule, name, int(amount), unit, headers=headers))


class Lease:
    """Memory and disk while its body arrives; then a seat, and its cost while it runs.

    If a wait is cancelled, the lease may or may not have got the room. ``close`` returns it
    either way.
    """

    __slots__ = (
        "__weakref__",
        "_is_closed",
        "capacity",
        "client",
        "held",
        "max_wait",
        "trouble",
        "waited",
        "weight",
    )

    def __init__(
        self, capacity: Capacity, client: ClientKey, max_wait: float, weight: float = 1
    ) -> None:
        self.capacity = capacity
        self.client = client
        self.max_wait = max_wait
        self.weight = weight
        self.held: dict[Pool, int] = {}
        self._is_closed = False
        self.waited = 0.0
        self.trouble = ""
        """For the log: the cause of a refusal that is the server's fault."""

    def try_take(self, pool: Pool, amount: int, force: bool = False) -> bool:
        """Take the amount if it fits, and if nobody waits for the pool."""
        capacity = self.capacity
        client = self.client
        held = self.held
        capacity.lock.acquire()  # A ``with`` would take twice as long.
        try:
            if self._is_closed:  # The app may have left a reader behind.
                return True
            own = held[pool] if pool in held else 0  # noqa: SIM401 (it is quicker than a call)
            if (pool in capacity.queues or not pool.fits(client, amount, own)) and not force:
                return False
            pool.add(client, amount)
            held[pool] = own + amount
            if capacity.queues or capacity.on_change:
                capacity.changed(client)
            return True
        finally:
            capacity.lock.release()

    async def take(
        self,
        wanted: Mapping[Pool, int],
        patience: float,
        cap: Cap,
        transport: Transport | None = None,
        *,
        first_in: Collection[Pool] = (),
        may_refuse: Callable[[], bool] = lambda: True,
    ) -> FairQueue:
        """Wait for any one of these amounts, and return the queue that gave it.

        Past its ``patience`` it raises LimitExceeded (503), which names ``cap``, as soon as it
        ``may_refuse``. It goes before its client's other requests in the pools that it holds some
        of, and in those of ``first_in``.
        """
        capacity = self.capacity
        since = self.capacity.clock()
        loop = running_loop()
        waiters: dict[FairQueue, Waiter] = {}
        granted: list[FairQueue] = []

        def leave() -> None:
            while waiters:
                queue, waiter = waiters.popitem()
                queue.leave(waiter, capacity.clock())
                if not queue.size:
                    del capacity.queues[queue.pool]

        def grant(queue: FairQueue) -> None:
            if not self._is_closed:
                queue.pool.add(self.client, wanted[queue.pool])
                self.held[queue.pool] = self.held.get(queue.pool, 0) + wanted[queue.pool]
            granted.append(queue)
            leave()
            wake()

        def wake() -> None:
            loop.call_soon_threadsafe(stop_waiting)

        def stop_waiting() -> None:
            waiting.cancel()  # By now it may be another scope than at the grant.

        waiting = anyio.move_on_after(0 if capacity.is_closed else patience)
        with capacity.lock:
            for pool, amount in wanted.items():
                queue = capacity.queues[pool] = capacity.queues.get(pool) or FairQueue(pool, since)
                own = self.held.get(pool, 0)
                waiters[queue] = Waiter(
                    self.client, amount, own, partial(grant, queue), self.weight
                )
                queue.join(waiters[queue], since, first=own > 0 or pool in first_in)
            capacity.changed(self.client)
            if granted:
                return granted[0]
            capacity.waiting.add(wake)
        try:
            while True:
                with waiting:
                    if transport is not None and patience > 0:
                        await transport.watch()
                    await anyio.sleep_forever()
                if granted or may_refuse() or capacity.is_closed:
                    break
                patience = _JUDGED_EVERY
                waiting = anyio.move_on_after(patience)
        finally:
            self.waited += capacity.clock() - since
            with capacity.lock:
                capacity.waiting.remove(wake)
                leave()
                capacity.changed(self.client)
        if not granted:
            raise busy(cap.rule, cap.amount, queue.retry_after(capacity.clock()))
        return granted[0]

    def release(self, pools: Collection[Pool], most: float = math.inf) -> None:
        """Return what it holds of these pools, in their order, up to ``most``. Any thread may."""
        capacity = self.capacity
        capacity.lock.acquire()
        try:
            held = self.held
            for pool in pools:
                if pool in held:
                    amount = held.pop(pool)
                    if amount > most:
                        held[pool] = amount - int(most)
                        amount = int(most)
                    pool.add(self.client, -amount)
                    most -= amount
            if capacity.queues or capacity.on_change:
                capacity.changed(self.client)
        finally:
            capacity.lock.release()

    def hand_over(self, other: "Lease") -> None:
        """Give all that it holds to another lease, whose client may be another."""
        with self.capacity.lock:
            while self.held:
                pool, amount = self.held.popitem()
                pool.add(self.client, -amount)
                pool.add(other.client, amount)
                other.held[pool] = other.held.get(pool, 0) + amount
        other.waited += self.waited

    def close(self) -> None:
        """Return everything. It is safe to repeat."""
        self._is_closed = True
        if self.held or self.capacity.on_change:
            self.release([*self.held])
