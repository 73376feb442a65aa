"""The pools of one middleware, and the queues for them.

A request that has been checked takes its whole cost in one step, so no request that runs ever
waits for more. Bodies that are still arriving are charged too, up to an amount that leaves room
to run.
"""

import threading
from collections import defaultdict
from collections.abc import Callable
from time import monotonic

from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.queue import FairQueue
from limits_middleware.capacity.seats import RouteSeats
from limits_middleware.capacity.spool import Spool
from limits_middleware.rules.options import ProcessSettings
from limits_middleware.rules.table import Cap

# How the budget is divided. Each number is a divisor, so 8 is an eighth.
_SMALL_COSTS = 8  # Thousands of small requests fit in it, however many large ones are running.
_OVERTAKING = 16  # So much may pass a large request that waits, which delays it little.
_BODIES = 2  # The other half is left to run the requests whose bodies have arrived.
_SMALL_BODIES = 8
_SPOOLABLE = 8  # It only saves a trip to the disk, so it takes little from what must stay.


class Capacity:
    """Take ``lock`` for any of it, since a handler may release its cost from a worker thread."""

    def __init__(
        self, settings: ProcessSettings, small_cost: int, clock: Callable[[], float] | None = None
    ) -> None:
        self.settings = settings
        self.clock = clock or monotonic
        self.lock = threading.Lock()
        self.queues: dict[Pool, FairQueue] = {}
        self.waiting: set[Callable[[], object]] = set()
        """For each request that waits, in one queue or several: what wakes it."""
        self.is_closed = False
        self.on_change: Callable[[], None] | None = None
        self.budget = Cap("budget", settings.budget)
        budget = int(settings.budget)
        share = settings.client_share

        # The costs of running requests. Small ones have their own pool, and may also use the rest.
        self.small_cost = int(small_cost)
        small = budget // _SMALL_COSTS
        overtaking = budget // _OVERTAKING
        self.small_costs = Pool(small, share=share, elastic=True)
        self.main = Pool(budget - small, share=share, elastic=True, overtaking=overtaking)
        self.whole_share = max(int(self.main.size * share), self.small_cost)

        # Bodies in memory. Small ones have their own pool, which stalled uploads can't fill.
        self.small_bodies = Pool(budget // _SMALL_BODIES, share=share)
        self.bodies = Pool(budget // _BODIES, share=share, within=self.main)
        self.spoolable = Pool(budget // _SPOOLABLE, share=share, within=self.bodies)
        # Bodies that can't go to disk might all wait for each other. So that one always finishes,
        # one of each client's may exceed that client's share, and one may exceed the pool itself.
        self.over_share = Pool(share=0, within=self.bodies)
        self.over_size = Pool(0, within=self.bodies, elastic=True)
        self.for_bodies = (
            self.over_size, self.over_share, self.bodies, self.spoolable, self.small_bodies
        )  # fmt: skip

        self.disk = Pool(settings.max_spool, share=share)
        self.spool = Spool(settings.spool_dir)
        self.seats: dict[str, RouteSeats] = defaultdict(RouteSeats)
        """By route."""
        self.sockets = Pool()
        """Open WebSockets, which may hold nothing else. Only the metrics want them counted."""

    def pools_for(self, cost: int) -> dict[Pool, int]:
        """Where a cost may be charged, best first, and as how much."""
        if cost > self.whole_share:  # It counts as one share, and so that only one such fits.
            return {self.main: max(self.whole_share, int(self.main.size) // 2 + 1)}
        if cost > self.small_cost:
            return {self.main: cost}
        pools = [self.small_costs, self.main] if cost <= self.main.size else [self.small_costs]
        return dict.fromkeys(pools if cost else (), cost)

    def close(self) -> None:
        """The server is stopping, so from now on a request that can't go in is refused at once."""
        with self.lock:
            self.is_closed = True
            for wake in self.waiting:
                wake()

    def waiting_for(self, pool: Pool) -> int:
        queue = self.queues.get(pool)
        return 0 if queue is None else queue.size

    def changed(self, client: ClientKey) -> None:
        """Call it when what a client holds, or waits for, has changed. It admits whoever fits."""
        now = self.clock()
        queues = self.queues
        for queue in queues.values():
            queue.update(client, now)
        while served := next((q for q in [*queues.values()] if q.admit_next(now)), None):
            # Queues may draw on the same room, so one that has had its turn goes to the back.
            if queues.pop(served.pool, None) is not None:
                queues[served.pool] = served
        if self.on_change is not None:
            self.on_change()
