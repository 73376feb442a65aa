"""The routes that an app serves, in its own order, with those of the apps mounted in it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from inspect import isasyncgenfunction, isclass, iscoroutinefunction, unwrap
from typing import Any

from starlette.routing import PARAM_REGEX
from starlette.staticfiles import StaticFiles

from limits_middleware.apps.layers import innermost
from limits_middleware.policy.matching import Match, normalise
from limits_middleware.rules.errors import PolicyError

_BELOW = "/{anything_below:path}"
_INEXPRESSIBLE = Match.parse("/(unnamed)")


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
    def named_methods(self) -> list[str]:
        """Starlette adds HEAD to a GET route, and so does a match."""
        return [method for method in self.methods if method != "HEAD" or "GET" not in self.methods]

    def named_method(self, method: str) -> str:
        """The one of those under which a request falls. A router may send it any method."""
        if not self.methods:
            return method if method in ("WS", "POST") else ""
        return method if method in self.named_methods else self.named_methods[0]

    @cached_property
    def name(self) -> str:
        return f"{','.join(self.named_methods)} {self.match.path}".strip()

    @cached_property
    def needs_thread(self) -> bool:
        """Whether Starlette or FastAPI runs its handler in one of anyio's threads."""
        handler = getattr(self.route, "endpoint", None)
        return callable(handler) and not isclass(handler) and is_sync(handler)

    def match_for(self, method: str) -> str:
        """With the app's own spelling of the path, where a match can have that."""
        for text in (f"{method} {self.path}", f"{method} {self.match.path}"):
            with suppress(PolicyError):
                Match.parse(text)
                return text.strip()
        return self.match.path

    @cached_property
    def match(self) -> Match:
        """Its convertors may be unknown to us; all that matters is whether one spans segments."""
        path = PARAM_REGEX.sub(lambda m: m[0] if m[2] == ":path" else f"{{{m[1]}}}", self.path)
        try:
            return Match.parse(f"{','.join(self.methods)} {normalise(path)}")
        except PolicyError:  # It has a literal *, say, or a method that we don't know.
            return _INEXPRESSIBLE

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        if hasattr(self.route, "route_handlers"):  # Litestar's, which reads +1 as an int
            return self.match.pattern
        return Match.parse(self.path).pattern if self.is_one_handler else self.match.pattern


def is_sync(call: Any) -> bool:
    forms = (call, unwrap(call), type(call).__call__)
    return not any(iscoroutinefunction(form) or isasyncgenfunction(form) for form in forms)


def served_by(app: object) -> list[Served]:
    """Those that a match can express. It is empty for an app without ``routes``, such as Django."""
    return [*filter(_is_expressible, _served(getattr(innermost(app), "routes", None), ""))]


def _is_expressible(served: Served) -> bool:
    try:
        return served.match is not _INEXPRESSIBLE and bool(served.pattern)
    except PolicyError:
        return False


def flattened(routes: object) -> Iterator[Any]:
    """FastAPI keeps an included router as one route, and a context for each of the router's."""
    for route in routes if isinstance(routes, list) else ():
        if hasattr(route, "effective_route_contexts"):
            yield from (one.starlette_route or one for one in route.effective_route_contexts())
        else:
            yield route


def kind_of(route: object) -> str:
    """The name of the framework's class, since an app may have a subclass of its own."""
    kinds = type(getattr(route, "original_route", route)).__mro__
    frameworks = ("starlette", "fastapi", "litestar")
    return next((k.__name__ for k in kinds if k.__module__.startswith(frameworks)), "")


def _served(routes: object, prefix: str, above: tuple[int, ...] = ()) -> Iterator[Served]:
    """``above`` has the id of each list that led here, since an app may be mounted in itself."""
    above = (*above, id(routes))
    for route in flattened(routes):
        path = prefix + (getattr(route, "path", None) or "")
        served = served_at(route, prefix)
        inner = getattr(innermost(getattr(route, "app", None)), "routes", None)
        handlers = getattr(route, "route_handlers", None)
        if handlers:  # Litestar's
            for handler in handlers:
                yield Served(tuple(sorted(handler.http_methods)), path, route, is_one_handler=True)
        elif served.is_mount and inner and id(inner) not in above:
            yield from _served(inner, path, above)
        else:
            yield served


def served_at(route: Any, prefix: str) -> Served:
    path = prefix + (getattr(route, "path", None) or "")
    kind = kind_of(route)
    if "WebSocket" in kind:
        return Served(("WS",), path, route)
    if kind.endswith("Route") and kind not in ("ASGIRoute", "BaseRoute"):
        methods = tuple(sorted(getattr(route, "methods", None) or ()))
        by_method = not methods or isclass(getattr(route, "endpoint", None))
        return Served(methods, path, route, is_one_handler=not by_method)
    is_static = isinstance(getattr(route, "app", None), StaticFiles)
    return Served(("GET",) if is_static else (), path.rstrip("/") + _BELOW, route, is_mount=True)
