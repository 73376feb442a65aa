"""Asking the app who a request is from, and which plan it is on."""

from contextlib import suppress
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from starlette.types import Scope

from limits_middleware.asgi.clients import Identity, address_of, header_of, identity_of, key_of
from limits_middleware.asgi.view import AppView
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.observe.observer import Observer
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.settings import is_dependency

_NAMES = {"client": "the client function", "policy_for": "policy_for"}
_LATE_CLIENT_CHECKS = 100  # requests


class Hooks:
    """``client`` and ``policy_for``. If a function raises, the request goes on without it."""

    def __init__(self, client: Any, policy_for: Any, observer: Observer, view: AppView) -> None:
        self._observer = observer
        self._view = view
        self._checks_left = _LATE_CLIENT_CHECKS
        given = {"client": client, "policy_for": policy_for}
        self._functions = {name: hook for name, hook in given.items() if callable(hook)}
        self._dependencies = {name: hook for name, hook in given.items() if is_dependency(hook)}
        if self._dependencies and not view.runs_dependencies:
            raise TypeError(
                f"{next(iter(self._dependencies))}=Depends(...) needs protect(app)."
                " LimitsMiddleware takes a function of the scope."
            )
        is_header = isinstance(client, str) and client != "address"
        self._header = client.removeprefix("header:").encode() if is_header else None

    async def ask(self, scope: Scope) -> tuple[Policy | None, Identity]:
        answers = self._view.answers(scope)
        if self._header is not None and not (self._functions or self._dependencies):
            return None, identity_of(header_of(scope, self._header), scope)
        if self._header is not None:
            answers["client"] = header_of(scope, self._header)
        for name, function in self._functions.items():
            try:
                answer = function(scope)
                answers[name] = await answer if isawaitable(answer) else answer
            except Exception:
                self._observer.hook_failed(_NAMES[name], has_identities=True)
        plan = answers.get("policy_for")
        if not isinstance(plan, Policy | None):
            self._observer.advise(f"policy_for gave a {type(plan).__name__}, and not a Policy.")
            plan = None
        return plan, identity_of(answers.get("client"), scope)

    def warn_if_client_came_late(self, scope: Scope, client: ClientKey) -> None:
        """Once the app has run: say so if it knew a client that we could only count by address."""
        function = self._functions.get("client")
        if not self._checks_left or function is None or client != address_of(scope):
            return
        self._checks_left -= 1
        with suppress(Exception):
            if not iscoroutinefunction(function) and key_of(function(scope)) is not None:
                self._observer.advise(
                    "the client function knows the client only after the app has run, so clients"
                    " are counted by address. Under protect(), use client=Depends(...);"
                    " else put the authentication outside the guard."
                )
