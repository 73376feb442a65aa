"""``protect(app)``: the guard for a FastAPI app, in one line.

Nothing is read from the app until it starts, so its routes and middleware may be added afterwards.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import cached_property, partial, reduce
from typing import TYPE_CHECKING, Any, TypeVar

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.middleware import LimitsMiddleware, check_arguments
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.capacity.quotas.reservation import EXPOSED
from limits_middleware.frameworks import late_checks
from limits_middleware.frameworks.errors import validation_error_handler
from limits_middleware.frameworks.handler import limit_exceeded_handler
from limits_middleware.frameworks.layers import layers, without_root
from limits_middleware.frameworks.outermost import VISIT, Outermost, Visit
from limits_middleware.frameworks.overrides import follow_overrides
from limits_middleware.frameworks.plans import Plans
from limits_middleware.frameworks.route_rules import AppRoute
from limits_middleware.frameworks.routers import Routes
from limits_middleware.learn.recording import save_sizes
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.schemas.annotate import annotate_in_place
from limits_middleware.policy.settings import is_dependency
from limits_middleware.refusal import LimitExceeded

if TYPE_CHECKING:
    from fastapi import FastAPI

App = TypeVar("App", bound="FastAPI")

_CLIENT_LEFT = 499  # nginx's status for it. A middleware may insist on a response.


def protect(app: App, policy: Policy | None = None, **options: Any) -> App:
    """Guard ``app`` with the rules beside its own parameters and models, and return it.

    ``policy`` is laid over those rules, and so is each one that ``policy_for`` returns.
    ``options`` are the keywords of LimitsMiddleware.
    """
    from fastapi import FastAPI

    if not isinstance(app, FastAPI):
        raise TypeError("protect() is for a FastAPI app. Wrap any other in LimitsMiddleware(app).")
    if app.middleware_stack is not None or protection_of(app) is not None:
        raise RuntimeError("call protect() once, before the app starts.")
    check_arguments(policy, **options)
    follow_overrides()
    protection = app.state.limits_protection = Protection(app, policy or Policy(), options)
    app.build_middleware_stack = partial(protection.build_stack, app.build_middleware_stack)  # type: ignore[method-assign]
    protection.publish(app, "")
    return app


def protection_of(app: object) -> "Protection | None":
    return getattr(getattr(app, "state", None), "limits_protection", None)


class Protection:
    """To the guard, this is the app: it passes an admitted request on to its router."""

    def __init__(self, app: "FastAPI", own: Policy, options: dict[str, Any]) -> None:
        from limits_middleware.frameworks.dependencies import Dependencies  # It imports FastAPI.

        self.app, self.own, self.options = app, own, options
        self._dependencies = Dependencies(app)
        hooks = {"client": own.settings.get("client"), "policy_for": options.get("policy_for")}
        for name, hook in hooks.items():
            if is_dependency(hook):
                self._dependencies.read(name, hook)  # This finds any mistake.

    def build_stack(self, build: Callable[[], ASGIApp]) -> ASGIApp:
        self._enter(self.app, "")
        given: list[Any] = self.app.user_middleware
        cors = [m for m in given if isinstance(m.cls, type) and issubclass(m.cls, CORSMiddleware)]
        for one in cors if self.own.compiled.quotas or self.options.get("policy_for") else ():
            if exposed := one.kwargs.get("expose_headers"):  # Its list would replace ours.
                one.kwargs["expose_headers"] = [*dict.fromkeys((*exposed, *EXPOSED))]

        def with_cors(app: ASGIApp) -> ASGIApp:
            return reduce(lambda inner, m: m.cls(inner, *m.args, **m.kwargs), reversed(cors), app)

        outermost = Middleware(Outermost, protection=self, with_cors=with_cors)
        self.app.user_middleware = [outermost, *given]
        try:
            return build()
        finally:
            self.app.user_middleware = given

    def _enter(self, app: Any, prefix: str) -> bool:
        """Prepare the app, or one that is mounted in it, unless that has a guard of its own."""
        if protection_of(app) not in (None, self):
            return False
        _BeforeRouter.put_into(getattr(app, "router", app))
        if hasattr(app, "openapi"):
            _add_handlers(app)
            self.publish(app, prefix)
        return True

    @cached_property
    def _plans(self) -> Plans:
        return Plans(Routes(self.app, "", {}, self._enter))

    def in_force(self, own: Policy) -> Policy:
        """``own``, over the rules of the routes that the app has now."""
        return self._plans.whole(own, afresh=True)

    @cached_property
    def guard(self) -> LimitsMiddleware:
        """It is made when start-up ends, since that may add routes; else at the first request."""
        self.in_force(self.own)  # This finds any mistake.
        self.publish(self.app, "")  # The app may have replaced its openapi() meanwhile.
        guard = LimitsMiddleware(self, self.own, **self.options)
        guard.gate.find_route, guard.gate.name_of = self._find_route, _name_of
        return guard

    def publish(self, app: Any, prefix: str) -> None:
        if not isinstance(app.openapi, _Annotating):
            app.openapi = _Annotating(app.openapi, self, prefix)

    async def before_router(
        self, visit: Visit, router: "_BeforeRouter", scope: Scope, receive: Receive, send: Send
    ) -> None:
        guard: ASGIApp = self.guard
        routes = visit.routes or self._plans.routes
        if routes.router is not router.router:  # A handler or a middleware calls another app.
            return await router.app(scope, receive, send)
        if visit.routes is None:
            visit.root_path = scope.get("root_path", "")
        picked, visit.added = self._plans.pick(routes, scope)
        if isinstance(picked, Routes):
            visit.routes = picked
            return await router.app(scope, receive, send)
        visit.picked, visit.router, visit.guarded = picked, router.app, scope
        if picked and "max_body_size" in picked.own_limits and "starlette.max_body_size" in scope:
            # We read the body before the route can raise the limit that the app has set.
            from starlette.middleware.body_limit import RequestBodyLimitMiddleware

            guard = RequestBodyLimitMiddleware(guard, picked.own_limits["max_body_size"])
        await guard(scope, receive, send)
        if scope["limits"].has_left and scope["type"] == "http" and self.app.user_middleware:
            with suppress(OSError):
                await Response(status_code=_CLIENT_LEFT)(scope, receive, send)

    def _find_route(self, policy: Policy, method: str, scope: Scope) -> Route:
        visit: Visit = scope[VISIT]
        path = without_root(scope["path"], visit.root_path)
        return self._plans.route(policy, visit.picked, method, path)

    async def solve_dependencies(
        self, scope: Scope, wanted: Mapping[str, Any], observer: Observer
    ) -> dict[str, Any]:
        visit: Visit = scope[VISIT]
        scope.setdefault("state", {})
        path = visit.picked.served.path if visit.picked else ""
        return await self._dependencies.solve({**scope, **visit.added}, path, wanted, observer)

    async def guess(self, scope: Scope) -> Ticket:
        """For a middleware that reads the body: a ticket for the route that it seems bound for."""
        below = scope
        picked: AppRoute | Routes | None = self._plans.routes
        while isinstance(picked, Routes):
            picked, added = self._plans.pick(picked, below)
            below = {**below, **added}
        visit = copy(scope[VISIT])
        visit.picked, visit.root_path = picked, scope.get("root_path", "")
        visit.added, gate, scope = below, self.guard.gate, {**scope, VISIT: visit}
        if gate.hooks is None:
            ticket = gate.open(scope, gate.policy, None)
        else:
            ticket = await gate.open_by_asking(gate.hooks, scope)
        if picked is None and not ticket.route.matches:  # A middleware may yet change the path.
            routes = (ticket.route, *self._plans.whole(self.guard.policy).compiled.routes)
            ticket.route = max(routes, key=lambda route: route.settings.max_body)
        return ticket

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit, ticket = scope[VISIT], scope["limits"]
        token = late_checks.current.set(late_checks.Run(ticket, scope, self._plans.plan_for))
        try:
            await visit.router(scope, receive, send)
        finally:
            late_checks.current.reset(token)


class _BeforeRouter:
    """It stands last in a router's own stack, and does nothing unless the app is protected."""

    def __init__(self, router: Any, app: ASGIApp) -> None:
        self.router, self.app = router, app

    @classmethod
    def put_into(cls, router: Any) -> None:
        stack = [*layers(router.middleware_stack)]
        if any(isinstance(layer, cls) for layer in stack):
            return
        if len(stack) > 1 and stack[-1] == router.app:
            stack[-2].app = cls(router, router.app)
        else:
            router.middleware_stack = cls(router, router.middleware_stack)

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if (visit := scope.get(VISIT)) is None or visit.guarded:
            return self.app(scope, receive, send)
        if scope["type"] == "lifespan":
            return self.app(scope, receive, partial(_send_of_lifespan, visit.protection, send))
        return visit.protection.before_router(visit, self, scope, receive, send)  # type: ignore[no-any-return]


