"""What a FastAPI route takes, read from its parameters.

Unlike the app's OpenAPI document, this has hidden routes and parameters, every name of a field, and
the Rules that FastAPI drops from a signature.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from limits_middleware.apps.routes import Served, served_by
from limits_middleware.fastapi.types import Kind, Type, TypeReader, rules_in_extra, with_rules
from limits_middleware.policy.schemas.json_schema import as_table
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.policy.schemas.shapes import Shape
from limits_middleware.policy.schemas.stating import unusable
from limits_middleware.refusal import pointer_to
from limits_middleware.rules.rule import Rule

_PLACES = ("path", "query", "header", "cookie", "body")


@dataclass(eq=False)
class Parameter:
    """One parameter of a handler, or of its dependencies."""

    field: Any
    place: str
    type: Type
    is_json: bool
    is_whole: bool
    """It stands for the whole body, form or query, and not for one member of that."""

    @property
    def names(self) -> list[str]:
        alias = getattr(self.field.field_info, "validation_alias", None)
        choices = [name for name in getattr(alias, "choices", [alias]) if isinstance(name, str)]
        return [*dict.fromkeys([*choices, self.field.alias])]

    @property
    def pointer(self) -> str:
        name = "" if self.is_whole else self.names[0]
        return f"?{name}" if self.place == "query" else pointer_to([name.encode()] * bool(name))


def dependants_in(root: Any, overrides: Mapping[Any, Any] | None = None) -> list[Any]:
    """A handler or a dependency, and its dependencies at any depth."""
    found = [root]
    for dependant in found:  # The list grows as we go.
        for inner in dependant.dependencies:
            if overrides and inner.call in overrides:
                from fastapi.dependencies.utils import get_dependant

                found.append(get_dependant(path=inner.path, call=overrides[inner.call]))
            else:
                found.append(inner)
    return found


class Signature:
    """The parameters of one route, and of the dependencies that are ``looked_up`` before it.

    Raises PolicyError for a Rule that is on none of them.
    """

    def __init__(
        self,
        route: Any,
        reader: TypeReader,
        overrides: Mapping[Any, Any] | None = None,
        looked_up: Sequence[Any] = (),
    ) -> None:
        self._route = route
        self._reader = reader
        self.is_complete = True
        """False while some type has a forward reference that is not defined yet."""
        own = dependants_in(route.dependant, overrides)
        calls = {id(dependant.call) for dependant in own}
        before = (one for root in looked_up for one in dependants_in(root, overrides))
        dependants = [*own, *(one for one in before if id(one.call) not in calls)]
        self.parameters = [found for one in dependants for found in self._parameters_of(one)]

    def at(self, place: str) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.place == place]

    def shape_at(self, place: str) -> Shape:
        """Every parameter of one name gets the value, so the Rules of each hold for them all."""
        return Shape(
            all_of=[
                one.type if one.is_whole else Shape(inside=dict.fromkeys(one.names, one.type))
                for one in self.at(place)
            ]
        )

    def operation(self) -> Operation:
        spec: dict[str, Any] = {}
        body = self.at("body")
        if body:
            media_type = "application/json" if body[0].is_json else "multipart/form-data"
            spec["requestBody"] = {"content": {media_type: {"schema": self.shape_at("body")}}}
        elif own := as_table(getattr(self._route, "openapi_extra", None)).get("requestBody"):
            spec["requestBody"] = own  # The handler reads the body by itself.
        shapes = {place: self.shape_at(place) for place in _PLACES}
        return Operation("", (), {"openapi": "3.1.0"}, spec, shapes=shapes)

    def _parameters_of(self, dependant: Any) -> Iterator[Parameter]:
        from fastapi.params import Form

        written = _rules_in_signature(dependant.call)
        body_field = getattr(self._route, "body_field", None)
        is_form = isinstance(getattr(body_field, "field_info", None), Form)
        for place in _PLACES:
            for field in getattr(dependant, f"{place}_params"):
                found = self._type_of(field, written.pop(field.name, []))
                is_json = place == "body" and not is_form
                is_whole = not self._route._embed_body_fields if is_json else _is_a_model(found)  # noqa: SLF001
                yield Parameter(field, place, found, is_json, is_whole)
        for name in written:
            raise unusable(f"{name!r}, which no client sends")

    def _type_of(self, field: Any, written: list[Rule]) -> Type:
        from pydantic import PydanticUndefinedAnnotation, PydanticUserError

        if "v1" in type(field).__module__.split("."):
            if written or _has_a_rule(field.annotation):
                raise unusable(f"{field.name!r}, which is a model of pydantic.v1")
            return Type(kind=Kind.UNKNOWN)
        adapter = field._type_adapter  # noqa: SLF001
        info = field.field_info
        with suppress(PydanticUserError, PydanticUndefinedAnnotation):
            len(adapter.core_schema)  # This builds one that pydantic has put off.
        if not isinstance(adapter.core_schema, dict):
            self.is_complete = False
            return Type(kind=Kind.UNKNOWN)
        dropped = [rule for rule in written if rule not in info.metadata]
        found = self._reader.read(adapter.core_schema)
        return with_rules(found, dropped + rules_in_extra(info.json_schema_extra))


def _is_a_model(root: Type) -> bool:
    """In a form or a query, a model stands for its fields."""
    return any(node.kind is Kind.FIELDS and "array" not in node.sizes for node in root.same_value())


def _rules_in_signature(call: Any) -> dict[str, list[Rule]]:
    from fastapi.dependencies.utils import get_typed_signature

    # Postponed annotations need the function's own globals, which a wrapper such as Sentry's lacks.
    call = inspect.unwrap(call, stop=lambda function: hasattr(function, "__signature__"))
    written = {}
    with suppress(NameError):  # FastAPI has read it already, so this is only a wrapper's doing.
        for name, parameter in get_typed_signature(call).parameters.items():
            annotation = getattr(parameter.annotation, "__value__", parameter.annotation)
            if get_origin(annotation) is Annotated:
                written[name] = [rule for rule in get_args(annotation) if isinstance(rule, Rule)]
    return {name: rules for name, rules in written.items() if rules}


def _has_a_rule(annotation: Any) -> bool:
    found = [annotation]
    seen = set()
    for given in found:  # The list grows as we go.
        found += get_args(given)
        if inspect.isclass(given) and hasattr(given, "__fields__") and given not in seen:
            seen.add(given)
            with suppress(NameError):
                found += get_type_hints(given, include_extras=True).values()
    return any(isinstance(given, Rule) for given in found)


def operations_of(app: object) -> list[Operation]:
    """Those of any app with routes, in its router's order."""
    return [operation for served in served_by(app) for operation in _operations_at(served)]


def _operations_at(served: Served) -> Iterator[Operation]:
    is_described = getattr(served.route, "dependant", None) is not None
    found = Signature(served.route, TypeReader()).operation() if is_described else Operation("", ())
    path = served.path if served.is_one_handler else served.match.path
    for method in served.named_methods or [""]:
        yield found._replace(method=method, paths=(path,))
