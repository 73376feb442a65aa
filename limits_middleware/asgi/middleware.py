"""The middleware: it gets a ticket for each request, and hands it to a transport."""

import asyncio
import sys
import warnings
from collections.abc import Callable
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING

from starlette.types import ASGIApp, Receive, Scope, Send

from limits_middleware.asgi.deadlines import lacks_a_task
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.held import hold
from limits_middleware.asgi.mismatches import mismatches
from limits_middleware.asgi.streamed import stream
from limits_middleware.asgi.websocket import converse
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import Refusal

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
        if iscoroutinefunction(on_refusal):
            raise TypeError("on_refusal must be a plain function: nothing would await it.")
        self.app, self.policy = app, policy
        observer = Observer(on_refusal, None)
        if metrics is not None and metrics is not False:
            from limits_middleware.observe.metrics import metrics_in  # needs an extra

            observer.metrics = metrics_in(metrics)
        self._gate = Gate(app, policy.compiled, observer)
        self._on_granian = "granian" in sys.modules
        for warning in mismatches(app, policy.compiled):
            warnings.warn(warning, stacklevel=2)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (kind := scope["type"]) != "http" and kind != "websocket":
            return await self.app(scope, receive, send)
        if self._on_granian and lacks_a_task():
            return await asyncio.create_task(self(scope, receive, send))
        ticket = scope["limits"] = self._gate.open(scope)
        transport = converse if kind == "websocket" else hold if ticket.route.holds else stream
        try:
            await transport(self.app, ticket, scope, receive, send)
        finally:
            if ticket.lease is not None:
                ticket.lease.close()
