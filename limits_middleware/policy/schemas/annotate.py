"""A policy's limits and refusals, written into an OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from limits_middleware.policy.compiled import Route
from limits_middleware.policy.inventory import route_rows
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.schemas.operations import operations

_DESCRIPTIONS = {
    "413": "A size limit was crossed.",
    "422": "A count or shape limit was crossed.",
    "429": "This client has asked for too much.",
}


def annotate_openapi(
    document: Mapping[str, Any], policy: Policy, *, prefix: str | None = None
) -> dict[str, Any]:
    """A copy of ``document`` whose operations list their limits (``x-limits``) and refusals.

    ``prefix`` is where its paths are served, as for ``Policy.from_openapi``.
    """
    annotated: dict[str, Any] = _copy(document)
    annotate_in_place(annotated, policy, prefix)
    return annotated


def annotate_in_place(annotated: dict[str, Any], policy: Policy, prefix: str | None) -> None:
    for method, paths, _, operation, *_ in operations(annotated, prefix):
        routes = (policy.compiled.router.find_template(method, path) for path in paths)
        route = max(routes, key=lambda route: route is not policy.compiled.default)
        rows = [*route_rows(route, policy.limits)]
        rows = [row for row in rows if row["overflow"] != "auto" and row["rule"] != "cost"]
        if "requestBody" not in operation and method in ("GET", "HEAD", "DELETE", "OPTIONS"):
            rows = [
                row
                for row in rows
                if (row["path"] or "").startswith("?") or row["overflow"] == "refuse 429"
            ]
        if not rows:
            continue
        shown = ("path", "rule", "limit", "value", "unit", "overflow", "pool")
        operation["x-limits"] = [{k: row[k] for k in shown if row[k] is not None} for row in rows]
        for status, description in _DESCRIPTIONS.items():
            if any(row["overflow"] == f"refuse {status}" for row in rows):
                response = operation.setdefault("responses", {}).setdefault(status, {})
                if "$ref" not in response:
                    response.setdefault("description", description)
                    _describe(annotated, response, route)


def _copy(value: Any) -> Any:
    """Keys become text, as in JSON, and what YAML's anchors share is shared no more."""
    if isinstance(value, Mapping):
        return {str(key): _copy(inner) for key, inner in value.items()}
    return [*map(_copy, value)] if isinstance(value, list | tuple) else value


def _describe(document: dict[str, Any], response: dict[str, Any], route: Route) -> None:
    if route.dialect.schema is None or callable(route.settings.errors):
        return
    (name, schema), media_type = route.dialect.schema, route.dialect.media_type
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    schemas[name] = _copy(schema)
    ours = {"$ref": f"#/components/schemas/{name}"}
    entry = response.setdefault("content", {}).setdefault(media_type, {"schema": ours})
    theirs = entry.get("schema", {})
    if theirs != ours and ours not in theirs.get("anyOf", ()):
        entry["schema"] = {"anyOf": [theirs, ours]}
