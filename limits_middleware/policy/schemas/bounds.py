"""What a JSON Schema bounds, as rules that never refuse what the schema allows.

Keywords that are not understood can only narrow a schema, so ignoring them is safe.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any
from urllib.parse import unquote

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.rule import Rule

_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}
_MAX_DEPTH = 48
_MAX_WORK = 20_000  # schemas that refer to each other unfold exponentially


@dataclass(frozen=True)
class Bounds:
    """``sizes`` has each kind of value that is allowed, with its largest size. None is anything."""

    sizes: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(_KEYWORDS, UNLIMITED))
    item: "Bounds | None" = None
    properties: Mapping[str, "Bounds | None"] = field(default_factory=dict)
    other: "Bounds | None" = None
    enumerated: bool = False


_NOTHING = Bounds({})


def _either(a: Bounds | None, b: Bounds | None) -> Bounds | None:
    if a is None or b is None:
        return None
    if not a.sizes or not b.sizes:
        return a if a.sizes else b
    arrays = [side.item for side in (a, b) if "array" in side.sizes]
    objects = [side for side in (a, b) if "object" in side.sizes]
    return Bounds(
        {kind: max(a.sizes.get(kind, 0), b.sizes.get(kind, 0)) for kind in {**a.sizes, **b.sizes}},
        _any_of(arrays),
        {
            key: _any_of(side.properties.get(key, side.other) for side in objects)
            for owner in objects
            for key in owner.properties
        },
        _any_of(side.other for side in objects),
        a.enumerated and b.enumerated,
    )


def _any_of(choices: Iterable[Bounds | None]) -> Bounds | None:
    return reduce(_either, [_NOTHING, *choices])


def _both(a: Bounds | None, b: Bounds | None) -> Bounds | None:
    if a is None or b is None:
        return a or b
    return Bounds(
        {kind: min(size, b.sizes[kind]) for kind, size in a.sizes.items() if kind in b.sizes},
        _both(a.item, b.item),
        {
            key: _both(a.properties.get(key, a.other), b.properties.get(key, b.other))
            for key in {**a.properties, **b.properties}
        },
        _both(a.other, b.other),
        a.enumerated or b.enumerated,
    )


def follow(document: Any, reference: object) -> Any:
    """What a local ``$ref`` points at. Other documents are never fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for token in reference.split("/")[1:]:
        key = unquote(token).replace("~1", "/").replace("~0", "~")
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


class SchemaReader:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._work = 0
        # Before OpenAPI 3.1, whatever stands beside a $ref is ignored.
        self._ref_stands_alone = str(document.get("openapi", "")).startswith("3.0")

    def read(self, schema: object, through: tuple[object, ...] = ()) -> Bounds | None:
        self._work += 1
        if schema is False:
            return _NOTHING
        if not isinstance(schema, Mapping) or len(through) > _MAX_DEPTH or self._work > _MAX_WORK:
            return None
        reference, through = schema.get("$ref"), (*through, schema.get("$ref"))
        target = None
        if reference is not None and through.count(reference) <= 2:  # recursion is followed once
            target = self.read(follow(self._document, reference), through)
        if reference is not None and self._ref_stands_alone:
            return target
        parts = [target, *(self.read(part, through) for part in as_list(schema.get("allOf")))]
        for choices in filter(None, (as_list(schema.get("anyOf")), as_list(schema.get("oneOf")))):
            parts.append(_any_of(self.read(choice, through) for choice in choices))
        return reduce(_both, [self._own(schema, through), *parts])

    def _own(self, schema: Mapping[str, Any], through: tuple[object, ...]) -> Bounds:
        types = schema.get("type", list(_KEYWORDS))
        sizes = {}
        for kind, keyword in _KEYWORDS.items():
            if kind == types or kind in as_list(types):
                size = schema.get(keyword)
                usable = type(size) in (int, float) and 0 <= size < UNLIMITED  # type: ignore[operator]
                sizes[kind] = int(size) if usable else UNLIMITED  # type: ignore[arg-type]
        items = [*as_list(schema.get("prefixItems")), schema.get("items")]
        properties = schema.get("properties")
        other = None if "patternProperties" in schema else schema.get("additionalProperties")
        return Bounds(
            sizes,
            _any_of(self.read(item, through) for item in items),
            {
                str(key): self.read(inner, through)
                for key, inner in (properties.items() if isinstance(properties, Mapping) else ())
            },
            self.read(other, through),
            "enum" in schema or "const" in schema,
        )


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _children(bounds: Bounds) -> Iterator[tuple[str | Wildcard, Bounds | None]]:
    if "array" in bounds.sizes:
        yield Wildcard.ITEM, bounds.item
    if "object" in bounds.sizes:
        # `*` would also match the named keys, whose own bounds may be looser.
        yield from bounds.properties.items() or [(Wildcard.KEY, bounds.other)]


def _stated(bounds: Bounds) -> dict[str, Any]:
    """The options that say exactly what the schema does."""
    options = {}
    if bounds.sizes.get("string") == UNLIMITED:
        return {}  # only an empty rule lets any string through
    if "string" in bounds.sizes:
        options["max_chars"] = bounds.sizes["string"]
    containers = {size for kind, size in bounds.sizes.items() if kind != "string"}
    if len(containers) == 1 and UNLIMITED not in containers:
        options["max_items"] = containers.pop()
    return options


def rules_for(bounds: Bounds | None, path: Path = ()) -> dict[str, Rule]:
    if bounds is None:
        return {}
    below = {step: rules_for(child, (*path, step)) for step, child in _children(bounds)}
    options = _stated(bounds)
    if not options and not any(below.values()):
        return {}
    any_string = bounds.sizes.get("string") == UNLIMITED
    rules = {format_path(path): Rule(**options)} if options or any_string else {}
    onward = {"array" if step is Wildcard.ITEM else "object" for step in below if below[step]}
    if not any_string and (onward or "max_items" not in options):
        # Rules describe a shape, so name the containers that are allowed without a bound.
        for kind, step in (("array", Wildcard.ITEM), ("object", Wildcard.KEY)):
            if kind in bounds.sizes and kind not in onward:
                rules[format_path((*path, step))] = Rule()
    for more in below.values():
        rules |= more
    return rules


def unbounded(bounds: Bounds | None, path: Path = ()) -> Iterator[str]:
    """The paths where the derived rules set no bound on size."""
    if bounds is None:
        yield format_path(path)
        return
    if bounds.enumerated or not bounds.sizes:
        return
    options = _stated(bounds)
    open_container = "array" in bounds.sizes or ("object" in bounds.sizes and not bounds.properties)
    if bounds.sizes.get("string") == UNLIMITED or (open_container and "max_items" not in options):
        yield format_path(path)
    for step, child in _children(bounds):
        if child is not None or not isinstance(step, Wildcard) or "max_items" in options:
            yield from unbounded(child, (*path, step))
