"""Recorded sizes as operations, so that an app without schemas can be audited."""

from collections.abc import Mapping
from typing import Any

from limits_middleware.learn.tree import Field, RouteSizes
from limits_middleware.policy.schemas.operations import Operation


def operations_in(routes: Mapping[str, RouteSizes]) -> list[Operation]:
    found = []
    for name, sizes in routes.items():
        spec = _spec(sizes) if sizes.whole.samples else None
        paths = tuple(match[match.index("/") :] for match in name.split(" | "))
        for method in name.partition("/")[0].strip().split(","):
            found.append(Operation(method, paths, {"openapi": "3.1.0"}, spec))
    return found


def _spec(sizes: RouteSizes) -> dict[str, Any]:
    groups = sizes.groups
    content = dict[str, Any]()
    if "fields" in groups:
        content["application/json"] = {"schema": _schema(groups["fields"])}
    elif "form" in groups:
        properties = {name: {"type": "string"} for name in groups["form"].keys}
        schema = {"type": "object", "properties": properties, "additionalProperties": True}
        content["multipart/form-data"] = {"schema": schema}
    elif "body" in sizes.whole.sizes:
        content["*/*"] = {}
    names = groups["query"].keys if "query" in groups else ()
    parameters = [{"name": name, "in": "query", "schema": {"type": "string"}} for name in names]
    return {"parameters": parameters, "requestBody": {"content": content}}


def _schema(field: Field) -> dict[str, Any]:
    """A key that was never seen may still be one of the app's."""
    return {
        "type": [*field.sizes, "number"],
        "items": _schema(field.item) if field.item else False,
        "properties": {key: _schema(inner) for key, inner in field.keys.items()},
        "additionalProperties": _schema(field.other) if field.other and not field.keys else True,
    }
