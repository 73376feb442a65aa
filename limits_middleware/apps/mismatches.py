"""Warnings at start-up, where a policy's routes and the app's don't line up."""

import re
from collections.abc import Iterator
from functools import partial
from importlib import import_module

from starlette.routing import PARAM_REGEX

from limits_middleware.apps.layers import framework_of, innermost, layers
from limits_middleware.apps.routes import Served, served_by
from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.policy.matching import Match
from limits_middleware.rules.errors import suggestion

_BODY_METHODS = ("POST", "PUT", "PATCH")
_FITTING = {":uuid": "00000000-0000-0000-0000-000000000001"}
_UNFITTING = {":int": "+1", ":float": "+1", ":uuid": "x", ":str": "1/1", None: "1/1"}


def mismatches(app: object, policy: CompiledPolicy) -> Iterator[str]:
    inner = innermost(app)
    is_django = framework_of(inner) == "django"
    served = served_by(app)
    yield from _legacy_sse(served, policy)
    unserved = [route for route in policy.routes if served and not _is_served(route, served)]
    optional = [route for route in policy.routes if route.settings.optional]
    if optional and all(route in unserved for route in optional):
        yield "no optional route, such as a preset's, matches the app's. Is a prefix missing?"
    for route in unserved:
        if not route.settings.optional:
            spelled = [
                f"{m} {s.match.path}".strip()
                for s in served
                for m in sorted(s.match.methods or [""])
            ]
            advice = suggestion(route.name, spelled)
            yield f"route {route.name!r} matches none of the app's routes.{advice}"
    is_same = _one_django_view if is_django else partial(_one_handler, served)
    for route in policy.routes:
        for first, *others in map(
            _requests_near, route.matches if route.has_rules or route.own else ()
        ):
            wider = (
                o for o in others if is_same(first, o) and policy.router.find(*o) is policy.default
            )
            other = next(wider, None)
            if other:
                advice = (
                    "Leave out the method." if other[1] == first[1] else "Use a wider parameter."
                )
                yield (
                    f"route {route.name!r} is narrower than the app's: {' '.join(other)}"
                    f" reaches the same handler without its limits. {advice}"
                )


def _is_served(route: Route, served: list[Served]) -> bool:
    return any(ours.meets(s.match) for ours in route.matches for s in served)


def _legacy_sse(served: list[Served], policy: CompiledPolicy) -> Iterator[str]:
    """MCP's old transport answers on its stream, and ignores the answer to a POST."""
    for one in served:
        inner = layers(getattr(one.route, "app", None))
        names = [getattr(layer, "__name__", "") for layer in inner]
        path = one.path.rpartition("/")[0] if one.is_mount else one.path
        if "handle_post_message" in names and policy.router.find("POST", path).enforced:
            yield (
                f"{path} is MCP's legacy SSE transport, whose clients wait in vain after a"
                " refusal. Serve Streamable HTTP instead, or have the clients time out."
            )


def _requests_near(match: Match) -> Iterator[tuple[str, str]]:
    """A request that ``match`` takes, then some that differ from it in one way."""

    def path(odd: int | None) -> str:
        def value(found: re.Match[str]) -> str:
            fitting = _FITTING.get(found[2], "1")
            return _UNFITTING.get(found[2], fitting) if found.start() == odd else fitting

        return PARAM_REGEX.sub(value, match.path)

    method = next((m for m in _BODY_METHODS if match.takes(m)), min(match.methods or {"GET"}))
    yield method, path(None)
    yield from ((method, path(found.start())) for found in PARAM_REGEX.finditer(match.path))
    yield from ((other, path(None)) for other in _BODY_METHODS if method != "WS")


def _one_handler(served: list[Served], *requests: tuple[str, str]) -> bool:
    def handler(method: str, path: str) -> Served | None:
        taking = (s for s in served if s.match.takes(method))
        return next((s for s in taking if s.pattern.match(path)), None)

    first, other = (handler(*request) for request in requests)
    return first is not None and first is other and first.is_one_handler


def _one_django_view(first: tuple[str, str], other: tuple[str, str]) -> bool:
    urls = import_module("django.urls")
    for slash in ("", "/"):
        try:
            view, other_view = (urls.is_valid_path(path + slash) for _, path in (first, other))
        except Exception:  # this runs the app's own converters, on values that we made up
            return False
        if view and other_view and view.func is other_view.func:
            # A function takes every method; a class has a handler for each.
            return first[0] == other[0] or not hasattr(view.func, "view_class")
    return False
