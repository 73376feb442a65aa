"""Places, stated as rules that refuse nothing else that their schema allows."""

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from limits_middleware.policy.schemas.places import Place
from limits_middleware.policy.schemas.shapes import leading_to
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import AS_FLAT
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.rule import Rule
from limits_middleware.rules.table import STRING_OPTIONS

_CAPS_A_STRING = {"max_bytes", "max_chars", "max_total_bytes", "max_decoded_bytes"}
_STEP_INTO = {"array": Wildcard.ITEM, "object": Wildcard.KEY}


def rules_for(root: Place, *, any_shape: bool = False) -> dict[str, Rule]:
    """``any_shape`` is for an app that checks the types itself."""
    limited = leading_to(_stated, root, Place.parts)
    rules: dict[str, Rule] = {}
    for place in filter(limited.__contains__, root.all()):
        if place.same_as is not None:
            rules[format_path(place.path)] = _same_as(place.same_as.path, any_shape)
        elif not any_shape:
            rules |= _with_other_shapes(place, _stated(place), limited)
        elif options := _stated(place):
            rules[format_path(place.path)] = Rule(**options, any_shape=True)
    return rules


@lru_cache(maxsize=1024)
def _same_as(path: Path, any_shape: bool) -> Rule:
    return Rule(same_as=format_path(path), any_shape=any_shape or None)


def _with_other_shapes(
    place: Place, options: dict[str, Any], limited: set[Place]
) -> dict[str, Rule]:
    """Rules describe a shape, so whatever else is allowed here has to be named too."""
    if "string" in place.sizes and not options.keys() & STRING_OPTIONS:
        if not options:
            return {format_path(place.path): Rule()}
        options["any_string"] = True
    rules = {format_path(place.path): Rule(**options)} if options else {}
    steps = (step for step, inner in place.below.items() if inner in limited)
    onward = {"array" if step is Wildcard.ITEM else "object" for step in steps}
    if (onward or "max_items" not in options) and "max_json_bytes" not in options:
        for kind, step in _STEP_INTO.items():
            if kind in place.sizes and kind not in onward:
                rules[format_path((*place.path, step))] = Rule()
    return rules


def _stated(place: Place) -> dict[str, Any]:
    """The rules that were written for it, and options that say exactly what its schema does."""
    options = {}
    if place.sizes.get("string", UNLIMITED) < UNLIMITED:
        options["max_chars"] = place.sizes["string"]
    containers = {size for kind, size in place.sizes.items() if kind in _STEP_INTO}
    if len(containers) == 1 and UNLIMITED not in containers:
        options["max_items"] = containers.pop()
    return options | place.options


def unbounded(place: Place) -> Iterator[str]:
    """The paths where those rules set no bound on size."""
    options = _stated(place)
    if place.same_as or "max_json_bytes" in options:
        return
    is_a_collection = "array" in place.sizes or ("object" in place.sizes and not place.members)
    is_open_string = "string" in place.sizes and not options.keys() & _CAPS_A_STRING
    if is_open_string or (is_a_collection and "max_items" not in options):
        yield format_path(place.path)
    for inner in place.known_parts():
        if not inner.is_anything or isinstance(inner.path[-1], str) or "max_items" in options:
            yield from unbounded(inner)


def check_placement(root: Place) -> None:
    """Raises PolicyError for an option that measures nothing where it was written."""
    for place in root.all():
        path = format_path(place.path)
        if place.options.keys() & _CAPS_A_STRING and "string" not in place.sizes:
            raise unusable(
                f"{path}, which is no string. Put it on the items, or use max_json_bytes"
            )
        if "max_items" in place.options and not place.sizes.keys() & _STEP_INTO.keys():
            raise unusable(f"{path}, which has no items")


def unusable(place: str) -> PolicyError:
    return PolicyError(f"a Rule can't be applied to {place}.")


def flat_rules(places: dict[str, Place], *, any_shape: bool = False) -> dict[str, Rule]:
    """For the fields of a form, or for query parameters. Each is a string, or a repeated one."""
    rules = {}
    for name, place in places.items():
        item = place.below.get(Wildcard.ITEM, Place())
        is_repeated = place.sizes.keys() == {"array"}
        options: dict[str, Any] = {"max_count": place.sizes["array"]} if is_repeated else {}
        text = item if is_repeated else place
        if text.sizes.keys() == {"string"}:  # A number may be written at any length.
            options["max_chars"] = text.sizes["string"]
        for option, value in (place.options | item.options).items():
            options[AS_FLAT.get(option, option)] = value
        options = {option: value for option, value in options.items() if value != UNLIMITED}
        if options:
            rules[flat_name(name)] = Rule(**options, any_shape=any_shape or None)
    return rules


def flat_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else f"[{json.dumps(name)}]"