def _name_of(scope: Scope) -> str:
    picked: AppRoute | None = scope[VISIT].picked
    return picked.served.name if picked and not picked.served.is_mount else ""


async def _send_of_lifespan(protection: Protection, send: Send, message: Message) -> None:
    if message["type"] == "lifespan.startup.complete":
        _ = protection.guard  # What this raises fails the start-up.
    elif "guard" in vars(protection):
        await save_sizes(protection.guard.app)
    await send(message)


def _add_handlers(app: Any) -> None:
    from fastapi.exception_handlers import request_validation_exception_handler as stock
    from fastapi.exceptions import RequestValidationError

    app.exception_handlers.setdefault(LimitExceeded, limit_exceeded_handler)
    if app.exception_handlers.get(RequestValidationError, stock) is stock:
        app.exception_handlers[RequestValidationError] = validation_error_handler


class _Annotating:
    """In place of ``app.openapi``. It annotates the app's own document, so edits are kept."""

    def __init__(self, plain: Callable[[], Any], protection: Protection, prefix: str) -> None:
        self._plain, self._protection, self._prefix = plain, protection, prefix
        self._annotated: object = None

    def __call__(self) -> Any:
        if (document := self._plain()) is not self._annotated:
            policy = self._protection.in_force(self._protection.own)
            annotate_in_place(document, policy, self._prefix)
            self._annotated = document
        return document
