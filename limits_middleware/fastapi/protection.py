"""What ``protect`` does to an app, and to each request for it."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial, reduce
from typing import Any

from fastapi.exception_handlers import request_validation_exception_handler
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIWebSocketRoute
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.apps.layers import without_root
from limits_middleware.apps.mismatches import mismatches
from limits_middleware.apps.routes import Served
from limits_middleware.asgi.clients import address_of
from limits_middleware.asgi.handler import limit_exceeded_handler
from limits_middleware.asgi.ticket import Ticket
from limits_middleware.asgi.view import AppView
from limits_middleware.capacity.lease import Lease
from limits_middleware.fastapi import validation
from limits_middleware.fastapi.app_route import AppRoute
from limits_middleware.fastapi.errors import validation_error_handler
from limits_middleware.fastapi.identifying import after_lookup
from limits_middleware.fastapi.lookup import Lookup, LookupRun
from limits_middleware.fastapi.outermost import Outermost, Visit
from limits_middleware.fastapi.routes import VISIT, RouteTree
from limits_middleware.learn.recording import save_sizes
from limits_middleware.middleware import LimitsMiddleware
from limits_middleware.policy.compiled import Route, unreachable_caps
from limits_middleware.policy.matching import Match, Router
from limits_middleware.policy.merge import merge_routes
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.annotate import annotate_in_place
from limits_middleware.policy.settings import is_dependency
from limits_middleware.quotas.reservation import EXPOSED
from limits_middleware.refusal import LimitExceeded

_CLIENT_LEFT = 499  # This is nginx's status for it. A middleware may insist on a response.


class Protection(AppView):
    """To the guard, this is the app. It passes an admitted request on to the route's own handle."""

    runs_dependencies = True
    has_started = False

    def __init__(
        self,
        app: Any,
        policy: Policy,
        options: dict[str, Any],
        *,
        openapi: bool = False,
        is_silent: bool = False,
    ) -> None:
        super().__init__(app)
        self.is_silent = is_silent
        self._first_policy = policy
        self._annotates = openapi
        self._options = options
        self.has_plans = options.get("policy_for") is not None
        hooks = {"client": policy.settings.get("client"), "policy_for": options.get("policy_for")}
        self._hooks = {name: hook for name, hook in hooks.items() if is_dependency(hook)}
        self._needs_lifespan = Lookup(self._hooks).needs_lifespan  # This also finds any mistake.
        self._tree: RouteTree | None = None
        self._routes: dict[int, AppRoute | None] = {}
        """By the id of the framework's route."""
        self._by_path: Router[AppRoute | None] | None = None
        app.state.limits_protection = self
        app.build_middleware_stack = partial(self._build_stack, app.build_middleware_stack)
        self._annotate()

    @property
    def policy(self) -> Policy:
        return self.guard.policy if "guard" in vars(self) else self._first_policy

    @cached_property
    def guard(self) -> LimitsMiddleware:
        return LimitsMiddleware(self, self._first_policy, **self._options)

    # Starting

    def _annotate(self) -> None:
        if self._annotates and not isinstance(self.app.openapi, _Annotating):
            self.app.openapi = _Annotating(self.app.openapi, self)

    def _build_stack(self, build: Callable[[], ASGIApp]) -> ASGIApp:
        """Starlette calls this once, at start-up or at the first request."""
        given: list[Any] = self.app.user_middleware
        cors = [m for m in given if isinstance(m.cls, type) and issubclass(m.cls, CORSMiddleware)]
        for one in cors if self.policy.compiled.quotas or self.has_plans else ():
            exposed = one.kwargs.get("expose_headers")
            if exposed:  # Its list would replace ours.
                one.kwargs["expose_headers"] = [*dict.fromkeys((*exposed, *EXPOSED))]

        def with_cors(app: ASGIApp) -> ASGIApp:
            return reduce(lambda inner, m: m.cls(inner, *m.args, **m.kwargs), reversed(cors), app)

        if self._needs_lifespan:  # FastAPI starts such a dependency only if some route has it.
            self.app.router.routes.append(_Unreachable([*self._hooks.values()]))
        self._read_routes()
        outermost = Middleware(Outermost, protection=self, with_cors=with_cors)
        self.app.user_middleware = [outermost, *given]
        try:
            return build()
        finally:
            self.app.user_middleware = given

    def _read_routes(self) -> None:
        self._tree = RouteTree(self.app)
        self._by_path = None
        known = self._routes
        self._routes = {}
        for found in self._tree.routes:
            key = id(found.served.route)
            self._routes.setdefault(key, known.get(key) or AppRoute(found, self._hooks))
        for app in self._tree.apps:
            if hasattr(app, "openapi"):
                _add_handlers(app)

    def _app_routes(self) -> list[AppRoute]:
        if self._tree is None or self._tree.has_changed():
            self._read_routes()
        return [*filter(None, self._routes.values())]

    async def send_of_lifespan(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self._start()  # What this raises fails the start-up.
            await self.guard.gate.follow_lifespan(message)
        elif "guard" in vars(self):
            await self.guard.gate.follow_lifespan(message)
            await save_sizes(self.guard.app)
        await send(message)

    def _start(self) -> None:
        """This is done when start-up ends, since that may add routes; else at the first request."""
        if self.has_started:
            return
        routes = self.app.router.routes
        routes[:] = [route for route in routes if not isinstance(route, _Unreachable)]
        unions: dict[str, str] = {}
        for route in self._app_routes():
            served = route.found.served
            for method in served.named_methods or ["POST"]:
                over = self.policy.compiled.router.find_template(method, served.path)
                compiled = route.compiled(self.policy, over, method)
                for warning in unreachable_caps(compiled.route, {}):
                    warnings.warn(warning, stacklevel=1)
            for check in route.rules.checks:
                unions |= dict.fromkeys(check.costs.recursive_unions(), served.name)
        self._annotate()  # The app may have replaced its ``openapi`` meanwhile.
        for warning in mismatches(self.app, self.policy.compiled):
            warnings.warn(warning, stacklevel=1)
        for union, name in unions.items():
            self.guard.gate.observer.advise(
                f"{name}: the time to validate {union} multiplies with each level, so a deeply"
                " nested body gets 422. To avoid that, give the union a Field(discriminator=...)."
            )
        self.has_started = True

    def bounds(self, served: Served) -> bool:
        """Whether the cost of a route's validation is looked at."""
        routes = (route for route in self._app_routes() if route.found.served.name == served.name)
        return any(not check.is_bounded for route in routes for check in route.rules.checks)

    def in_force(self, policy: Policy) -> Policy:
        """``policy`` over the rules of the app's routes, for tools that have no request."""
        self._app_routes()
        assert self._tree is not None
        routes: list[RoutePolicy] = []
        for found in self._tree.routes:
            app_route = self._routes[id(found.served.route)]
            assert app_route is not None
            routes += app_route.rules.written_out(policy, found.served)
        # A route of the policy that is narrower than the app's lies over it too.
        wide = [given for given in policy.routes if given.is_preset or _is_wide(given, routes)]
        narrow = [given for given in policy.routes if given not in wide]
        merged = merge_routes([*routes, *wide], narrow)
        return Policy(merged, limits=policy.given_limits, **policy.settings)

    # A request's way

    def before_routing(self, scope: Scope) -> None:
        visit: Visit = scope[VISIT]
        if visit.root_path is None:
            visit.root_path = scope.get("root_path", "")
        if self._tree is None or self._tree.has_changed():
            self._read_routes()

    async def handle(
        self, picked: Any, handle: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """The router has picked a route, and ``handle`` is how that would take the request."""
        if id(picked) not in self._routes:  # FastAPI may have made the route anew.
            self._read_routes()
        route = self._routes.get(id(picked))
        if route is None:  # One of the app's handlers is calling another app.
            self._routes[id(picked)] = None
            return await handle(scope, receive, send)
        if not self.has_started:
            self._start()
        visit: Visit = scope[VISIT]
        outer = visit.route, visit.handle, visit.guarded
        visit.route = route
        visit.handle = handle
        visit.guarded = scope
        guard: ASGIApp = self.guard
        if route.lookup is not None and self.guard.gate.needs_client(scope):
            guard = after_lookup(route.lookup, self.app, self.guard, scope)
        if "starlette.max_body_size" in scope and "max_body_size" in route.found.limits:
            # We read the body before the route can raise the limit that the app has set.
            from starlette.middleware.body_limit import RequestBodyLimitMiddleware

            guard = RequestBodyLimitMiddleware(guard, route.found.limits["max_body_size"])
        try:
            await guard(scope, receive, send)
        finally:
            visit.route, visit.handle, visit.guarded = outer
        if scope["type"] == "http" and "limits" in scope and scope["limits"].was_abandoned:
            with suppress(OSError):
                await Response(status_code=_CLIENT_LEFT)(scope, receive, send)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = scope[VISIT]
        if not visit.compiled.checks:
            return await visit.handle(scope, receive, send)  # type: ignore[no-any-return]
        token = validation.current.set(validation.Context(scope, visit.compiled.checks))
        try:
            await visit.handle(scope, receive, send)
        finally:
            validation.current.reset(token)

    # What the guard asks of an app

    def find_route(self, policy: Policy, scope: Scope) -> Route:
        visit: Visit = scope[VISIT]
        method = scope.get("method", "WS")
        over = policy.compiled.default
        if policy.routes:
            path = without_root(scope["path"], visit.root_path or "")
            over = policy.compiled.router.find(method, path)
        if visit.route is None:
            return over
        visit.compiled = visit.route.compiled(policy, over, method)
        return visit.compiled.route  # type: ignore[no-any-return]

    def name_of(self, scope: Scope) -> str:
        route: AppRoute | None = scope[VISIT].route
        return "" if route is None else route.name

    def needs_thread(self, scope: Scope) -> bool:
        return scope[VISIT].route.found.served.needs_thread  # type: ignore[no-any-return]

    def hand_over_seat(self, scope: Scope, lease: Lease) -> None:
        seated = scope[VISIT].seated
        if seated is not None and seated.capacity is lease.capacity:
            seated.hand_over(lease)

    def answers(self, scope: Scope) -> dict[str, Any]:
        return dict(scope[VISIT].answers or {})

    async def guess(self, scope: Scope, size: int) -> Ticket:
        """For a middleware that reads ``size`` bytes of a body before there is a route."""
        routes = self._app_routes()
        if self._by_path is None:
            self._by_path = Router([(route.found.served.match, route) for route in routes], None)
        visit = Visit(self, {}, scope[VISIT].receive, scope[VISIT].send)
        visit.root_path = scope.get("root_path", "")
        path = without_root(scope["path"], visit.root_path)
        visit.route = self._by_path.find(scope["method"], path)
        scope = {**scope, VISIT: visit}
        gate = self.guard.gate
        ticket = Ticket(gate, scope, gate.policy, address_of(scope))
        if gate.hooks is not None and size > ticket.route.settings.max_body:  # A plan may allow it.
            if "policy_for" in self._hooks:
                visit.answers = await self._look_up_early(scope, visit.route, path)
            ticket = Ticket(gate, scope, *await gate.identify(scope))
        if (
            visit.route is None and not ticket.route.matches
        ):  # A middleware may yet change the path.
            policy = ticket.policy
            compiled = (route.compiled(policy, policy.compiled.default, "POST") for route in routes)
            every = (ticket.route, *policy.compiled.routes, *(one.route for one in compiled))
            ticket.route = max(every, key=lambda route: route.settings.max_body)
        return ticket

    async def _look_up_early(
        self, scope: Scope, route: AppRoute | None, path: str
    ) -> dict[str, Any]:
        found = route and compile_path(route.found.served.path)[0].match(path)
        scope["path_params"] = found.groupdict() if found else {}
        run = LookupRun(self.app, scope, self.guard.gate.observer)
        try:
            return await run.solve((route and route.lookup) or Lookup(self._hooks))
        finally:
            await run.close()


def _is_wide(given: RoutePolicy, routes: list[RoutePolicy]) -> bool:
    ours = [Match.parse(text) for text in given.matches]
    return any(match.covers(Match.parse(route.matches[0])) for match in ours for route in routes)


class _Unreachable(APIWebSocketRoute):
    """It is among the routes only during start-up."""

    def __init__(self, dependencies: list[Any]) -> None:
        super().__init__("/(limits)", lambda: None, dependencies=dependencies)


def _add_handlers(app: Any) -> None:
    stock = request_validation_exception_handler
    app.exception_handlers.setdefault(LimitExceeded, limit_exceeded_handler)
    if app.exception_handlers.get(RequestValidationError, stock) is stock:
        app.exception_handlers[RequestValidationError] = validation_error_handler


class _Annotating:
    """In place of ``app.openapi``. It annotates the app's own document, so edits are kept."""

    def __init__(self, plain: Callable[[], Any], protection: Protection) -> None:
        self._plain = plain
        self._protection = protection
        self._annotated: object = None

    def __call__(self) -> Any:
        document = self._plain()
        if document is not self._annotated:
            protection = self._protection
            policy = protection.in_force(protection.policy)
            annotate_in_place(document, policy, "", has_plans=protection.has_plans)
            self._annotated = document
        return document
