"""Who is asking, and which limits apply."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from starlette.types import Scope

from limits_middleware import machine
from limits_middleware.asgi.clients import identifier
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.memory import Memory, unreadable
from limits_middleware.capacity.quotas.counts import Quotas
from limits_middleware.capacity.regulator import Regulator
from limits_middleware.frameworks.layers import PathReader
from limits_middleware.frameworks.naming import RouteNames, guessed_name
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import name_of
from limits_middleware.rules.amounts import UNLIMITED

if TYPE_CHECKING:
    from limits_middleware.capacity.quotas.store import Store

_DRY_RUN_SHARE = 1 / 8  # of the budget
_OF_CONTAINER = "DEFAULT_MAX_MEMORY"
_MOST_KEPT_PATHS, _LONGEST_KEPT_PATH = 4096, 256


class Gate:
    """What the requests of one middleware share. That comes from its first policy, and stays."""

    def __init__(
        self,
        app: object,
        policy: Policy,
        policy_for: Callable[[Scope], Policy | None] | None,
        observer: Observer,
    ) -> None:
        self.policy, self._policy_for, self.observer = policy, policy_for, observer
        self.limits, self.process = policy.limits, policy.compiled.process
        self.capacity = Capacity(self.process, self.limits.SMALL_REQUEST_COST)
        # A dry run takes nothing from others: it has some memory of its own, and never waits.
        dry = replace(self.process, budget=int(self.process.budget * _DRY_RUN_SHARE), max_spool=0)
        self.dry_run_capacity = Capacity(dry, 0)
        self.identify, self._paths = identifier(self.process.client, observer), PathReader(app)
        self.quotas = Quotas(self.limits.MAX_QUOTA_COUNTS, self._open_store())
        self.names = RouteNames(app)
        # protect() replaces these two, with functions that ask the app's router.
        self.find_route, self.name_of = self._find_route, self._name_of
        self.regulator = Regulator(self.capacity, observer.limited)
        self.memory = self.capacity.memory = self._measure_memory()
        self.endpoint_at: dict[tuple[str, str], Endpoint] = {}
        """By method and path: what ``find_endpoint`` has lately found."""
        self.has_metrics = observer.metrics is not None
        observer.started(self.capacity)

    def _measure_memory(self) -> Memory | None:
        if (most := self.process.max_memory) == UNLIMITED:
            return None
        try:
            is_shared = self.limits.source_of(most) == "default" and name_of(most) == _OF_CONTAINER
            return Memory(self.capacity, self.observer.memory_changed, is_shared=is_shared)
        except machine.ERRORS as error:
            self.observer.memory_changed(unreadable(error))
            return None

    def _open_store(self) -> "Store | None":
        if self.process.quota_store is None:
            return None
        from limits_middleware.capacity.quotas.store import Store  # needs an extra

        timeout, pause = self.limits.QUOTA_STORE_TIMEOUT / 1000, self.limits.QUOTA_STORE_PAUSE
        return Store(self.process.quota_store, timeout, pause, self.observer.store_changed)

    def open(self, scope: Scope) -> Ticket:
        if (
            type(scope["headers"]) is not list
        ):  # Any iterable is allowed, and we must not use it up.
            scope["headers"] = list(scope["headers"])
        policy = self._plan(self._policy_for, scope) if self._policy_for else self.policy
        route = self.find_route(policy, scope["method"] if scope["type"] == "http" else "WS", scope)
        if route.enforced:
            lease = Lease(self.capacity, self.identify(scope), route.settings.max_wait)
        else:
            lease = Lease(self.dry_run_capacity, self.identify(scope), 0)
        return Ticket(self, route, lease)

    def _find_route(self, policy: Policy, method: str, scope: Scope) -> Route:
        router = policy.compiled.router
        if not (self._paths.has_own_root or scope.get("root_path")):
            return router.literal.get((method, scope["path"])) or router.find(method, scope["path"])
        # Of a path's readings, the first with rules counts; else the first with a route.
        paths = self._paths.readings(scope["path"], scope.get("root_path") or "")
        routes = [router.find(method, path) for path in paths]
        return max(routes, key=lambda route: (route.has_rules, bool(route.matches)))

    def find_endpoint(self, scope: Scope, route: Route) -> Endpoint:
        key = scope["method"], scope["path"]
        if name := self.name_of(scope):
            endpoint = self.capacity.endpoints.named(name)
        else:
            name = guessed_name(key[0], self.path_of(scope), route.matches)
            endpoint = self.capacity.endpoints.guessed(name)
        if endpoint.is_established and len(key[0]) + len(key[1]) <= _LONGEST_KEPT_PATH:
            if len(self.endpoint_at) >= _MOST_KEPT_PATHS:
                self.endpoint_at.clear()
            self.endpoint_at[key] = endpoint
        return endpoint

    def _name_of(self, scope: Scope) -> str:
        """The name of the app's own route for a request. It is empty if the app shows none."""
        return self.names.of_the_app(scope.get("method", "WS"), self.path_of(scope))

    def path_of(self, scope: Scope) -> str:
        """The request's path, as the app's router most likely reads it."""
        if not self._paths.has_own_root and not scope.get("root_path"):
            return str(scope["path"])
        return self._paths.readings(scope["path"], scope.get("root_path") or "")[0]

    def _plan(self, policy_for: Callable[[Scope], Policy | None], scope: Scope) -> Policy:
        try:
            chosen = policy_for(scope)
            if not isinstance(chosen, Policy | None):
                raise TypeError(f"expected a Policy or None, not a {type(chosen).__name__}")
        except Exception:
            self.observer.hook_failed("policy_for", has_identities=True)
            chosen = None
        return chosen or self.policy
