"""The arithmetic of the budget.

A checked request takes its whole cost in one step, so no request that runs ever waits for
more. Small requests have a reserve, and borrow from the main pool when that is full. Bodies
that are still arriving are charged too, up to a share that leaves room to run.
"""

from dataclasses import dataclass

from limits_middleware.rules.options import ProcessSettings

SMALL_BODY = 64 * 1024
"""Bodies up to this size have a pool of their own, so that stalled uploads can't crowd them out."""

# Shares of the budget.
_RESERVE = 1 / 8
_SMALL_BODIES = 1 / 8
_LARGE_BODIES = 1 / 8  # past this they go to disk,
_PINNED = 1 / 2  # and what can't go there waits past this


@dataclass(slots=True, eq=False)
class Pool:
    size: int
    used: int = 0


class Ledger:
    """Says which pool has room for an amount. The caller then books it, under the same lock."""

    def __init__(self, settings: ProcessSettings, small_cost: int) -> None:
        self.total, self.small_cost = int(settings.budget), int(small_cost)
        self.reserve = Pool(int(self.total * _RESERVE))
        self.main = Pool(self.total - self.reserve.size)
        self.small_bodies = Pool(int(self.total * _SMALL_BODIES))
        self.large_bodies = Pool(int(self.total * _PINNED))  # these take room from ``main``
        self.disk = Pool(int(settings.max_spool))

    def pool_to_run(self, cost: int, replaced: int, *, may_borrow: bool) -> Pool | None:
        """``replaced`` is what the request has in ``large_bodies``, which its cost includes.

        An empty pool takes one request of any cost, so that none waits for ever.
        """
        reserve, main = self.reserve, self.main
        is_small = cost <= self.small_cost
        if is_small and (not reserve.used or reserve.used + cost <= reserve.size):
            return reserve
        fits = main.used + self.large_bodies.used - replaced + cost <= main.size
        return main if (fits and may_borrow if is_small else fits or not main.used) else None

    def pool_to_keep(self, amount: int, body_size: int, *, can_spill: bool) -> Pool | None:
        small, large = self.small_bodies, self.large_bodies
        if body_size <= SMALL_BODY and small.used + amount <= small.size:
            return small
        most = self.total * _LARGE_BODIES if can_spill else large.size
        return large if large.used + amount <= min(most, self.main.size - self.main.used) else None
