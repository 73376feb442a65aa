"""Checking the settings that a policy is given, and resolving them to plain values."""

import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from types import MappingProxyType
from typing import Any, Self
from urllib.parse import urlsplit

from limits_middleware.dialects import DIALECTS
from limits_middleware.limits.limit import MIB
from limits_middleware.policy.switches import switches, variable_for
from limits_middleware.rules.amounts import AUTO, parse_seconds, parse_share
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.names import LimitTable, named, resolve
from limits_middleware.rules.options import SETTINGS, Option
from limits_middleware.rules.quotas import Written
from limits_middleware.scan.formats import FORMATS, format_named

_CLIENT = re.compile(r"address|header\s*:\s*([a-z0-9_.-]+)")
_CHOICES: dict[str, Collection[str]] = {
    "format": FORMATS,
    "mode": ("enforce", "report"),
    "oversized_lines": ("refuse", "skip"),
    "errors": [name for name, dialect in DIALECTS.items() if dialect.selectable],
}


class _StoreUrl(str):
    """It may have a password, so it is never shown."""

    def __repr__(self) -> str:
        return f"'{self.partition(':')[0]}://...'"

    @classmethod
    def checked(cls, value: object) -> Self:
        with suppress(ValueError):  # its message could quote a piece of the password
            text = str(value).strip()
            url = urlsplit(text)
            is_tcp = url.scheme in ("valkey", "valkeys", "redis", "rediss") and url.port != 0
            if (
                is_tcp and url.hostname and re.fullmatch(r"/?\d*", url.path)
            ) or url.scheme == "unix":
                return cls(text)
        raise PolicyError(
            "expected a file's path like /data/quotas.sqlite, or a URL like"
            " valkey://:PASSWORD@HOST:6379/0, with the password percent-encoded."
        )


def _store(value: object) -> str:
    """A URL that has lost its scheme mustn't become a file's name, with its password."""
    if isinstance(value, os.PathLike):
        return str(Path(value).expanduser())
    text = str(value).strip()
    is_path = re.search(r"^[~.]?\.?/|^[a-z]:\\|\.(sqlite3?|db)$", text, re.IGNORECASE)
    return _store(Path(text)) if is_path and "://" not in text else _StoreUrl.checked(value)


def is_dependency(value: object) -> bool:
    """Whether it is FastAPI's ``Depends(...)``."""
    return callable(getattr(value, "dependency", None))


def checked_settings(arguments: Mapping[str, Any], owner: str = "") -> Mapping[str, Any]:
    """The settings that were given. Amounts are checked later, once their names are known.

    ``owner`` is the match of the route that they belong to.
    """
    settings = {key: arguments[key] for key in SETTINGS if arguments.get(key, ...) is not ...}
    for key, value in settings.items():
        with at(key):
            settings[key] = Written.at(owner, value) if key == "quota" else _checked(key, value)
    return MappingProxyType(settings)


def resolve_settings(
    options: Mapping[str, Option], given: Mapping[str, object], names: LimitTable
) -> dict[str, Any]:
    """The arguments for RouteSettings or ProcessSettings."""
    resolved: dict[str, Any] = {}
    switched = switches()
    for key, option in options.items():
        with at(variable_for(key) if key in switched else key):
            value = (
                _checked(key, switched[key]) if key in switched else given.get(key, option.default)
            )
            resolved[key] = _amount(option, value, names) if option.unit else value
            if key == "max_memory" and resolved[key] < MIB:
                raise PolicyError(f"{value!r} is under 1 MiB. Give it a unit, as in '512 MiB'.")
    return resolved


def _amount(option: Option, value: object, names: LimitTable) -> float:
    if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
        return option.off
    if option.default == "auto" == str(value).strip().lower() and "auto" not in names:
        return AUTO
    if option.unit == "share":
        return parse_share(value)
    is_duration = option.unit == "seconds" and named(value, names) is None
    amount = parse_seconds(value) if is_duration else resolve(value, option.unit, names)
    if not amount and not option.may_be_zero:
        raise PolicyError('must be more than 0. To turn it off, use None ("none" in TOML).')
    return amount


def _checked(key: str, value: object) -> Any:
    if (key in ("errors", "client") and callable(value)) or (
        key == "client" and is_dependency(value)
    ):
        return value
    if key == "plan" and not (value is None or (isinstance(value, str) and value.isprintable())):
        raise PolicyError(f"expected a name, not {value!r}.")
    if key == "quota_store" and value is not None:
        return _store(value)
    if key == "client":
        found = isinstance(value, str) and _CLIENT.fullmatch(value.strip().lower())
        if not found:
            kinds = '"address", "header:NAME", a function or Depends(...)'
            raise PolicyError(f"expected {kinds}, not {value!r}.")
        return f"header:{found[1]}" if found[1] else "address"
    if key == "format" and isinstance(value, list | tuple) and value:
        names = tuple(dict.fromkeys(_word(key, name) for name in value))
        chosen = names[0] if len(names) == 1 else names
        format_named(chosen)
        return chosen
    if key in _CHOICES:
        return _word(key, value)
    if key in ("hold", "optional") and not isinstance(value, bool):
        raise PolicyError(f"expected true or false, not {value!r}.")
    if key in ("cost_factor", "weight") and (
        isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf
    ):
        raise PolicyError(f"expected a number above 0, not {value!r}.")
    if key == "spool_dir" and value is not None:
        if not isinstance(value, str | os.PathLike):
            raise PolicyError(f"expected a directory's path, not {value!r}.")
        return os.fspath(value)
    return value


def _word(key: str, value: object) -> str:
    if not isinstance(value, str) or value.strip().lower() not in _CHOICES[key]:
        raise unknown("value", value, _CHOICES[key])
    return value.strip().lower()
