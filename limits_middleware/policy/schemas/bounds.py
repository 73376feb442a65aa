"""What a JSON Schema allows, and how large.

Keywords that are not understood can only narrow a schema, so ignoring them is safe.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any
from urllib.parse import unquote

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import Wildcard

_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}
_SCALARS = ("integer", "number", "boolean")
_KINDS: dict[type, str] = {list: "array", dict: "object"}
MAX_DEPTH = 48
MAX_WORK = 20_000  # schemas that refer to each other unfold exponentially
# For an enum or a UUID. Apps take other spellings too, such as "urn:uuid:...", and they explain
# a typing mistake better than a 413 would.
_ROOM_FOR_A_WORD = 64


@dataclass(frozen=True)
class Bounds:
    """``sizes`` has each kind of value that is allowed, with its largest size. None is anything."""

    sizes: Mapping[str, int] = field(default_factory=lambda: dict.fromkeys(_KEYWORDS, UNLIMITED))
    item: "Bounds | None" = None
    properties: Mapping[str, "Bounds | None"] = field(default_factory=dict)
    other: "Bounds | None" = None
    has_scalars: bool = True
    """It allows a number or a boolean. In a form or a query, those are text of any length."""
    expects_others: bool = False
    """It says that there are keys besides ``properties``, and doesn't merely allow them."""
    required: int = 0
    """The keys that an object must have."""

    def children(self) -> Iterator[tuple[str | Wildcard, "Bounds | None"]]:
        if "array" in self.sizes:
            yield Wildcard.ITEM, self.item
        if "object" in self.sizes:
            # `*` would also match the named keys, whose own bounds may be looser.
            yield from self.properties.items() or [(Wildcard.KEY, self.other)]


_NOTHING = Bounds({}, has_scalars=False)


def _either(a: Bounds | None, b: Bounds | None) -> Bounds | None:
    if a is None or b is None:
        return None
    if not a.sizes or not b.sizes:
        return replace(a if a.sizes else b, has_scalars=a.has_scalars or b.has_scalars)
    arrays = [side.item for side in (a, b) if "array" in side.sizes]
    objects = [side for side in (a, b) if "object" in side.sizes]
    return Bounds(
        {kind: max(a.sizes.get(kind, 0), b.sizes.get(kind, 0)) for kind in {**a.sizes, **b.sizes}},
        any_of(arrays),
        {
            key: any_of(side.properties.get(key, side.other) for side in objects)
            for owner in objects
            for key in owner.properties
        },
        any_of(side.other for side in objects),
        a.has_scalars or b.has_scalars,
        a.expects_others or b.expects_others,
        min((side.required for side in objects), default=0),
    )


def any_of(choices: Iterable[Bounds | None]) -> Bounds | None:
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
        a.has_scalars and b.has_scalars,
        a.expects_others or b.expects_others,
        max(a.required, b.required),
    )


def follow(document: Any, reference: object) -> Any:
    """What a local ``$ref`` points at. Other documents are never fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for token in reference.split("/")[1:]:
        key = unquote(token).replace("~1", "/").replace("~0", "~")
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = document.get(key) if isinstance(document, Mapping) else None
    return document


class SchemaReader:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._work = 0
        # Before OpenAPI 3.1, and up to draft 7, whatever stands beside a $ref is ignored.
        dialect = str(document.get("$schema", document.get("jsonSchemaDialect")))
        self._ref_stands_alone = str(document.get("openapi", "")).startswith("3.0") or bool(
            re.search(r"/draft-0[3-7]/", dialect)
        )

    def read(self, schema: Any, through: tuple[object, ...] = ()) -> Bounds | None:
        self._work += 1
        if schema is False:
            return _NOTHING
        if not as_table(schema) or len(through) > MAX_DEPTH or self._work > MAX_WORK:
            return None
        reference, through = schema.get("$ref"), (*through, schema.get("$ref"))
        target = None
        if reference is not None and through.count(reference) <= 2:  # recursion is followed once
            target = self.read(follow(self._document, reference), through)
        if reference is not None and self._ref_stands_alone:
            return target
        parts = [target, *(self.read(part, through) for part in as_list(schema.get("allOf")))]
        for choices in filter(None, (as_list(schema.get("anyOf")), as_list(schema.get("oneOf")))):
            parts.append(any_of(self.read(choice, through) for choice in choices))
        return reduce(_both, [self._own(schema, through), _enumerated(schema), *parts])

    def _own(self, schema: Mapping[str, Any], through: tuple[object, ...]) -> Bounds:
        types = schema.get("type", [*_KEYWORDS, *_SCALARS])
        types = types if isinstance(types, list) else [types]
        sizes = {}
        for kind, keyword in _KEYWORDS.items():
            if kind in types:
                size = schema.get(keyword)
                usable = type(size) in (int, float) and 0 <= size < UNLIMITED  # type: ignore[operator]
                sizes[kind] = int(size) if usable else UNLIMITED  # type: ignore[arg-type]
        if (
            "base64" in f"{schema.get('format')} {schema.get('contentEncoding')}"
            and "string" in sizes
        ):
            # pydantic's maxLength is of the decoded bytes. There is room for line ends as well.
            sizes["string"] = min(sizes["string"] * 3 // 2 + 8, UNLIMITED)
        if schema.get("format") == "uuid" and sizes.get("string") == UNLIMITED:
            sizes["string"] = _ROOM_FOR_A_WORD
        items = [*as_list(schema.get("prefixItems")), schema.get("items")]
        properties = schema.get("properties")
        other = None if "patternProperties" in schema else schema.get("additionalProperties")
        return Bounds(
            sizes,
            any_of(self.read(item, through) for item in items),
            {
                str(key): self.read(inner, through)
                for key, inner in (properties.items() if isinstance(properties, Mapping) else ())
            },
            self.read(other, through),
            any(kind in types for kind in _SCALARS),
            schema.get("additionalProperties", False) is not False or "patternProperties" in schema,
            len(as_list(schema.get("required"))),
        )


def _enumerated(schema: Mapping[str, Any]) -> Bounds | None:
    choices = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
    if not choices:
        return None
    # YAML may have made a date of what the app reads as a string, so the rest count as strings.
    words = [str(c) for c in choices if not isinstance(c, int | float | list | dict | None)]
    sizes = {_KINDS[type(c)]: UNLIMITED for c in choices if type(c) in (list, dict)}
    if words:
        sizes["string"] = max(_ROOM_FOR_A_WORD, *map(len, words))
    return Bounds(sizes, has_scalars=any(isinstance(c, int | float) for c in choices))


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
