"""What one request has been charged and has reserved, and what it settles for."""

import math
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.quotas.counts import NO_CEILING, Change, Count, fit, key_for
from limits_middleware.quotas.keeper import CountKeeper
from limits_middleware.quotas.store import Question
from limits_middleware.refusal import LimitExceeded, Refusal, citation, format_amount, name_of
from limits_middleware.rules.quotas import WORDS_FOR_REQUESTS, Quota

EXPOSED = ("RateLimit", "RateLimit-Policy", "Retry-After")
"""The headers that a page on another origin may read."""

_SOON = 5  # seconds; a running request to a model has often ended by then
_settling = threading.Lock()  # A handler's thread may settle while its request ends.


class Reservation:
    """``check`` and ``take`` raise LimitExceeded: 429, or 413 for a body that could never fit.

    ``tokens`` is an estimate, for a route that counts them. The ``lenient`` quotas refuse nothing.
    """

    _question: Question | None = None
    is_closed = False

    def __init__(
        self,
        keeper: CountKeeper,
        quotas: Sequence[Quota],
        client: ClientKey,
        size: int,
        tokens: int = 0,
        *,
        lenient: Collection[Quota] = (),
        dry: bool = False,
    ) -> None:
        self._keeper = keeper
        self._changes: list[Change] = []
        self._estimates: dict[Quota, int] = {}
        for quota in quotas:
            key = key_for(quota, client, dry=dry)
            if quota in lenient:
                self._changes.append(Change(key, quota))
            elif quota.unit == "bytes":
                ceiling = quota.amount - size if size else NO_CEILING
                self._changes.append(Change(key, quota, size, ceiling))
            elif quota.unit == "tokens" and tokens:
                self._estimates[quota] = tokens
                estimate = min(tokens, int(quota.amount))  # Else a small quota would admit nothing.
                used = Change(key, quota, 0, quota.amount - estimate)
                self._changes += [used, used.reserving(estimate)]
            else:  # What is charged nothing yet still needs some to be left.
                amount = int(quota.unit in WORDS_FOR_REQUESTS)
                self._changes.append(Change(key, quota, amount, quota.amount - 1))
        self._before: list[Count] = []
        """The counts as it found them. It is empty until it has been taken."""
        self._charged: list[Count] = []
        """What it has added to each, and the end of the window in which it did."""
        self.settled: dict[str, int] = {}
        """By unit: what the request really used. Other units keep their estimates."""

    @property
    def is_being_taken(self) -> bool:
        return self._question is not None

    async def check(self) -> None:
        """Refuse what doesn't fit, and take nothing. Only a doubt is taken to the store."""
        if not fit(self._changes, self._keeper.own.read(self._changes)):
            self._judge(await self._keeper.read(self._changes))

    async def take(self) -> None:
        """Take all of it, or none. If it is cancelled, it can be repeated."""
        question = self._question = self._question or self._keeper.ask(self._changes)
        if question is not None:
            await question.wait()
        self._question = None
        counts = self._keeper.conclude(self._changes, question)
        self._judge(counts)
        self._before = counts
        self._keeper.open.add(self)
        pairs = zip(self._changes, counts, strict=True)
        self._charged = [Count(change.amount, count.ends) for change, count in pairs]

    def _due(self, change: Change) -> int:
        """What the request should now have in one count."""
        settled = self.settled.get(change.quota.unit)
        if change.is_reservation:
            return change.amount if settled is None and not self.is_closed else 0
        if settled is None and self.is_closed:
            return self._estimates.get(change.quota, change.amount)
        return change.amount if settled is None else settled

    def write(self) -> None:
        """Bring the counts up to date with ``settled``. It never waits, and any thread may."""
        with _settling:
            changes = {}
            for index, charged in enumerate(self._charged):
                more = self._due(self._changes[index]) - charged.used
                if more > 0 or (more < 0 and charged.ends > time.time()):
                    changes[index] = self._changes[index].by(more)
            counts = self._keeper.add([*changes.values()]) if changes else []
            for (index, change), count in zip(changes.items(), counts, strict=True):
                used, ends = self._charged[index]
                self._charged[index] = Count(used + change.amount, ends if used else count.ends)

    def close(self) -> None:
        self.is_closed = True
        if self._question is not None:  # The request was cancelled while it waited for the store.
            self._keeper.withdraw(self._question)
            self._question = None
        elif self.settled or self._estimates:
            self.write()
        self._keeper.open.discard(self)

    def headers(self) -> list[tuple[str, str]]:
        """For the answer to a request that it admitted."""
        pairs = zip(self._changes, self._before, strict=True)
        counts = [Count(count.used + self._due(change), count.ends) for change, count in pairs]
        return _headers(dict(_totals(self._changes, counts)))

    def _judge(self, counts: Sequence[Count]) -> None:
        if fit(self._changes, counts):
            return
        for quota in (change.quota for change in self._changes if change.ceiling < 0):
            detail = f"The body is larger than the whole quota of {_spelled(quota)}"
            raise _refusal(413, detail, quota)
        used_up = [
            (count.ends, count.used, change.quota)
            for change, count in zip(self._changes, counts, strict=True)
            if count.used > change.ceiling and not change.is_reservation
        ]
        if used_up:
            ends, used, quota = max(used_up)
            wait = _seconds_until(ends)
            state = "is used up" if used >= quota.amount else "has too little left for this request"
            detail = f"The quota of {_spelled(quota)} {state}, and starts again in {_span(wait)}"
        else:
            quota = min(self._estimates)
            wait = _SOON
            detail = f"Try again soon: your other requests may need the rest of {_spelled(quota)}"
        headers = _headers(dict(_totals(self._changes, counts)))
        raise _refusal(429, detail, quota, ("retry-after", str(wait)), *headers)


def _totals(changes: Sequence[Change], counts: Sequence[Count]) -> Iterator[tuple[Quota, Count]]:
    """Each quota with its count. One that has a reservation comes again, with that included."""
    for index, change in enumerate(changes):
        if change.is_reservation:
            used, ends = counts[index - 1]
            yield changes[index - 1].quota, Count(used + counts[index].used, ends)
        else:
            yield change.quota, counts[index]


def _headers(counts: Mapping[Quota, Count]) -> list[tuple[str, str]]:
    """Those of the IETF's drafts on rate limits. Draft 10 reads r and t, and draft 12 a and w."""
    policies = []
    states = []
    for quota, count in counts.items():
        name, policy = _described(quota)
        left = max(quota.amount - count.used, 0)
        seconds = _seconds_until(count.ends)
        policies.append(policy)
        states.append(f"{name};r={left};t={seconds};a={left};w={seconds}")
    return [
        ("ratelimit-policy", ", ".join(policies)),
        ("ratelimit", ", ".join(states)),
        ("access-control-expose-headers", ", ".join(EXPOSED)),
    ]


def _seconds_until(ends: float) -> int:
    return max(math.ceil(ends - time.time()), 1)


def _span(seconds: int) -> str:
    for name, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{math.ceil(seconds / length)} {name}"
    return "a second" if seconds == 1 else f"{seconds} seconds"


def _refusal(status: int, detail: str, quota: Quota, *headers: tuple[str, str]) -> LimitExceeded:
    amount = quota.amount
    unit = f"{quota.unit}/{quota.period}"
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
