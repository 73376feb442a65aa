"""Quotas as people write them: ``"100 MiB/hour"``, ``"600 requests/minute"``."""

import re
from collections.abc import Iterable
from typing import NamedTuple, Self

from limits_middleware.rules.amounts import is_name
from limits_middleware.rules.errors import PolicyError, unknown
from limits_middleware.rules.names import LimitTable, resolve

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800}
_SHORT_PERIODS = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "d": "day"}
_DIVIDER = re.compile(r"/|\sper\s", re.IGNORECASE)
_REQUESTS = re.compile(r"\s(?:requests?|req)\Z", re.IGNORECASE)
_PERIOD = re.compile(r"(\d{0,6})\s*([a-z]+)", re.ASCII)
_LARGEST = 2**52  # the store's scripts count in floating point


class Quota(NamedTuple):
    amount: int
    unit: str
    """Either "requests" or "bytes"."""
    seconds: int
    owner: str
    """Where it is counted: a route's match, or "" for the whole policy."""

    @property
    def period(self) -> str:
        name, length = max(
            (p for p in _PERIODS.items() if self.seconds % p[1] == 0), key=lambda p: p[1]
        )
        return name if self.seconds == length else f"{self.seconds // length} {name}s"


class Written(tuple[str, ...]):
    """A ``quota`` setting. It knows where it was written, since ``merge`` may copy it elsewhere."""

    owner = ""

    @classmethod
    def at(cls, owner: str, value: object) -> Self:
        if isinstance(value, cls):
            return value
        is_off = value is None or (isinstance(value, str) and value.strip().lower() == "none")
        written = cls(() if is_off else value if isinstance(value, list | tuple) else [value])  # type: ignore[list-item]
        for text in written:
            _split(text)
        written.owner = owner
        return written


def amounts_in(written: Iterable[str]) -> list[tuple[str, str]]:
    """Each amount as it is written, with the unit that a limit of that name should have."""
    return [
        (amount, "items" if counted else "bytes") for amount, counted, _ in map(_split, written)
    ]


def resolve_quotas(written: tuple[str, ...], names: LimitTable) -> tuple[Quota, ...]:
    """Of two with the same unit and period, only the smaller is kept."""
    quotas: dict[tuple[str, int], Quota] = {}
    for text in written:
        given, counted, seconds = _split(text)
        amount = resolve(given, "requests" if counted else "bytes", names)
        if not 0 < amount < _LARGEST:
            raise PolicyError(
                f'{text!r} must allow something, and less than 2^52. "none" is no quota.'
            )
        is_bytes = getattr(amount, "unit", "") == "bytes" if is_name(given) else given[-1].isalpha()
        unit = "bytes" if is_bytes and not counted else "requests"
        quota = Quota(amount, unit, seconds, getattr(written, "owner", ""))
        quotas[unit, seconds] = min(quota, quotas.get((unit, seconds), quota))
    return tuple(quotas.values())


def _split(text: object) -> tuple[str, bool, int]:
    """The amount as written, whether it says "requests", and the period in seconds."""
    halves = [half.strip() for half in _DIVIDER.split(text)] if isinstance(text, str) else []
    if len(halves) != 2 or not halves[0] or not (period := _PERIOD.fullmatch(halves[1].lower())):
        raise PolicyError(
            f"can't read {text!r}. Write it like '600 requests/minute' or '1 GiB/day'."
        )
    name = _SHORT_PERIODS.get(period[2]) or period[2].removesuffix("s")
    if name not in _PERIODS:
        raise unknown("period", period[2], _PERIODS)
    if not (seconds := int(period[1] or 1) * _PERIODS[name]):
        raise PolicyError(f"{text!r} has no period.")
    amount, counted = _REQUESTS.subn("", halves[0])
    return amount.strip(), bool(counted), seconds
