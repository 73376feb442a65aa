"""Laying one policy's routes over another's."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy, is_presets_amount
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import RULE_OPTIONS
from limits_middleware.rules.paths import Path, format_path, parse_name, parse_path
from limits_middleware.rules.rule import Rule, options_of
from limits_middleware.scan.formats import format_named

_SEATS = {"max_concurrent", "max_concurrent_per_client"}


def merge_routes(under: Sequence[RoutePolicy], over: Sequence[RoutePolicy]) -> list[RoutePolicy]:
    """The first match wins, so a route of ``over`` would hide the rules beneath it.

    Wherever it overlaps one of ``under``, a route for just that overlap has both, and goes first.
    """
    below = [(Match.parse(text), text, route) for route in under for text in route.matches]
    # Each is a match, with the routes that apply to it: one of ``over``, of ``under``, or both.
    pieces: list[tuple[str, RoutePolicy | None, RoutePolicy | None]] = []
    for top, text in ((route, text) for route in over for text in route.matches):
        match = Match.parse(text)
        for other, other_text, base in below.copy():
            if match.covers(other):
                below.remove((other, other_text, base))
            if other.covers(match):
                pieces.append((text, top, base))
                break
            overlaps = [other_text] if match.covers(other) else match.overlaps(other)
            pieces += [(overlap, top, base) for overlap in overlaps]
        else:
            pieces.append((text, top, None))
    pieces += [(text, None, base) for _, text, base in below]
    merged = []
    # Neighbours with the same routes are one route again, so that they share its seats.
    for _, neighbours in groupby(pieces, key=lambda piece: (id(piece[1]), id(piece[2]))):
        matches, tops, bases = zip(*neighbours, strict=True)
        merged.append(laid_over(tops[0], bases[0], matches))
    return merged


def laid_over(
    top: RoutePolicy | None, base: RoutePolicy | None, match: Sequence[str]
) -> RoutePolicy:
    """One route with the rules of both, and the seats of the one that sets them, or the upper."""
    blank = RoutePolicy(match)
    laid = _lay(top or blank, base or blank, match)
    given = [*filter(None, (top, base))]
    owner = max(given, key=lambda route: not _SEATS.isdisjoint(route.settings), default=blank)
    vars(laid).update(owner=owner.owner or owner.name)
    return laid


def _lay(top: RoutePolicy, base: RoutePolicy, match: Sequence[str]) -> RoutePolicy:
    settings = {**base.settings, **top.settings}
    lower = _reading(base)
    upper = _reading(top)
    flat = (lower or upper or (None, False))[1]
    if "format" in base.settings and "format" not in top.settings and [*top.fields] == ["$"]:
        upper = lower if format_named(base.settings["format"]).is_one_file else upper
    if flat and "format" in top.settings and format_named(top.settings["format"]).as_form:
        upper = lower  # a list of formats still applies a form's fields
    if flat and top.fields and "format" not in top.settings:
        upper = lower  # its fields are names, like those beneath
    if (
        base.fields
        and upper
        and upper[1]
        and format_named(base.settings.get("format", "auto")).as_form
    ):
        raise PolicyError(
            f"route {top.name!r}: the fields beneath are JSON paths, which a form's format would"
            " drop. Leave out the format, or keep 'json' in a list."
        )
    if upper and lower and upper != lower:  # rules for one format say nothing about another
        base = RoutePolicy(match, query=base.query)
        if "format" not in top.settings:
            settings.pop("format", None)
    lay_fields = _side_by_side if top.is_preset and not base.is_preset else _rules
    return RoutePolicy(
        match,
        fields=lay_fields(top.fields, base.fields, parse_name if flat else parse_path),
        query=_rules(top.query, base.query, parse_name),
        tools=_by_name(top.tools, base.tools),
        methods=_by_name(top.methods, base.methods),
        **settings,
    )


def _reading(route: RoutePolicy) -> tuple[str | None, bool] | None:
    """The group of rules that a route applies, and whether it is flat, if the route says."""
    if "format" in route.settings:
        format = format_named(route.settings["format"])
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


def _side_by_side(
    top: Mapping[str, Rule], base: Mapping[str, Rule], parse: Callable[[str], Path]
) -> dict[str, Rule]:
    """A preset's rules replace nothing. Both rules for a path apply, so the tighter cap holds."""
    by_path = {parse(text): rule for text, rule in top.items()}
    rules = dict(top)
    for text, rule in base.items():
        path = parse(text)
        replaced = _users_amounts(by_path.get(path, Rule()))
        kept = replace(rule, **dict.fromkeys(replaced))
        if text not in rules:
            rules[text] = kept
        elif not path:  # A preset has no rule for the whole body, so that one is the user's.
            rules[text] = replace(kept, **options_of(rules[text]))
        else:  # It needs another spelling, to be a rule of its own.
            rules[
                f"[{json.dumps(path[0])}]" if parse is parse_name else f"$.{format_path(path)}"
            ] = kept
    return rules


def _users_amounts(rule: Rule) -> list[str]:
    """In a rule on a preset's route: the amounts that a user has merged into it."""
    amounts = (option for option in options_of(rule) if RULE_OPTIONS[option].unit)
    return [option for option in amounts if not is_presets_amount(getattr(rule, option))]


def replaced_options(top: RoutePolicy, paths: Collection[Path], beneath: Rule) -> list[str]:
    """The options of a rule at any of these paths that laying ``top`` over it replaces."""
    replaced: list[str] = []
    for text, rule in (*top.fields.items(), *top.query.items()):
        if any(text.removeprefix("$.") == format_path(path) or (text,) == path for path in paths):
            own = _users_amounts(rule) if top.is_preset else options_of(rule) or options_of(beneath)
            replaced += own
    return replaced
