"""A count, a change to it, and the counts that one process keeps.

A client's window opens with its first use. It closes when its time is up, or its count falls to 0.
Times are those of the wall clock, since counts outlast the process and months are the calendar's.
"""

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import NamedTuple, TypeAlias

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.rules.quotas import LARGEST, MONTH, Quota

Key: TypeAlias = tuple[ClientKey, bool, str, str, int]
"""The client, whether it is for a dry run, and the quota's owner, unit and period."""

NO_CEILING = 2 * LARGEST
RESET = -LARGEST
"""An amount that takes any count to 0."""
KEPT_WHEN_FULL = 7 / 8
"""A full table is cut to this share, so that the work of cutting it is seldom done."""
_RESERVED_FOR = 600  # seconds; the vendors' SDKs give up then, and so a crash is forgotten
_FIRST_SWEEP = 1024  # counts


class Count(NamedTuple):
    used: int
    ends: float
    """The end of its window; where none is open, that of one which opened now."""


class Change(NamedTuple):
    """An amount to add to a count. 0 only reads the count."""

    key: Key
    quota: Quota
    amount: int = 0
    ceiling: int = NO_CEILING
    """If any count is above its ceiling, none of the changes that came with it is made."""
    is_reservation: bool = False
    """Its ceiling is for its count together with that of the change before it."""

    def by(self, amount: int) -> "Change":
        """A change to the same count, which is made whatever that is."""
        return Change(self.key, self.quota, amount)

    def reserving(self, amount: int) -> "Change":
        """A change to the count of what running requests have reserved of the same quota."""
        client, dry, owner, unit, period = self.key
        key = (client, dry, owner, f"{unit} reserved", period)
        quota = Quota(self.quota.amount, unit, _RESERVED_FOR, owner)
        return Change(key, quota, amount, self.ceiling, is_reservation=True)


def key_for(quota: Quota, client: ClientKey, *, dry: bool = False) -> Key:
    """It leaves out the amount, so that a new plan or a reload keeps the count.

    A dry run has counts of its own, so that it takes nothing from enforced routes.
    """
    is_calendar_day = quota.is_calendar and quota.seconds != MONTH
    period = -quota.seconds if is_calendar_day else quota.seconds
    return client, dry, quota.owner, quota.unit, period


def seconds_of(key: Key) -> int:
    return abs(key[-1])


@lru_cache(maxsize=1024)
def digest_of(key: Key) -> str:
    """A key as stores have it. To change this is to lose their counts."""
    return blake2b(repr(key).encode(), digest_size=16).hexdigest()


def current(stored: Sequence[float] | None, quota: Quota, now: float) -> Count:
    """A window that ends too far ahead is from before the clock was set back."""
    if stored and stored[0] and now < stored[1] <= now + 2 * quota.seconds:
        return Count(int(stored[0]), stored[1])
    return Count(0, quota.window_end(now))


def fit(changes: Sequence[Change], counts: Sequence[Count]) -> bool:
    previous = 0
    for change, count in zip(changes, counts, strict=True):
        if count.used + previous * change.is_reservation > change.ceiling:
            return False
        previous = count.used
    return True


def after(
    changes: Sequence[Change], counts: Sequence[Count]
) -> Iterator[tuple[Key, tuple[int, float, float]]]:
    """What is then to be stored: used, ends, and the share of the quota that is used.

    The script for Valkey repeats this.
    """
    if fit(changes, counts):
        for change, count in zip(changes, counts, strict=True):
            used = min(max(count.used + change.amount, 0), LARGEST)
            if used != count.used:
                yield change.key, (used, count.ends, used / change.quota.amount)


class OwnCounts:
    """With a store they follow its answers, so we can count on from there if it fails."""

    def __init__(self, most: int) -> None:
        self._most = int(most)
        self._lock = threading.Lock()
        self._counts: dict[Key, tuple[int, float, float]] = {}
        self._sweep_at = min(_FIRST_SWEEP, self._most)

    def read(self, changes: Sequence[Change]) -> list[Count]:
        now = time.time()
        return [current(self._counts.get(change.key), change.quota, now) for change in changes]

    def apply(self, changes: Sequence[Change], told: Mapping[Key, Count] = {}) -> list[Count]:
        """Returns the counts from before the changes. ``told`` is what a store said of some."""
        with self._lock:
            for change in changes if told else ():
                count = told.get(change.key)
                if count is not None and (count.used or change.key in self._counts):
                    self._counts[change.key] = (*count, count.used / change.quota.amount)
            before = self.read(changes)
            self._counts.update(after(changes, before))
            if len(self._counts) > self._sweep_at:
                self._sweep()
        return before

    def _sweep(self) -> None:
        """Those that have used most stay, and then the oldest. So a crowd erases only itself."""
        now = time.time()
        live = [(key, row) for key, row in self._counts.items() if row[0] and row[1] > now]
        live.sort(key=lambda item: -item[1][2])
        self._counts = dict(live[: int(self._most * KEPT_WHEN_FULL)])
        self._sweep_at = min(max(2 * len(self._counts), _FIRST_SWEEP), self._most)

    def clear(self) -> None:
        with self._lock:
            self._counts = {}
