"""The rules that a schema declares itself, under ``x-limits``.

A scanner knows only a value's path, not which branch of a union the app will take. So where the
branches disagree, the largest amount counts. Where one branch has no rule at all, the others' rule
still applies, unless the document says that its rules are also checked during validation.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, NamedTuple

from limits_middleware.policy.schemas.bounds import as_list, as_table, follow
from limits_middleware.rules.amounts import is_name, parse_amount
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.options import OF_NUMBERS, RULE_OPTIONS
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.rule import SCHEMA_KEYWORD, Rule, options_of, rule_in_schema
from limits_middleware.rules.table import STRING_OPTIONS

# These keywords are only in the schemas that we make from an app's own models.
VALIDATED, OCCURRENCES, BUILDS, TRANSFORMED = "x-validated", "x-rules", "x-builds", "x-transformed"

_SHAPING = {"properties", "items", "prefixItems", "additionalProperties", "patternProperties"}
_SHAPING |= {"maxLength", "maxItems", "maxProperties"}
_MOST_UNFOLDED = 2000  # places; schemas that refer to each other unfold exponentially


@dataclass(eq=False)
class Occurrence:
    """A rule at one place in a schema, and what became of it."""

    rule: Rule
    paths: set[Path] = field(default_factory=set)
    is_approximate: bool = False
    """At some path, the scanner's rule lets through a value that this one would refuse."""
    needs_scanner: bool = False
    """It can't be checked during validation."""


@dataclass
class Declared:
    """Options for one value, and for those inside it."""

    options: dict[str, Any] = field(default_factory=dict)
    below: dict[str | Wildcard, "Declared"] = field(default_factory=dict)
    is_on_keys: bool = False
    """A rule was written on an object's keys, where none can apply."""
    builds: tuple[int, int] | None = None
    """For a model: the bytes that an instance takes, and the defaults that it fills in."""
    is_named: bool = False
    """A ``same_as`` names it."""

    @property
    def has_rules(self) -> bool:
        below = (inner.has_rules for inner in self.below.values())
        return bool(self.options.keys() - {"same_as"}) or self.is_on_keys or any(below)

    def __bool__(self) -> bool:
        return bool(self.options or self.builds) or self.is_on_keys or any(self.below.values())


class _Branch(NamedTuple):
    """One thing that a value may be, with the rules that were met on the way to it."""

    schema: Mapping[str, Any]
    found: tuple[Occurrence, ...]


def declared_in(document: Any, schema: object) -> Declared:
    walk, root = _Walk(document, schema), Declared()
    first: dict[object, tuple[Path, Declared]] = {}
    pending: list[tuple[list[Any], Declared, Path, dict[object, tuple[Path, Declared]]]]
    pending = [([schema], root, (), {})] if id(schema) in walk.telling else []
    for work, (schemas, place, path, above) in enumerate(pending):  # It grows, breadth first.
        branches = [
            branch
            for given in {id(s): s for s in schemas}.values()
            for branch in walk.branches(given)
        ]
        state = frozenset((id(b.schema), *map(id, b.found)) for b in branches)
        if earlier := above.get(state) or (first.get(state) if work > _MOST_UNFOLDED else None):
            place.options, earlier[1].is_named = {"same_as": format_path(earlier[0])}, True
            continue
        first.setdefault(state, (path, place))
        walk.describe(place, path, branches)
        for step, inner in _steps(branches).items():
            if any(id(given) in walk.telling for given in inner):
                there = place.below[step] = Declared()
                pending.append((inner, there, (*path, step), {**above, state: (path, place)}))
    return root


