"""A FastAPI app's routes as operations, which say more than its own OpenAPI document does.

They are in the router's order, have their convertors, and include the routes that are hidden from
the document and those of mounted apps.
"""

import warnings
from copy import copy
from dataclasses import is_dataclass, replace
from typing import Any

from limits_middleware.frameworks.routes import Served, served_by
from limits_middleware.policy.schemas.operations import Operation


def operations_of(app: object) -> list[Operation]:
    served = served_by(app)
    described = [s for s in served if s.methods != ("WS",) and hasattr(s.route, "body_field")]
    specs = _specs(described)
    found = []
    for one in served:
        document, by_method = specs.get(one, (None, {}))
        # Starlette adds HEAD to a GET route, and so does a match.
        methods = [m for m in one.methods if m != "HEAD" or "GET" not in one.methods]
        path = one.path if one.is_one_handler else one.match.path
        for method in methods or [""]:
            found.append(Operation(method, (path,), document, by_method.get(method.lower())))
    return found


def _specs(served: list[Served]) -> dict[Served, tuple[Any, Any]]:
    """For each route, a document and its path item there."""
    if not served:
        return {}
    from fastapi.openapi.utils import get_openapi

    # A document has room for one route at each method and path, so the others need another.
    places = [(one.route.path_format, method) for one in served for method in one.methods]
    half = len(served) // 2
    if len(set(places)) < len(places):
        return _specs(served[:half]) | _specs(served[half:])
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of operations with one name
            document = get_openapi(title="-", version="-", routes=[_shown(s.route) for s in served])
    except Exception as error:  # an app can run without a schema, and must with us too
        if half:
            return _specs(served[:half]) | _specs(served[half:])
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        warnings.warn(
            f"{served[0].path} has no schema to derive rules from ({cause})", stacklevel=2
        )
        return {}
    paths = document.get("paths", {})
    return {one: (document, paths.get(one.route.path_format, {})) for one in served}


def _shown(route: Any) -> Any:
    """A copy of the route that is not hidden from the document."""
    shown: Any = replace(route) if is_dataclass(route) else copy(route)  # type: ignore[type-var]
    vars(shown).update(include_in_schema=True)
    return shown
