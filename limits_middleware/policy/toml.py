"""Policy files."""

import codecs
import os
import tomllib
from pathlib import Path
from typing import Any

from limits_middleware.policy.route import RULE_GROUPS, RoutePolicy
from limits_middleware.rules.errors import PolicyError, unknown
from limits_middleware.rules.options import SETTINGS

# A saved file may name these, which are gone.
_RETIRED_SETTINGS = ("max_key_copies",)
_RETIRED_LIMITS = {
    "PROTECT_MAX_VALUES": 100_000,
    "PROTECT_MAX_KEY_COPIES": "64 MiB",
    "PROTECT_MAX_KEY_BYTES": "1 KiB",
    "MAX_UNION_TRIES": 256,
}


def read_policy(path: str | os.PathLike[str]) -> tuple[list[RoutePolicy], dict[str, Any]]:
    """The routes, and the other arguments for Policy."""
    try:
        text = _decode(Path(path).read_bytes())
        document = tomllib.loads(text)
    except OSError as error:
        raise PolicyError(f"can't be read: {error.strerror}.") from error
    except tomllib.TOMLDecodeError as error:
        raise PolicyError(f"not valid TOML: {error}.") from None
    _migrate(document, text)
    known = (*SETTINGS, "route", "limits", "preset", "prefix")
    for key in document:
        if key in RULE_GROUPS:
            raise PolicyError(f"{key} belong to a route: write [route.{key}] under a [[route]].")
        if key not in known:
            raise unknown("setting", key, known)
    if "prefix" in document and "preset" not in document:
        raise PolicyError(
            "prefix is for the routes of a preset. Add one, such as preset = 'openai'."
        )
    tables = document.pop("route", [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise PolicyError("start each route with [[route]], in double brackets.")
    return [_route(number, table) for number, table in enumerate(tables, 1)], document


def _migrate(document: dict[str, Any], text: str) -> None:
    """A retired setting is dropped, and a retired limit becomes one of the file's own."""
    routes = document.get("route")
    for table in (document, *(routes if isinstance(routes, list) else ())):
        for key in _RETIRED_SETTINGS if isinstance(table, dict) else ():
            table.pop(key, None)
    for name, value in _RETIRED_LIMITS.items():
        if name in text and isinstance(document.setdefault("limits", {}), dict):
            document["limits"].setdefault(name, value)


def _route(number: int, table: dict[str, Any]) -> RoutePolicy:
    if "match" not in table:
        raise PolicyError(f'route {number}: it needs a match, such as match = "POST /path".')
    return RoutePolicy(**table)


def _decode(data: bytes) -> str:
    """Editors on Windows add a BOM, and PowerShell writes UTF-16."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise PolicyError(f"not UTF-8, from byte {error.start}. Save it as UTF-8.") from None
    if "\0" in text:
        raise PolicyError("it has NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
