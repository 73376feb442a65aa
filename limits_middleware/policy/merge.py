"""Laying one policy's routes over another's."""

from collections.abc import Callable, Mapping, Sequence

from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.paths import Path, parse_name, parse_path
from limits_middleware.rules.rule import Rule, options_of

# Formats that read `fields` in the same way.
_FAMILIES = {"jsonl": "json"}


def merge_routes(under: Sequence[RoutePolicy], over: Sequence[RoutePolicy]) -> list[RoutePolicy]:
    """Since the first match wins, a route of ``over`` must not hide the rules beneath it.

    It is laid on each route that it covers, and itself on the first that covers it.
    """
    below = [(Match.parse(route.match), route) for route in under]
    merged, taken = [], set()
    for top in over:
        match = Match.parse(top.match)
        for index, (other, route) in enumerate(below):
            if index not in taken and match.covers(other):
                taken.add(index)
                merged.append(_lay(top, route, top.match if other.covers(match) else route.match))
        around = [(other, route) for other, route in below if other.covers(match)]
        if not around:
            merged.append(top)
        elif not any(match.covers(other) for other, _ in around):
            merged.append(_lay(top, around[0][1], top.match))
    return merged + [route for index, (_, route) in enumerate(below) if index not in taken]


def _lay(top: RoutePolicy, base: RoutePolicy, match: str) -> RoutePolicy:
    settings = {**base.settings, **top.settings}
    # Rules for one format say nothing about another.
    lower, upper = _family(base), _family(top)
    if (
        upper is not None
        and lower is not None
        and upper != lower
        and not (top.fields and lower == "form" and "format" not in top.settings)
    ):
        base = RoutePolicy(match, query=base.query)
        if "format" not in top.settings:
            settings.pop("format", None)
    return RoutePolicy(
        match,
        fields=_rules(top.fields, base.fields, parse_name if lower == "form" else parse_path),
        query=_rules(top.query, base.query, parse_name),
        tools=_by_name(top.tools, base.tools),
        methods=_by_name(top.methods, base.methods),
        **settings,
    )


def _family(route: RoutePolicy) -> str | None:
    implied = (
        "mcp" if route.tools else "jsonrpc" if route.methods else "json" if route.fields else None
    )
    named: str | None = route.settings.get("format", implied)
    return _FAMILIES.get(named or "", named)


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
