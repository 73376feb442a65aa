"""Quotas as people write them: ``"100 MiB/hour"``, ``"600/minute"``, ``"50000 tokens/month"``."""

import calendar
import re
import time
from collections.abc import Iterable
from difflib import get_close_matches
from typing import NamedTuple, Self

from limits_middleware.rules.amounts import SIZES, is_name
from limits_middleware.rules.errors import PolicyError, unknown
from limits_middleware.rules.names import LimitTable, resolve

MONTH = 2_629_746
"""The seconds in an average month. It stands for the calendar's month, in UTC."""

_PERIODS = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400, "week": 604_800, "month": MONTH}
_SHORT_PERIODS = {"s": "second", "sec": "second", "min": "minute", "h": "hour", "d": "day"}
_DIVIDER = re.compile(r"/|\sper\s", re.IGNORECASE)
_UNIT = re.compile(r"\s([a-z]\w{0,31})\Z", re.IGNORECASE | re.ASCII)
_SPELLINGS = {"request": "requests", "req": "requests", "reqs": "requests", "token": "tokens"}
_SIZE_UNITS = {unit.lower() for unit in SIZES}
_ABBREVIATED = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*([kmg])\b", re.IGNORECASE | re.ASCII)
_PERIOD = re.compile(r"(calendar[\s-]|\d{0,6})\s*([a-z]+)", re.ASCII)
WORDS_FOR_REQUESTS = frozenset(
    ["requests", "calls", "hits", "queries", "messages", "attempts", "tries", "times"]
)
"""A request uses one of these, unless the app settles another amount."""
LARGEST = 2**52  # The store's scripts count in floating point.


class Quota(NamedTuple):
    amount: int
    unit: str
    """Such as "requests", "bytes" or "tokens". Any other word is the app's to count."""
    seconds: int
    owner: str
    """Where it is counted: a route's match, or "" for the whole policy."""
    is_calendar: bool = False
    """Its window ends with the day or the month, in UTC."""

    @property
    def period(self) -> str:
        if self.is_calendar and self.seconds != MONTH:
            return "calendar day"
        name, length = max(
            (p for p in _PERIODS.items() if self.seconds % p[1] == 0), key=lambda p: p[1]
        )
        return name if self.seconds == length else f"{self.seconds // length} {name}s"

    def window_end(self, now: float) -> float:
        """When a window would end if it opened now."""
        if not self.is_calendar:
            return now + self.seconds
        if self.seconds != MONTH:
            return (now // self.seconds + 1) * self.seconds
        year, month, *_ = time.gmtime(now)
        return calendar.timegm((year + month // 12, month % 12 + 1, 1, 0, 0, 0))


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
    return [(amount, "items" if unit else "bytes") for amount, unit, *_ in map(_split, written)]


def resolve_quotas(written: tuple[str, ...], names: LimitTable) -> tuple[Quota, ...]:
    """Of two with the same unit and period, only the smaller is kept."""
    quotas: dict[Quota, Quota] = {}
    for text in written:
        given, unit, seconds, is_calendar = _split(text)
        amount = resolve(given, unit or "bytes", names)
        if not 0 < amount < LARGEST:
            raise PolicyError(
                f'{text!r} must allow something, and less than 2^52. "none" is no quota.'
            )
        is_bytes = getattr(amount, "unit", "") == "bytes" if is_name(given) else given[-1].isalpha()
        unit = unit or ("bytes" if is_bytes else "requests")
        quota = Quota(amount, unit, seconds, getattr(written, "owner", ""), is_calendar)
        kind = quota._replace(amount=0)
        quotas[kind] = min(quota, quotas.get(kind, quota))
    return tuple(quotas.values())


def unit_named(word: str) -> str:
    return _SPELLINGS.get(word.lower(), word.lower())


def _split(text: object) -> tuple[str, str, int, bool]:
    """The amount as written, its unit (empty for a size or a bare number), and the period."""
    halves = [half.strip() for half in _DIVIDER.split(text)] if isinstance(text, str) else []
    if len(halves) != 2 or not halves[0] or not (period := _PERIOD.fullmatch(halves[1].lower())):
        raise PolicyError(
            f"can't read {text!r}. Write it like '600 requests/minute' or '1 GiB/day'."
        )
    name = _SHORT_PERIODS.get(period[2]) or period[2].removesuffix("s")
    if name not in _PERIODS:
        raise unknown("period", period[2], _PERIODS)
    says_calendar = period[1].startswith("calendar")
    if says_calendar and name not in ("day", "month"):
        raise PolicyError(f"{text!r}: only a day or a month can be the calendar's.")
    is_calendar = says_calendar or name == "month"
    seconds = _PERIODS[name] * (1 if says_calendar else int(period[1] or 1))
    if not seconds:
        raise PolicyError(f"{text!r} has no period.")
    if name == "month" and seconds != MONTH:
        raise PolicyError(f"{text!r}: a month is the calendar's. Write a longer period in days.")
    short = _ABBREVIATED.match(halves[0])
    if short:
        number = round(float(short[1]) * 1000 ** ("kmg".index(short[2].lower()) + 1))
        raise PolicyError(f"{text!r}: write {number} in place of {short[0]!r}.")
    found = _UNIT.search(halves[0])
    if not found or found[1].lower() in _SIZE_UNITS:
        return halves[0], "", seconds, is_calendar
    # Nothing would ever count a misspelled unit.
    unit = unit_named(found[1])
    ours = ["requests", "tokens", *_SIZE_UNITS]
    if unit not in ours and get_close_matches(unit, ours, cutoff=0.8):
        raise unknown("unit", found[1], ["requests", "tokens", *SIZES])
    return halves[0][: found.start()].strip(), unit, seconds, is_calendar
