"""Reading pydantic's core schemas, which are what really validates a request.

A model's JSON Schema is for people. It leaves out second names, hidden fields and validators.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from starlette.datastructures import UploadFile

from limits_middleware.policy.schemas.json_schema import sizes_of_words
from limits_middleware.policy.schemas.shapes import (
    CHANGED,
    ROOM_FOR_A_WORD,
    UNREAD,
    Shape,
    reachable,
)
from limits_middleware.policy.schemas.stating import unusable
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import SCHEMA_KEYWORD, Rule, rule_in_schema

Core: TypeAlias = Mapping[str, Any]
Way: TypeAlias = list[str | int]
"""The keys and indexes under which a model looks for a field."""

# A value that is a little past a schema's own bound is an ordinary mistake, which the app explains
# better than we would. So under protect, such a bound becomes a cap only from these sizes on.
LEAST_CHARS = 64 * 1024
LEAST_ITEMS = 1024


class Kind(Enum):
    UNKNOWN = auto()  # Only the app's code can say what it takes.
    LEAF = auto()  # pydantic judges it alone, and there is nothing inside it.
    WRAPPER = auto()  # It is its inner type.
    NULLABLE = auto()
    BEFORE = auto()  # The app's code gets the value before the inner type does.
    AFTER = auto()
    FORGIVING = auto()  # A wrong value is left out or replaced, and is no error.
    JSON = auto()  # It is text that holds the inner type as JSON.
    CLASS = auto()  # It makes an instance of a model or a dataclass.
    FIELDS = auto()
    LIST = auto()
    MAP = auto()
    UNION = auto()
    TAGGED = auto()  # It is a union with a discriminator.


class Field(NamedTuple):
    name: str | int
    ways: list[Way]
    type: "Type"
    is_required: bool
    default: Any = None


@dataclass(eq=False, repr=False)
class Type(Shape):
    """A shape, with how pydantic validates it."""

    kind: Kind = Kind.WRAPPER
    core: Core = field(default_factory=dict)
    config: Core = field(default_factory=dict)
    inner: list["Type"] = field(default_factory=list)
    """What it wraps, its choices, its items, its keys and values, or its extra fields."""
    fields: list[Field] = field(default_factory=list)

    def children(self) -> list["Type"]:
        """Unlike its parts as a shape, these include what a scanner can't see."""
        return [*self.inner, *(field.type for field in self.fields)]

    def same_value(self) -> list["Type"]:
        """The types that its value meets, through any wrappers, validators and unions."""
        opened = (Kind.FIELDS, Kind.LIST, Kind.MAP, Kind.JSON)
        return reachable([self], lambda node: [] if node.kind in opened else node.inner)

    @cached_property
    def bare(self) -> "Type":
        """The first type at or below it that could refuse a value other than null."""
        is_wrapper = self.kind in (Kind.WRAPPER, Kind.NULLABLE, Kind.AFTER, Kind.CLASS)
        return self.inner[0].bare if is_wrapper else self


def with_rules(inner: Type, rules: list[Rule]) -> Type:
    return Type(all_of=[inner], inner=[inner], rules=rules) if rules else inner


def rules_in_extra(extra: object) -> list[Rule]:
    """For ``json_schema_extra={"x-limits": ...}``."""
    has_one = isinstance(extra, dict) and SCHEMA_KEYWORD in extra
    return [rule_in_schema(extra[SCHEMA_KEYWORD])] if has_one else []  # type: ignore[index]


def _rules_on(core: Core) -> list[Rule]:
    """pydantic keeps the JSON Schema hook of each annotation that has one, and a Rule has."""
    metadata = core.get("metadata")
    if not metadata:
        return []
    hooks = metadata.get("pydantic_js_annotation_functions", ())
    owners = (getattr(hook, "__self__", None) for hook in hooks)
    rules = [owner for owner in owners if isinstance(owner, Rule)]
    return rules + rules_in_extra(metadata.get("pydantic_js_extra"))


