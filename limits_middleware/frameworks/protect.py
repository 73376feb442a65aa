"""``protect(app)``: the guard for a FastAPI app, in one line.

Nothing is derived until the app starts, so its routes and middleware may be added afterwards.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from limits_middleware.asgi.middleware import LimitsMiddleware, check_arguments
from limits_middleware.frameworks.handler import limit_exceeded_handler
from limits_middleware.frameworks.openapi import operations_of
from limits_middleware.frameworks.routes import mounted_in, served_by
from limits_middleware.frameworks.validation import validation_error_handler
from limits_middleware.learn.recording import save_sizes
from limits_middleware.policy.merge import merge_routes
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.annotate import annotate_openapi
from limits_middleware.policy.schemas.derive import Derived, from_operations
from limits_middleware.policy.schemas.tightening import tightened
from limits_middleware.refusal import LimitExceeded

if TYPE_CHECKING:
    from fastapi import FastAPI

App = TypeVar("App", bound="FastAPI")

_DEFAULTS = {"max_key_bytes": "PROTECT_MAX_KEY_BYTES", "max_values": "PROTECT_MAX_VALUES"}
_BOUNDS = {"max_values", "max_key_copies"}


def protect(app: App, policy: Policy | None = None, **options: Any) -> App:
    """Guard ``app`` with rules from its own schemas, and return it.

    ``policy`` is laid over those rules, and so is each one that ``policy_for`` returns.
    ``options`` are the keywords of LimitsMiddleware.
    """
    from fastapi import FastAPI

    if not isinstance(app, FastAPI):
        raise TypeError("protect() is for a FastAPI app. Wrap any other in LimitsMiddleware(app).")
    if app.middleware_stack is not None or protection_of(app) is not None:
        raise RuntimeError("call protect() once, before the app starts.")
    check_arguments(policy, **options)
    protection = app.state.limits_protection = Protection(app, policy or Policy(), options)
    app.build_middleware_stack = partial(protection.build_stack, app.build_middleware_stack)  # type: ignore[method-assign]
    protection.publish(app, "")
    return app


def protection_of(app: object) -> "Protection | None":
    return getattr(getattr(app, "state", None), "limits_protection", None)


@dataclass
class Protection:
    app: "FastAPI"
    own: Policy
    options: dict[str, Any]
    _derived: Derived = field(default_factory=Derived)
    _routes_seen: int = -1
    _merged: WeakKeyDictionary[Policy, Policy] = field(default_factory=WeakKeyDictionary)

    def in_force(self, own: Policy) -> Policy:
        """``own``, over the rules of the routes that the app has now."""
        if (count := len(served_by(self.app))) != self._routes_seen:
            self._derived = from_operations(operations_of(self.app), name_formats=True)
            self._routes_seen = count
            self._merged.clear()
        return self._over_derived(own)

    def _over_derived(self, own: Policy) -> Policy:
        if own not in self._merged:
            routes = [self._tightened(route, own) for route in self._derived.routes]
            settings: dict[str, Any] = {**_DEFAULTS, **own.settings}
            self._merged[own] = Policy(
                merge_routes(routes, own.routes), limits=own.given_limits, **settings
            )
        return self._merged[own]

    def _tightened(self, route: RoutePolicy, own: Policy) -> RoutePolicy:
        if (body := self._derived.json_bodies.get(route.name)) is None:
            return route
        method, _, path = route.matches[0].partition(" ")
        theirs = own.compiled.router.find_template(method, path)
        given = {
            key: getattr(theirs.settings, key) for key in _BOUNDS & {*own.settings, *theirs.own}
        }
        return tightened(route, body, own.limits, given)

    def build_stack(self, build: Callable[[], ASGIApp]) -> ASGIApp:
        """We go just inside CORS, or else first, so that no middleware reads a body before us."""
        _add_handlers(self.app)
        given = self.app.user_middleware
        kinds: list[Any] = [middleware.cls for middleware in given]
        is_cors = [isinstance(kind, type) and issubclass(kind, CORSMiddleware) for kind in kinds]
        place = max((index + 1 for index, found in enumerate(is_cors) if found), default=0)
        self.app.user_middleware = [
            *given[:place],
            Middleware(_Starting, protection=self),
            *given[place:],
        ]
        try:
            return build()
        finally:
            self.app.user_middleware = given

    def guard(self, inner: ASGIApp) -> LimitsMiddleware:
        options = dict(self.options)
        if policy_for := options.get("policy_for"):
            options["policy_for"] = lambda scope: (
                self._over_derived(plan) if isinstance(plan := policy_for(scope), Policy) else plan
            )
        guard = LimitsMiddleware(inner, self.in_force(self.own), **options)
        for prefix, mounted in mounted_in(self.app):
            if hasattr(mounted, "openapi") and protection_of(mounted) is None:
                _add_handlers(mounted)
                self.publish(mounted, prefix)
        self.publish(self.app, "")  # again, since an app may have replaced its openapi() meanwhile
        return guard

    def publish(self, app: Any, prefix: str) -> None:
        if not isinstance(app.openapi, _Annotating):
            app.openapi = _Annotating(app.openapi, self, prefix)


def _add_handlers(app: Any) -> None:
    from fastapi.exception_handlers import request_validation_exception_handler as stock
    from fastapi.exceptions import RequestValidationError

    app.exception_handlers.setdefault(LimitExceeded, limit_exceeded_handler)
    if app.exception_handlers.get(RequestValidationError, stock) is stock:
        app.exception_handlers[RequestValidationError] = validation_error_handler


class _Annotating:
    """In place of ``app.openapi``. It annotates a document once, as any client can ask for it."""

    def __init__(self, plain: Callable[[], Any], protection: Protection, prefix: str) -> None:
        self._plain, self._protection, self._prefix = plain, protection, prefix
        self._source: object = None
        self._annotated: dict[str, Any] = {}

    def __call__(self) -> dict[str, Any]:
        if (document := self._plain()) is not self._source:
            policy = self._protection.in_force(self._protection.own)
            self._annotated = annotate_openapi(document, policy, prefix=self._prefix)
            self._source = document
        return self._annotated


class _Starting:
    """Builds the guard when start-up ends, since that may add routes; else at the first request."""

    def __init__(self, app: ASGIApp, protection: Protection) -> None:
        self.app, self._protection = app, protection
        self._guard: LimitsMiddleware | None = None

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "lifespan":
            return self.app(scope, receive, partial(self._send_of_lifespan, send))
        return (self._guard or self._start())(scope, receive, send)

    def _start(self) -> LimitsMiddleware:
        self._guard = self._guard or self._protection.guard(self.app)
        return self._guard

    async def _send_of_lifespan(self, send: Send, message: Message) -> None:
        if message["type"] == "lifespan.startup.complete":
            self._start()  # what it raises fails the start-up
        elif self._guard is not None:
            await save_sizes(self._guard.app)
        await send(message)
