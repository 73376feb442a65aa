"""What each of a FastAPI app's routes takes, read from its parameters.

The result is an Operation, as for an OpenAPI document. But it also has hidden routes and
parameters, every name of a field, and the Rules that FastAPI drops from a signature.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

from limits_middleware.frameworks.core_schemas import Core, Describer, with_extra
from limits_middleware.frameworks.routes import Served, served_by
from limits_middleware.policy.schemas.bounds import as_table
from limits_middleware.policy.schemas.declared import OCCURRENCES, TRANSFORMED, Occurrence
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.rule import Rule

_PLACES = ("path", "query", "header", "cookie", "body")


@dataclass
class Given:
    """One parameter of a handler or of its dependencies."""

    field: Any
    place: str
    core: Core
    schema: dict[str, Any]
    beside: list[Occurrence] = field(default_factory=list)
    """The Rules of its signature that FastAPI has left out of its core schema."""

    @property
    def names(self) -> list[str]:
        alias = self.field.field_info.validation_alias
        choices = [c for c in getattr(alias, "choices", [alias]) if isinstance(c, str)]
        return [*dict.fromkeys([*choices, self.field.alias])]


def operations_of(app: object) -> list[Operation]:
    """In the router's order."""
    found = []
    for served in served_by(app):
        describer = Describer()
        inputs = [*inputs_of(served.route, describer)]
        path = served.path if served.is_one_handler else served.match.path
        for method in served.named_methods or [""]:
            found.append(
                operation_for(served, inputs, describer)._replace(method=method, paths=(path,))
            )
    return found


def dependants_of(route: Any) -> list[Any]:
    """Its handler, and its dependencies at any depth."""
    found = [route.dependant] if getattr(route, "dependant", None) else []
    for dependant in found:  # It grows.
        found += dependant.dependencies
    return found


def inputs_of(route: Any, describer: Describer) -> Iterator[Given]:
    for dependant in dependants_of(route):
        yield from own_inputs_of(dependant, describer)


def own_inputs_of(dependant: Any, describer: Describer) -> Iterator[Given]:
    written = _rules_in_signature(dependant.call)
    for place, model_field in parameters_of(dependant):
        yield _given(model_field, place, written.pop(model_field.name, []), describer)
    for name in written:
        raise PolicyError(f"a Rule can't be applied to {name!r}, which no client sends.")


def parameters_of(dependant: Any) -> Iterator[tuple[str, Any]]:
    return ((place, field) for place in _PLACES for field in getattr(dependant, f"{place}_params"))


def _given(model_field: Any, place: str, rules: list[Rule], describer: Describer) -> Given:
    from pydantic import PydanticUserError

    if not hasattr(model_field, "_type_adapter"):
        raise PolicyError("rules can be read only from pydantic 2.9 or later.")
    adapter = model_field._type_adapter  # noqa: SLF001
    with suppress(PydanticUserError):
        len(adapter.core_schema)  # This builds one that pydantic has put off.
    if not isinstance(core := adapter.core_schema, dict):
        raise PolicyError(f"the type of {model_field.name!r} is not fully defined.")
    schema = with_extra(describer.describe(core), model_field.field_info)
    beside = [Occurrence(r) for r in rules if r not in model_field.field_info.metadata]
    schema = {"anyOf": [schema], OCCURRENCES: beside} if beside else schema
    return Given(model_field, place, core, schema, beside)


def _rules_in_signature(call: Any) -> dict[str, list[Rule]]:
    from fastapi.dependencies.utils import get_typed_signature

    parameters: dict[str, Parameter] = dict(get_typed_signature(call).parameters)
    written = {}
    for name, parameter in parameters.items():
        annotation = getattr(parameter.annotation, "__value__", parameter.annotation)  # An alias.
        if get_origin(annotation) is Annotated:
            written[name] = [rule for rule in get_args(annotation) if isinstance(rule, Rule)]
    return {name: rules for name, rules in written.items() if rules}


def operation_for(served: Served, inputs: list[Given], describer: Describer) -> Operation:
    if not getattr(served.route, "dependant", None):
        return Operation("", ())
    document = {"openapi": "3.1.0", "$defs": describer.definitions}
    spec: dict[str, Any] = {"parameters": []}
    for place in ("path", "query", "header", "cookie"):
        here = [given for given in inputs if given.place == place]
        for name, schema in _by_name(here, describer, spreads_models=True).items():
            spec["parameters"].append({"name": name, "in": place, "schema": schema})
    if body := [given for given in inputs if given.place == "body"]:
        spec["requestBody"] = {"content": _content(served.route, body, describer)}
    elif own := as_table(getattr(served.route, "openapi_extra", None)).get("requestBody"):
        spec["requestBody"] = own  # The handler reads the body by itself.
    return Operation("", (), document, spec)


def is_embedded(route: Any) -> bool:
    """Whether the body is an object with a member for each parameter."""
    return bool(route._embed_body_fields)  # noqa: SLF001


def _content(route: Any, body: list[Given], describer: Describer) -> dict[str, Any]:
    from fastapi.params import Form

    is_form = any(isinstance(given.field.field_info, Form) for given in body)
    if is_form or is_embedded(route):
        properties = _by_name(body, describer, spreads_models=is_form)
        schema: dict[str, Any] = {"type": "object", "properties": properties}
    else:
        schema = {"anyOf": [given.schema for given in body]}
    return {"multipart/form-data" if is_form else "application/json": {"schema": schema}}


def _by_name(inputs: list[Given], describer: Describer, *, spreads_models: bool) -> dict[str, Any]:
    """In a form or a query, a model stands for its fields."""
    choices: dict[str, list[Any]] = {}
    for given in inputs:
        fields = [*_fields_in(given.schema, describer)] if spreads_models else []
        for name, schema in fields or [(name, given.schema) for name in given.names]:
            choices.setdefault(name, []).append(schema)
    # Every parameter of one name gets the value, so the Rules of each hold for them all.
    return {
        name: {"anyOf": schemas, OCCURRENCES: found}
        if len(schemas) > 1 and (found := [o for schema in schemas for o in _always_on(schema)])
        else {"anyOf": schemas}
        for name, schemas in choices.items()
    }


def _always_on(schema: dict[str, Any]) -> Iterator[Occurrence]:
    """The Rules that are for the whole value, and not for one branch of a union."""
    yield from schema.get(OCCURRENCES, ())
    choices = [choice for choice in schema.get("anyOf", ()) if TRANSFORMED not in choice]
    if len(choices) == 1:
        yield from _always_on(choices[0])


def _fields_in(schema: dict[str, Any], describer: Describer) -> Iterator[tuple[str, Any]]:
    if "$ref" in schema:
        schema = describer.definitions[schema["$ref"].rpartition("/")[2]]
    yield from schema.get("properties", {}).items()
    transformed = [choice for choice in schema.get("anyOf", ()) if TRANSFORMED in choice]
    for choice in schema.get("anyOf", ()):
        for name, inner in _fields_in(choice, describer):
            yield name, {"anyOf": [inner, *transformed]}
