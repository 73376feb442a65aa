"""What the requests of one middleware share."""

from dataclasses import replace
from typing import Any
from weakref import WeakSet

from starlette.types import Message, Scope

from limits_middleware.apps.layers import innermost
from limits_middleware.apps.naming import guessed_name
from limits_middleware.apps.probes import is_probe
from limits_middleware.asgi.clients import address_of, is_behind_untrusted_proxy
from limits_middleware.asgi.hooks import Hooks
from limits_middleware.asgi.view import AppView
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.control.control import Control
from limits_middleware.control.lane import Lane
from limits_middleware.control.lanes import OTHERS
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.quotas.keeper import CountKeeper
from limits_middleware.refusal import name_of

_DRY_RUN_SHARE = 1 / 8  # of the budget


class Gate:
    """All of it comes from the first policy, and stays. ``guard`` is the middleware."""

    def __init__(
        self, guard: Any, view: AppView, policy: Policy, policy_for: object, observer: Observer
    ) -> None:
        self.guard = guard
        self.policy = policy
        self.observer = observer
        self.has_metrics = observer.metrics is not None
        self.limits = policy.limits
        self.process = process = policy.compiled.process
        self.view = view
        observer.log.is_silent = self.view.is_silent
        self.capacity = Capacity(process, self.limits.SMALL_REQUEST_COST)
        # A dry run takes nothing from others: it has some memory of its own, and never waits.
        dry = replace(process, budget=int(process.budget * _DRY_RUN_SHARE), max_spool=0)
        self.dry_run_capacity = Capacity(dry, 0)
        is_default = self.limits.source_of(process.max_memory) == "default"
        shares_memory = is_default and name_of(process.max_memory) == "DEFAULT_MAX_MEMORY"
        self.control = Control(self.capacity, observer, shares_memory=shares_memory)
        self.hooks = None
        if policy_for is not None or process.client != "address":
            self.hooks = Hooks(process.client, policy_for, observer, self.view)
        self.plans: WeakSet[Policy] | None = None if policy_for is None else WeakSet()
        """Those that ``policy_for`` has given so far."""
        kind = type(innermost(view.app)).__name__
        self.counts = CountKeeper(process.quota_store, kind, self.limits, observer)
        self.token_users: set[str] = set()
        """The routes that have been seen to use tokens."""
        observer.started(self.control)

    async def follow_lifespan(self, message: Message) -> None:
        """Call it with each message that the app sends of its lifespan."""
        if message["type"] == "lifespan.startup.complete":
            await self.counts.start(self.policy.compiled.quotas)
        elif message["type"].startswith("lifespan.shutdown"):
            await self.counts.stop()

    def needs_client(self, scope: Scope) -> bool:
        """A probe should be answered even while the database of clients is down."""
        if not is_probe(scope):
            return True
        route = self.view.find_route(self.policy, scope)
        return any(quota.owner for quota in route.quotas)

    async def identify(self, scope: Scope) -> tuple[Policy, ClientKey, str]:
        """The request's plan, and its client's key and name."""
        if self.hooks is None or not self.needs_client(scope):
            return self.policy, address_of(scope), ""
        plan, client = await self.hooks.ask(scope)
        if plan is not None and self.plans is not None:
            self.plans.add(plan)
        return plan or self.policy, client.key, client.name

    def look_for_proxy(self, scope: Scope, client: ClientKey) -> None:
        if client == address_of(scope) and is_behind_untrusted_proxy(scope):
            self.observer.advise(
                "requests come through a proxy that the server doesn't trust, so they all count as"
                " one client. Give its address to uvicorn's --forwarded-allow-ips, or the like."
            )

    def find_lane(
        self, scope: Scope, route: Route, part: str, *, before_admission: bool = False
    ) -> Lane:
        """``part`` is the tool or model that the body names. Call ``lanes.leave`` at the end."""
        name = self.view.name_of(scope)
        lane = None if part else self.control.lanes.by_name.get(name)
        if lane is None or lane.route is not route:
            lane = self._find_or_add_lane(scope, route, name, part)
        if before_admission and lane.within is None:
            lane = self._find_or_add_lane(scope, route, f"{name} (its dependencies)", "")
            lane.within = self.control.threads
        lane.visitors += not lane.is_established
        return lane

    def _find_or_add_lane(self, scope: Scope, route: Route, name: str, part: str) -> Lane:
        lanes = self.control.lanes
        guess = name or guessed_name(scope["method"], self.view.path_of(scope), route.matches)
        if not guess:
            lane = lanes.named(OTHERS)
        elif part:
            lane = lanes.chosen(f"{guess} ", part, self.capacity.clock())
        elif name:
            lane = lanes.named(name)
        else:
            parent, _, last = guess.rpartition("/")
            family = f"{scope['method']} {guess.count('/')}"
            lane = lanes.chosen(f"{parent}/", last, self.capacity.clock(), family)
        if lane.route is not route:
            needs_thread = route.is_controlled and self.view.needs_thread(scope)
            lane.set_up(route, self.control.threads if needs_thread else None)
        return lane
