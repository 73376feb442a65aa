"""A route with its settings inherited, its names resolved and its rules compiled."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from limits_middleware.dialects import DIALECTS
from limits_middleware.dialects.dialect import Dialect
from limits_middleware.policy.matching import Match, Router
from limits_middleware.policy.route import RoutePolicy, shown_name
from limits_middleware.policy.settings import resolve_settings
from limits_middleware.refusal import format_amount, name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError, at
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.options import (
    AS_FLAT,
    CLAMPS,
    OPTIONS,
    ROUTE_SETTINGS,
    TOTALS,
    ProcessSettings,
    RouteSettings,
)
from limits_middleware.rules.paths import Wildcard, parse_name, parse_path
from limits_middleware.rules.quotas import Quota, resolve_quotas
from limits_middleware.rules.rule import BoundRule, Rule, bind, options_of
from limits_middleware.rules.table import CONTAINERS, LANE, Table
from limits_middleware.scan.formats import format_named, formats_for
from limits_middleware.scan.plan import Plan

DEFAULT_ROUTE = "*"
"""The name of the route for requests that match no other."""

_BYTE_CAPS = ("max_bytes", "max_chars", "max_json_bytes", "max_total_bytes", "max_decoded_bytes")
_MODEL = BoundRule("model", ("model",), {}, Rule(any_shape=True), LANE)


@dataclass(frozen=True, slots=True, weakref_slot=True, eq=False)
class Route:
    given: RoutePolicy | None  # None is the default route
    name: str
    matches: tuple[Match, ...]
    plan: Plan
    settings: RouteSettings
    dialect: Dialect
    rules: Mapping[str, tuple[BoundRule, ...]]  # by "fields", "query", "tools.NAME", "methods.NAME"
    own: Mapping[str, Any]  # the settings that it gave itself
    enforced: bool  # it is not a dry run
    holds: bool  # the app is called only once the whole body has passed
    has_seats: bool  # it has a number for them, in all or for each client
    is_controlled: bool  # overload control has not been turned off
    owner: str  # the route whose seats it uses
    quotas: tuple[Quota, ...]
    has_token_quota: bool
    grace: int  # seconds before min_rate applies
    first_wait: float  # seconds that a body may take to begin

    @property
    def has_rules(self) -> bool:
        return any(self.rules.values())

    def for_bytes_only(self) -> "Route":
        """The same route, for receiving a body without looking into it."""
        plan = Plan(self.settings, format_named("raw"), Table(), Table(), None, self.plan.max_drain)
        return replace(self, plan=plan, quotas=())

    @property
    def brief(self) -> str:
        """Its name for a line of the log: of a list of matches, only the first."""
        name = shown_name(self.name, longest=0)
        return f"{name} (plan {self.settings.plan})" if self.settings.plan else name


@dataclass(frozen=True)
class CompiledPolicy:
    routes: tuple[Route, ...]
    default: Route
    router: Router[Route]
    process: ProcessSettings
    limits: LimitTable

    @cached_property
    def has_preset(self) -> bool:
        return any(route.settings.optional for route in self.routes)

    @property
    def quotas(self) -> list[Quota]:
        routes = (self.default, *self.routes)
        return [*dict.fromkeys(quota for route in routes for quota in route.quotas)]


def compile_route(
    given: RoutePolicy | None,
    inherited: Mapping[str, Any],
    names: LimitTable,
    max_drain: int,
    container_cost: int | None = None,
) -> Route:
    """``container_cost`` is for an app that builds a model of each object. It may be 0."""
    own = given.settings if given else {}
    settings = RouteSettings(**resolve_settings(ROUTE_SETTINGS, {**inherited, **own}, names))
    rules: dict[str, tuple[BoundRule, ...]] = {}
    with at("quota"):
        quotas = resolve_quotas(settings.quota, names)
    counts_tokens = any(quota.unit == "tokens" for quota in quotas)
    if given is not None:
        settings = _with_format(given, settings)
        with at("fields"):
            reader = parse_name if format_named(settings.format).flat else parse_path
            rules["fields"] = bind(given.fields, reader, names, counts_tokens=counts_tokens)
        with at("query"):
            rules["query"] = bind(given.query, parse_name, names)
        for group in ("tools", "methods"):
            for name, of_name in getattr(given, group).items():
                with at(f"{group}.{name}"):
                    rules[f"{group}.{name}"] = bind(
                        of_name, parse_path, names, counts_tokens=counts_tokens
                    )
    format = format_named(settings.format)
    if given is not None and format.is_rpc and "errors" not in own:
        settings = replace(settings, errors=None)  # an RPC client can't read the policy's default
    _check_usable(settings, rules)
    grace = names.MIN_RATE_GRACE
    errors = settings.errors
    most_seats = min(settings.max_concurrent, settings.max_concurrent_per_client)
    has_seats = settings.mode == "enforce" and most_seats < UNLIMITED
    return Route(
        given=given,
        name=given.name if given else DEFAULT_ROUTE,
        matches=tuple(map(Match.parse, given.matches if given else ())),
        plan=_plan(settings, rules, max_drain, container_cost),
        settings=settings,
        dialect=DIALECTS["problem" if callable(errors) else errors or format.dialect],
        rules=rules,
        own=own,
        enforced=settings.mode == "enforce",
        holds=settings.hold and settings.mode == "enforce",
        has_seats=has_seats,
        is_controlled=settings.max_concurrent != UNLIMITED,
        owner=(given.owner or given.name) if given else DEFAULT_ROUTE,
        quotas=quotas,
        has_token_quota=counts_tokens,
        grace=grace,
        first_wait=float(min(settings.idle_timeout, grace if settings.min_rate else UNLIMITED)),
    )


def _with_format(given: RoutePolicy, settings: RouteSettings) -> RouteSettings:
    named = "format" in given.settings
    if format_named(settings.format).is_one_file and _is_for_one_file(given):
        return settings
    for group in ("fields", "tools", "methods"):
        if getattr(given, group) and format_named(settings.format).rule_group != group:
            if named:
                use = " or ".join(map(repr, formats_for(group)))
                raise PolicyError(f"format {settings.format!r} can't apply {group}. Use {use}.")
            settings = replace(settings, format=formats_for(group)[0])
        named = named or bool(getattr(given, group))
    for key in given.settings:
        if OPTIONS[key].family == "lines" and "lines" not in format_named(settings.format).families:
            raise PolicyError(f"{key} applies to JSON Lines. Add format = 'jsonl'.")
    return settings


def _is_for_one_file(given: RoutePolicy) -> bool:
    options = [option for rule in given.fields.values() for option in options_of(rule)]
    is_media = all(OPTIONS[option].family == "media" for option in options)
    return (
        [*given.fields] == ["$"]
        and bool(options)
        and is_media
        and not (given.tools or given.methods)
    )


def _check_usable(settings: RouteSettings, rules: Mapping[str, tuple[BoundRule, ...]]) -> None:
    format = format_named(settings.format)
    if not settings.hold and "lines" in format.families and settings.oversized_lines == "skip":
        raise PolicyError("oversized_lines = 'skip' rewrites the body, so it needs hold = true.")
    if not settings.hold and format.is_rpc:
        raise PolicyError(f"format {settings.format!r} needs hold = true, to find a call's name.")
    for group, bound in rules.items():
        in_form = group == "fields" and format.flat
        for rule in bound:
            for option in (
                ("same_as", "tokens", "except_keys", "defaults_for")
                if in_form or group == "query"
                else ()
            ):
                if getattr(rule.given, option) is not None:
                    raise PolicyError(f"{group}: {rule.text!r}: {option} applies to JSON.")
            for option in rule.options:
                with at(f"{group}: {rule.text!r}"):
                    if (in_form or group == "query") and OPTIONS[option].family == "json":
                        raise PolicyError(f"{option} applies to JSON. Use max_bytes or max_count.")
                    if option == "cost" and not settings.hold:
                        raise PolicyError(
                            "cost is taken before the app runs, so it needs hold = true."
                        )
                    if option in CLAMPS and in_form:
                        raise PolicyError(f"{option} can't be applied to a form.")
                    if option in CLAMPS and group != "query" and not settings.hold:
                        raise PolicyError(f"{option} rewrites the body, so it needs hold = true.")


def _plan(
    settings: RouteSettings,
    rules: Mapping[str, tuple[BoundRule, ...]],
    max_drain: int,
    container_cost: int | None,
) -> Plan:
    format = format_named(settings.format)
    json = Table(settings)
    form = Table(settings, "max_part_bytes")
    query = Table()
    if container_cost is not None:
        json.costs.append((CONTAINERS, container_cost))
    query.add_rules(None, rules.get("query", ()))
    fields = rules.get("fields", ())
    if settings.optional and fields and not format.flat:  # It is a preset's route.
        fields = (*fields, _MODEL)
    (form if format.flat else json).add_rules(None, fields, json_in_strings=format.json_in_strings)
    if format.as_form is not None:
        form.add_rules(None, [*filter(None, map(for_a_form, rules.get("fields", ())))])
    for group, bound in rules.items():
        name = group.partition(".")[2]
        if name:
            json.add_rules(name, bound, json_in_strings=format.json_in_strings)
    return Plan(settings, format, json, form, query if rules.get("query") else None, max_drain)


def for_a_form(rule: BoundRule) -> BoundRule | None:
    """A JSON rule for a form's field: ``tags[*]`` is each ``tags``, and ``a.b`` is "a.b"."""
    steps = rule.path[:-1] if rule.path[-1:] == (Wildcard.ITEM,) else rule.path
    keys = [step for step in steps if isinstance(step, str)]
    if not steps or (len(keys) < len(steps) and steps != (Wildcard.KEY,)):
        return None
    options: dict[str, int] = {}
    for given, amount in rule.options.items():
        if given == "default":
            continue  # A form is not rewritten.
        if given == "max_items" and not keys:
            continue  # it is for each member, and a count would be for all of them
        option = AS_FLAT.get(given, given)
        options[option] = min(options.get(option, amount), amount)
    path = (".".join(keys),) if keys else steps
    return replace(rule, path=path, options=options, token_role=None)


