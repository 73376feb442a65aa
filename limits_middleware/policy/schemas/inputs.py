"""What an operation's schemas say of its body and its query."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from limits_middleware.policy.schemas.bounds import Bounds, SchemaReader, any_of, as_table
from limits_middleware.policy.schemas.declared import Declared, declared_in
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.policy.schemas.stating import is_only_text

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


class Input(NamedTuple):
    bounds: Bounds | None
    declared: Declared


def body_of(operations: Sequence[Operation]) -> tuple[tuple[str, ...], Input]:
    """The formats that these take, and all that any of them allows. No format means any bytes."""
    kinds, choices, declared, styled = set(), [], Declared(), set[str]()
    for operation in operations:
        entries = [as_table(entry) for entry in operation.content.values()]
        schema = {"anyOf": [entry.get("schema") for entry in entries]}
        kinds |= {_kind(str(media_type)) for media_type in operation.content} or {""}
        styled |= {name for entry in entries for name in as_table(entry.get("encoding"))}
        choices.append(SchemaReader(operation.document).read(schema) if entries else None)
        declared = declared or declared_in(operation.document, schema)
    bounds = any_of(choices)
    # FastAPI describes raw bytes and text as a JSON string, too.
    if "" in kinds or (bounds is not None and bounds.sizes.keys() == {"string"}):
        return (), Input(None, declared)
    if "form" in kinds and bounds is not None:
        properties = {
            name: inner if name not in styled and _is_same_as_text(inner) else _as_text(inner)
            for name, inner in bounds.properties.items()
        }
        bounds = replace(bounds, properties=properties, other=None)
    return tuple(kind for kind in ("json", "form") if kind in kinds), Input(bounds, declared)


def _is_same_as_text(bounds: Bounds | None) -> bool:
    """Whether a form's field is the very string that the schema describes."""
    if bounds is not None and bounds.sizes.keys() == {"array"}:
        return is_only_text(bounds.item) or not (bounds.item and bounds.item.sizes)
    return is_only_text(bounds)


def _as_text(bounds: Bounds | None) -> Bounds | None:
    """A number has no size to bound. Anything else may be written in ways that we don't know."""
    return bounds if bounds is not None and not bounds.sizes else None


def query_of(operations: Sequence[Operation]) -> dict[str, Input]:
    parameters = [operation.parameters("query") for operation in operations]
    inputs = {}
    for name in {name: None for of_one in parameters for name in of_one}:
        choices, declared = [], Declared()
        for operation, of_one in zip(operations, parameters, strict=True):
            given = of_one.get(name, {})
            repeats = given.get("explode", True) and given.get("style", "form") == "form"
            schema = given.get("schema")
            choices.append(
                SchemaReader(operation.document).read(schema) if given and repeats else None
            )
            declared = declared or declared_in(operation.document, schema)
        inputs[name] = Input(any_of(choices), declared)
    return inputs


def _kind(media_type: str) -> str:
    essence = media_type.partition(";")[0].strip().lower()
    return "form" if essence in _FORMS else "json" if essence.endswith(("/json", "+json")) else ""
