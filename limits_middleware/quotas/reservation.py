"""What one request has reserved of its quotas, and what it settles for."""

import math
import threading
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from time import monotonic

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.quotas.counts import NO_CEILING, Change, Count, fit, key_for
from limits_middleware.quotas.keeper import CountKeeper
from limits_middleware.quotas.store import Question
from limits_middleware.refusal import LimitExceeded, Refusal, citation, format_amount, name_of
from limits_middleware.rules.quotas import Quota

EXPOSED = ("RateLimit", "RateLimit-Policy", "Retry-After")
"""The headers that a page on another origin may read."""

_LATENCY = 0.1  # seconds until a store has made a change
_settling = threading.Lock()  # A handler's thread may settle while its request ends.


class Reservation:
    """``check`` and ``take`` raise LimitExceeded: 429, or 413 for a body that could never fit."""

    _question: Question | None = None
    _is_in_store = is_closed = False

    def __init__(
        self,
        keeper: CountKeeper,
        quotas: Sequence[Quota],
        client: ClientKey,
        amounts: Mapping[str, int],
        *,
        dry: bool = False,
    ) -> None:
        self._keeper, self._changes = keeper, []
        for quota in quotas:
            amount = amounts.get(quota.unit, 0)
            if quota.unit == "bytes":
                ceiling = quota.amount - amount if amount else NO_CEILING
            else:
                # An estimate never takes more than the quota. What reserves nothing needs some
                # left.
                amount = min(amount, int(quota.amount))
                ceiling = quota.amount - max(amount, 1)
            self._changes.append(Change(key_for(quota, client, dry=dry), quota, amount, ceiling))
        self._before: list[Count] = []
        """The counts as it found them. It is empty until it has been taken."""
        self._charged = [change.amount for change in self._changes]
        self.settled: dict[str, int] = {}
        """By unit: what the request really used. Other units keep what was reserved."""

    @property
    def is_being_taken(self) -> bool:
        return self._question is not None

    async def check(self) -> None:
        """Refuse what doesn't fit, and reserve nothing. Only a doubt is taken to the store."""
        if not fit(self._changes, self._keeper.own.read(self._changes)):
            self._judge(await self._keeper.read(self._changes))

    async def take(self) -> None:
        """Reserve all of it, or none. If it is cancelled, it can be repeated."""
        told = None
        if (store := self._keeper.store) is not None:
            question = self._question = self._question or store.ask(self._changes)
            told = question.answer or await question.wait()
            self._question = None
        self._judge(before := self._keeper.own.apply(self._changes, told))
        self._before, self._is_in_store = before, told is not None

    def write(self) -> None:
        """Bring the counts up to date with ``settled``. It never waits, and any thread may."""
        changes = []
        with _settling:
            for index, count in enumerate(self._before if self.settled else ()):
                (key, quota, *_), charged = self._changes[index], self._charged[index]
                if more := self.settled.get(quota.unit, charged) - charged:
                    self._charged[index] += more
                    if not charged and (not count.used or count.ends <= monotonic()):
                        # This opens the window, to which a later settlement may give back.
                        ends = monotonic() + quota.window() + _LATENCY
                        self._before[index] = count._replace(ends=ends)
                    changes.append(Change(key, quota, more, ends=count.ends))
        if changes:
            self._keeper.own.apply(changes)
            # A store that never heard of the reservation has nothing to give back.
            changes = [change for change in changes if self._is_in_store or change.amount > 0]
        if changes and (store := self._keeper.store) is not None:
            store.ask(changes, will_wait=False)

    def close(self) -> None:
        self.is_closed = True
        if (question := self._question) is not None and self._keeper.store is not None:
            self._question = None
            self._keeper.store.afterwards(partial(self._give_back, question))
        elif self.settled:
            self.write()

    def _give_back(self, question: Question) -> None:
        """The request was cancelled while the store was reserving for it."""
        if (told := question.answer) is not None and fit(self._changes, told):
            self._before, self._is_in_store = self._keeper.own.apply(self._changes, told), True
            self.settled = {change.quota.unit: 0 for change in self._changes}
            self.write()

    def headers(self) -> list[tuple[str, str]]:
        """For the answer to a request that it admitted."""
        counts = [
            Count(count.used + self.settled.get(change.quota.unit, change.amount), count.ends)
            for change, count in zip(self._changes, self._before, strict=True)
        ]
        return _headers(self._changes, counts)

    def _judge(self, counts: Sequence[Count]) -> None:
        if fit(changes := self._changes, counts):
            return
        for quota in (change.quota for change in changes if change.ceiling < 0):
            detail = f"The body is larger than the whole quota of {_spelled(quota)}"
            raise _refusal(413, detail, quota)
        pairs = zip(changes, counts, strict=True)
        ends, quota = max((n.ends, change.quota) for change, n in pairs if n.used > change.ceiling)
        wait = _seconds_until(ends)
        detail = f"The quota of {_spelled(quota)} has no room for this until {wait:,} s from now"
        raise _refusal(429, detail, quota, ("retry-after", str(wait)), *_headers(changes, counts))


def _headers(changes: Sequence[Change], counts: Sequence[Count]) -> list[tuple[str, str]]:
    """Those of the IETF's draft on rate limits."""
    policies, states = [], []
    for change, (used, ends) in zip(changes, counts, strict=True):
        name, policy = _described(change.quota)
        policies.append(policy)
        states.append(f"{name};r={max(change.quota.amount - used, 0)};t={_seconds_until(ends)}")
    return [
        ("ratelimit-policy", ", ".join(policies)),
        ("ratelimit", ", ".join(states)),
        ("access-control-expose-headers", ", ".join(EXPOSED)),
    ]


def _seconds_until(ends: float) -> int:
    return max(math.ceil(ends - monotonic()), 1)


def _refusal(status: int, detail: str, quota: Quota, *headers: tuple[str, str]) -> LimitExceeded:
    amount, unit = quota.amount, f"{quota.unit}/{quota.period}"
    detail += citation(amount)
    return LimitExceeded(
        Refusal(status, detail, "quota", name_of(amount), int(amount), unit, headers=headers)
    )


def _spelled(quota: Quota) -> str:
    return format_amount(quota.amount, f"{quota.unit}/{quota.period}")


@lru_cache(maxsize=1024)
def _described(quota: Quota) -> tuple[str, str]:
    """Its name in both headers, and its item in RateLimit-Policy."""
    name = f'"{quota.unit}-per-{quota.period.replace(" ", "-")}"'
    word = "content-bytes" if quota.unit == "bytes" else quota.unit
    unit = "" if word == "requests" else f';qu="{word}"'
    return name, f"{name};q={quota.amount}{unit};w={quota.seconds}"
