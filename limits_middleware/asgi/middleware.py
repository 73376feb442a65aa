"""The middleware: it picks a request's route, and the way that the request takes."""

import warnings
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.admission import Admission
from limits_middleware.asgi.budget import Budget
from limits_middleware.asgi.deadlines import Arrival, receive_within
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


_NOTHING: Message = {"type": ""}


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
        if iscoroutinefunction(on_refusal):
            raise TypeError("on_refusal must be a plain function: nothing would await it.")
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
        arrived = [await receive_within(receive, route.first_wait)]
        message = arrived[0][0] or _NOTHING
        body, cost = message.get("body", b""), 0
        tally = plainly_fine(route.plan, body) if body else None
        ready = tally is not None if body else message["type"] == "http.request"
        if ready and message.get("more_body"):
            # Some servers send the end of a body as a message of its own.
            ready = tally is not None and await _ends_here(arrived, receive, route)
            message = {**message, "more_body": False}
        if ready and tally is not None:
            cost = int(json_cost(len(body), tally) * route.settings.cost_factor)
            ready = guard.budget.try_take(cost)
        if not ready:
            del message, body  # Holding may move it to disk
            return await Holding(guard, route, scope, receive, send).run(arrived)
        admission = scope["limits"] = Admission(guard, route, cost)
        unread = [message]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        try:
            if guard.observer.metrics is not None:
                guard.observer.admitted(route, Findings(tally, len(body)) if tally else None)
            return await self.app(scope, replay, send)
        finally:
            if cost:
                admission.release()


async def _ends_here(arrived: list[Arrival], receive: Receive, route: Route) -> bool:
    arrived.append(await receive_within(receive, route.first_wait - arrived[0][1]))
    last = arrived[1][0] or _NOTHING
    return last["type"] == "http.request" and not (last.get("body") or last.get("more_body"))
