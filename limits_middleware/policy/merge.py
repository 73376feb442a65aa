"""Laying one policy's routes over another's."""

from collections.abc import Callable, Mapping, Sequence

from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.paths import Path, parse_name, parse_path
from limits_middleware.rules.rule import Rule, options_of
from limits_middleware.scan.formats import FORMATS


def merge_routes(under: Sequence[RoutePolicy], over: Sequence[RoutePolicy]) -> list[RoutePolicy]:
    """The first match wins, so a route of ``over`` would hide the rules beneath it.

    Wherever it overlaps one of ``under``, a route for just that overlap has both, and goes first.
    """
    below, merged = [(Match.parse(route.match), route) for route in under], []
    for top in over:
        match = Match.parse(top.match)
        for other, route in below.copy():
            if match.covers(other):
                below.remove((other, route))
            if other.covers(match):
                merged.append(_lay(top, route, top.match))
                break
            if overlap := route.match if match.covers(other) else match.overlap(other):
                merged.append(_lay(top, route, overlap))
        else:
            merged.append(top)
    return merged + [route for _, route in below]


def _lay(top: RoutePolicy, base: RoutePolicy, match: str) -> RoutePolicy:
    settings = {**base.settings, **top.settings}
    lower, upper = _reading(base), _reading(top)
    flat = lower is not None and lower[1]
    if flat and top.fields and "format" not in top.settings:
        upper = lower  # its fields are names, like those beneath
    if upper and lower and upper != lower:  # rules for one format say nothing about another
        base = RoutePolicy(match, query=base.query)
        if "format" not in top.settings:
            settings.pop("format", None)
    return RoutePolicy(
        match,
        fields=_rules(top.fields, base.fields, parse_name if flat else parse_path),
        query=_rules(top.query, base.query, parse_name),
        tools=_by_name(top.tools, base.tools),
        methods=_by_name(top.methods, base.methods),
        **settings,
    )


def _reading(route: RoutePolicy) -> tuple[str | None, bool] | None:
    """The group of rules that a route applies, and whether it is flat, if the route says."""
    if format := FORMATS.get(route.settings.get("format", "")):
        return format.rule_group, format.flat
    return next(((g, False) for g in ("tools", "methods", "fields") if getattr(route, g)), None)


def _by_name(
    top: Mapping[str, Mapping[str, Rule]], base: Mapping[str, Mapping[str, Rule]]
) -> dict[str, dict[str, Rule]]:
    return {
        name: _rules(top.get(name, {}), base.get(name, {}), parse_path) for name in {**base, **top}
    }


def _rules(
    top: Mapping[str, Rule], base: Mapping[str, Rule], parse: Callable[[str], Path]
) -> dict[str, Rule]:
    """Option by option, however each side spells a path. An empty rule on top clears it."""

    def key(text: str) -> object:
        try:
            return parse(text)
        except PolicyError:  # a form's name, which the policy's format will explain
            return text

    spellings = {key(text): text for text in base}
    rules = dict(base)
    for text, rule in top.items():
        spelling = spellings.get(key(text), text)
        beneath = options_of(rules[spelling]) if spelling in rules and options_of(rule) else {}
        rules[spelling] = Rule(**{**beneath, **options_of(rule)})
    return rules
