"""Named limits, resolved for one policy: explicit, else the environment, else the default."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from limits_middleware import limits
from limits_middleware.limits import Limit, memory_service, presets
from limits_middleware.rules.amounts import UNLIMITED, Amount, is_duration, is_name, parse_amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.memory import memory_defaults

TABLE = {name: entry for name, entry in vars(limits).items() if isinstance(entry, Limit)}
"""The constant table, by name."""
DERIVED = {**memory_service.DERIVED, **presets.FOLLOWING}


class LimitTable(Mapping[str, Limit]):
    """``policy.limits``: the constant table with this policy's values, by attribute or key.

    ``uses`` has each amount that the policy mentions, with the unit of the place where it stands.
    """

    def __init__(
        self, explicit: Mapping[str, Amount], uses: Sequence[tuple[Any, str]] = ()
    ) -> None:
        self._explicit = dict(explicit)
        self._sources: dict[str, str] = {}
        self._resolved: dict[str, Limit] = {}
        self._units = {use.strip(): unit for use, unit in reversed(uses) if isinstance(use, str)}
        self._own: dict[str, Limit] = {}
        for limit, _ in uses:
            is_own = isinstance(limit, Limit) and limit is not TABLE.get(limit.name)
            if is_own and self._own.setdefault(limit.name, limit) != limit:
                raise PolicyError(f"two different limits are named {limit.name}.")
        self._defaults = {**memory_defaults(), **TABLE, **self._own}
        for name in {**self._defaults, **self._explicit}:
            self._resolve(name, ())

    def source_of(self, amount: float) -> str:
        """Where a value came from: default, derived, environment or policy."""
        return self._sources[amount.name] if isinstance(amount, Limit) else "policy"

    def _resolve(self, name: str, asking: tuple[str, ...]) -> Limit:
        if name in self._resolved:
            return self._resolved[name]
        if name in asking:
            raise PolicyError(f"{name} is defined in terms of itself.")
        if name not in self._defaults and not is_name(name):
            raise PolicyError(f"limits: {name!r} can't name a limit: use letters, digits and _.")
        base = self._defaults.get(name)
        given, source = self._given(name, base)
        if source == "default" and base is not None:
            self._resolved[name] = base
            self._sources[name] = source
            return base
        with at(f"LIMITS_{name}" if source == "environment" else f"limits.{name}"):
            if isinstance(given, Limit) and given.name != name and given.name in self._defaults:
                given = given.name
            if isinstance(given, str) and is_name(given):
                if given.strip() not in self._defaults | self._explicit:
                    raise unknown("limit", given, [*self._defaults, *self._explicit])
                if name in self._units:
                    self._units.setdefault(given.strip(), self._units[name])
                given = self._resolve(given.strip(), (*asking, name))
            if source == "derived":
                inner = {n: self._resolve(n, (*asking, name)) for n in _PLAIN}
                given = DERIVED[name](inner)
            if base is None:  # a name of the policy's own takes the unit of its use
                unit = self._units.get(name, "seconds" if is_duration(given) else "bytes")
                written_in = "seconds" if unit == "seconds" else "bytes"
                base = given if isinstance(given, Limit) else Limit("_", 0, unit)
            else:
                written_in = base.unit
            is_off = isinstance(given, Limit) and given == UNLIMITED
            value = UNLIMITED if is_off else parse_amount(given, written_in)
            try:
                limit = Limit(
                    name, value, base.unit, base.hint, overflow=base.overflow, reason=base.reason
                )
            except ValueError as error:
                raise PolicyError(str(error)) from None
        self._resolved[name] = limit
        self._sources[name] = source
        return limit

    def _given(self, name: str, default: Limit | None) -> tuple[object, str]:
        if name in self._explicit:
            return self._explicit[name], "policy"
        from_environment = os.environ.get(f"LIMITS_{name}", "").strip()
        if from_environment:
            return from_environment, "environment"
        if name in self._own:
            return default, "policy"
        return default, "derived" if name in DERIVED else "default"

    def __getitem__(self, name: str) -> Limit:
        return self._resolved[name]

    def __getattr__(self, name: str) -> Limit:
        if name.startswith("_") or name not in self._resolved:
            raise AttributeError(f"no limit is named {name}")
        return self._resolved[name]

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError("a policy's limits are immutable")
        super().__setattr__(name, value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._resolved)

    def __len__(self) -> int:
        return len(self._resolved)

    def clamp_recall_limit(self, limit: int) -> int:
        return min(limit, int(self.MAX_RECALL_LIMIT))

    def clamp_hops(self, hops: int) -> int:
        return min(hops, int(self.MAX_WHY_HOPS))

    def clamp_token_budget(self, tokens: int) -> int:
        return min(tokens, int(self.MAX_TOKEN_BUDGET))

    metadata_bytes = staticmethod(limits.metadata_bytes)


_PLAIN = [name for name in TABLE if name not in DERIVED]


def named(value: object, table: LimitTable) -> Limit | None:
    """The table's limit, if ``value`` is a ``Limit`` or a name."""
    if isinstance(value, Limit):
        return table[value.name]
    if isinstance(value, str) and is_name(value):
        if value.strip() not in table:
            raise unknown("limit", value, table)
        return table[value.strip()]
    return None


def resolve(value: object, unit: str, table: LimitTable, *, signed: bool = False) -> int:
    """``value`` as a number; a ``Limit`` if it had a name."""
    limit = named(value, table)
    return parse_amount(value, unit, signed=signed) if limit is None else limit
