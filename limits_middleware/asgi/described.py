"""A FastAPI app's routes as operations, which say more than its own OpenAPI document does.

They are in the router's order, have their convertors, and include the routes that are hidden from
the document and those of mounted apps.
"""

import warnings
from copy import copy
from dataclasses import is_dataclass, replace
from typing import Any

from limits_middleware.asgi.served import Served, served_by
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

    routes = [_shown(one.route, f"/{number}") for number, one in enumerate(served)]
    try:
        with warnings.catch_warnings(action="ignore"):  # such as of operations with one name
            document = get_openapi(title="-", version="-", routes=routes)
    except Exception as error:  # an app can run without a schema, and must with us too
        if half := len(served) // 2:
            return _specs(served[:half]) | _specs(served[half:])
        for one in served:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            warnings.warn(f"{one.path} has no schema to derive rules from ({cause})", stacklevel=2)
        return {}
    paths = document.get("paths", {})
    return {one: (document, paths.get(f"/{number}", {})) for number, one in enumerate(served)}


def _shown(route: Any, path: str) -> Any:
    """A copy of the route for the document, under a path that no other has."""
    shown: Any = replace(route) if is_dataclass(route) else copy(route)  # type: ignore[type-var]
    vars(shown).update(include_in_schema=True)
    renamed = type(type(route).__name__, (type(route),), {"path_format": path})
    object.__setattr__(shown, "__class__", renamed)
    vars(shown).pop("path_format", None)
    return shown
