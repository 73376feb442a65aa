"""Where one middleware's counts are kept: in its memory, and for most of them in a store too."""

import time
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import anyio

from limits_middleware import machine
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.quotas import service
from limits_middleware.quotas.counts import (
    RESET,
    Change,
    Count,
    OwnCounts,
    fit,
    key_for,
    seconds_of,
)
from limits_middleware.quotas.store import Backend, Debt, Question, Store
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.quotas import Quota

_WORTH_KEEPING = 3600  # seconds; a shorter window loses little by a restart
_SETTLING_TAKES = 1  # seconds at most
_FILE_COUNTS = 10  # times as many as memory may have


class Listener(Protocol):
    def counts_are_in(self, file: Path) -> None: ...

    def store_changed(self, cause: str | None) -> None: ...


class CountKeeper:
    """``place`` is the ``quota_store``. ``name`` tells this from the service's other keepers."""

    def __init__(self, place: str | None, name: str, limits: LimitTable, listener: Listener):
        self._place = place
        self._name = name
        self._limits = limits
        self._listener = listener
        self.own = OwnCounts(limits.MAX_QUOTA_COUNTS)
        self.open: set[object] = set()
        """The reservations that have been taken, and not yet closed."""
        self._backend: Backend | None = None
        if place is not None and "://" in place:
            from limits_middleware.quotas.in_valkey import ValkeyCounts  # needs an extra

            self._backend = ValkeyCounts(place, limits.QUOTA_STORE_TIMEOUT / 1000)

    # These are worked out at their first use, since a server may load the app before it forks.

    @cached_property
    def _shortest_stored(self) -> float | None:
        """The seconds of the shortest period that goes to the store, if any does."""
        if self._place is not None or machine.master() is not None:
            return 0
        return _WORTH_KEEPING if service.is_under_a_server() else None

    @cached_property
    def _store(self) -> Store:
        limits = self._limits
        backend = self._backend
        if backend is None:
            from limits_middleware.quotas.in_file import FileCounts  # Few programs need sqlite3.

            path = Path(self._place) if self._place else service.file_for(self._name)
            backend = FileCounts(path, _FILE_COUNTS * limits.MAX_QUOTA_COUNTS)
            self._listener.counts_are_in(path)
        tell = self._listener.store_changed
        return Store(backend, limits.QUOTA_STORE_PAUSE, limits.MAX_QUOTA_COUNTS, tell)

    def _is_stored(self, change: Change) -> bool:
        shortest = self._shortest_stored
        return shortest is not None and seconds_of(change.key) >= shortest

    def name_by(self, mount: str) -> None:
        """Mounted apps have no lifespan, and may get their first requests in any order."""
        if mount and "_store" not in vars(self):
            self._name = mount

    async def start(self, quotas: Iterable[Quota]) -> None:
        """Call it when the app starts. The log then says where counts are, or what is wrong."""
        self._name = ""  # Those that have a lifespan start in the same order every time.
        await self.read([Change(key_for(quota, None), quota) for quota in quotas])

    async def stop(self) -> None:
        """Call it when the app has stopped. What is only in memory ends here, as tests expect."""
        if "_store" in vars(self):
            # A server that has cancelled some requests doesn't wait for them to settle.
            with anyio.move_on_after(_SETTLING_TAKES):
                while self.open:
                    await anyio.sleep(_SETTLING_TAKES / 100)
            await self._store.flush()
        self.own.clear()

    # Changing counts

    def ask(self, changes: Sequence[Change]) -> Question | None:
        """Begin to make changes, if they fit. Wait, and then ``conclude`` or ``withdraw``."""
        stored = [change for change in changes if self._is_stored(change)]
        return self._store.ask(stored) if stored else None

    def conclude(self, changes: Sequence[Change], question: Question | None) -> list[Count]:
        """Returns the counts from before the changes, which were made if they ``fit`` those."""
        if question is None:
            return self.own.apply(changes)
        answer = question.answer
        told = {one.key: count for one, count in zip(question.changes, answer or (), strict=False)}
        counts = self.own.apply(changes, told)
        is_made = fit(changes, counts)
        if answer is None or not is_made:
            self.withdraw(question)
        if answer is None and is_made:
            self._owe(changes, counts)
        return counts

    def withdraw(self, question: Question) -> None:
        self._store.withdraw(question)

    def add(self, changes: Sequence[Change]) -> list[Count]:
        """Make changes that have no ceilings. It never waits, and any thread may call it."""
        counts = self.own.apply(changes)
        self._owe(changes, counts)
        return counts

    def _owe(self, changes: Sequence[Change], counts: Sequence[Count]) -> None:
        debts = [
            Debt(change.by(change.amount), count.ends)
            for change, count in zip(changes, counts, strict=True)
            if change.amount and self._is_stored(change)
        ]
        if debts:
            self._store.owe(debts)

    async def read(self, changes: Sequence[Change]) -> list[Count]:
        reads = [change.by(0) for change in changes]
        question = self.ask(reads)
        if question is not None:
            await question.wait()
        return self.conclude(reads, question)

    # For the app

    async def usage(self, client: ClientKey, quotas: Iterable[Quota]) -> list[dict[str, Any]]:
        changes = _both_counts(client, quotas)
        counts = await self.read(changes)
        rows = []
        for change, count, reserved in zip(changes[::2], counts[::2], counts[1::2], strict=True):
            used = count.used + reserved.used
            row = {
                "unit": change.quota.unit,
                "period": change.quota.period,
                "route": change.quota.owner or None,
                "limit": int(change.quota.amount),
                "used": used,
                "remaining": max(change.quota.amount - used, 0),
                "resets_in": max(round(count.ends - time.time()), 0),
            }
            rows.append(row)
        return rows

    async def reset(self, client: ClientKey, quotas: Iterable[Quota]) -> None:
        changes = [change.by(RESET) for change in _both_counts(client, quotas)]
        self.own.apply(changes)
        question = self.ask(changes)
        if question is None:
            return
        await question.wait()
        if question.answer is None:
            self.withdraw(question)
            raise ConnectionError("The quota store didn't answer, so it may still have the counts.")


def _both_counts(client: ClientKey, quotas: Iterable[Quota]) -> list[Change]:
    """For each quota: what has been used, and then what is reserved."""
    used = (Change(key_for(quota, client), quota) for quota in quotas)
    return [one for change in used for one in (change, change.reserving(0))]
