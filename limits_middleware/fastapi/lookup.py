"""Running a FastAPI dependency for ``client`` or ``policy_for``, and giving the route its result.

FastAPI runs a dependency once for each request, by keeping its result in a cache. We run ours
before the route does, and then put what we got into the route's cache. Whatever is still open, such
as a database session, is handed over too, so that it closes when and how the route would close it.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack
from copy import copy
from traceback import walk_tb
from types import SimpleNamespace
from typing import Any, NoReturn

from fastapi import BackgroundTasks
from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import (
    get_dependant,
    get_parameterless_sub_dependant,
    solve_dependencies,
)
from starlette.exceptions import HTTPException, WebSocketException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.types import Scope
from starlette.websockets import WebSocket

from limits_middleware.apps.routes import is_sync
from limits_middleware.asgi.clients import name_of_client
from limits_middleware.fastapi.parameters import dependants_in
from limits_middleware.observe.observer import Observer
from limits_middleware.rules.errors import PolicyError

_RUN = "limits.lookup"
"""A key of the scope."""


class _NeedsBody(RuntimeError):
    pass


class Lookup:
    """The dependencies in ``hooks``, for one route. They may take parameters in its ``path``."""

    def __init__(self, hooks: Mapping[str, Any], path: str = "") -> None:
        self.roots: dict[str, Dependant] = {}
        self.dependants: list[Any] = []
        for name, depends in hooks.items():
            root = self.roots[name] = get_parameterless_sub_dependant(depends=depends, path=path)
            root.name = "result"
            self.dependants += dependants_in(root)
            if any(dependant.body_params for dependant in self.dependants):
                raise PolicyError(
                    f"{name}: the dependency runs before the body is read, so it can't take one."
                )
        self.is_shared = False
        """The route depends on some of the same things."""
        self.keeps_open = any(_yields(dependant.call) for dependant in self.dependants)
        self.needs_thread = any(is_sync(dependant.call) for dependant in self.dependants)
        self.reads_query = any(dependant.query_params for dependant in self.dependants)
        self.needs_lifespan = any(getattr(d, "scope", None) == "lifespan" for d in self.dependants)

    def share_with(self, handler: Dependant) -> None:
        """Put a hand-over before each of the handler's dependencies that needs one of ours."""
        ours = {dependant.call for dependant in self.dependants}
        shared = [dependant for dependant in dependants_in(handler)[1:] if dependant.call in ours]
        uses = Counter(dependant.call for dependant in shared)
        for dependant in shared:
            # The cache changes nothing for what is used once, except that it can have our result.
            dependant.use_cache |= uses[dependant.call] == 1
        first_uses = {dependant.call: dependant for dependant in reversed(shared)}
        self.roots = {name: _as_used(root, first_uses) for name, root in self.roots.items()}
        listed: list[Dependant] = []
        for dependency in handler.dependencies:
            calls = {dependant.call for dependant in dependants_in(dependency)}
            if calls & ours:
                self.is_shared = True
                if not (listed and isinstance(listed[-1].call, _HandOver)):
                    listed.append(get_dependant(path=handler.path or "", call=_HandOver(calls)))
            listed.append(dependency)
        handler.dependencies[:] = listed


def _as_used(dependant: Dependant, uses: Mapping[Any, Dependant]) -> Dependant:
    """As the route has it. Its security scopes and its ``scope`` are part of its cache's key."""
    used = copy(uses.get(dependant.call, dependant))
    used.name = dependant.name
    if dependant.call not in uses:
        used.dependencies = [_as_used(inner, uses) for inner in dependant.dependencies]
    return used


def _yields(call: Any) -> bool:
    functions = (inspect.unwrap(call), type(call).__call__)
    return any(inspect.isgeneratorfunction(f) or inspect.isasyncgenfunction(f) for f in functions)


