"""The rules that a schema declares itself, under ``x-limits``.

A rule is for a path, whichever branch of a union it was written in.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from limits_middleware.policy.schemas.bounds import MAX_DEPTH, MAX_WORK, as_list, as_table, follow
from limits_middleware.rules.amounts import is_name, parse_amount
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import RULE_OPTIONS
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import SCHEMA_KEYWORD, options_of, rule_in_schema


@dataclass
class Declared:
    """Options for one value, and for those inside it."""

    options: dict[str, Any] = field(default_factory=dict)
    below: dict[str | Wildcard, "Declared"] = field(default_factory=dict)
    is_on_keys: bool = False
    """A rule was written on an object's keys, where none can apply."""

    def __bool__(self) -> bool:
        return bool(self.options) or self.is_on_keys or any(self.below.values())


def declared_in(document: Any, schema: object) -> Declared:
    found = Declared()
    if not _leads_to_a_rule(document, schema):
        return found
    pending: list[tuple[object, Declared, tuple[object, ...]]] = [(schema, found, ())]
    for work, (given, place, through) in enumerate(pending):  # breadth first, as it grows
        table = as_table(given)
        if SCHEMA_KEYWORD in table:
            for option, value in options_of(rule_in_schema(table[SCHEMA_KEYWORD])).items():
                place.options[option] = _looser(option, place.options.get(option, value), value)
        place.is_on_keys |= SCHEMA_KEYWORD in as_table(table.get("propertyNames"))
        through = (*through, reference := table.get("$ref"))  # noqa: PLW2901
        is_a_loop = reference is not None and through.count(reference) > 2
        if work < MAX_WORK and len(through) < MAX_DEPTH and not is_a_loop:
            for step, inner in _parts(document, table):
                there = place if step is None else place.below.setdefault(step, Declared())
                pending.append((inner, there, through))
    return found


def _parts(document: Any, schema: Mapping[str, Any]) -> Iterator[tuple[str | Wildcard | None, Any]]:
    """The schemas inside this one, each with the step to its value. None is the same value."""
    branches = [part for key in ("allOf", "anyOf", "oneOf") for part in as_list(schema.get(key))]
    items = [*as_list(schema.get("prefixItems")), schema.get("items")]
    others = [
        schema.get("additionalProperties"),
        *as_table(schema.get("patternProperties")).values(),
    ]
    same = [follow(document, schema.get("$ref")), *branches]
    for step, parts in ((None, same), (Wildcard.ITEM, items), (Wildcard.KEY, others)):
        yield from ((step, part) for part in parts if isinstance(part, Mapping))
    yield from ((str(key), part) for key, part in as_table(schema.get("properties")).items())


def _leads_to_a_rule(document: Any, schema: object) -> bool:
    """This visits each schema once, which spares most documents the walk along every path."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(given := pending.pop(), Mapping) and id(given) not in seen:
            if SCHEMA_KEYWORD in {*given, *as_table(given.get("propertyNames"))}:
                return True
            seen.add(id(given))
            pending += (part for _, part in _parts(document, given))
    return False


def _looser(option: str, one: Any, other: Any) -> Any:
    if one == other:
        return one
    unit = RULE_OPTIONS[option].unit
    if not unit or is_name(one) or is_name(other):
        raise PolicyError(f"one field has {option} = {one!r} and {other!r}. Give it one value.")
    choose = min if option == "clamp_min" else max
    return choose(one, other, key=lambda amount: parse_amount(amount, unit, signed=True))
