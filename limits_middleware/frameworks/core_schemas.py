"""Reading pydantic's core schemas, which are what really validates a request.

A model's JSON Schema is for people: it leaves out second names, hidden fields and what validators
accept. So we write our own, with only what bears on a value's size.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from limits_middleware.policy.schemas.declared import BUILDS, OCCURRENCES, TRANSFORMED, Occurrence
from limits_middleware.rules.rule import SCHEMA_KEYWORD, Rule, rule_in_schema

Core: TypeAlias = dict[str, Any]

_FIELDS = ("model-field", "typed-dict-field", "dataclass-field")
SAME_VALUE = ("default", "nullable", "custom-error", "definitions", "function-after", *_FIELDS)
TRANSFORMS = ("function-before", "function-wrap")
MODELS = ("model-fields", "typed-dict", "dataclass-args")
LISTS = ("list", "set", "frozenset", "generator", "tuple")

_LISTS_OF_SCHEMAS = ("steps", "choices", "fields", "definitions")
_NOT_FOR_INPUT = ("json_schema_input_schema", "return_schema")
_TEXTS = ("str", "bytes", "url", "multi-host-url", "uuid", "date", "time", "datetime", "timedelta")
_NUMBERS = {"int": "integer", "float": "number", "bool": "boolean", "none": "null"}
_LONGEST_UUID = 64
_INSTANCE_BYTES, _FIELD_BYTES = 500, 60
_COPIED_DEFAULT = 4  # A default that is copied or made takes as long as this many plain ones.


def rules_on(core: Core) -> list[Rule]:
    """pydantic keeps the hook of each annotation that has one, and a Rule has."""
    metadata = core.get("metadata") or {}
    hooks = metadata.get("pydantic_js_annotation_functions", ())
    rules = [rule for hook in hooks if isinstance(rule := getattr(hook, "__self__", None), Rule)]
    if isinstance(extra := metadata.get("pydantic_js_extra"), dict) and SCHEMA_KEYWORD in extra:
        rules.append(rule_in_schema(extra[SCHEMA_KEYWORD]))
    return rules


def _skipped(core: Core) -> Core | None:
    """The type that SkipValidation or a PlainValidator stands in for. Its Rules still count."""
    is_stand_in = core["type"] in ("any", "function-plain")
    return core.get("serialization", {}).get("schema") if is_stand_in else None


def with_parts(core: Core, change: Callable[[Core], Core]) -> Core:
    """A copy in which each schema directly inside has been changed."""

    def each(given: Any) -> Any:
        if isinstance(given, list | tuple):  # A union's choice may come with a label.
            return type(given)(map(each, given))
        return change(given) if isinstance(given, dict) else given

    copy = dict(core)
    for key, given in core.items():
        if key in _LISTS_OF_SCHEMAS and isinstance(given, dict):
            copy[key] = {name: each(part) for name, part in given.items()}
        elif key in _LISTS_OF_SCHEMAS or (key.endswith("schema") and key not in _NOT_FOR_INPUT):
            copy[key] = each(given)
    return copy


def parts_of(core: Core) -> list[Core]:
    parts: list[Core] = []
    with_parts(core, lambda part: parts.append(part) or part)  # type: ignore[func-returns-value]
    return parts


def all_in(core: Core) -> Iterator[Core]:
    """It and every schema inside it, without following references."""
    return reached_from([core], {})


def reached_from(pending: list[Core], by_reference: Mapping[str, Core]) -> Iterator[Core]:
    """These schemas and all that they lead to, each once."""
    seen = set()
    for core in pending:  # It grows.
        if id(core) not in seen:
            seen.add(id(core))
            yield core
            target = by_reference.get(core.get("schema_ref", ""))
            pending += [target] if target else parts_of(core)


def fields_of(core: Core) -> Iterable[tuple[str, Core]]:
    fields = core["fields"]
    return fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)


def is_json_of_text(core: Core) -> bool:
    """A Rule on ``Json[str]`` is for the text inside. On any other ``Json``, it is for both."""
    return bool(core["type"] == "json" and core.get("schema", {}).get("type") == "str")


def is_a_file(core: Core) -> bool:
    return "UploadFile" in getattr(core.get("function", {}).get("function"), "__qualname__", "")


def model_bytes(core: Core) -> int:
    """About what an instance takes, beyond the values in it."""
    return _INSTANCE_BYTES + _FIELD_BYTES * len(core["fields"])


def defaults_in(core: Core) -> int:
    """How many defaults a model may fill in."""
    schemas = (field["schema"] for _, field in fields_of(core))
    defaults = (schema.get("default", []) for schema in schemas if schema["type"] == "default")
    return sum(1 if isinstance(d, str | int | float | None) else _COPIED_DEFAULT for d in defaults)


def ways_to(name: str, field: Core, config: Mapping[str, Any]) -> list[Any]:
    """Each path at which a model looks for a field."""
    if (alias := field.get("validation_alias")) is None:
        return [[name]]
    ways = [[alias]] if isinstance(alias, str) else alias if isinstance(alias[0], list) else [alias]
    ways = [] if config.get("validate_by_alias") is False else ways
    by_name = not ways or config.get("validate_by_name") or config.get("populate_by_name")
    return [*ways, [name]] if by_name and [name] not in ways else ways


class Describer:
    """Makes the JSON Schemas of one route, and notes each Rule that it meets.

    A bound of the schema's own is raised to ``least_chars`` or ``least_items``.
    """

    def __init__(self, least_chars: int = 0, least_items: int = 0) -> None:
        self.definitions: dict[str, Any] = {}
        self.occurrences: dict[int, list[Occurrence]] = {}
        """By the id of the core schema that they are on."""
        self._least_chars, self._least_items = least_chars, least_items
        self._by_reference: dict[str, Core] = {}

    def describe(self, core: Core) -> dict[str, Any]:
        inside = [*all_in(core)]
        for part in inside:  # It grows.
            inside += all_in(skipped) if (skipped := _skipped(part)) else ()
        self._by_reference = {part["ref"]: part for part in inside if "ref" in part}
        self._names: dict[str, str] = {}
        for part in inside:
            if rules := rules_on(part):
                self.occurrences.setdefault(id(part), [*map(Occurrence, rules)])
        # A model's own __init__ validates by itself, so only the scanner can check inside it.
        for part in reached_from([p for p in inside if p.get("custom_init")], self._by_reference):
            for occurrence in self.occurrences.get(id(part), ()):
                occurrence.needs_scanner = True
        return self._schema(core, {})

    def _schema(self, core: Core | None, config: Mapping[str, Any]) -> dict[str, Any]:
        if core is None:
            return {}
        if "config" in core:
            config = {**core["config"], "cls": core.get("cls")}
        schema = self._own(core, config)
        if (found := self.occurrences.get(id(core))) and not is_json_of_text(core):
            return {"anyOf": [schema], OCCURRENCES: found}
        return schema

    def _own(self, core: Core, config: Mapping[str, Any]) -> dict[str, Any]:
        kind = core["type"]
        if kind in (*SAME_VALUE, *TRANSFORMS, "model", "dataclass"):
            inner = self._schema(core["schema"], config)
            is_transformed = kind in TRANSFORMS or core.get("custom_init")
            return {"anyOf": [inner, {TRANSFORMED: True}]} if is_transformed else inner
        if kind in ("union", "tagged-union"):
            parts = {id(part): part for part in parts_of(core)}
            return {"anyOf": [self._schema(part, config) for part in parts.values()]}
        if kind in ("json-or-python", "lax-or-strict", "chain"):
            first = core.get("json_schema") or core.get("lax_schema") or core["steps"][0]
            return self._schema(first, config)
        if skipped := _skipped(core):
            return {"anyOf": [self._schema(skipped, config), {TRANSFORMED: True}]}
        if kind == "definition-ref":
            return self._reference(core["schema_ref"], config)
        if kind in MODELS:
            return self._model(core, config)
        if kind in LISTS or kind == "dict":
            return self._container(core, config)
        return self._scalar(core, config)

    def _reference(self, reference: str, config: Mapping[str, Any]) -> dict[str, Any]:
        if reference not in self._names:
            name = self._names[reference] = str(len(self.definitions))
            self.definitions[name] = {}
            self.definitions[name] = self._schema(self._by_reference.get(reference), config)
        return {"$ref": f"#/$defs/{self._names[reference]}"}

    def _model(self, core: Core, config: Mapping[str, Any]) -> dict[str, Any]:
        choices: dict[str, list[Any]] = {}
        defaults, infos = defaults_in(core), getattr(config.get("cls"), "model_fields", {})
        for name, field in fields_of(core):
            schema = with_extra(self._schema(field, config), infos.get(name))
            for first, *rest in ways_to(name, field, config):
                choices.setdefault(str(first), []).append(_below(rest, schema))
        model = {
            "type": "object",
            "properties": {key: {"anyOf": schemas} for key, schemas in choices.items()},
            BUILDS: (model_bytes(core) + _FIELD_BYTES * defaults, defaults),
        }
        if (core.get("extra_behavior") or config.get("extra_fields_behavior")) == "allow":
            model["additionalProperties"] = self._schema(core.get("extras_schema"), config)
        return model

    def _container(self, core: Core, config: Mapping[str, Any]) -> dict[str, Any]:
        # A set's bound is on what is left without the repeats.
        most = None if core["type"] in ("set", "frozenset") else core.get("max_length")
        most = None if most is None else max(most, self._least_items)
        if core["type"] == "dict":
            values = self._schema(core.get("values_schema"), config)
            return {"type": "object", "additionalProperties": values, "maxProperties": most}
        items = [self._schema(item, config) for item in parts_of(core)]
        return {"type": "array", "items": {"anyOf": items} if items else {}, "maxItems": most}

    def _scalar(self, core: Core, config: Mapping[str, Any]) -> dict[str, Any]:
        kind = core["type"]
        if kind in _NUMBERS:
            return {"type": _NUMBERS[kind]}
        words = core.get("expected") or [member.value for member in core.get("members", ())]
        if kind in ("literal", "enum") and all(isinstance(word, str) for word in words):
            most = None if core.get("missing") else max(_LONGEST_UUID, *map(len, words))
        elif kind in _TEXTS:
            most = core.get("max_length", _LONGEST_UUID if kind == "uuid" else None)
            if core.get("strip_whitespace") or config.get("str_strip_whitespace"):
                most = None
        elif is_a_file(core):
            return {"type": "string", "format": "binary"}
        else:
            return {}
        return {
            "type": "string",
            "maxLength": most if most is None else max(most, self._least_chars),
        }


def with_extra(schema: dict[str, Any], field_info: Any) -> dict[str, Any]:
    """For ``json_schema_extra={"x-limits": ...}``, which pydantic 2.9 keeps out of sight."""
    extra = getattr(field_info, "json_schema_extra", None)
    if isinstance(extra, dict) and SCHEMA_KEYWORD in extra:
        return {"anyOf": [schema], SCHEMA_KEYWORD: extra[SCHEMA_KEYWORD]}
    return schema


def _below(steps: list[str | int], schema: dict[str, Any]) -> dict[str, Any]:
    """For an AliasPath. Nothing checks what else is there, and a path can't name one item."""
    for step in reversed(steps):
        if isinstance(step, int):
            schema = {"type": "array", "items": {"anyOf": [schema, {}]}}
        else:
            schema = {"type": "object", "properties": {step: schema}}
    return schema
