"""Finding the route that a router will pick, before it does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from starlette.routing import Match, Router
from starlette.types import Scope

from limits_middleware.frameworks.layers import innermost, layers
from limits_middleware.frameworks.route_rules import AppRoute
from limits_middleware.frameworks.routes import flattened, kind_of, served_at


class Routes:
    """Those of one app's router. Each mounted app has its own, which ``enter`` is told of.

    ``enter`` may refuse one, by returning False. That app then counts as a single route.
    """

    def __init__(
        self, app: Any, prefix: str, limits: Mapping[str, int], enter: Callable[[Any, str], bool]
    ) -> None:
        self.app, self.router, self._prefix = app, getattr(app, "router", app), prefix
        self._limits, self._enter = {**limits, **_limits_of(app), **_limits_of(self.router)}, enter
        self._as_read: list[tuple[Any, list[Any]]] = []
        self._entries: list[tuple[str, Any, AppRoute | Routes]] = []
        self._read()

    def refresh(self) -> bool:
        """Read the routes again if they have changed, and say whether they had."""
        for router, routes in self._as_read:
            if router.routes != routes:
                self._read()
                return True
        return False

    def pick(self, scope: Scope) -> "tuple[AppRoute | Routes | None, Scope]":
        """The route, and what the router will add to the scope for it."""
        path = scope["path"]
        for literal, route, target in self._entries:
            if literal in path:
                match, added = route.matches(scope)
                if match is Match.FULL:
                    return target, added
        return None, {}

    def all(self) -> Iterator[AppRoute]:
        """In the router's order, with those of mounted apps."""
        self.refresh()
        for _, _, target in self._entries:
            yield from target.all() if isinstance(target, Routes) else [target]

    def _read(self) -> None:
        known = {id(getattr(route, "dependant", None) or route): t for _, route, t in self._entries}
        entries, as_read = [], [(self.router, [*self.router.routes])]
        for listed in self.router.routes:
            included = [*_included_in(listed)]
            as_read += [(i.original_router, [*i.original_router.routes]) for i in included]
            # A router that is included has no route of its own, so the widest of its limits count.
            limits = dict(self._limits)
            for given in (_limits_of(i.include_context) for i in included):
                limits |= {key: max(value, limits.get(key, 0)) for key, value in given.items()}
            for route in flattened([listed]):
                original = getattr(route, "original_route", route)
                routers = (i.original_router for i in included)
                is_certain = not included or not any(
                    map(_matches_its_own_way, (original, *routers))
                )
                target = known.get(id(getattr(route, "dependant", None) or route))
                target = target or self._target(route, limits, is_certain)
                literal = (
                    "" if _matches_its_own_way(original) else getattr(route, "path", None) or ""
                )
                entries.append((literal.partition("{")[0], route, target))
        self._entries, self._as_read = entries, as_read

    def _target(
        self, route: Any, limits: Mapping[str, int], is_certain: bool
    ) -> "AppRoute | Routes":
        limits = {**limits}
        for layer in (
            *layers(getattr(route, "app", None)),
            getattr(route, "original_route", route),
            route,
        ):
            limits |= _limits_of(layer)
        if kind_of(route) in ("Mount", "Host"):
            inner, prefix = (
                innermost(route.app),
                self._prefix + (getattr(route, "path", None) or ""),
            )
            is_plain = type(getattr(inner, "router", inner)).__call__ is Router.__call__
            if is_plain and self._enter(inner, prefix):
                return Routes(inner, prefix, limits, self._enter)
        return AppRoute(served_at(route, self._prefix), self.app, limits, is_certain=is_certain)


def _included_in(route: Any) -> Iterator[Any]:
    """FastAPI keeps an included router as one route."""
    if hasattr(route, "original_router"):
        yield route
        for inner in route.original_router.routes:
            yield from _included_in(inner)


def _matches_its_own_way(route: object) -> bool:
    module = getattr(getattr(type(route), "matches", None), "__module__", "starlette")
    return not module.startswith(("starlette", "fastapi."))


def _limits_of(owner: object) -> dict[str, int]:
    form, size = getattr(owner, "form_limits", None), getattr(owner, "max_body_size", None)
    limits = dict(form) if isinstance(form, dict) else {}
    return {**limits, "max_body_size": size} if isinstance(size, int) else limits
