"""One of a protected app's routes, with what has been compiled for it."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from limits_middleware.fastapi.lookup import Lookup
from limits_middleware.fastapi.route_rules import Compiled, RouteRules
from limits_middleware.fastapi.routes import Found
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.rules.errors import at


class AppRoute:
    """``hooks`` has the dependencies for ``client`` and ``policy_for``."""

    def __init__(self, found: Found, hooks: Mapping[str, Any]) -> None:
        self.found = found
        self.name = "" if found.served.is_mount else found.served.name
        self.lookup = Lookup(hooks, found.served.path) if hooks else None
        self._dependant = getattr(found.served.route, "dependant", None)
        if self.lookup is not None and self._dependant is not None:
            self.lookup.share_with(self._dependant)
        self._rules: RouteRules | None = None
        self._overrides: dict[Any, Any] = {}
        self._compiled: WeakKeyDictionary[Route, dict[str, Compiled]] = WeakKeyDictionary()
        """By the policy's route, and then by method."""

    @property
    def rules(self) -> RouteRules:
        """Raises PolicyError. It is read again if its dependencies have been overridden."""
        overrides = getattr(self.found.app, "dependency_overrides", {})
        if self._rules is None or not self._rules.is_complete or overrides != self._overrides:
            self._compiled.clear()
            looked_up = [*self.lookup.roots.values()] if self.lookup else []
            with at(self.found.served.name):
                self._rules = RouteRules(*self.found, overrides, looked_up)
            self._overrides = dict(overrides)
        return self._rules

    def compiled(self, policy: Policy, over: Route, method: str) -> Compiled:
        """``over`` is the route of ``policy`` that the request matches."""
        rules = self.rules
        by_method = self._compiled.get(over)
        if by_method is None:
            by_method = self._compiled[over] = {}
        method = self.found.served.named_method(method)
        if method not in by_method:
            with at(self.found.served.name):
                by_method[method] = rules.compile(policy, over.given, method)
        return by_method[method]
