"""Amounts as people write them: ``4096``, ``"64 KiB"``, ``"1.5mb"``, ``"500 ms"``."""

import math
import re
from decimal import Decimal
from typing import TypeAlias

from limits_middleware.limits.limit import AUTO as AUTO
from limits_middleware.limits.limit import UNLIMITED as UNLIMITED
from limits_middleware.rules.errors import PolicyError, unknown

Amount: TypeAlias = int | str
"""An integer, a size, a ``Limit`` or a limit's name."""

SIZES = {"B": 1, "bytes": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
SIZES |= {"KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
_SECONDS = {"ms": Decimal("0.001"), "s": Decimal(1), "seconds": Decimal(1), "min": Decimal(60)}
_QUANTITY = re.compile(r"\s*(-?\d+(?:_\d+|,\d{3}(?!\d))*(?:\.\d+)?)\s*([a-z]*)\s*", re.I | re.A)


def is_name(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\s*[A-Za-z_]\w*\s*", value) is not None


def is_duration(value: object) -> bool:
    """Whether ``value`` is written with a unit of time, like ``"30 s"``."""
    match = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    return match is not None and match[2].lower() in _SECONDS


def parse_amount(value: object, unit: str, *, signed: bool = False) -> int:
    """A whole number of ``unit``."""
    if isinstance(value, str):
        number, suffix = _split(value, "4096 or '64 KiB'")
        if suffix and unit == "seconds":
            number *= _SECONDS[_spelled(suffix, list(_SECONDS))]
        elif suffix and unit in ("bytes", "bytes/s", "chars"):
            number = Decimal(int(number * SIZES[_spelled(suffix, list(SIZES))]))
        elif suffix:
            raise PolicyError(f"{value!r} has a unit, but this is a plain number of {unit}.")
        if number != int(number):
            raise PolicyError(f"{value!r} is not a whole number of {unit}.")
        value = int(number)
    if isinstance(value, bool) or not isinstance(value, int):
        raise PolicyError(f"expected a whole number, a size or a limit's name, not {value!r}.")
    if value < 0 and not signed:
        raise PolicyError(f"must be 0 or more, not {value}.")
    if abs(value) >= UNLIMITED and not signed:
        raise PolicyError("is too large to be a cap.")
    return int(value)


def parse_seconds(value: object) -> float:
    if isinstance(value, str):
        number, suffix = _split(value, "30 or '500 ms'")
        value = float(number * _SECONDS[_spelled(suffix or "s", list(_SECONDS))])
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise PolicyError(f"expected a number of seconds, 0 or more, not {value!r}.")
    return int(value) if value == int(value) else value


def parse_share(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise PolicyError(f"expected a number above 0 and up to 1, such as 0.75, not {value!r}.")
    return value


def _split(text: str, example: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(text.replace("\xa0", " "))
    if match is None:
        raise PolicyError(f"can't read {text!r}. Write it like {example}.")
    return Decimal(match[1].replace(",", "")), match[2]


def _spelled(suffix: str, units: list[str]) -> str:
    for unit in units:
        if unit.lower() == suffix.lower():
            return unit
    raise unknown("unit", suffix, units)