class LookupRun:
    """One request's lookup. ``close`` closes whatever has not been handed over."""

    def __init__(self, app: Any, scope: Scope, observer: Observer) -> None:
        self._app = app
        self._observer = observer
        is_http = scope["type"] == "http"
        self._connection = (
            Request(scope, _no_body) if is_http else WebSocket(scope, _no_body, _no_body)
        )
        self._response = Response()
        self._response.raw_headers.clear()
        self._response.status_code = None  # type: ignore[assignment]
        self._tasks = BackgroundTasks()
        self._cache: dict[Any, Any] = {None: None}  # An earlier FastAPI replaces an empty one.
        self._for_request = AsyncExitStack()
        self._for_function = AsyncExitStack()
        self._is_handed_over = False
        self.failures: dict[Any, Exception] = {}
        """How the app turned the client away, such as with a 401, by the dependency that did."""

    async def solve(self, lookup: Lookup) -> dict[str, Any]:
        """The results by name. Any error that is not an answer to the client is raised."""
        scope = self._connection.scope
        results = {}
        scope[_RUN] = self
        scope["fastapi_inner_astack"] = self._for_request
        scope["fastapi_function_astack"] = self._for_function
        routed_to = scope["app"]
        overrides = {
            **self._app.dependency_overrides,
            **getattr(routed_to, "dependency_overrides", {}),
        }
        for name, root in lookup.roots.items():
            if not all(map(self._can_run, dependants_in(root))):
                continue
            # What was made at start-up belongs to the protected app, and not to a mounted one.
            scope["app"] = self._app if lookup.needs_lifespan else routed_to
            try:
                solved = await solve_dependencies(
                    request=self._connection,
                    dependant=Dependant(dependencies=[root]),
                    background_tasks=self._tasks,
                    response=self._response,
                    dependency_overrides_provider=SimpleNamespace(dependency_overrides=overrides),
                    dependency_cache=self._cache,
                    async_exit_stack=self._for_request,
                    embed_body_fields=False,
                )
                results[name] = solved.values.get("result")
            except _NeedsBody:
                self._observer.advise(
                    f"the dependency for {name} reads the body, so it is ignored."
                )
            except Exception as error:
                if not self._is_an_answer(error, routed_to):
                    raise
                self.failures[_raiser_of(error) or root.call] = error
            finally:
                scope["app"] = routed_to
        if "client" in results:  # A record may not be readable once its session has closed.
            results["client"] = name_of_client(results["client"])
        return results

    def _can_run(self, dependant: Any) -> bool:
        is_http = isinstance(self._connection, Request)
        lacking = dependant.websocket_param_name if is_http else dependant.request_param_name
        return not lacking and dependant.call not in self.failures

    def _is_an_answer(self, error: Exception, routed_to: Any) -> bool:
        if isinstance(error, HTTPException):
            return error.status_code < 500
        handled = {*self._app.exception_handlers, *getattr(routed_to, "exception_handlers", ())}
        kinds = tuple(kind for kind in handled - {Exception} if isinstance(kind, type))
        return isinstance(error, (*kinds, WebSocketException))

    def hand_over(
        self, solving: Mapping[str, Any], connection: HTTPConnection, response: Response, tasks: Any
    ) -> None:
        """``solving`` has the variables of the route's own call of ``solve_dependencies``."""
        if self._is_handed_over:
            return
        self._is_handed_over = True
        solving["dependency_cache"].update(self._cache)
        solving["async_exit_stack"].push_async_exit(self._for_request.pop_all())
        connection.scope["fastapi_function_astack"].push_async_exit(self._for_function.pop_all())
        response.raw_headers.extend(self._response.raw_headers)
        response.status_code = self._response.status_code or response.status_code
        tasks.tasks.extend(self._tasks.tasks)
        # A dependency may have kept any of these, so from now on each is the route's own.
        self._connection.__dict__ = vars(connection)
        self._response.__dict__ = vars(response)
        self._tasks.__dict__ = vars(tasks)

    async def close(self, error: BaseException | None = None) -> None:
        """A dependency that yields must see a failure, so as to roll back."""
        self._connection.scope.pop(_RUN, None)
        failure = error or next(iter(self.failures.values()), None)
        self.failures = {}
        self._for_request.push_async_exit(self._for_function.pop_all())
        details = (type(failure), failure, failure.__traceback__) if failure else (None, None, None)
        try:
            await self._for_request.__aexit__(*details)
        except Exception as raised:
            if raised is not failure:
                raise


class _HandOver:
    """A dependency of the route. ``calls`` are those that the route's next dependency will make."""

    def __init__(self, calls: set[Any]) -> None:
        self._calls = calls

    async def __call__(
        self, connection: HTTPConnection, response: Response, tasks: BackgroundTasks
    ) -> None:
        run: LookupRun | None = connection.scope.get(_RUN)
        if run is None:
            return
        # FastAPI has no hook for its cache, so we take our caller's. The self-check tests this.
        frame = inspect.currentframe()
        while frame is not None and "dependency_cache" not in frame.f_code.co_varnames:
            frame = frame.f_back
        assert frame is not None, "FastAPI no longer has a dependency_cache"
        run.hand_over(frame.f_locals, connection, response, tasks)
        for call in self._calls & run.failures.keys():
            raise run.failures[call]


def _raiser_of(error: Exception) -> Callable[..., Any] | None:
    """The innermost dependency that FastAPI was solving when the error was raised."""
    solving = [frame.f_locals.get("sub_dependant") for frame, _ in walk_tb(error.__traceback__)]
    return next((dependant.call for dependant in reversed(solving) if dependant), None)


async def _no_body(*_: object) -> NoReturn:
    raise _NeedsBody("this dependency runs before the body is read, so it can't read it")
