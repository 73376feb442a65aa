"""Reading a JSON Schema, as OpenAPI documents and MCP tools have them.

Keywords that are not understood can only narrow a schema, so ignoring them is safe.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from limits_middleware.policy.schemas.shapes import ANY_SIZES, ROOM_FOR_A_WORD, Shape
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import SCHEMA_KEYWORD, rule_in_schema

_SIZE_KEYWORDS = {"string": "maxLength", "array": "maxItems", "object": "maxProperties"}
_SCALARS = ("integer", "number", "boolean")
_KINDS = {list: "array", dict: "object", int: "scalar", float: "scalar", bool: "scalar"}


def read_schema(document: Any, schema: object) -> Shape:
    """``document`` is what its references point into. Parts that are Shapes already are kept."""
    reader = _Reader(document)
    root = reader.shape_for(schema)
    while reader.unread:  # There is no recursion, so a schema may be as deep as it likes.
        reader.fill(*reader.unread.pop())
    return root


class _Reader:
    def __init__(self, document: Any) -> None:
        self._document = document
        self._shapes: dict[int, Shape] = {}
        self.unread: list[tuple[Shape, Mapping[str, Any]]] = []
        # Before OpenAPI 3.1, and up to draft 7, a size that stands beside a $ref is ignored.
        top = as_table(document)
        dialect = str(top.get("$schema", top.get("jsonSchemaDialect")))
        is_old_draft = re.search(r"/draft-0[3-7]/", dialect) is not None
        self._ref_stands_alone = is_old_draft or str(top.get("openapi")).startswith("3.0")

    def shape_for(self, schema: object) -> Shape:
        if isinstance(schema, Shape):
            return schema
        if not isinstance(schema, Mapping):
            return Shape({} if schema is False else ANY_SIZES)
        if id(schema) not in self._shapes:
            self._shapes[id(schema)] = Shape()
            self.unread.append((self._shapes[id(schema)], schema))
        return self._shapes[id(schema)]

    def fill(self, shape: Shape, schema: Mapping[str, Any]) -> None:
        if SCHEMA_KEYWORD in schema:
            shape.rules.append(rule_in_schema(schema[SCHEMA_KEYWORD]))
        if "$ref" in schema:
            shape.all_of.append(self.shape_for(follow(self._document, schema["$ref"])))
            if self._ref_stands_alone:
                return
        shape.sizes = _sizes(schema)
        shape.all_of += map(self.shape_for, as_list(schema.get("allOf")))
        for keyword in ("anyOf", "oneOf"):
            shape.all_of.append(self._any_of(as_list(schema.get(keyword))))
        words = [schema["const"]] if "const" in schema else as_list(schema.get("enum"))
        if words:
            shape.all_of.append(Shape(sizes_of_words(words)))
        if "propertyNames" in schema:
            shape.keys = self.shape_for(schema["propertyNames"])
        if "items" in schema or "prefixItems" in schema:
            items = [*as_list(schema.get("prefixItems")), schema.get("items")]
            shape.inside[Wildcard.ITEM] = self._any_of(items)
        patterns = [*as_table(schema.get("patternProperties")).values()]
        if patterns or "additionalProperties" in schema:
            others = [*patterns, schema.get("additionalProperties")]
            shape.inside[Wildcard.KEY] = self._any_of(others)
        for name, member in as_table(schema.get("properties")).items():
            shape.inside[str(name)] = self.shape_for(member)

    def _any_of(self, schemas: list[Any]) -> Shape:
        return Shape(any_of=[self.shape_for(schema) for schema in schemas])


def _sizes(schema: Mapping[str, Any]) -> dict[str, int]:
    types = schema.get("type", [*_SIZE_KEYWORDS, *_SCALARS])
    types = types if isinstance(types, list) else [types]
    sizes = {"scalar": UNLIMITED} if any(kind in types for kind in _SCALARS) else {}
    for kind, keyword in _SIZE_KEYWORDS.items():
        if kind in types:
            size: Any = schema.get(keyword)
            is_usable = type(size) in (int, float) and 0 <= size < UNLIMITED
            sizes[kind] = int(size) if is_usable else UNLIMITED
    if "string" in sizes and "base64" in f"{schema.get('format')} {schema.get('contentEncoding')}":
        # pydantic's maxLength is of the decoded bytes. There is room for line ends as well.
        sizes["string"] = min(sizes["string"] * 3 // 2 + 8, UNLIMITED)
    if schema.get("format") == "uuid" and sizes.get("string") == UNLIMITED:
        sizes["string"] = ROOM_FOR_A_WORD
    return sizes


def sizes_of_words(words: list[Any]) -> dict[str, int]:
    """For an enum. YAML may have made a date of a string, so any other value counts as one."""
    sizes = {_KINDS[type(word)]: UNLIMITED for word in words if type(word) in _KINDS}
    texts = [str(word) for word in words if type(word) not in _KINDS and word is not None]
    if texts:
        sizes["string"] = max(ROOM_FOR_A_WORD, *map(len, texts))
    return sizes


def follow(document: Any, reference: object) -> Any:
    """What a local ``$ref`` points at. Other documents are never fetched."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    for token in reference.split("/")[1:]:
        key = unquote(token).replace("~1", "/").replace("~0", "~")
        if isinstance(document, list):
            document = {str(index): item for index, item in enumerate(document)}
        document = as_table(document).get(key)
    return document


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def as_table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
