"""Counting what each client has used of its quotas.

A client's window opens with its first request, and its count starts again when the period has
passed. The process always keeps counts of its own. With a store they follow the store's answers,
so a client that has nothing left is refused without asking, and a failing store leaves us counting
on from where it stopped.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.refusal import LimitExceeded, Refusal, citation, format_amount, name_of
from limits_middleware.rules.quotas import Quota

if TYPE_CHECKING:
    from limits_middleware.capacity.quotas.store import Store

_EXPIRED_PER_CHARGE = 4  # more than a charge adds, so that old counts go as new ones come


class Charge(NamedTuple):
    """What one request would take of one quota."""

    key: tuple[ClientKey, bool, str, str, int]
    """It leaves out the amount, so that a new plan or a reload keeps the count."""
    quota: Quota
    amount: int


class Count(NamedTuple):
    used: int
    seconds_left: float


def charges_for(
    quotas: Sequence[Quota], client: ClientKey, size: int, *, requests: int = 1, dry: bool = False
) -> list[Charge]:
    """A dry run has counts of its own, so that it takes nothing from enforced routes."""
    amounts = {"bytes": size, "requests": requests}
    return [
        Charge((client, dry, quota.owner, quota.unit, quota.seconds), quota, amounts[quota.unit])
        for quota in quotas
        if amounts[quota.unit]
    ]


class Quotas:
    """The methods raise LimitExceeded: 429, or 413 for a body that could never fit."""

    def __init__(self, most_counts: int, store: "Store | None") -> None:
        self.store, self._most_counts, self._lock = store, most_counts, threading.Lock()
        # What was used, and when its window ends. The least recently used comes first.
        self._counts: OrderedDict[object, tuple[int, float]] = OrderedDict()

    def check(self, charges: Sequence[Charge]) -> None:
        """Refuse what is known not to fit, and charge nothing."""
        with self._lock:
            _judge(charges, self._local(charges, monotonic()))

    async def charge(
        self, charges: Sequence[Charge], asker: object, *, overdraw: bool = False
    ) -> None:
        """Charge all of them, or none. ``overdraw`` is for bytes that the app has had already.

        If it is cancelled, the same ``asker`` can call again without being charged twice.
        """
        store = self.store
        answer = await store.charge(charges, overdraw, asker) if store and charges else None
        with self._lock:
            now = monotonic()
            counts = answer or self._local(charges, now)
            fits = overdraw or all(
                c.amount + n.used <= c.quota.amount for c, n in zip(charges, counts, strict=True)
            )
            for charge, count in zip(charges, counts, strict=True):
                if used := count.used + (charge.amount if fits else 0):
                    self._counts[charge.key] = used, now + count.seconds_left
                    self._counts.move_to_end(charge.key)
            self._forget(now)
        if not fits:
            _judge(charges, counts)

    def _local(self, charges: Sequence[Charge], now: float) -> list[Count]:
        counts = []
        for charge in charges:
            used, ends = self._counts.get(charge.key, (0, now))
            if ends > now:
                self._counts.move_to_end(charge.key)
            counts.append(Count(used, ends - now) if ends > now else Count(0, charge.quota.seconds))
        return counts

    def _forget(self, now: float) -> None:
        counts = self._counts
        while len(counts) > self._most_counts:
            counts.popitem(last=False)
        for _ in range(min(_EXPIRED_PER_CHARGE, len(counts))):
            if next(iter(counts.values()))[1] > now:
                break
            counts.popitem(last=False)


def _judge(charges: Sequence[Charge], counts: Sequence[Count]) -> None:
    pairs = list(zip(charges, counts, strict=True))
    spent = [(n.seconds_left, c.quota) for c, n in pairs if c.amount + n.used > c.quota.amount]
    if not spent:
        return
    for quota in (charge.quota for charge in charges if charge.amount > charge.quota.amount):
        raise _refusal(413, f"The body is larger than the whole quota of {_spelled(quota)}", quota)
    seconds_left, quota = max(spent)
    wait = max(math.ceil(seconds_left), 1)
    headers = {
        "retry-after": str(wait),
        "ratelimit-policy": ", ".join(_policy_item(charge.quota) for charge in charges),
        "ratelimit": ", ".join(
            f"{_name(c.quota)};r={max(c.quota.amount - n.used, 0)};t={math.ceil(n.seconds_left)}"
            for c, n in pairs
        ),
    }
    detail = f"The quota of {_spelled(quota)} has no room for this until {wait:,} s from now"
    raise _refusal(429, detail, quota, *headers.items())


def _refusal(status: int, detail: str, quota: Quota, *headers: tuple[str, str]) -> LimitExceeded:
    amount, unit = quota.amount, f"{quota.unit}/{quota.period}"
    detail += citation(amount)
    return LimitExceeded(
        Refusal(status, detail, "quota", name_of(amount), int(amount), unit, headers=headers)
    )


def _spelled(quota: Quota) -> str:
    return format_amount(quota.amount, f"{quota.unit}/{quota.period}")


def _name(quota: Quota) -> str:
    return f'"{quota.unit}-per-{quota.period.replace(" ", "-")}"'


def _policy_item(quota: Quota) -> str:
    unit = ';qu="content-bytes"' if quota.unit == "bytes" else ""
    return f"{_name(quota)};q={quota.amount}{unit};w={quota.seconds}"
