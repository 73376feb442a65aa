"""Running a FastAPI dependency for ``client`` or ``policy_for``, before the body is read."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Any

from fastapi.dependencies.models import Dependant
from fastapi.dependencies.utils import get_parameterless_sub_dependant, solve_dependencies
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import WebSocketException
from starlette.requests import Request
from starlette.types import Scope
from starlette.websockets import WebSocket

from limits_middleware.asgi.clients import id_of
from limits_middleware.observe.observer import Observer
from limits_middleware.rules.errors import PolicyError

_STACKS = ("fastapi_middleware_astack", "fastapi_inner_astack", "fastapi_function_astack")


class Dependencies:
    def __init__(self, app: Any) -> None:
        self._app = app
        self._read: dict[tuple[int, str], Dependant] = {}

    def read(self, name: str, depends: Any, path: str = "") -> Dependant:
        """``path`` is the route's, whose parameters the dependency may take."""
        if (dependant := self._read.get(key := (id(depends), path))) is None:
            inner = get_parameterless_sub_dependant(depends=depends, path=path)
            if _takes_a_body(inner):
                raise PolicyError(
                    f"{name}: the dependency runs before the body is read, so it can't take one."
                )
            inner.name = "result"
            dependant = self._read[key] = Dependant(dependencies=[inner], path=path)
        return dependant

    async def solve(
        self, scope: Scope, path: str, wanted: Mapping[str, Any], observer: Observer
    ) -> dict[str, Any]:
        """They share their own dependencies, and all are closed before the request waits."""
        results: dict[str, Any] = {}
        name, cache = "", {}  # type: ignore[var-annotated]
        errors: list[Exception] = []
        try:
            async with AsyncExitStack() as stack:
                scope = {**scope, **dict.fromkeys(_STACKS, stack)}
                for name, depends in wanted.items():
                    try:
                        results[name], cache = await self._solve_one(
                            scope, self.read(name, depends, path), cache, stack
                        )
                    except Exception as error:
                        errors.append(error)
                if "client" in results:  # A record may not be readable once its session has closed.
                    results["client"] = id_of(results["client"])
                if errors:
                    raise errors[0]  # A dependency that yields must see it, so as to roll back.
        except Exception as error:
            if not self._is_an_answer(error, scope):
                failed = next((name for name in wanted if name not in results), name)
                observer.hook_failed(f"the dependency for {failed}", has_identities=True)
        return results

    async def _solve_one(
        self, scope: Scope, dependant: Dependant, cache: Any, stack: AsyncExitStack
    ) -> tuple[Any, Any]:
        solved = await solve_dependencies(
            request=_connection(scope),
            dependant=dependant,
            dependency_overrides_provider=self._overrides(scope),
            dependency_cache=cache,
            async_exit_stack=stack,
            embed_body_fields=False,
        )
        if solved.errors:
            raise RequestValidationError(solved.errors)
        return solved.values["result"], solved.dependency_cache

    def _overrides(self, scope: Scope) -> SimpleNamespace:
        """A mounted app has overrides of its own."""
        inner = getattr(scope.get("app"), "dependency_overrides", {})
        return SimpleNamespace(dependency_overrides={**self._app.dependency_overrides, **inner})

    def _is_an_answer(self, error: Exception, scope: Scope) -> bool:
        """Whether it is the app's way to turn a client away, such as with a 401."""
        handled = {
            *self._app.exception_handlers,
            *getattr(scope.get("app"), "exception_handlers", ()),
        }
        kinds = (*handled - {Exception}, WebSocketException)
        return isinstance(error, tuple(kind for kind in kinds if isinstance(kind, type)))


def _takes_a_body(dependant: Dependant) -> bool:
    return bool(dependant.body_params) or any(map(_takes_a_body, dependant.dependencies))


def _connection(scope: Scope) -> Request | WebSocket:
    if scope["type"] == "http":
        return Request(scope, _no_body)
    return WebSocket(scope, _no_body, _no_body)


async def _no_body(*_: object) -> Any:
    raise RuntimeError("this dependency runs before the body is read, so it can't read it")
