"""All that the requests of one middleware share."""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from limits_middleware.capacity.ledger import ClientKey, Ledger, Pool
from limits_middleware.capacity.queue import WaitQueue
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.spool import Spool
from limits_middleware.rules.options import ProcessSettings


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
        """Counted only while there is an ``on_change`` to tell."""

    @property
    def waiting(self) -> int:
        return (
            self.to_run.size + self.to_arrive.size + sum(s.queue.size for s in self.seats.values())
        )

    def changed(self, client: ClientKey, *, freed: bool = False) -> None:
        """Call it when what a client has changes. ``freed`` lets in those who now fit."""
        for queue in (self.to_run, self.to_arrive):
            if queue.size:
                queue.note(client)
                if freed:
                    queue.advance()
        if self.on_change is not None:
            self.on_change(self)
