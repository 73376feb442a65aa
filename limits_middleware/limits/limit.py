"""The type of the table's entries."""

import re
from collections.abc import Callable
from typing import Any, Self

UNLIMITED = 1 << 62
"""Stands for "no cap". It leaves room to add to it in 64 bits."""
AUTO = UNLIMITED + 1
"""Stands for a cap that is found by measuring. Until then there is none."""

KIB = 2**10
MIB = 2**20
GIB = 2**30


class Limit(int):
    """An ``int`` that knows its name, so that a refusal can say which limit was met.

    ``overflow`` is what happens past it, ``reason`` is why it exists (for operators),
    and ``hint`` is what a refused client can do about it.
    """

    name: str
    unit: str
    overflow: str
    reason: str
    hint: str

    def __new__(
        cls,
        name: str,
        value: int,
        unit: str = "bytes",
        hint: str = "",
        *,
        overflow: str = "refuse",
        reason: str = "",
    ) -> Self:
        # A name travels in environment variables, metric labels and close frames.
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
            raise ValueError(f"{name!r} can't name a limit: use up to 64 letters, digits and _")
        if isinstance(value, bool) or not isinstance(value, int) or value < 0:
            raise ValueError(f"{name} must be a whole number of 0 or more, not {value!r}")
        self = super().__new__(cls, value)
        vars(self).update(name=name, unit=unit, hint=hint, overflow=overflow, reason=reason)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.name, int(self)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a Limit is immutable")

    def __repr__(self) -> str:
        return f"Limit({self.name!r}, {int(self)}, unit={self.unit!r})"

    def __str__(self) -> str:
        return str(int(self))


def _entry(overflow: str) -> Callable[..., Limit]:
    def make(name: str, value: int, unit: str, reason: str, hint: str = "") -> Limit:
        return Limit(name, value, unit, hint, overflow=overflow, reason=reason)

    return make


# Each makes an entry, and is named for what happens past its value.
refused = _entry("refuse")
clamped = _entry("clamp")
cut = _entry("cut short")
split = _entry("split")
dropped = _entry("drop")
setting = _entry("setting")
