"""A route as it is written. compiled.py turns it into what requests run against."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, Unpack

from limits_middleware.policy.matching import Match
from limits_middleware.policy.settings import checked_settings
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.options import PROCESS_SETTINGS, ROUTE_SETTINGS, RouteArguments
from limits_middleware.rules.paths import parse_name, parse_path
from limits_middleware.rules.rule import Rule, Rules, read_rules
from limits_middleware.scan.formats import format_named

RULE_GROUPS = ("fields", "query", "tools", "methods")
_LONGEST_SHOWN = 120  # characters


def shown_name(name: str, longest: int = _LONGEST_SHOWN) -> str:
    """A route's name for a table or a label. Of a long list of matches, only the first is shown."""
    first, _, others = name.partition(" | ")
    return f"{first} | ..." if others and len(name) > longest else name


def is_presets_amount(amount: object) -> bool:
    """Whether an amount on a preset's route is the preset's own, and not one that a user gave."""
    return isinstance(amount, str) and amount.startswith("LLM_")


def _unknown_key(key: object) -> PolicyError:
    if key in PROCESS_SETTINGS:
        return PolicyError(f"{key!r} is a setting of the whole policy, not of a route.")
    return unknown("setting", key, (*ROUTE_SETTINGS, *RULE_GROUPS, "match"))


@dataclass(frozen=True, init=False)
class RoutePolicy:
    """Rules and settings for the requests that ``match``, such as ``"POST /items/{id}"``.

    ``match`` may be a list: its requests then share one route, with its seats and quotas.
    ``fields`` are rules for the body and ``query`` for query parameters. ``tools`` (MCP) and
    ``methods`` (JSON-RPC) have rules by name, whose paths start at the arguments.
    """

    match: str | tuple[str, ...]
    fields: Mapping[str, Rule]
    query: Mapping[str, Rule]
    tools: Mapping[str, Mapping[str, Rule]]
    methods: Mapping[str, Mapping[str, Rule]]
    settings: Mapping[str, Any]
    owner: str = field(default="", compare=False, repr=False)
    """For a part of a route that ``merge`` has split: that route's name. They share its seats."""

    def __init__(
        self,
        /,
        match: str | Sequence[str],
        *,
        fields: Rules | None = None,
        query: Rules | None = None,
        tools: Mapping[str, Rules] | None = None,
        methods: Mapping[str, Rules] | None = None,
        **given: Unpack[RouteArguments],
    ) -> None:
        with at(f"route {match!r}"):
            for key in given.keys() - ROUTE_SETTINGS.keys():
                raise _unknown_key(key)
            given_matches = [*match] if isinstance(match, list | tuple) and match else [match]
            for text in given_matches:
                Match.parse(text)
            matches = tuple(str(text).strip() for text in given_matches)
            settings = checked_settings(given, " ".join(" | ".join(matches).split()))
            reader = _path_or_name  # which it is can depend on the policy's format
            if "format" in settings:
                format = format_named(settings["format"])
                reader = parse_name if format.flat else parse_path
            with at("fields"):
                own_fields = MappingProxyType(read_rules({} if fields is None else fields, reader))
            with at("query"):
                own_query = MappingProxyType(read_rules({} if query is None else query, parse_name))
            vars(self).update(
                match=matches[0] if len(matches) == 1 else matches,
                fields=own_fields,
                query=own_query,
            )
            vars(self).update(tools=_by_name("tools", tools), methods=_by_name("methods", methods))
            vars(self).update(settings=settings)

    def changed(self, **members: Mapping[str, Any]) -> "RoutePolicy":
        """A copy with other ``settings`` or ``fields``, which have been checked already."""
        changed = copy(self)
        vars(changed).update({name: MappingProxyType(given) for name, given in members.items()})
        return changed

    @property
    def is_preset(self) -> bool:
        return bool(self.settings.get("optional"))

    @property
    def matches(self) -> tuple[str, ...]:
        return (self.match,) if isinstance(self.match, str) else self.match

    @property
    def name(self) -> str:
        """What the log, the metrics and the inventory call it."""
        return " | ".join(self.matches)


def _path_or_name(text: object) -> Any:
    try:
        return parse_path(text)
    except PolicyError:
        if not (isinstance(text, str) and text.endswith("[]")):
            raise
        return parse_name(text)


def _by_name(group: str, given: object) -> Mapping[str, Mapping[str, Rule]]:
    if given is not None and not isinstance(given, Mapping):
        raise PolicyError(f"{group}: expected a table of rules for each name, not {given!r}.")
    checked = {}
    for name, rules in (given or {}).items():
        with at(f"{group}.{name}"):
            if not isinstance(name, str) or not name:
                raise PolicyError("a name is a string that isn't empty.")
            checked[name] = MappingProxyType(read_rules(rules, parse_path))
    return MappingProxyType(checked)
