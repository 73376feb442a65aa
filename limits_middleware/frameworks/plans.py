"""Each policy that a protected app runs under, laid over the rules of the app's own routes."""

from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from starlette.types import Scope

from limits_middleware.frameworks.route_rules import AppRoute
from limits_middleware.frameworks.routers import Routes
from limits_middleware.policy.compiled import Route, compile_route
from limits_middleware.policy.merge import laid_over, merge_routes
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.declared import Occurrence
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.rule import Rule, options_of
from limits_middleware.scan.plan import Plan

_DEFAULTS = {"max_key_bytes": "PROTECT_MAX_KEY_BYTES"}
_ONLY_RULES = dict.fromkeys(("max_values", "max_depth", "max_watched_values", "max_key_bytes"))


@dataclass
class _Laid:
    settings: Policy
    """The policy without its routes, and with our defaults."""
    whole: Policy | None = None
    """All of it as one policy, for what has no request to ask the router about."""
    routes: dict[tuple[AppRoute | None, str, Route], Route] = field(default_factory=dict)
    """By the app's route, the method and the policy's own route."""


@dataclass
class _Checks:
    limits: LimitTable
    over: Route
    plans: dict[tuple[Occurrence, bool], Plan] = field(default_factory=dict)


class Plans:
    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        self._checks: WeakKeyDictionary[Route, _Checks] = WeakKeyDictionary()
        self._laid: WeakKeyDictionary[Policy, _Laid] = WeakKeyDictionary()

    def pick(self, routes: Routes, scope: Scope) -> tuple[AppRoute | Routes | None, Scope]:
        if routes.refresh():
            self._laid.clear()
        return routes.pick(scope)

    def whole(self, own: Policy, *, afresh: bool = False) -> Policy:
        """Raises PolicyError for a mistake in any route."""
        if afresh:  # The app may have more routes by now.
            self._laid.pop(own, None)
        if (laid := self._lay(own)).whole is None:
            find = own.compiled.router.find_template
            written = [
                route.as_written(method, own, find(method or "POST", route.served.path))
                for route in self.routes.all()
                for method in route.served.named_methods or [""]
            ]
            merged = merge_routes([*filter(None, written)], own.routes)
            laid.whole = Policy(merged, limits=own.given_limits, **laid.settings.settings)
        return laid.whole

    def route(self, own: Policy, picked: AppRoute | None, method: str, path: str) -> Route:
        laid, over = self._lay(own), own.compiled.router.find(method, path)
        key = picked, picked.served.named_method(method) if picked else "", over
        if (route := laid.routes.get(key)) is None:
            route = laid.routes[key] = _compile(laid.settings, own, *key)
            self._checks[route] = _Checks(laid.settings.limits, over)
        return route

    def plan_for(self, route: Route, occurrence: Occurrence, is_typed: bool) -> Plan:
        """For a check during validation. It leaves out the options that the policy has replaced."""
        checks = self._checks[route]
        if (key := (occurrence, is_typed)) not in checks.plans:
            options: dict[str, Any] = {
                **options_of(occurrence.rule),
                "any_shape": is_typed,
                "cost": None,
            }
            for own in (*checks.over.rules.get("fields", ()), *checks.over.rules.get("query", ())):
                if own.path in occurrence.paths:
                    replaced = options_of(own.given) or options
                    options = {k: v for k, v in options.items() if k not in replaced}
            given = RoutePolicy("/", fields={"$": Rule(**options)})
            checks.plans[key] = compile_route(given, _ONLY_RULES, checks.limits, 0).plan
        return checks.plans[key]

    def _lay(self, own: Policy) -> _Laid:
        if (laid := self._laid.get(own)) is None:
            settings = Policy(limits=own.given_limits, **{**_DEFAULTS, **own.settings})
            laid = self._laid[own] = _Laid(settings)
        return laid


def _compile(
    shared: Policy, own: Policy, picked: AppRoute | None, method: str, over: Route
) -> Route:
    base = picked.as_written(method, own, over) if picked else None
    top = next((g for g, r in zip(own.routes, own.compiled.routes, strict=True) if r is over), None)
    # It is named for the narrower of the two.
    is_within = picked is not None and any(map(picked.served.match.covers, over.matches))
    named = top if top and (base is None or is_within) else base
    given = laid_over(top, base, named.matches) if named else None
    return compile_route(given, shared.settings, shared.limits, shared.compiled.process.max_drain)
