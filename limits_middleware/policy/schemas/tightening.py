"""Caps on what validating a body can cost, worked out from its schema.

A validator makes an error for each wrong value and for each missing key, and each error has a copy
of the keys above it. So a cap on values bounds its memory only with the help of two more.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.bounds import Bounds
from limits_middleware.policy.schemas.declared import Declared
from limits_middleware.policy.schemas.inputs import Input
from limits_middleware.policy.schemas.stating import children, rules_for, stated
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.paths import Wildcard


def tightened(
    route: RoutePolicy, body: Input, limits: LimitTable, given: Mapping[str, int]
) -> RoutePolicy:
    """The route for a JSON body. ``given`` has the two settings, where the app's policy sets them.

    The other caps follow a ``max_values`` that is given, since a learned policy always has one.
    """
    settings: dict[str, Any] = dict(route.settings)
    usual: int = limits.PROTECT_MAX_VALUES
    if (most := given.get("max_values", usual)) == UNLIMITED:
        return route
    if (asked := _values_asked_for(*body)) > usual:
        if "max_values" not in given:
            settings["max_values"] = most = max(min(asked + most, limits.DEFAULT_MAX_VALUES), most)
    elif "max_key_copies" not in given and any(_maps_of_containers(body.bounds)):
        in_proportion = limits.PROTECT_MAX_KEY_COPIES * most // usual
        settings["max_key_copies"] = in_proportion if most > usual else "PROTECT_MAX_KEY_COPIES"
    fields = rules_for(body.bounds, _counting_models(*body, most, is_repeated=False))
    return RoutePolicy(route.match, fields=fields, query=route.query, **settings)


def _values_asked_for(bounds: Bounds | None, declared: Declared) -> int:
    """How many the bounded parts of a document can have. Any other part counts as one."""
    if bounds is None:
        return 1
    items = (stated(bounds) | declared.options).get("max_items")
    repeats = int(items) if isinstance(items, int) else 1
    return 1 + sum(
        _values_asked_for(*inner) * (repeats if isinstance(step, Wildcard) else 1)
        for step, inner in children(bounds, declared)
    )


def _maps_of_containers(bounds: Bounds | None) -> Iterator[bool]:
    for step, inner in bounds.children() if bounds else ():
        yield step is Wildcard.KEY and inner is not None and any(dict(inner.children()).values())
        yield from _maps_of_containers(inner)


def _counting_models(
    bounds: Bounds | None, declared: Declared, most_values: int, *, is_repeated: bool
) -> Declared:
    """A valid model is a value for each required key, so no valid body is refused for this."""
    if bounds is None:
        return declared
    options = dict(declared.options)
    if is_repeated and bounds.required > 1 and bounds.sizes.keys() == {"object"}:
        options.setdefault("max_count", most_values // (bounds.required + 1))
    is_open = "max_items" not in stated(bounds) | options
    below = {
        step: _counting_models(
            *inner, most_values, is_repeated=is_repeated or (is_open and isinstance(step, Wildcard))
        )
        for step, inner in children(bounds, declared)
    }
    return Declared(options, below)
