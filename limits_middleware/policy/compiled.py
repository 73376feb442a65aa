"""A route with its settings inherited, its names resolved and its rules compiled."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from limits_middleware.policy.route import RoutePolicy
from limits_middleware.refusal import format_amount
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError, at
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.paths import parse_name, parse_path
from limits_middleware.rules.rule import CLAMPS, BoundRule, bind
from limits_middleware.rules.settings import (
    ROUTE_KEYS,
    RPC_FORMATS,
    Format,
    RouteSettings,
    resolve_settings,
)
from limits_middleware.rules.table import Table
from limits_middleware.scan.plan import Plan

DEFAULT_ROUTE = "*"
"""The name of the route for requests that match no other."""

# The formats that can apply each group of rules. The first is the one that it implies.
_FORMATS_OF: dict[str, tuple[Format, ...]] = {
    "fields": ("json", "jsonl", "form"),
    "tools": ("mcp",),
    "methods": ("jsonrpc",),
}
_LINE_SETTINGS = ("max_line", "max_lines", "oversized_lines")
_JSON_ONLY = ("max_json_bytes", "max_items")
_BYTE_CAPS = ("max_bytes", "max_chars", "max_json_bytes", "max_total_bytes")


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    name: str
    plan: Plan
    settings: RouteSettings
    rules: Mapping[str, tuple[BoundRule, ...]]  # by "fields", "query", "tools.NAME", "methods.NAME"
    own: Mapping[str, Any]  # the settings that it gave itself
    has_query: bool
    holds: bool  # the app is called only once the whole body has passed
    grace: int  # seconds before min_rate applies
    first_wait: float  # seconds that a body may take to begin


def compile_route(
    given: RoutePolicy | None, inherited: Mapping[str, Any], names: LimitTable
) -> Route:
    own = given.settings if given else {}
    settings = RouteSettings(**resolve_settings(ROUTE_KEYS, {**inherited, **own}, names))
    rules: dict[str, tuple[BoundRule, ...]] = {}
    if given is not None:
        settings = _with_format(given, settings)
        with at("fields"):
            reader = parse_name if settings.format == "form" else parse_path
            rules["fields"] = bind(given.fields, reader, names)
        with at("query"):
            rules["query"] = bind(given.query, parse_name, names)
        for group in ("tools", "methods"):
            for name, of_name in getattr(given, group).items():
                with at(f"{group}.{name}"):
                    rules[f"{group}.{name}"] = bind(of_name, parse_path, names)
    if given is not None and settings.format in RPC_FORMATS and "errors" not in own:
        settings = replace(settings, errors=None)  # an RPC client can't read the policy's default
    _check_usable(settings, rules)
    return Route(
        name=given.match if given else DEFAULT_ROUTE,
        plan=_plan(settings, rules, names),
        settings=settings,
        rules=rules,
        own=own,
        has_query=bool(rules.get("query")),
        holds=settings.hold and settings.mode == "enforce",
        grace=names.MIN_RATE_GRACE,
        first_wait=float(
            min(settings.idle_timeout, names.MIN_RATE_GRACE if settings.min_rate else UNLIMITED)
        ),
    )


def _with_format(given: RoutePolicy, settings: RouteSettings) -> RouteSettings:
    named = "format" in given.settings
    for group, formats in _FORMATS_OF.items():
        if not getattr(given, group):
            continue
        if settings.format not in formats:
            if named:
                use = " or ".join(map(repr, formats))
                raise PolicyError(f"format {settings.format!r} can't apply {group}. Use {use}.")
            settings = replace(settings, format=formats[0])
        named = True
    for key in _LINE_SETTINGS:
        if key in given.settings and settings.format != "jsonl":
            raise PolicyError(f"{key} applies to JSON Lines. Add format = 'jsonl'.")
    return settings


def _check_usable(settings: RouteSettings, rules: Mapping[str, tuple[BoundRule, ...]]) -> None:
    if not settings.hold and settings.format == "jsonl" and settings.oversized_lines == "skip":
        raise PolicyError("oversized_lines = 'skip' rewrites the body, so it needs hold = true.")
    if not settings.hold and settings.format in RPC_FORMATS:
        raise PolicyError(f"format {settings.format!r} needs hold = true, to find a call's name.")
    for group, bound in rules.items():
        in_form = group == "fields" and settings.format == "form"
        for rule in bound:
            for option in rule.options:
                with at(f"{group}: {rule.text!r}"):
                    if (in_form or group == "query") and option in _JSON_ONLY:
                        raise PolicyError(f"{option} applies to JSON. Use max_bytes or max_count.")
                    if option in CLAMPS and in_form:
                        raise PolicyError(f"{option} can't be applied to a form.")
                    if option in CLAMPS and group != "query" and not settings.hold:
                        raise PolicyError(f"{option} rewrites the body, so it needs hold = true.")


def _plan(
    settings: RouteSettings, rules: Mapping[str, tuple[BoundRule, ...]], names: LimitTable
) -> Plan:
    table, form, query = Table(settings), Table(replace(settings, format="form")), Table()
    mcp = settings.format == "mcp"
    query.add_rules(None, rules.get("query", ()))
    (form if settings.format == "form" else table).add_rules(
        None, rules.get("fields", ()), json_in_strings=mcp
    )
    for group, bound in rules.items():
        if name := group.partition(".")[2]:
            table.add_rules(name, bound, json_in_strings=mcp)
    return Plan(settings, table, form, query, names.MAX_PART_HEADER_BYTES)


def unreachable_caps(route: Route, inherited: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each explicit cap that max_body keeps every request from reaching."""
    max_body = route.settings.max_body
    explicit = inherited if route.name == DEFAULT_ROUTE else route.own
    caps = {
        key: getattr(route.settings, key)
        for key in ("max_string_bytes", "max_key_bytes", "max_line", "max_part_bytes")
        if key in explicit
    }
    for group, bound in route.rules.items():
        for rule in bound if group != "query" else ():
            for option in rule.options.keys() & _BYTE_CAPS:
                caps[f"{group}: {rule.text!r}: {option}"] = rule.options[option]
    for place, amount in sorted(caps.items()):
        if max_body < amount < UNLIMITED:
            yield (
                f"route {route.name!r}: {place} ({amount:,}) is unreachable, because max_body"
                f" is {format_amount(max_body, 'bytes')}. Raise max_body, or lower the cap."
            )
