"""Putting the guard on each of an app's routes, and on those that are added later.

A router hands a request to the ``handle`` of the route that it has picked. We stand there, so
nothing is routed twice, and nothing that reaches a handler can go round us. A route may also belong
to an app that isn't protected, so what we put on it acts only for a request that has a Visit.
"""

from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, NamedTuple

from starlette.routing import Mount, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from limits_middleware.apps.layers import innermost, layers
from limits_middleware.apps.routes import Served, flattened, kind_of, served_at

VISIT = "limits.visit"
"""A key of the scope."""


class Found(NamedTuple):
    served: Served
    app: Any
    """The app that it belongs to, which may be a mounted one."""
    limits: Mapping[str, int]
    """The app's own ``max_body_size`` and ``form_limits`` for it."""


class RouteTree:
    """The routes of an app, and of the apps that are mounted in it, as they are now."""

    def __init__(self, app: Any) -> None:
        self.apps: list[Any] = []
        self._routers: list[Any] = []
        self.routes = [*self._read(app, "", {})]
        self._as_read = [[*router.routes] for router in self._routers]

    def has_changed(self) -> bool:
        return [router.routes for router in self._routers] != self._as_read

    def _read(self, app: Any, prefix: str, limits: Mapping[str, int]) -> Iterator[Found]:
        router = getattr(app, "router", app)
        self.apps.append(app)
        self._routers.append(router)
        if not any(isinstance(layer, _Entrance) for layer in layers(router.middleware_stack)):
            router.middleware_stack = _Entrance(router.middleware_stack)
        for listed in router.routes:
            shared = {**limits, **_limits_of(app), **_limits_of(router)}
            # An included router's limits are not on its routes, so the widest of them count.
            for included in _included_in(listed):
                self._routers.append(included.original_router)
                for key, value in _limits_of(included.include_context).items():
                    shared[key] = max(value, shared.get(key, 0))
            for route in flattened([listed]):
                yield from self._read_route(route, app, prefix, shared)
        if getattr(router.default, "__func__", None) is not Router.not_found:
            # An app that takes all other requests is a route in all but name.
            if not isinstance(router.default, _Handle):
                router.default = _Handle(Mount("", router.default), router.default)
            yield Found(served_at(router.default.route, prefix), app, limits)

    def _read_route(
        self, route: Any, app: Any, prefix: str, shared: Mapping[str, int]
    ) -> Iterator[Found]:
        handling = getattr(route, "original_route", route)
        limits = dict(shared)
        for layer in (*layers(getattr(route, "app", None)), handling, route):
            limits |= _limits_of(layer)
        inner = innermost(getattr(route, "app", None))
        router = getattr(inner, "router", inner)
        # Another kind of router may never call its routes' handles.
        is_known = kind_of(router) == "APIRouter" or type(router).__call__ is Router.__call__
        if kind_of(route) in ("Mount", "Host") and is_known and not protection_of(inner):
            yield from self._read(inner, prefix + getattr(route, "path", ""), limits)
            return
        if not isinstance(handling.handle, _Handle):
            handling.handle = _Handle(handling, handling.handle)
        elif (
            handling.handle.route is not handling
        ):  # FastAPI has copied the route, with our handle.
            handling.handle = _Handle(handling, handling.handle.app)
        yield Found(served_at(route, prefix), app, limits)


def protection_of(app: object) -> Any:
    return getattr(getattr(app, "state", None), "limits_protection", None)


class _Entrance:
    """It stands before a router, and has the routes read again if a middleware has added any."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if VISIT in scope:
            scope[VISIT].protection.before_routing(scope)
        return self.app(scope, receive, send)


class _Handle:
    def __init__(self, route: Any, app: ASGIApp) -> None:
        self.route = route
        self.app = app

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if VISIT not in scope:
            return self.app(scope, receive, send)
        route = self.route
        # FastAPI keeps one route for all the places where its router is included, and says which.
        included = scope["fastapi"].get("effective_route_context") if "fastapi" in scope else None
        if included is not None and included.original_route is route:
            route = included
        return scope[VISIT].protection.handle(route, self.app, scope, receive, send)  # type: ignore[no-any-return]


def _included_in(route: Any) -> Iterator[Any]:
    if hasattr(route, "original_router"):
        yield route
        for inner in route.original_router.routes:
            yield from _included_in(inner)


def _limits_of(owner: object) -> dict[str, int]:
    form = getattr(owner, "form_limits", None)
    size = getattr(owner, "max_body_size", None)
    limits = dict(form) if isinstance(form, dict) else {}
    return {**limits, "max_body_size": size} if isinstance(size, int) else limits
