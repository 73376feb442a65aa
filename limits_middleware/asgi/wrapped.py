"""What can be seen of the wrapped app: its root path, and its routes."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from starlette.routing import PARAM_REGEX

from limits_middleware.policy.matching import Match, normalise
from limits_middleware.policy.policy import Policy
from limits_middleware.rules.errors import PolicyError

_MAX_LAYERS = 50


def _layers(app: object) -> Iterator[Any]:
    """Middleware keeps the next layer in ``app``, by a convention that nearly all follow."""
    for _ in range(_MAX_LAYERS):
        yield app
        if hasattr(app, "routes") or (app := getattr(app, "app", None)) is None:
            return


def own_root_path(app: object) -> str:
    """FastAPI(root_path=...) puts it in the scope only after a wrapper has looked."""
    paths = (getattr(layer, "root_path", "") for layer in _layers(app))
    return next((path for path in paths if path and isinstance(path, str)), "")


def without_root(path: str, *roots: str) -> str:
    for root in roots:
        if root and path.startswith(root) and path[len(root) : len(root) + 1] in ("", "/"):
            return path[len(root) :] or "/"
    return path


def unserved_routes(app: object, policy: Policy) -> Iterator[str]:
    """A warning for each of the policy's routes that matches none of the app's."""
    *_, inner = _layers(app)
    routes = getattr(inner, "routes", None)
    if not policy.routes or not routes or not isinstance(routes, list):
        return
    try:
        served = [Match.parse(text) for text in _served(routes, "")]
    except PolicyError:
        return  # a kind of route that we can't read
    for route in policy.routes:
        ours = Match.parse(route.match)
        if not any(ours.overlap(theirs) or theirs.covers(ours) for theirs in served):
            spelled = [f"{m} {s.path}".strip() for s in served for m in sorted(s.methods or [""])]
            close = get_close_matches(route.match, spelled, n=1)
            advice = f" Did you mean {close[0]!r}?" if close else ""
            yield f"route {route.match!r} matches none of the app's routes.{advice}"


def _served(routes: list[Any], prefix: str) -> Iterator[str]:
    if any(hasattr(route, "original_router") for route in routes):
        from fastapi.routing import iter_route_contexts  # FastAPI nests included routers

        routes = list(iter_route_contexts(routes))
    for route in routes:
        path = prefix + (getattr(route, "path", None) or "")
        kind = type(getattr(route, "original_route", route)).__name__
        # Their convertors may be unknown to us; all that matters is whether one spans segments.
        path = PARAM_REGEX.sub(
            lambda found: found[0] if found[2] == ":path" else f"{{{found[1]}}}", path
        )
        if "WebSocket" in kind:
            yield f"WS {normalise(path)}"
        elif kind.endswith("Route") and kind != "ASGIRoute":
            yield f"{','.join(getattr(route, 'methods', None) or ())} {normalise(path)}"
        elif inner := getattr(route, "routes", None):
            yield from _served(inner, path)
        else:  # a mounted app may serve anything below it
            yield f"{normalise(path)}/{{anything_below:path}}"
