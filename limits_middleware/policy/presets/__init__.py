"""Ready-made routes for well-known APIs.

Each is a TOML file here, whose routes take their rules from the sets in sets.toml. Every amount is
a named limit. The settings at a file's top go to each of its routes, and not to an app's others.
"""

import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from limits_middleware.policy.route import RoutePolicy, is_presets_amount
from limits_middleware.rules.errors import PolicyError, unknown
from limits_middleware.rules.options import SETTINGS
from limits_middleware.rules.paths import parse_path

_NAMES = ("anthropic", "openai")


def routes(name: object, prefix: object, overridden: Collection[str]) -> list[RoutePolicy]:
    """Settings that are ``overridden`` are left out, so that the routes inherit the policy's."""
    if not isinstance(name, str) or name.strip().lower() not in _NAMES:
        raise unknown("preset", name, _NAMES)
    if not isinstance(prefix, str) or "://" in prefix:
        raise PolicyError(f"prefix: expected a path, such as '/api', not {prefix!r}.")
    start = f"/{prefix.strip().strip('/')}" if prefix.strip(" /") else ""
    found = []
    for table, paths in _tables(name.strip().lower()):
        given = {key: value for key, value in table.items() if key in SETTINGS}
        settings = {k: v for k, v in given.items() if k not in overridden or k == "format"}
        matches = [f"{table.get('method', 'POST')} {start}{path}" for path in paths]
        found.append(RoutePolicy(matches, fields=_Fields(table).rules, **settings))
    return found


def _tables(name: str) -> Iterator[tuple[dict[str, Any], list[str]]]:
    """Each route with its paths. Many servers speak both APIs, so the other's follow, under /v1."""
    seen: set[tuple[str, str]] = set()
    for vendor in sorted(_NAMES, key=lambda one: one != name):
        for table in _read(vendor)["route"]:
            method = table.get("method", "POST")
            paths = [path for path in _paths(table) if vendor == name or "/v1/" in path]
            paths = [path for path in paths if (method, path) not in seen]
            seen.update((method, path) for path in paths)
            if paths:
                yield _read(vendor) | table, paths


def giving_way(routes: Sequence[RoutePolicy], overridden: Collection[str]) -> Iterator[RoutePolicy]:
    """The routes, without a preset's own values for settings that a policy over them gives."""
    for route in routes:
        own = [k for k, v in route.settings.items() if is_presets_amount(v) or v in _NAMES]
        dropped = [key for key in own if key in overridden and route.is_preset]
        kept = {key: value for key, value in route.settings.items() if key not in dropped}
        yield route.changed(settings=kept) if dropped else route


@cache
def _read(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


def _paths(table: Mapping[str, Any]) -> Iterator[str]:
    for key, before in (("anywhere", "/{prefix:path}"), ("paths", "/{prefix:path}/v1")):
        for path in table.get(key, ()):
            yield from (f"/v1/{path}", f"/{path}", f"{before}/{path}")


class _Fields:
    """A route's rules. A set that nests is written out once, and is ``same_as`` that elsewhere."""

    def __init__(self, route: Mapping[str, Any]) -> None:
        self.rules: dict[str, dict[str, Any]] = {}
        self._first: dict[str, str] = {}
        self._add_table(route["fields"], "$")
        instead = route.get("limits_instead", {})
        for options in self.rules.values():
            options |= {key: instead.get(str(value), value) for key, value in options.items()}
            if not route.get("counts_tokens", True):
                options.pop("tokens", None)

    def _add_table(self, table: Mapping[str, Any], place: str) -> None:
        for path, given in table.items():
            inner = _joined(place, path)
            for one in given if isinstance(given, list) else [given]:
                self._add(one, inner)
            if path == "*":
                named = (parse_path(other)[:1] for other in table)
                keys = [step for steps in named for step in steps if isinstance(step, str)]
                self.rules.setdefault(inner, {})["except_keys"] = keys or None

    def _add(self, given: str | Mapping[str, Any], place: str) -> None:
        if not isinstance(given, str):
            self.rules.setdefault(place, {}).update(given)
        elif given in self._first:
            self._add({"same_as": self._first[given]}, place)
        else:
            table = _read("sets")[given]
            if "*" in table or "[*]" in table:
                self._first[given] = place
            self._add_table(table, place)


def _joined(place: str, path: str) -> str:
    if "$" in (place, path):
        return path if place == "$" else place
    return place + path if path.startswith("[") else f"{place}.{path}"
