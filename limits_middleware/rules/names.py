"""Named limits, resolved for one policy: explicit, else the environment, else the default."""

import os
from collections.abc import Iterable, Iterator, Mapping

from limits_middleware import limits
from limits_middleware.limits import Limit
from limits_middleware.rules.amounts import Amount, is_name, parse_amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.memory import default_budget


class LimitTable(Mapping[str, Limit]):
    """``policy.limits``: the constant table with this policy's values, by attribute or key."""

    def __init__(self, explicit: Mapping[str, Amount], used: Iterable[Limit] = ()) -> None:
        self._explicit = dict(explicit)
        self._defaults = {"DEFAULT_BUDGET": default_budget(), **limits._TABLE}
        self._sources: dict[str, str] = {}
        self._resolved: dict[str, Limit] = {}
        own: dict[str, Limit] = {}
        for limit in used:
            if limit is limits._TABLE.get(limit.name):
                continue
            if own.setdefault(limit.name, limit) != limit:
                raise PolicyError(f"two different limits are named {limit.name}.")
        self._defaults |= own
        self._own = set(own)
        for name in {**self._defaults, **self._explicit}:
            self._resolve(name, ())

    def _resolve(self, name: str, asking: tuple[str, ...]) -> Limit:
        if name in self._resolved:
            return self._resolved[name]
        if name in asking:
            raise PolicyError(f"{name} is defined in terms of itself.")
        if not is_name(name):
            raise PolicyError(f"limits: {name!r} can't name a limit: use letters, digits and _.")
        base = self._defaults.get(name)
        given, source = self._given(name, base)
        with at(f"LIMITS_{name}" if source == "environment" else f"limits.{name}"):
            if isinstance(given, Limit) and given.name != name and given.name in self._defaults:
                given = given.name
            if isinstance(given, str) and is_name(given):
                if given.strip() not in self._defaults | self._explicit:
                    raise unknown("limit", given, [*self._defaults, *self._explicit])
                given = self._resolve(given.strip(), (*asking, name))
            if source == "derived":
                inner = {n: self._resolve(n, (*asking, name)) for n in _PLAIN}
                given = limits._DERIVED[name](inner)
            if base is None:
                base = given if isinstance(given, Limit) else Limit("_", 0)
            value = parse_amount(given, base.unit)
            try:
                limit = Limit(
                    name, value, base.unit, base.hint, overflow=base.overflow, reason=base.reason
                )
            except ValueError as error:
                raise PolicyError(str(error)) from None
        self._resolved[name], self._sources[name] = limit, source
        return limit

    def _given(self, name: str, default: Limit | None) -> tuple[object, str]:
        if name in self._explicit:
            return self._explicit[name], "policy"
        if from_environment := os.environ.get(f"LIMITS_{name}", "").strip():
            return from_environment, "environment"
        if name in self._own:
            return default, "policy"
        return default, "derived" if name in limits._DERIVED else "default"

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


_PLAIN = [name for name in limits._TABLE if name not in limits._DERIVED]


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


def source_of(amount: float, table: LimitTable) -> str:
    """Where a value came from: default, derived, environment or policy."""
    return table._sources[amount.name] if isinstance(amount, Limit) else "policy"
