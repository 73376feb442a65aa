"""What the guard needs to know of the app behind it."""

from typing import Any

from starlette.types import Scope

from limits_middleware.apps.layers import PathReader
from limits_middleware.apps.naming import RouteNames
from limits_middleware.capacity.lease import Lease
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy


class AppView:
    """For any app, this goes by a request's path. ``protect`` has a view that knows better."""

    runs_dependencies = False
    """Whether it has ``answers``."""
    has_started = True
    """Whether the app has all the routes that it will start with."""
    is_silent = False
    """Whether the guard is to log nothing, as for an app of our own."""

    def __init__(self, app: Any) -> None:
        self.app = app
        self.names = RouteNames(app)
        self._paths = PathReader(app)

    def find_route(self, policy: Policy, scope: Scope) -> Route:
        router = policy.compiled.router
        method = scope.get("method", "WS")
        if not (self._paths.has_own_root or scope.get("root_path")):
            return router.literal.get((method, scope["path"])) or router.find(method, scope["path"])
        # Of a path's readings, the first with rules counts; else the first with a route.
        paths = self._paths.readings(scope["path"], scope.get("root_path") or "")
        routes = [router.find(method, path) for path in paths]
        return max(routes, key=lambda route: (route.has_rules, bool(route.matches)))

    def name_of(self, scope: Scope) -> str:
        """The name of the app's own route for a request. It is empty if the app shows none."""
        return self.names.of_the_app(scope.get("method", "WS"), self.path_of(scope))

    def needs_thread(self, scope: Scope) -> bool:
        return self.name_of(scope) in self.names.in_threads

    def path_of(self, scope: Scope) -> str:
        """The request's path, as the app's router most likely reads it."""
        if not self._paths.has_own_root and not scope.get("root_path"):
            return str(scope["path"])
        return self._paths.readings(scope["path"], scope.get("root_path") or "")[0]

    def answers(self, scope: Scope) -> dict[str, Any]:
        """What the app's own dependencies gave for ``client`` and ``policy_for``."""
        return {}

    def hand_over_seat(self, scope: Scope, lease: Lease) -> None:
        """Give the request any seat that was taken for those dependencies."""
