"""Who is asking, and which limits apply."""

from collections import Counter
from dataclasses import replace
from hashlib import blake2b
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from starlette.types import Scope

from limits_middleware import machine
from limits_middleware.apps.layers import innermost
from limits_middleware.apps.naming import guessed_name
from limits_middleware.asgi.clients import address_of, is_behind_untrusted_proxy
from limits_middleware.asgi.hooks import Hooks
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.asgi.view import AppView
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.memory import Memory, unreadable
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.capacity.quotas.keeper import CountKeeper
from limits_middleware.capacity.regulator import Regulator
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import name_of
from limits_middleware.rules.amounts import UNLIMITED

if TYPE_CHECKING:
    from limits_middleware.asgi.middleware import LimitsMiddleware

_DRY_RUN_SHARE = 1 / 8  # of the budget
_OF_CONTAINER = "DEFAULT_MAX_MEMORY"
_MOST_KEPT_PATHS, _LONGEST_KEPT_PATH = 4096, 256
_made: Counter[str] = Counter()


class Gate:
    """What the requests of one middleware share. That comes from its first policy, and stays."""

    def __init__(
        self, guard: "LimitsMiddleware", policy: Policy, policy_for: object, observer: Observer
    ) -> None:
        self.guard, self.policy, self.observer, app = guard, policy, observer, guard.app
        self.limits, self.process = policy.limits, policy.compiled.process
        self.capacity = Capacity(self.process, self.limits.SMALL_REQUEST_COST)
        # A dry run takes nothing from others: it has some memory of its own, and never waits.
        dry = replace(self.process, budget=int(self.process.budget * _DRY_RUN_SHARE), max_spool=0)
        self.dry_run_capacity = Capacity(dry, 0)
        self.view = app if isinstance(app, AppView) else AppView(app)
        observer.log.is_silent = self.view.is_silent
        self.hooks = None
        if policy_for is not None or self.process.client != "address":
            self.hooks = Hooks(self.process.client, policy_for, observer, self.view)
        self.plans: WeakSet[Policy] | None = None if policy_for is None else WeakSet()
        """Those that ``policy_for`` has given so far."""
        self.counts = CountKeeper(
            self.process.quota_store, _name_among_others(app), self.limits, observer.store_changed
        )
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

    async def open_by_asking(self, hooks: Hooks, scope: Scope) -> Ticket:
        scope["headers"] = _listed(scope["headers"])
        plan, client = await hooks.ask(scope)
        if plan is not None and self.plans is not None:
            self.plans.add(plan)
        return self.open(scope, plan or self.policy, client)

    def open(self, scope: Scope, policy: Policy, client: ClientKey) -> Ticket:
        if type(scope["headers"]) is not list:
            scope["headers"] = _listed(scope["headers"])
        route = self.view.find_route(policy, scope)
        if route.enforced:
            lease = Lease(self.capacity, client, route.settings.max_wait, route.settings.weight)
        else:
            lease = Lease(self.dry_run_capacity, client, 0)
        return Ticket(self, policy, route, lease)

    def look_for_proxy(self, scope: Scope, client: ClientKey) -> None:
        if client == address_of(scope) and is_behind_untrusted_proxy(scope):
            self.observer.advise(
                "requests come through a proxy that the server doesn't trust, so they all count as"
                " one client. Give its address to uvicorn's --forwarded-allow-ips, or the like."
            )

    def find_endpoint(self, scope: Scope, route: Route) -> Endpoint:
        key = scope["method"], scope["path"]
        if name := self.view.name_of(scope):
            endpoint = self.capacity.endpoints.named(name)
        else:
            name = guessed_name(key[0], self.view.path_of(scope), route.matches)
            endpoint = self.capacity.endpoints.guessed(name)
        if endpoint.is_established and len(key[0]) + len(key[1]) <= _LONGEST_KEPT_PATH:
            if len(self.endpoint_at) >= _MOST_KEPT_PATHS:
                self.endpoint_at.clear()
            self.endpoint_at[key] = endpoint
        return endpoint


def _listed(headers: Any) -> list[tuple[bytes, bytes]]:
    """Any iterable is allowed, and we must not use it up."""
    return headers if type(headers) is list else list(headers)


def _name_among_others(app: object) -> str:
    """A name for a middleware that is the same in each worker, in whatever order apps start."""
    routes = getattr(inner := innermost(app), "routes", None)
    paths = [getattr(route, "path", "") for route in routes] if isinstance(routes, list) else []
    kind = blake2b(repr((type(inner).__name__, paths)).encode(), digest_size=8).hexdigest()
    _made[kind] += 1
    return f"{kind}-{_made[kind]}"
