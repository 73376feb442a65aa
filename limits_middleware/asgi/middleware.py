"""The middleware: it picks a request's route, and the way that the request takes."""

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.budget import Budget
from limits_middleware.asgi.deadlines import receive_within
from limits_middleware.asgi.guard import Guard
from limits_middleware.asgi.holding import Holding
from limits_middleware.asgi.observe import Observer
from limits_middleware.asgi.streaming import Reporting, Streaming
from limits_middleware.asgi.websocket import Conversation
from limits_middleware.asgi.wrapped import own_root_path, unserved_routes, without_root
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import Refusal
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.headers import declares_little
from limits_middleware.scan.plan import Findings
from limits_middleware.scan.shortcut import plainly_fine

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry


class LimitsMiddleware:
    """Admission control for any ASGI app, on asyncio or trio.

    ``on_refusal`` is called with each refusal and its scope; what it raises is only logged.
    ``metrics`` is a prometheus-client registry, or True for the default one.
    """

    def __init__(
        self,
        app: ASGIApp,
        policy: Policy | None = None,
        *,
        on_refusal: Callable[[Refusal, Scope], None] | None = None,
        metrics: "CollectorRegistry | bool | None" = None,
    ) -> None:
        policy = Policy() if policy is None else policy
        if not isinstance(policy, Policy):
            raise TypeError(
                f"policy must be a Policy, such as Policy.from_toml(...), not {policy!r}"
            )
        self.app, self.policy = app, policy
        process = policy._process
        budget = Budget(process.budget, policy.limits.SMALL_REQUEST_COST, process.max_spool)
        observer = Observer(on_refusal, None)
        if metrics is not None and metrics is not False:
            from limits_middleware.asgi.metrics import metrics_in  # needs an extra

            observer.metrics = metrics_in(metrics)
            budget.on_change = observer.metrics.follower()
            budget.on_change(budget)
        self._guard = Guard(app, process, policy.limits, budget, observer)
        self._find = policy._router.find
        self._root_path = own_root_path(app)
        for warning in unserved_routes(app, policy):
            warnings.warn(warning, stacklevel=2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        kind, guard = scope["type"], self._guard
        if kind != "http" and kind != "websocket":
            return await self.app(scope, receive, send)
        path = scope["path"]
        if self._root_path or scope.get("root_path"):
            path = without_root(path, self._root_path, scope.get("root_path", ""))
        if kind == "websocket":
            return await Conversation(guard, self._find("WS", path), scope, receive, send).run()
        route = self._find(scope["method"], path)
        if not route.holds:
            way = Streaming if route.settings.mode == "enforce" else Reporting
            return await way(guard, route, scope, receive, send).run()
        if route.has_query or not declares_little(scope["headers"], route.plan.shortcut_size):
            return await Holding(guard, route, scope, receive, send).run()

        # Most requests have no body, or a small one that comes whole. They skip the machinery.
        message, waited = await receive_within(receive, route.first_wait)
        admission = None
        if (
            message is not None
            and message["type"] == "http.request"
            and not message.get("more_body")
        ):
            admission = self._admit_at_once(route, message.get("body"))
        if admission is None:
            first, message = [(message, waited)], None
            return await Holding(guard, route, scope, receive, send).run(first)
        scope["limits"] = admission

        async def replay() -> Message:
            nonlocal message
            if message is None:
                return await receive()
            first, message = message, None
            return first

        try:
            return await self.app(scope, replay, send)
        finally:
            if admission._charges:
                admission.release()

    def _admit_at_once(self, route: Route, body: bytes | None) -> Admission | None:
        guard, findings = self._guard, None
        admission = Admission(guard, route)
        if body:
            if (tally := plainly_fine(route.plan, body)) is None:
                return None
            cost = admission.cost = int(json_cost(len(body), tally) * route.settings.cost_factor)
            if not guard.budget.try_take(cost):
                return None
            admission._charges.append(cost)
        if guard.observer.metrics is not None:
            if body and tally is not None:
                findings = Findings(tally)
                findings.used["max_body"] = len(body)
            guard.observer.admitted(route, findings)
        return admission