_KINDS = {
    name: kind
    for kind, names in {
        Kind.LEAF: "none bool int float decimal fraction complex str bytes date time datetime"
        " timedelta url multi-host-url uuid literal enum is-instance missing-sentinel",
        Kind.NULLABLE: "nullable",
        Kind.BEFORE: "function-before function-wrap",
        Kind.AFTER: "function-after",
        Kind.JSON: "json",
        Kind.CLASS: "model dataclass",
        Kind.FIELDS: "model-fields typed-dict dataclass-args named-tuple arguments tuple",
        Kind.LIST: "list set frozenset deque generator",
        Kind.MAP: "dict frozendict ordered-dict counter",
        Kind.UNION: "union",
        Kind.TAGGED: "tagged-union",
    }.items()
    for name in names.split()
}
# For each schema that only stands for another, the key of that other.
_STANDS_FOR = {
    "lax-or-strict": "lax_schema",
    "json-or-python": "python_schema",
    "call": "arguments_schema",
    **dict.fromkeys(("default", "definitions", "custom-error"), "schema"),
}
_NO_VALUE = {"type": "is-instance", "cls": Kind}  # No request has one of these.
_TEXTS = ("str", "bytes", "url", "multi-host-url", "uuid")
_TIMES = ("date", "time", "datetime", "timedelta", "decimal", "fraction", "complex")
# pydantic's own wrappers, such as the one for a Sequence, pass their input on as it is.
_HARMLESS_MODULES = (
    "pydantic._internal._validators",
    "pydantic._internal._std_types_schema",
    "pydantic.networks",
    "pydantic.types",
)


