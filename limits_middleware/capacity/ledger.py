"""The arithmetic of the budget.

A checked request takes its whole cost in one step, so no request that runs ever waits for
more. Small requests have a reserve, and borrow from the main pool when that is full. Bodies
that are still arriving are charged too, up to a share that leaves room to run.

In every pool, a client that has some may take more only while it stays within ``client_share``
of what the others have left. At 0.75, one client gets 75%, two busy ones settle at 43% each, and
there is always room for a newcomer.
"""

from collections.abc import Hashable
from typing import TypeAlias

from limits_middleware.rules.options import ProcessSettings

ClientKey: TypeAlias = Hashable

SMALL_BODY = 64 * 1024
"""Bodies up to this size have a pool of their own, so that stalled uploads can't crowd them out."""

# Shares of the budget.
_RESERVE = 1 / 8
_MODEST = 1 / 16  # a client that would have less than this may pass one that is first in line
_SMALL_BODIES = 1 / 8
_LARGE_BODIES = 1 / 8  # past this they go to disk,
_PINNED = 1 / 2  # and what can't go there waits past this


class Pool:
    __slots__ = ("by_client", "size", "used")

    def __init__(self, size: float) -> None:
        self.size, self.used = int(size), 0
        self.by_client: dict[ClientKey, int] = {}

    def book(self, client: ClientKey, amount: int) -> None:
        """A negative amount gives room back. A client that has none is forgotten."""
        self.used += amount
        if has := self.by_client.pop(client, 0) + amount:
            self.by_client[client] = has


class Ledger:
    """Says which pool has room for an amount. The caller then books it, under the same lock."""

    def __init__(self, settings: ProcessSettings, small_cost: int) -> None:
        self.total, self.small_cost = int(settings.budget), int(small_cost)
        self.share = settings.client_share
        self.reserve = Pool(self.total * _RESERVE)
        self.main = Pool(self.total - self.reserve.size)
        self.small_bodies = Pool(self.total * _SMALL_BODIES)
        self.large_bodies = Pool(self.total * _PINNED)  # these take room from ``main``
        self.disk = Pool(settings.max_spool)
        self.whole_share = max(int(self.main.size * self.share), self.small_cost)
        self.very_dear_is_running = False
        self.roomy = int(self.reserve.size * self.share)
        """While the reserve has no more than this in use, no client can be past its share of it."""

    def running(self, client: ClientKey) -> int:
        return self.reserve.by_client.get(client, 0) + self.main.by_client.get(client, 0)

    def arriving(self, client: ClientKey) -> int:
        return self.small_bodies.by_client.get(client, 0) + self.large_bodies.by_client.get(
            client, 0
        )

    def pool_to_run(
        self, client: ClientKey, cost: int, replaced: int, passing: bool
    ) -> Pool | None:
        """``replaced`` is what the request has in ``large_bodies``, which its cost includes.

        With ``passing``, it would overtake another client that is first in line. An empty pool
        takes one request of any cost, so that none waits for ever. A very dear request, one that
        costs more than ``whole_share``, counts as that much, and runs as the only one of its kind.
        """
        is_small, reserve, main = cost <= self.small_cost, self.reserve, self.main
        if is_small and (not reserve.used or self._allows(reserve, client, cost, reserve.size)):
            return reserve
        if cost > self.whole_share and self.very_dear_is_running:
            return None
        amount, running = min(cost, self.whole_share), main.by_client.get(client, 0)
        if passing and running + amount > self.total * _MODEST:
            return None
        fits = self._fits_main(client, amount - replaced, is_first=not running)
        return main if fits or not (main.used or is_small) else None

    def pool_to_keep(
        self, client: ClientKey, amount: int, body_size: int, *, can_spill: bool
    ) -> Pool | None:
        small, large = self.small_bodies, self.large_bodies
        if body_size <= SMALL_BODY and self._allows(small, client, amount, small.size):
            return small
        most = self.total * _LARGE_BODIES if can_spill else large.size
        asked = large.used + amount
        if asked <= self.share * most and asked + self.main.used <= self.share * self.main.size:
            return large  # even if one client had all that is in use, it would be within its share
        is_first = client not in self.main.by_client
        fits = self._allows(large, client, amount, most) and self._fits_main(
            client, amount, is_first=is_first
        )
        return large if fits else None

    def has_memory_for(self, amount: int) -> bool:
        """Whether it could be pinned, if shares were set aside."""
        large, main = self.large_bodies, self.main
        return large.used + amount <= min(large.size, main.size - main.used)

    def has_disk_for(self, client: ClientKey, amount: int, own: int) -> bool:
        """``own`` is what this request has there. A client's only body may take all the rest."""
        disk = self.disk
        if disk.by_client.get(client, 0) == own:
            return disk.used + amount <= disk.size
        return self._allows(disk, client, amount, disk.size)

    def _allows(self, pool: Pool, client: ClientKey, amount: int, size: float) -> bool:
        if not (has := pool.by_client.get(client, 0)):
            return pool.used + amount <= size
        return has + amount <= self.share * (size - pool.used + has)

    def _fits_main(self, client: ClientKey, amount: int, *, is_first: bool) -> bool:
        main, large = self.main, self.large_bodies
        free = main.size - main.used - large.used
        has = main.by_client.get(client, 0) + large.by_client.get(client, 0)
        return amount <= free if is_first else has + amount <= self.share * (free + has)