class _Walk:
    def __init__(self, document: Any, schema: object) -> None:
        self._document, self._is_validated = document, as_table(document).get(VALIDATED)
        self._written: dict[int, list[Occurrence]] = {}
        self._telling = [SCHEMA_KEYWORD, OCCURRENCES] + [BUILDS] * bool(self._is_validated)
        self.telling = self._leading_to_a_rule(schema)

    def branches(
        self, given: object, found: tuple[Occurrence, ...] = (), through: tuple[int, ...] = ()
    ) -> Iterator[_Branch]:
        if not isinstance(given, Mapping) or id(given) in through:
            return
        if SCHEMA_KEYWORD in given and id(given) not in self._written:
            self._written[id(given)] = [Occurrence(rule_in_schema(given[SCHEMA_KEYWORD]))]
        found = (*found, *self._written.get(id(given), ()), *given.get(OCCURRENCES, ()))
        if not (parts := self._same_value(given)) or not _SHAPING.isdisjoint(given):
            yield _Branch(given, found)
        for part in parts:
            yield from self.branches(part, found, (*through, id(given)))

    def describe(self, place: Declared, path: Path, branches: Sequence[_Branch]) -> None:
        of_each = [_combined([options_of(o.rule) for o in b.found], min) for b in branches]
        place.options = _combined(of_each, max)
        place.builds = max((b.schema[BUILDS] for b in branches if BUILDS in b.schema), default=None)
        names = (as_table(branch.schema.get("propertyNames")) for branch in branches)
        place.is_on_keys = any(SCHEMA_KEYWORD in schema for schema in names)
        found = [occurrence for branch in branches for occurrence in branch.found]
        if self._is_validated and not any(o.needs_scanner or o.rule.pool for o in found):
            for branch, own in zip(branches, of_each, strict=True):
                for option in place.options.keys() - own.keys() - {"cost"}:
                    if _would_meet(option, branch.schema):
                        del place.options[option]
        is_untyped = any("type" not in branch.schema for branch in branches)
        for occurrence in found:
            is_kept = options_of(occurrence.rule).items() <= place.options.items()
            occurrence.is_approximate |= is_untyped or not is_kept
            occurrence.paths.add(path)

    def _same_value(self, schema: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        parts = [part for key in ("allOf", "anyOf", "oneOf") for part in as_list(schema.get(key))]
        parts.append(follow(self._document, schema.get("$ref")))
        return [part for part in parts if isinstance(part, Mapping)]

    def _leading_to_a_rule(self, root: object) -> set[int]:
        """The ids of the schemas that have one, or have one inside. Each is visited once."""
        pending, parents = [root], {id(root): list[int]()}
        telling = []
        for schema in (given for given in pending if isinstance(given, Mapping)):
            if any(
                key in schema or key in as_table(schema.get("propertyNames"))
                for key in self._telling
            ):
                telling.append(id(schema))
            for part in (*self._same_value(schema), *(part for _, part in _inside(schema))):
                if id(part) not in parents:
                    pending.append(part)
                parents.setdefault(id(part), []).append(id(schema))
        for schema_id in telling:
            telling += parents.pop(schema_id, ())
        return set(telling)


def _inside(schema: Mapping[str, Any]) -> Iterator[tuple[str | Wildcard, Any]]:
    items = [*as_list(schema.get("prefixItems")), schema.get("items")]
    others = [schema.get("additionalProperties")]
    others += as_table(schema.get("patternProperties")).values()
    for step, parts in ((Wildcard.ITEM, items), (Wildcard.KEY, others)):
        yield from ((step, part) for part in parts if isinstance(part, Mapping))
    yield from ((str(key), part) for key, part in as_table(schema.get("properties")).items())


def _steps(branches: Sequence[_Branch]) -> dict[str | Wildcard, list[Any]]:
    """For each step down, the schemas that the value there may have."""
    steps: dict[str | Wildcard, list[Any]] = {}
    for branch in branches:
        for step, inner in _inside(branch.schema):
            steps.setdefault(step, []).append(inner)
    named = any(isinstance(step, str) for step in steps)
    untyped = [b.schema for b in branches if b.schema.keys() <= {TRANSFORMED, OCCURRENCES}]
    for step, parts in steps.items():
        parts.extend(_TRANSFORMED if TRANSFORMED in schema else _ANYTHING for schema in untyped)
        if step is Wildcard.KEY and named:  # A rule for * also meets the named keys.
            parts.append(_ANYTHING)
        for schema, _ in branches if isinstance(step, str) else ():
            other = schema.get("additionalProperties")
            if isinstance(other, Mapping) and step not in as_table(schema.get("properties")):
                parts.append(other)
    return steps


_ANYTHING: Mapping[str, Any] = {}
_TRANSFORMED: Mapping[str, Any] = {TRANSFORMED: True}


def _would_meet(option: str, schema: Mapping[str, Any]) -> bool:
    """Whether the option could refuse or change a value that this branch takes."""
    kind = schema.get("type")
    if TRANSFORMED in schema or kind == "null" or schema.get("format") == "binary":
        return False
    if option in (*OF_NUMBERS, "clamp_negative"):
        return kind in (None, "string", "integer", "number")
    if option == "max_items":
        return kind in (None, "array", "object")
    return kind in (None, "string") or (option not in STRING_OPTIONS and option != "only_images")


def _combined(choices: Sequence[Mapping[str, Any]], choose: Any) -> dict[str, Any]:
    """Each option that any has. ``choose`` is max for the loosest amount, or min."""

    def of_two(option: str, one: Any, other: Any) -> Any:
        if one == other:
            return one
        unit = RULE_OPTIONS[option].unit
        if not unit or is_name(one) or is_name(other):
            raise PolicyError(f"one field has {option} = {one!r} and {other!r}. Give it one value.")
        sign = -1 if option == "clamp_min" else 1
        return choose(one, other, key=lambda given: sign * parse_amount(given, unit, signed=True))

    return {
        option: reduce(partial(of_two, option), [c[option] for c in choices if option in c])
        for option in {option: None for choice in choices for option in choice}
    }
