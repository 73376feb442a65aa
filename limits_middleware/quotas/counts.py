"""A count, a change to it, and the counts that one process keeps.

A client's window opens with its first use, and its count starts again when the window ends.
Times are those of ``time.monotonic``, which all the processes of a machine share.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from time import monotonic
from typing import NamedTuple, TypeAlias

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.rules.quotas import LARGEST, Quota

Key: TypeAlias = tuple[ClientKey, bool, str, str, int]

NO_CEILING, RESET = 2 * LARGEST, -2 * LARGEST
_EXPIRED_PER_WRITE = 4  # It is more than a write adds, so that old counts go as new ones come.


class Count(NamedTuple):
    used: int
    ends: float
    """The end of its window; where none is open, that of one which opened now."""


class Change(NamedTuple):
    """An amount to add to a count. 0 only reads the count, and RESET closes its window."""

    key: Key
    quota: Quota
    amount: int = 0
    ceiling: int = NO_CEILING
    """If any count is above its ceiling, none of the changes that came with it is made."""
    ends: float = math.inf
    """It is not made in a window that ends later than this, which is a newer one."""


def key_for(quota: Quota, client: ClientKey, *, dry: bool = False) -> Key:
    """It leaves out the amount, so that a new plan or a reload keeps the count.

    A dry run has counts of its own, so that it takes nothing from enforced routes.
    """
    return client, dry, quota.owner, quota.unit, quota.seconds


@lru_cache(maxsize=1024)
def digest_of(key: Key) -> str:
    """A key as stores have it. To change this is to lose their counts."""
    return blake2b(repr(key).encode(), digest_size=16).hexdigest()


def current(stored: tuple[int, float] | None, quota: Quota, now: float) -> Count:
    return Count(*stored) if stored and stored[1] > now else Count(0, now + quota.window())


def fit(changes: Sequence[Change], counts: Sequence[Count]) -> bool:
    return all(n.used <= change.ceiling for change, n in zip(changes, counts, strict=True))


def after(changes: Sequence[Change], counts: Sequence[Count]) -> Iterator[tuple[Change, Count]]:
    """The counts that these changes alter, as they then are. The script for Valkey repeats this."""
    if fit(changes, counts):
        for change, (used, ends) in zip(changes, counts, strict=True):
            if change.amount == RESET:
                yield change, Count(0, 0)
            elif change.amount > 0 or (change.amount and used and ends <= change.ends):
                yield change, Count(min(max(used + change.amount, 0), LARGEST), ends)


class OwnCounts:
    """With a store they follow its answers, so we can count on from there if it fails."""

    def __init__(self, most: int) -> None:
        self._most, self._lock = most, threading.Lock()
        self._counts: OrderedDict[Key, Count] = OrderedDict()  # The least recently used is first.

    def read(self, changes: Sequence[Change]) -> list[Count]:
        with self._lock:
            return self._read(changes)

    def apply(self, changes: Sequence[Change], told: list[Count] | None = None) -> list[Count]:
        """Returns the counts from before the changes. ``told`` is what a store said they were."""
        with self._lock:
            counts, before = self._counts, told or self._read(changes)
            for change, count in zip(changes, told or (), strict=False):
                if count.used or change.key in counts:
                    counts[change.key] = count
            for change, count in after(changes, before):
                counts[change.key] = count
            self._forget()
        return before

    def _read(self, changes: Sequence[Change]) -> list[Count]:
        now, found = monotonic(), []
        for change in changes:
            if (stored := self._counts.get(change.key)) is not None:
                self._counts.move_to_end(change.key)
            found.append(current(stored, change.quota, now))
        return found

    def _forget(self) -> None:
        counts, now = self._counts, monotonic()
        while len(counts) > self._most:
            counts.popitem(last=False)
        for _ in range(min(_EXPIRED_PER_WRITE, len(counts))):
            if next(iter(counts.values())).ends > now:
                break
            counts.popitem(last=False)