class TypeReader:
    """A bound of the schema's own is raised to ``least_chars`` or ``least_items``."""

    def __init__(self, least_chars: int = 0, least_items: int = 0) -> None:
        self._least_chars = least_chars
        self._least_items = least_items
        self._definitions: dict[str, Core] = {}
        self._types: dict[tuple[int, int], Type] = {}
        self._unread: list[Type] = []

    def read(self, core: Core) -> Type:
        root = self._type_for(core, {})
        while self._unread:  # There is no recursion, so models may nest as deeply as they like.
            self._fill(self._unread.pop())
        return root

    def _type_for(self, core: Core | None, config: Core) -> Type:
        core = core or {"type": "any"}
        while not _rules_on(core) and (inner := self._stood_for(core)) is not None:
            core = inner
        config = core.get("config", config)
        if "cls" in core and core["type"] in ("model", "dataclass"):
            key = id(core), 0
            config = {**config, "cls": core["cls"]}
        elif core.keys() == {"type", "items_schema"} and core["type"] == "list":
            # pydantic writes list[Item] anew each time, and one type for them all saves much work.
            key = id(self._type_for(core["items_schema"], config)), 0
        else:
            key = id(core), id(config)
        if key not in self._types:
            self._types[key] = Type(core=core, config=config, rules=_rules_on(core))
            self._unread.append(self._types[key])
        return self._types[key]

    def _stood_for(self, core: Core) -> Core | None:
        name = core["type"]
        self._definitions.update((part["ref"], part) for part in core.get("definitions", ()))
        if name == "definition-ref":
            return self._definitions.get(core["schema_ref"])
        if name == "chain":  # Only its first real step sees the input.
            return next((step for step in core["steps"] if step["type"] != "is-instance"), None)
        if name == "function-wrap":
            function = core["function"]["function"]
            module = getattr(getattr(function, "func", function), "__module__", None)
            return core["schema"] if module in _HARMLESS_MODULES else None
        if core.get("on_error", "raise") != "raise":
            return None
        return core.get(_STANDS_FOR.get(name, ""))

    def _fill(self, node: Type) -> None:
        core = node.core
        name = node.core["type"]
        node.kind = _KINDS.get(name, Kind.UNKNOWN)
        inner = self._stood_for(core)
        if inner is not None:
            node.kind = Kind.WRAPPER
        elif name == "default":
            node.kind = Kind.FORGIVING
        elif name in ("any", "function-plain") and "schema" in core.get("serialization", {}):
            # SkipValidation or a PlainValidator stands in for this type. Its Rules still count.
            node.kind = Kind.BEFORE
            inner = core["serialization"]["schema"]
        elif "UploadFile" in getattr(core.get("function", {}).get("function"), "__qualname__", ""):
            node.kind = Kind.LEAF
            node.core = {"type": "is-instance", "cls": UploadFile}
            node.is_file = True
        elif "variadic_item_index" in core:
            node.kind = Kind.LIST if len(core["items_schema"]) == 1 else Kind.UNKNOWN

        if node.kind is Kind.LEAF:
            node.sizes = self._sizes_of_leaf(node)
        elif node.kind is Kind.FIELDS:
            self._fill_fields(node)
        elif node.kind in (Kind.LIST, Kind.MAP):
            self._fill_container(node)
        elif node.kind in (Kind.UNION, Kind.TAGGED):
            choices = core["choices"].values() if node.kind is Kind.TAGGED else core["choices"]
            unlabelled = (choice[0] if isinstance(choice, tuple) else choice for choice in choices)
            node.inner = [self._type_for(choice, node.config) for choice in unlabelled]
            node.any_of += node.inner
        elif node.kind is not Kind.UNKNOWN:
            self._fill_wrapper(node, self._type_for(inner or core.get("schema"), node.config))

    def _fill_wrapper(self, node: Type, inner: Type) -> None:
        if node.core.get("custom_init"):  # A model's own __init__ may change its input.
            inner = Type(any_of=[inner, CHANGED], kind=Kind.BEFORE, inner=[inner])
        if node.kind is Kind.JSON:
            # A Rule on Json[str] is for the text inside. On any other typed Json, it is for both.
            rules = [] if inner.core["type"] == "any" else node.rules
            node.rules = [] if inner.core["type"] == "str" else node.rules
            inner = with_rules(inner, rules)
        else:
            others = {Kind.BEFORE: [CHANGED], Kind.FORGIVING: [UNREAD]}.get(node.kind, [])
            node.any_of = [inner, *others]
        node.inner = [inner]

    def _fill_container(self, node: Type) -> None:
        core = node.core
        # The bound is on what is left, without a set's repeats or the items that are omitted.
        parts = (core.get(key) for key in ("items_schema", "keys_schema", "values_schema"))
        omits = any(isinstance(part, dict) and part.get("on_error") == "omit" for part in parts)
        most = None if omits or "set" in core["type"] else core.get("max_length")
        size = UNLIMITED if most is None else max(most, self._least_items)
        if node.kind is Kind.MAP:
            node.keys = self._type_for(core.get("keys_schema"), node.config)
            values = self._type_for(core.get("values_schema"), node.config)
            node.sizes = {"object": size}
            node.inner = [node.keys, values]
            node.inside[Wildcard.KEY] = values
        else:
            items = core["items_schema"][0] if core["type"] == "tuple" else core.get("items_schema")
            node.sizes = {"array": size}
            node.inner = [self._type_for(items, node.config)]
            node.inside[Wildcard.ITEM] = node.inner[0]

    def _fill_fields(self, node: Type) -> None:
        core = node.core
        name = node.core["type"]
        is_positional = name in ("tuple", "named-tuple", "arguments")
        node.sizes = dict.fromkeys(
            ["array"] * is_positional + ["object"] * (name != "tuple"), UNLIMITED
        )
        given = core.get("fields", core.get("arguments_schema"))
        if name == "tuple":
            given = [{"name": n, "schema": item} for n, item in enumerate(core["items_schema"])]
        elif isinstance(given, dict):
            given = [{**one, "name": key} for key, one in given.items()]
        for position, one in enumerate(given):
            ways = _ways_to(one, node.config) + [[position]] * (is_positional and name != "tuple")
            node.fields.append(self._field(node, one, ways))
        for way, shape in ((way, one.type) for one in node.fields for way in one.ways):
            step = Wildcard.ITEM if isinstance(way[0], int) else way[0]
            node.inside.setdefault(step, Shape()).any_of.append(_below(way[1:], shape))
        extra = core.get("extra_behavior") or node.config.get("extra_fields_behavior")
        if _rules_on(core.get("extras_keys_schema") or {}):
            raise unusable("the keys of a model's extra fields. Use the setting max_key_bytes")
        if extra == "allow" and not is_positional:
            node.inner = [self._type_for(core.get("extras_schema"), node.config)]
            node.inside[Wildcard.KEY] = node.inner[0]
        elif extra == "forbid" and not is_positional:
            node.inner = [self._type_for(_NO_VALUE, node.config)]

    def _field(self, node: Type, given: Core, ways: list[Way]) -> Field:
        schema = given["schema"]
        # pydantic 2.9 keeps a field's json_schema_extra out of its core schema.
        info = getattr(node.config.get("cls"), "model_fields", {}).get(given["name"])
        rules = _rules_on(given) or rules_in_extra(getattr(info, "json_schema_extra", None))
        is_required = given.get("required", node.core.get("total", True)) and given.get(
            "init", True
        )
        return Field(
            given["name"],
            ways,
            with_rules(self._type_for(schema, node.config), rules),
            is_required and schema["type"] != "default",
            schema.get("default", schema.get("default_factory")),
        )

    def _sizes_of_leaf(self, node: Type) -> Mapping[str, int]:
        core = node.core
        name = node.core["type"]
        if node.is_file:
            return {"string": UNLIMITED}
        if name in ("int", "float", "bool"):
            return {"scalar": UNLIMITED}
        if name in _TIMES or core.get("missing"):  # An enum's _missing_ may take any word.
            return {"string": UNLIMITED, "scalar": UNLIMITED}
        if name in ("literal", "enum"):
            words = core.get("expected") or core["members"]
            sizes = sizes_of_words([getattr(word, "value", word) for word in words])
        elif name in _TEXTS:
            is_stripped = core.get("strip_whitespace") or node.config.get("str_strip_whitespace")
            is_encoded = name == "bytes" and node.config.get("val_json_bytes", "utf8") != "utf8"
            most = core.get("max_length", ROOM_FOR_A_WORD if name == "uuid" else None)
            sizes = {"string": UNLIMITED if most is None or is_stripped or is_encoded else most}
        else:
            classes = {str: "string", list: "array", dict: "object", int: "scalar"}
            taken = (
                kind for cls, kind in classes.items() if isinstance(cls(), core.get("cls", ()))
            )
            sizes = dict.fromkeys(taken, UNLIMITED)
        return {kind: max(size, self._least_chars) for kind, size in sizes.items()}


def ways_in(alias: Any) -> list[Way]:
    """A core schema gives one key, one path, or a list of paths."""
    if isinstance(alias, str):
        return [[alias]]
    return list(alias) if isinstance(alias[0], list) else [alias]


def _ways_to(given: Core, config: Core) -> list[Way]:
    name = given["name"]
    alias = given.get("validation_alias", given.get("alias"))
    if alias is None or config.get("validate_by_alias") is False:
        return [[name]]
    ways = ways_in(alias)
    is_by_name = config.get("validate_by_name") or config.get("populate_by_name")
    return [*ways, [name]] if is_by_name and [name] not in ways else ways


def _below(steps: Way, shape: Shape) -> Shape:
    """For an AliasPath. Nothing checks what else is there, and a path can't name one item."""
    for step in reversed(steps):
        if isinstance(step, int):
            shape = Shape(inside={Wildcard.ITEM: Shape(any_of=[shape, Shape()])})
        else:
            shape = Shape(inside={step: shape})
    return shape
