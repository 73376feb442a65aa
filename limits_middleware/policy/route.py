"""A route as it is written. compiled.py turns it into what requests run against."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import EllipsisType, MappingProxyType
from typing import Any, Never, TypeAlias

from limits_middleware.policy.matching import Match
from limits_middleware.rules.amounts import Amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.paths import parse_name, parse_path
from limits_middleware.rules.rule import Rule, Rules, read_rules
from limits_middleware.rules.settings import (
    AMOUNTS,
    PROCESS_KEYS,
    ROUTE_KEYS,
    Errors,
    Format,
    Mode,
    OversizedLines,
    check_choice,
)

# A setting that is left out (...) is inherited. None turns a cap off.
CapSetting: TypeAlias = Amount | EllipsisType | None
Duration: TypeAlias = float | str | EllipsisType | None

RULE_GROUPS = ("fields", "query", "tools", "methods")


def given_settings(arguments: Mapping[str, Any], keys: tuple[str, ...]) -> Mapping[str, Any]:
    settings = {key: arguments[key] for key in keys if arguments[key] is not ...}
    for key in settings.keys() - AMOUNTS.keys():
        with at(key):
            settings[key] = check_choice(key, settings[key])
    return MappingProxyType(settings)


def unknown_route_key(key: object) -> PolicyError:
    if key in PROCESS_KEYS:
        return PolicyError(f"{key!r} is a setting of the whole policy, not of a route.")
    return unknown("setting", key, (*ROUTE_KEYS, *RULE_GROUPS, "match"))


@dataclass(frozen=True, init=False)
class RoutePolicy:
    """Rules and settings for the requests that ``match``, such as ``"POST /items/{id}"``.

    ``fields`` are rules for the body and ``query`` for query parameters. ``tools`` (MCP) and
    ``methods`` (JSON-RPC) hold rules by name, whose paths start at the arguments.
    """

    match: str
    fields: Mapping[str, Rule]
    query: Mapping[str, Rule]
    tools: Mapping[str, Mapping[str, Rule]]
    methods: Mapping[str, Mapping[str, Rule]]
    settings: Mapping[str, Any]

    def __init__(
        self,
        match: str,
        *,
        fields: Rules | None = None,
        query: Rules | None = None,
        tools: Mapping[str, Rules] | None = None,
        methods: Mapping[str, Rules] | None = None,
        format: Format | EllipsisType = ...,
        errors: Errors | EllipsisType = ...,
        mode: Mode | EllipsisType = ...,
        hold: bool | EllipsisType = ...,
        max_body: CapSetting = ...,
        max_depth: CapSetting = ...,
        max_values: CapSetting = ...,
        max_number_chars: CapSetting = ...,
        max_key_bytes: CapSetting = ...,
        max_string_bytes: CapSetting = ...,
        max_container_items: CapSetting = ...,
        max_line: CapSetting = ...,
        max_lines: CapSetting = ...,
        oversized_lines: OversizedLines | EllipsisType = ...,
        max_parts: CapSetting = ...,
        max_part_bytes: CapSetting = ...,
        idle_timeout: Duration = ...,
        min_rate: CapSetting = ...,
        cost_factor: float | EllipsisType = ...,
        **mistyped: Never,
    ) -> None:
        arguments = dict(locals())
        with at(f"route {match!r}"):
            if mistyped:
                raise unknown_route_key(next(iter(mistyped)))
            Match.parse(match)
            settings = given_settings(arguments, ROUTE_KEYS)
            # Whether fields are paths or form names can depend on the policy's format.
            reader = {"form": parse_name, None: _path_or_name}.get(
                settings.get("format"), parse_path
            )
            with at("fields"):
                own_fields = MappingProxyType(read_rules({} if fields is None else fields, reader))
            with at("query"):
                own_query = MappingProxyType(read_rules({} if query is None else query, parse_name))
            vars(self).update(match=match.strip(), fields=own_fields, query=own_query)
            vars(self).update(tools=_by_name("tools", tools), methods=_by_name("methods", methods))
            vars(self).update(settings=settings)


def _path_or_name(text: str) -> Any:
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