def unreachable_caps(route: Route, inherited: Mapping[str, Any]) -> Iterator[str]:
    """A warning for each explicit cap that no request can reach, and each pool without one."""
    max_body = route.settings.max_body
    explicit = inherited if route.name == DEFAULT_ROUTE else route.own
    caps = {
        key: getattr(route.settings, key)
        for key in ("max_string_bytes", "max_line", "max_part_bytes")
        if key in explicit
    }
    for group, bound in route.rules.items():
        for rule in bound if group != "query" else ():
            for option in rule.options.keys() & _BYTE_CAPS:
                # Under protect, this is mostly a schema's own bound, with room for mistakes.
                if not (option == "max_chars" and rule.given.any_shape):
                    caps[f"{group}: {rule.text!r}: {option}"] = rule.options[option]
    for place, amount in sorted(caps.items()):
        # A preset's caps are generous, and lowering only max_body is a fine way to tighten it.
        is_a_presets = route.settings.optional and name_of(amount) is not None
        if max_body < amount < UNLIMITED and not is_a_presets:
            yield (
                f"route {route.name!r}: {place} ({amount:,}) is unreachable, because max_body"
                f" is {format_amount(max_body, 'bytes')}. Raise max_body, or lower the cap."
            )
    for group, bound in route.rules.items():
        of_defaults = {rule.given.pool for rule in bound if rule.given.default is not None}
        for rule in bound:
            if rule.given.pool not in (None, *of_defaults) and not rule.options.keys() & TOTALS:
                yield (
                    f"route {route.name!r}: {group}: {rule.text!r}: no rule gives the pool"
                    f" {rule.given.pool!r} a total or a count."
                )
