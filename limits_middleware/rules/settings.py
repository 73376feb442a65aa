"""The settings of a route and of the whole process, checked and resolved."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, get_args

from limits_middleware.refusal import Refusal
from limits_middleware.rules.amounts import UNLIMITED, parse_seconds
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.names import LimitTable, named, resolve

Format: TypeAlias = Literal["auto", "json", "jsonl", "form", "raw", "mcp", "jsonrpc"]
Mode: TypeAlias = Literal["enforce", "report"]
OversizedLines: TypeAlias = Literal["refuse", "skip"]
Errors: TypeAlias = Literal["problem", "openai"] | Callable[[Refusal], Any]

RPC_FORMATS = ("mcp", "jsonrpc")

# Each setting that is an amount: its unit, and the status past it.
AMOUNTS = {
    "max_body": ("bytes", 413),
    "max_depth": ("levels", 422),
    "max_values": ("items", 422),
    "max_number_chars": ("chars", 422),
    "max_key_bytes": ("bytes", 413),
    "max_string_bytes": ("bytes", 413),
    "max_container_items": ("items", 422),
    "max_line": ("bytes", 413),
    "max_lines": ("items", 422),
    "max_parts": ("items", 422),
    "max_part_bytes": ("bytes", 413),
    "idle_timeout": ("seconds", 408),
    "min_rate": ("bytes/s", 408),
    "budget": ("bytes", 503),
    "max_wait": ("seconds", 503),
    "spool_after": ("bytes", None),
    "max_spool": ("bytes", 503),
    "max_drain": ("bytes", None),
}
_CHOICES = {
    "format": get_args(Format),
    "mode": get_args(Mode),
    "oversized_lines": get_args(OversizedLines),
    "errors": ("problem", "openai"),
}
_NOT_ZERO = ("idle_timeout", "max_number_chars", "budget")


@dataclass(frozen=True, slots=True)
class RouteSettings:
    """An amount that a policy leaves out is the table's ``DEFAULT_<NAME>``, or UNLIMITED."""

    max_body: int
    max_depth: int
    max_values: int
    max_number_chars: int
    max_key_bytes: int
    max_string_bytes: int
    max_container_items: int
    max_line: int
    max_lines: int
    max_parts: int
    max_part_bytes: int
    idle_timeout: float
    min_rate: int
    oversized_lines: OversizedLines = "refuse"
    format: Format = "auto"
    errors: Errors | None = None
    mode: Mode = "enforce"
    hold: bool = True
    cost_factor: float = 1.0


@dataclass(frozen=True, slots=True)
class ProcessSettings:
    budget: int
    max_wait: float
    spool_after: int
    max_spool: int
    max_drain: int
    spool_dir: str | None = None


ROUTE_KEYS = tuple(field.name for field in fields(RouteSettings))
PROCESS_KEYS = tuple(field.name for field in fields(ProcessSettings))


def resolve_settings(
    keys: tuple[str, ...], given: Mapping[str, object], table: LimitTable
) -> dict[str, Any]:
    """The arguments for RouteSettings or ProcessSettings."""
    resolved = {}
    for key in keys:
        with at(key):
            if key in AMOUNTS:
                resolved[key] = _amount(
                    key, given.get(key, table.get(f"DEFAULT_{key.upper()}")), table
                )
            elif key in given:
                resolved[key] = check_choice(key, given[key])
    return resolved


def _amount(key: str, value: object, table: LimitTable) -> float:
    unit = AMOUNTS[key][0]
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return 0 if key == "min_rate" else UNLIMITED
    amount: float
    if unit == "seconds" and named(value, table) is None:
        amount = parse_seconds(value)
    else:
        amount = resolve(value, unit, table)
    if not amount and key in _NOT_ZERO:
        raise PolicyError('must be more than 0. To turn it off, use None ("none" in TOML).')
    return amount


def check_choice(key: str, value: object) -> Any:
    """The value of a setting that is not an amount."""
    if key == "errors" and callable(value):
        return value
    if key in _CHOICES:
        word = value.strip().lower() if isinstance(value, str) else value
        if word not in _CHOICES[key]:
            raise unknown("value", value, _CHOICES[key])
        return word
    if key == "hold" and not isinstance(value, bool):
        raise PolicyError(f"expected true or false, not {value!r}.")
    if key == "cost_factor" and (
        isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf
    ):
        raise PolicyError(f"expected a number above 0, not {value!r}.")
    if key == "spool_dir" and value is not None:
        if not isinstance(value, str | os.PathLike):
            raise PolicyError(f"expected a directory's path, not {value!r}.")
        return os.fspath(value)
    return value
