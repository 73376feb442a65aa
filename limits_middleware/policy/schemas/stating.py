"""Bounds and declared options, stated as rules that refuse nothing else that a schema allows."""

import json
import re
from collections.abc import Iterator
from typing import Any

from limits_middleware.policy.schemas.bounds import Bounds
from limits_middleware.policy.schemas.declared import Declared
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import AS_FLAT
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.rule import Rule
from limits_middleware.rules.table import STRING_OPTIONS

_CAPS_A_STRING = {"max_bytes", "max_chars", "max_total_bytes", "max_decoded_bytes"}


def rules_for(bounds: Bounds | None, declared: Declared, path: Path = ()) -> dict[str, Rule]:
    if bounds is None and not declared:
        return {}
    if "same_as" in declared.options:
        return {format_path(path): Rule(**declared.options)}
    bounds = bounds or Bounds()
    below = {step: rules_for(*inner, (*path, step)) for step, inner in children(bounds, declared)}
    options = stated(bounds) | declared.options
    if not options and not any(below.values()):
        return {}
    # Rules describe a shape, so whatever else is allowed here has to be named too.
    if "string" in bounds.sizes and not options.keys() & STRING_OPTIONS:
        if not options:
            return {format_path(path): Rule()} | _joined(below)
        options["any_string"] = True
    rules = {format_path(path): Rule(**options)} if options else {}
    onward = {"array" if step is Wildcard.ITEM else "object" for step in below if below[step]}
    if (onward or "max_items" not in options) and "max_json_bytes" not in options:
        for kind, step in (("array", Wildcard.ITEM), ("object", Wildcard.KEY)):
            if kind in bounds.sizes and kind not in onward:
                rules[format_path((*path, step))] = Rule()
    return rules | _joined(below)


def sizes_only(
    bounds: Bounds | None, declared: Declared, max_values: int, path: Path = ()
) -> Iterator[tuple[str, Rule]]:
    """Rules for an app that checks the types itself, with a charge and a cap for what it builds."""
    options = {} if "same_as" in declared.options else stated(bounds or Bounds()) | declared.options
    if declared.builds and (declared.is_named or any(isinstance(s, Wildcard) for s in path)):
        size, defaults = declared.builds
        options.setdefault("cost", size)
        if defaults > 1 and max_values < UNLIMITED:  # Each default is a value that nobody sent.
            options.setdefault("max_count", max_values // defaults)
    if options := options or declared.options:
        yield format_path(path), Rule(**options, any_shape=True)
    if "same_as" not in options:
        for step, inner in children(bounds or Bounds(sizes={}), declared):
            yield from sizes_only(*inner, max_values, (*path, step))


def _joined(below: dict[str | Wildcard, dict[str, Rule]]) -> dict[str, Rule]:
    return {path: rule for rules in below.values() for path, rule in rules.items()}


def children(
    bounds: Bounds, declared: Declared
) -> Iterator[tuple[str | Wildcard, tuple[Bounds | None, Declared]]]:
    known = dict(bounds.children())
    for step in {**known, **declared.below}:
        yield step, (known.get(step), declared.below.get(step, Declared()))


def stated(bounds: Bounds) -> dict[str, Any]:
    """The options that say exactly what the schema does."""
    options = {}
    if bounds.sizes.get("string", UNLIMITED) < UNLIMITED:
        options["max_chars"] = bounds.sizes["string"]
    containers = {size for kind, size in bounds.sizes.items() if kind != "string"}
    if len(containers) == 1 and UNLIMITED not in containers:
        options["max_items"] = containers.pop()
    return options


def unbounded(bounds: Bounds | None, declared: Declared, path: Path = ()) -> Iterator[str]:
    """The paths where those rules set no bound on size."""
    if declared.options.keys() & {"max_json_bytes", "same_as"}:
        return
    if bounds is None:
        yield format_path(path)
        return
    options = stated(bounds) | declared.options
    open_container = "array" in bounds.sizes or ("object" in bounds.sizes and not bounds.properties)
    open_string = "string" in bounds.sizes and not options.keys() & _CAPS_A_STRING
    if open_string or (open_container and "max_items" not in options):
        yield format_path(path)
    for step, (child, inner) in children(bounds, declared):
        if child is not None or not isinstance(step, Wildcard) or "max_items" in options:
            yield from unbounded(child, inner, (*path, step))


def misplaced(bounds: Bounds | None, declared: Declared, path: Path = ()) -> Iterator[str]:
    """The places with a declared option that measures nothing there."""
    place, kinds = format_path(path), (bounds or Bounds()).sizes.keys()
    if declared.options.keys() & _CAPS_A_STRING and "string" not in kinds:
        yield f"{place}, which is no string. Put it on the items, or use max_json_bytes"
    if "max_items" in declared.options and not kinds - {"string"}:
        yield f"{place}, which has no items"
    if declared.is_on_keys:
        yield f"the keys of {place}. Use the setting max_key_bytes"
    for step, inner in children(bounds or Bounds(), declared) if declared else ():
        yield from misplaced(*inner, (*path, step))


def flat_rule(bounds: Bounds | None, declared: Declared) -> Rule | None:
    """For a form field or query parameter: one string, or a repeated one."""
    options: dict[str, Any] = {}
    if bounds is not None and bounds.sizes.keys() == {"array"} and not bounds.has_scalars:
        options["max_count"], bounds = bounds.sizes["array"], bounds.item
    if is_only_text(bounds) and bounds is not None:
        options["max_chars"] = bounds.sizes["string"]
    given = declared.options | declared.below.get(Wildcard.ITEM, Declared()).options
    options |= {AS_FLAT.get(option, option): value for option, value in given.items()}
    options = {option: value for option, value in options.items() if value != UNLIMITED}
    return Rule(**options) if options else None


def is_only_text(bounds: Bounds | None) -> bool:
    return bounds is not None and bounds.sizes.keys() == {"string"} and not bounds.has_scalars


def flat_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else f"[{json.dumps(name)}]"
