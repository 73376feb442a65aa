"""LimitsMiddleware: the guard as users make it, reload it, and ask it about quotas."""

import os
import warnings
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from inspect import iscoroutinefunction
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import TYPE_CHECKING, Any

from starlette.types import ASGIApp, Receive, Scope, Send

from limits_middleware.apps.mismatches import mismatches
from limits_middleware.asgi.clients import address_of, key_of
from limits_middleware.asgi.gate import Gate
from limits_middleware.asgi.guard import Guard
from limits_middleware.asgi.view import AppView
from limits_middleware.capacity.pool import ClientKey
from limits_middleware.learn.recording import Recording
from limits_middleware.observe.observer import Observer
from limits_middleware.policy import switches
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.settings import is_dependency
from limits_middleware.quotas.service import is_under_a_server
from limits_middleware.refusal import Refusal
from limits_middleware.rules.errors import PolicyError, suggestion
from limits_middleware.rules.options import PROCESS_SETTINGS, SETTINGS
from limits_middleware.rules.quotas import Quota

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

_KEYWORDS = ("policy", "policy_for", "on_refusal", "metrics", "record")


def check_arguments(
    policy: object,
    *,
    policy_for: object = None,
    on_refusal: object = None,
    metrics: object = None,
    record: str | os.PathLike[str] | None = None,
    **others: object,
) -> None:
    """Raises TypeError for a mistake in the middleware's arguments."""
    for name in others:
        if name in SETTINGS or name in ("limits", "routes"):
            raise TypeError(f"{name} belongs in the policy. Pass Policy({name}=...) after the app.")
        raise TypeError(f"there is no keyword {name!r}.{suggestion(name, [*_KEYWORDS, *SETTINGS])}")
    if policy is not None:
        _check_policy(policy)
    if iscoroutinefunction(on_refusal):
        raise TypeError("on_refusal must be a plain function: nothing would await it.")
    if not (policy_for is None or callable(policy_for) or is_dependency(policy_for)):
        raise TypeError(f"policy_for must be a function or Depends(...), not {policy_for!r}")
    if not isinstance(record, str | os.PathLike | None):
        raise TypeError(f"record must be a folder's path, not {record!r}")


def _check_policy(policy: object) -> None:
    if not isinstance(policy, Policy):
        raise TypeError(f"policy must be a Policy, such as Policy.from_toml(...), not {policy!r}")


def _warn_of_mismatches(view: AppView, policy: Policy) -> None:
    for warning in mismatches(view.app, policy.compiled) if view.has_started else ():
        warnings.warn(warning, stacklevel=3)


def _with_the_default_policy(app: ASGIApp) -> tuple[ASGIApp, Policy]:
    """Starlette makes its middleware during start-up, where a server would ignore an exception."""

    async def fail_to_start(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await receive()
            await send({"type": "lifespan.startup.failed", "message": mistake})
        raise PolicyError(mistake)

    try:
        return app, Policy()
    except PolicyError as error:
        if not is_under_a_server():
            raise
        mistake = str(error)
    without_switches = copy_context()
    without_switches.run(switches.are_ignored.set, True)
    return fail_to_start, without_switches.run(Policy)


class LimitsMiddleware(Guard):
    """Admission control for any ASGI app, on asyncio or trio.

    ``policy_for`` gives a request's own policy, or None for ``policy``. It may be async.
    ``on_refusal`` is called with each refusal and its scope. What either raises is only logged.
    ``metrics`` is a prometheus-client registry, or True for the default one. ``record`` is a folder
    for the sizes of what the app accepts, which ``limits-middleware learn`` turns into a policy.
    """

    def __init__(
        self,
        app: ASGIApp,
        policy: Policy | None = None,
        *,
        policy_for: Callable[[Scope], Policy | Awaitable[Policy | None] | None] | None = None,
        on_refusal: Callable[[Refusal, Scope], None] | None = None,
        metrics: "CollectorRegistry | bool | None" = None,
        record: str | os.PathLike[str] | None = None,
    ) -> None:
        check_arguments(policy, policy_for=policy_for, on_refusal=on_refusal, record=record)
        observer = Observer(on_refusal, None)
        if metrics is not None and metrics is not False:
            from limits_middleware.observe.metrics import metrics_in  # needs an extra

            observer.metrics = metrics_in(metrics)
        if policy is None:
            app, policy = _with_the_default_policy(app)
        view = app if isinstance(app, AppView) else AppView(app)
        _warn_of_mismatches(view, policy)
        gate = Gate(self, view, policy, policy_for, observer)
        super().__init__(app if record is None else Recording(app, gate, Path(record)), gate)

    @property
    def policy(self) -> Policy:
        """Assign to it to reload. Requests in flight keep the policy that they came in under."""
        return self.gate.policy

    @policy.setter
    def policy(self, policy: Policy) -> None:
        _check_policy(policy)
        _warn_of_mismatches(self.gate.view, policy)
        self.gate.policy = policy
        for key in PROCESS_SETTINGS.keys() & policy.settings.keys():
            if getattr(policy.compiled.process, key) != getattr(self.gate.process, key):
                warnings.warn(f"{key} keeps its first value until a restart.", stacklevel=2)

    async def usage(self, client: object, policy: Policy | None = None) -> list[dict[str, Any]]:
        """What a client has used of each quota, as JSON-ready rows. ``policy`` is its plan.

        Where there are plans and none is given, each row's ``limit`` and ``remaining`` are None.
        """
        rows = await self.gate.counts.usage(self._key_of(client), self._quotas_of(policy))
        if policy is None and self.gate.plans is not None:
            return [row | {"limit": None, "remaining": None} for row in rows]
        return rows

    async def reset(self, client: object, policy: Policy | None = None) -> None:
        """Start a client's counts again. Raises ConnectionError if the store doesn't answer."""
        await self.gate.counts.reset(self._key_of(client), self._quotas_of(policy))

    def _key_of(self, client: object) -> ClientKey:
        if self.gate.process.client == "address" or isinstance(client, IPv4Address | IPv6Address):
            return address_of({"client": (str(client).removesuffix("/64"), 0)})
        return key_of(client)

    def _quotas_of(self, policy: Policy | None) -> list[Quota]:
        policies = [policy] if policy else [*(self.gate.plans or ()), self.policy]
        quotas = (quota for one in policies for quota in one.compiled.quotas)
        return [*{quota._replace(amount=0): quota for quota in quotas}.values()]
