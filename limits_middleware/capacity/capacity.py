"""All that the requests of one middleware share."""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic
from typing import TypeAlias

from limits_middleware.capacity.ledger import ClientKey, Ledger, Pool
from limits_middleware.capacity.queue import WaitQueue
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.spool import Spool
from limits_middleware.rules.options import ProcessSettings

Reserved: TypeAlias = list[tuple[ClientKey, int]]
"""A client and its cost, until that is given back."""


class Capacity:
    """Take ``lock`` for any of it, since a handler may release its cost from a worker thread."""

    def __init__(
        self, settings: ProcessSettings, small_cost: int, clock: Callable[[], float] = monotonic
    ) -> None:
        self.settings, self.clock, self.lock = settings, clock, threading.Lock()
        self.ledger, self.spool = Ledger(settings, small_cost), Spool(settings.spool_dir)
        self.to_run = WaitQueue(self.ledger.running, clock)
        self.to_arrive = WaitQueue(self.ledger.arriving, clock)
        self.seats: dict[str, Seats] = defaultdict(lambda: Seats(clock))
        """By route."""
        # So that bodies can't all wait for each other, one of each client's may go past that
        # client's share, and one in the process past the pool itself.
        self.finishers: dict[ClientKey, object] = {}
        self.overdrawn_by: object = None
        self.on_change: Callable[[Capacity], None] | None = None
        self.leases = Pool(0)
        self.counts_leases = False
        """Only the metrics want them counted."""

    @property
    def waiting(self) -> int:
        return (
            self.to_run.size
            + self.to_arrive.size
            + sum(s.queue.size for s in [*self.seats.values()])
        )

    def try_reserve(self, client: ClientKey, cost: int) -> Reserved | None:
        """Book a small cost if there is room to spare and nobody waits: all that most need.

        This admits nothing that a Lease wouldn't. It and ``give_back`` run for nearly every
        request, so they spell out ``with`` and ``Pool.book``, which would double their time.
        """
        ledger = self.ledger
        reserve = ledger.reserve
        self.lock.acquire()
        try:
            if cost > ledger.small_cost or reserve.used + cost > ledger.roomy or self.to_run.size:
                return None
            reserve.used += cost
            reserve.by_client[client] = reserve.by_client.get(client, 0) + cost
            if self.on_change is not None:
                self.on_change(self)
            return [(client, cost)]
        finally:
            self.lock.release()

    def give_back(self, reserved: Reserved) -> None:
        """This is safe to repeat, from any thread."""
        reserve = self.ledger.reserve
        self.lock.acquire()
        try:
            if reserved:
                client, cost = reserved.pop()
                reserve.used -= cost
                if left := reserve.by_client.pop(client) - cost:
                    reserve.by_client[client] = left
                if self.to_run.size or self.on_change is not None:
                    self.changed(client, freed=True)
        finally:
            self.lock.release()

    def changed(self, client: ClientKey, *, freed: bool = False) -> None:
        """Call it when what a client has changes. ``freed`` lets in those who now fit."""
        is_anyone_waiting = self.to_run.size or self.to_arrive.size
        for queue in (self.to_run, self.to_arrive) if is_anyone_waiting else ():
            if queue.size:
                queue.note(client)
                if freed:
                    queue.advance()
        if self.on_change is not None:
            self.on_change(self)
