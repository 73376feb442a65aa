"""A policy's limits and refusals, written into an OpenAPI document."""

from collections.abc import Mapping
from typing import Any

from limits_middleware.policy.compiled import Route
from limits_middleware.policy.inventory import Row, route_rows
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import is_presets_amount
from limits_middleware.policy.schemas.operations import operations

_DESCRIPTIONS = {
    "413": "A size limit was crossed.",
    "422": "A count or shape limit was crossed.",
    "429": "This client has asked for too much.",
    "503": "The service is too busy. Try again after Retry-After.",
}
_SHOWN = ("path", "rule", "limit", "value", "unit", "overflow", "pool")
_UNPUBLISHED = ("cost", "quota", "weight")  # A quota and a weight may differ with the plan.


def annotate_openapi(
    document: Mapping[str, Any], policy: Policy, *, prefix: str | None = None
) -> dict[str, Any]:
    """A copy of ``document`` whose operations list their limits (``x-limits``) and refusals.

    ``prefix`` is where its paths are served, as for ``Policy.from_openapi``.
    """
    annotated: dict[str, Any] = _copy(document)
    annotate_in_place(annotated, policy, prefix)
    return annotated


def annotate_in_place(
    document: dict[str, Any], policy: Policy, prefix: str | None, *, has_plans: bool = False
) -> None:
    """What holds for every operation is written once, at the top of the document."""
    default = policy.compiled.default
    shared = document["x-limits"] = _published([*route_rows(default, policy.limits)])
    for method, paths, _, operation, *_ in operations(document, prefix):
        routes = (policy.compiled.router.find_template(method, path) for path in paths)
        route = max(routes, key=lambda route: route is not default)
        rows = [*route_rows(route, policy.limits)]
        if "requestBody" not in operation and method in ("GET", "HEAD", "DELETE", "OPTIONS"):
            rows = [
                row
                for row in rows
                if (row["path"] or "").startswith("?") or "429" in row["overflow"]
            ]
        own = [row for row in _published(rows) if row not in shared]
        if own:
            operation["x-limits"] = own
        statuses = {row["overflow"].removeprefix("refuse ") for row in rows}
        if route.enforced:
            statuses |= {"503", "429"} if has_plans else {"503"}
        for status in sorted(statuses & _DESCRIPTIONS.keys()):
            _add_response(document, operation.setdefault("responses", {}), status, route)


def _published(rows: list[Row]) -> list[Row]:
    """A preset has each of its limits at dozens of paths, so those are left out."""
    published: list[Row] = []
    for row in rows:
        if row["rule"] not in _UNPUBLISHED and row["value"] is not None:
            hidden = "path" if is_presets_amount(row["limit"]) else ""
            shown = {key: row[key] for key in _SHOWN if row[key] is not None and key != hidden}
            published += [] if shown in published else [shown]
    return published


def _add_response(
    document: dict[str, Any], responses: dict[str, Any], status: str, route: Route
) -> None:
    if status not in responses:
        has_schema = route.dialect.schema is not None and not callable(route.settings.errors)
        name = (
            route.dialect.schema[0] if route.dialect.schema and has_schema else "Limit"
        ) + status
        listed = document.setdefault("components", {}).setdefault("responses", {})
        listed[name] = {"description": _DESCRIPTIONS[status]}
        _describe(document, listed[name], route)
        responses[status] = {"$ref": f"#/components/responses/{name}"}
    elif "$ref" not in responses[status]:
        _describe(document, responses[status], route)


def _copy(value: Any) -> Any:
    """Keys become text, as in JSON, and what YAML's anchors share is shared no more."""
    if isinstance(value, Mapping):
        return {str(key): _copy(inner) for key, inner in value.items()}
    return [*map(_copy, value)] if isinstance(value, list | tuple) else value


def _describe(document: dict[str, Any], response: dict[str, Any], route: Route) -> None:
    if route.dialect.schema is None or callable(route.settings.errors):
        return
    (name, schema) = route.dialect.schema
    media_type = route.dialect.media_type
    schemas = document.setdefault("components", {}).setdefault("schemas", {})
    schemas[name] = _copy(schema)
    ours = {"$ref": f"#/components/schemas/{name}"}
    entry = response.setdefault("content", {}).setdefault(media_type, {"schema": ours})
    theirs = entry.get("schema", {})
    if theirs != ours and ours not in theirs.get("anyOf", ()):
        entry["schema"] = {"anyOf": [theirs, ours]}
