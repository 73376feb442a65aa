"""Where one middleware's counts are kept."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

from limits_middleware import machine
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.quotas.counts import RESET, Change, Count, OwnCounts, key_for
from limits_middleware.quotas.store import Backend, Store
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.quotas import Quota


class CountKeeper:
    """``url`` is the ``quota_store``. ``name`` is the same in all of a server's workers."""

    def __init__(
        self, url: str | None, name: str, limits: LimitTable, tell: Callable[[str | None], None]
    ) -> None:
        self._name, self._limits, self._tell = name, limits, tell
        self.own = OwnCounts(limits.MAX_QUOTA_COUNTS)
        self._backend: Backend | None = None
        if url is not None:
            from limits_middleware.quotas.in_valkey import ValkeyCounts  # needs an extra

            self._backend = ValkeyCounts(url, limits.QUOTA_STORE_TIMEOUT / 1000)

    @cached_property
    def store(self) -> Store | None:
        """It is made at its first use, since a server may load the app before it forks."""
        backend = self._backend
        if backend is None and (master := machine.master()) is not None:
            from limits_middleware.quotas.in_file import FileCounts

            backend = FileCounts(master, self._name, self._limits.MAX_QUOTA_COUNTS)
        return Store(backend, self._limits.QUOTA_STORE_PAUSE, self._tell) if backend else None

    async def read(self, changes: Sequence[Change]) -> list[Count]:
        reads = [Change(change.key, change.quota) for change in changes]
        told = await self.store.ask(reads).wait() if self.store and reads else None
        return self.own.apply(reads, told)

    async def usage(self, client: ClientKey, quotas: Iterable[Quota]) -> list[dict[str, Any]]:
        changes = [Change(key_for(quota, client), quota) for quota in quotas]
        return [
            {
                "unit": change.quota.unit,
                "period": change.quota.period,
                "route": change.quota.owner or None,
                "limit": int(change.quota.amount),
                "used": used,
                "remaining": max(change.quota.amount - used, 0),
                "resets_in": max(round(ends - monotonic()), 0),
            }
            for change, (used, ends) in zip(changes, await self.read(changes), strict=True)
        ]

    async def reset(self, client: ClientKey, quotas: Iterable[Quota]) -> None:
        changes = [Change(key_for(quota, client), quota, RESET) for quota in quotas]
        self.own.apply(changes)
        if self.store and changes and await self.store.ask(changes).wait() is None:
            raise ConnectionError("The quota store didn't answer, so it may still have the counts.")
