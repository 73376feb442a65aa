"""The routes that an app serves, in its own order, with those of the apps mounted in it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from inspect import isclass
from typing import Any

from starlette.routing import PARAM_REGEX
from starlette.staticfiles import StaticFiles

from limits_middleware.frameworks.layers import innermost
from limits_middleware.policy.matching import Match, normalise
from limits_middleware.rules.errors import PolicyError

_BELOW = "/{anything_below:path}"


@dataclass(frozen=True, eq=False)
class Served:
    methods: tuple[str, ...]
    """Empty for any."""
    path: str
    route: Any = None
    """The framework's own object."""
    is_one_handler: bool = False
    """One function takes all of its methods."""
    is_mount: bool = False
    """It stands for an app whose routes can't be seen."""

    @cached_property
    def match(self) -> Match:
        """Its convertors may be unknown to us; all that matters is whether one spans segments."""
        path = PARAM_REGEX.sub(lambda m: m[0] if m[2] == ":path" else f"{{{m[1]}}}", self.path)
        return Match.parse(f"{','.join(self.methods)} {normalise(path)}")

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        if hasattr(self.route, "route_handlers"):  # Litestar's, which reads +1 as an int
            return self.match.pattern
        return Match.parse(self.path).pattern if self.is_one_handler else self.match.pattern


def served_by(app: object) -> list[Served]:
    """Those that a match can express. It is empty for an app without ``routes``, such as Django."""
    return [*filter(_is_expressible, _served(getattr(innermost(app), "routes", None), ""))]


def mounted_in(app: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The app and each one below it, with the path where it is served."""
    yield prefix, (inner := innermost(app))
    for route in _flat(getattr(inner, "routes", None)):
        if _kind(route) in ("Mount", "Host"):
            yield from mounted_in(route.app, prefix + (getattr(route, "path", None) or ""))


def _is_expressible(served: Served) -> bool:
    try:
        return bool(served.match and served.pattern)
    except PolicyError:
        return False


def _flat(routes: object) -> list[Any]:
    if not isinstance(routes, list):
        return []
    if any(hasattr(route, "original_router") for route in routes):
        from fastapi.routing import iter_route_contexts  # FastAPI nests included routers

        return list(iter_route_contexts(routes))
    return routes


def _kind(route: object) -> str:
    """The name of the framework's class, since an app may have a subclass of its own."""
    kinds = type(getattr(route, "original_route", route)).__mro__
    frameworks = ("starlette", "fastapi", "litestar")
    return next((k.__name__ for k in kinds if k.__module__.startswith(frameworks)), "")


def _served(routes: object, prefix: str) -> Iterator[Served]:
    for route in _flat(routes):
        path, kind = prefix + (getattr(route, "path", None) or ""), _kind(route)
        if handlers := getattr(route, "route_handlers", None):
            for handler in handlers:
                yield Served(tuple(sorted(handler.http_methods)), path, route, is_one_handler=True)
        elif "WebSocket" in kind:
            yield Served(("WS",), path, route)
        elif kind.endswith("Route") and kind != "ASGIRoute":
            methods = tuple(sorted(getattr(route, "methods", None) or ()))
            by_method = not methods or isclass(getattr(route, "endpoint", None))
            yield Served(methods, path, route, is_one_handler=not by_method)
        elif inner := getattr(innermost(getattr(route, "app", None)), "routes", None):
            yield from _served(inner, path)
        else:
            is_static = isinstance(getattr(route, "app", None), StaticFiles)
            yield Served(
                ("GET",) if is_static else (), path.rstrip("/") + _BELOW, route, is_mount=True
            )
