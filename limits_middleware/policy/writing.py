"""A policy as TOML, in the vocabulary that toml.py reads."""

import re
from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, TypeAlias

from limits_middleware.limits import Limit
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.settings import is_dependency
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.names import TABLE
from limits_middleware.rules.options import OPTIONS
from limits_middleware.rules.rule import options_of

Comments: TypeAlias = Mapping[tuple[str, str, str], str]
"""By route, group of rules and path. A setting has no group, and the policy's own no route."""

_NOTHING: Mapping[Any, Any] = MappingProxyType({})


def to_toml(
    routes: Iterable[RoutePolicy],
    settings: Mapping[str, Any] = _NOTHING,
    limits: Mapping[str, Any] = _NOTHING,
    comments: Comments = _NOTHING,
) -> str:
    """Raises PolicyError for a setting that is a function."""
    writer = _Writer(comments)
    top = [*writer.lines("", "", _written(settings))]
    below = [line for route in routes for line in writer.route(route)]
    named = {
        name: _amount(name, value) for name, value in (writer.own_limits | dict(limits)).items()
    }
    if named:
        top += ["", "[limits]", *writer.lines("", "limits", named)]
    return "\n".join([*top, *below, ""]).lstrip("\n")


def _written(settings: Mapping[str, Any]) -> dict[str, Any]:
    for key in filter(
        lambda key: callable(settings[key]) or is_dependency(settings[key]), settings
    ):
        raise PolicyError(f"{key} is a function, which TOML can't hold.")
    # For an amount, None turns it off. For the rest it is the same as saying nothing.
    return {
        key: "none" if value in (None, ()) else value
        for key, value in settings.items()
        if value is not None or OPTIONS[key].unit
    }


def _amount(name: str, value: Any) -> Any:
    if not isinstance(value, Limit) or (value.name != name and value.name in TABLE):
        return value
    return f"{int(value)} B" if value.unit == "bytes" else int(value)


class _Writer:
    def __init__(self, comments: Comments) -> None:
        self._comments = comments
        self.own_limits: dict[str, Limit] = {}

    def route(self, route: RoutePolicy) -> Iterator[str]:
        yield from ("", "[[route]]")
        yield from self.lines(route.name, "", {"match": route.match, **_written(route.settings)})
        groups = [("fields", "fields", route.fields), ("query", "query", route.query)]
        for kind, by_name in (("tools", route.tools), ("methods", route.methods)):
            groups += [(f"{kind}.{n}", f"{kind}.{_key(n)}", rules) for n, rules in by_name.items()]
        for group, header, rules in groups:
            if rules or "." in group:
                yield f"[route.{header}]"
                yield from self.lines(
                    route.name, group, {p: options_of(r) for p, r in rules.items()}
                )

    def lines(self, route: str, group: str, table: Mapping[str, Any]) -> Iterator[str]:
        for key, value in table.items():
            comment = self._comments.get((route, group, key))
            yield f"{_key(key)} = {self._value(value)}" + (f"  # {comment}" if comment else "")

    def _value(self, value: Any) -> str:
        if isinstance(value, Limit):
            if value is not TABLE.get(value.name):
                self.own_limits[value.name] = value
            return quoted(value.name)
        if isinstance(value, Mapping):
            pairs = ", ".join(f"{key} = {self._value(inner)}" for key, inner in value.items())
            return f"{{ {pairs} }}" if pairs else "{}"
        if isinstance(value, tuple):
            return f"[{', '.join(map(self._value, value))}]"
        return quoted(value) if isinstance(value, str) else repr(value).lower()


def _key(text: str) -> str:
    return text if re.fullmatch(r"[A-Za-z0-9_-]+", text) else quoted(text)


def quoted(text: str) -> str:
    """In ASCII, so that no console or redirection can spoil it."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + re.sub(r"[^ -~]", lambda found: f"\\U{ord(found[0]):08X}", escaped) + '"'
