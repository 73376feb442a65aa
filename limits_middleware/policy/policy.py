"""The policy: routes, settings and named limits, checked once and immutable."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any, Self, TypeVar, Unpack

from limits_middleware.limits import Limit
from limits_middleware.policy import check, inventory, merge, presets, toml, writing
from limits_middleware.policy.compiled import CompiledPolicy, compile_route, unreachable_caps
from limits_middleware.policy.matching import Router
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas import derive
from limits_middleware.policy.schemas.operations import operations
from limits_middleware.policy.settings import checked_settings, resolve_settings
from limits_middleware.rules.amounts import Amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.names import TABLE, LimitTable
from limits_middleware.rules.options import (
    OPTIONS,
    PROCESS_SETTINGS,
    SETTINGS,
    PolicyArguments,
    ProcessSettings,
)
from limits_middleware.rules.quotas import amounts_in
from limits_middleware.rules.rule import Rule, options_of

T = TypeVar("T")


@dataclass(frozen=True, init=False, eq=False)
class Policy:
    """What to admit. The first route that matches a request applies to it.

    A route setting given here is the default for every request. ``limits`` gives new values
    to the table's limits, or names limits of your own. Raises PolicyError for a mistake.
    """

    routes: tuple[RoutePolicy, ...]
    settings: Mapping[str, Any]
    limits: LimitTable = field(repr=False)
    """The constant table as this policy resolved it: what a service should read."""
    given_limits: Mapping[str, Amount] = field(repr=False)
    compiled: CompiledPolicy = field(repr=False)
    """What requests run against. This and ``given_limits`` are for the library's own use."""

    def __init__(
        self,
        routes: Iterable[RoutePolicy] = (),
        *,
        limits: Mapping[str, Amount] | None = None,
        **given: Unpack[PolicyArguments],
    ) -> None:
        for key in given.keys() - SETTINGS.keys():
            raise unknown("setting", key, (*SETTINGS, "routes", "limits"))
        settings = checked_settings(given)
        own_routes: tuple[Any, ...] = tuple(routes) if isinstance(routes, Iterable) else (None,)
        if not all(isinstance(route, RoutePolicy) for route in own_routes):
            raise PolicyError("routes: expected a list of RoutePolicy.")
        if not isinstance(limits, Mapping | None):
            raise PolicyError(f"limits: expected a table of amounts by name, not {limits!r}.")
        explicit = MappingProxyType(dict(limits or {}))
        uses = [(value, OPTIONS[key].unit) for key, value in _given(own_routes, settings)]
        for given_settings in (settings, *(route.settings for route in own_routes)):
            of_quotas = amounts_in(given_settings.get("quota", ()))
            uses += of_quotas
            for name, unit in of_quotas:
                if unit == "bytes" and name not in TABLE and type(explicit.get(name)) is int:
                    raise PolicyError(
                        f"quota: say what {name} counts. Write '{name} requests' in the quota,"
                        f" or give the limit a unit, such as '{explicit[name]} B'."
                    )
        _check_names(explicit, [*(amount for amount, _ in uses), *explicit.values()])
        names = LimitTable(explicit, uses)
        process = ProcessSettings(**resolve_settings(PROCESS_SETTINGS, settings, names))
        if names.source_of(process.budget) == "default" and process.budget > process.max_memory / 2:
            # Measuring can miss the short peak of a parse, so the budget must fit the ceiling too.
            process = replace(process, budget=process.max_memory // 2)
        default = compile_route(None, settings, names, process.max_drain)
        compiled = []
        for route in own_routes:
            with at(f"route {route.name!r}"):
                compiled.append(compile_route(route, settings, names, process.max_drain))
        router = Router([(match, route) for route in compiled for match in route.matches], default)
        vars(self).update(routes=own_routes, settings=settings, limits=names, given_limits=explicit)
        vars(self).update(compiled=CompiledPolicy(tuple(compiled), default, router, process, names))
        for checked in (*compiled, default):
            for warning in unreachable_caps(checked, settings):
                warnings.warn(warning, stacklevel=2)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy file. It has the same vocabulary as the constructor."""
        with at(os.fspath(path)):
            routes, settings = toml.read_policy(path)
            if "preset" in settings:
                under = presets.routes(settings.pop("preset"), settings.pop("prefix", ""), settings)
                routes = merge.merge_routes(under, routes)
            return cls(routes, **settings)

    @classmethod
    def preset(cls, name: str, *, prefix: str = "", **settings: Any) -> Self:
        """The routes of a well-known API, "openai" or "anthropic", below the path ``prefix``.

        ``limits`` gives its named limits other values, and any setting replaces the preset's own.
        """
        return cls(presets.routes(name, prefix, settings), **settings)

    @classmethod
    def from_openapi(
        cls, document: Mapping[str, Any], *, prefix: str | None = None, **settings: Any
    ) -> Self:
        """Rules from the bounds and the ``x-limits`` in the schemas of an OpenAPI 3 document.

        ``prefix`` is where its paths are served. Without one, that comes from its ``servers``.
        """
        return cls(derive.from_operations(operations(document, prefix)).routes, **settings)

    @classmethod
    def from_mcp_tools(cls, tools: Any, match: str = "POST /mcp", **settings: Any) -> Self:
        """Rules from input schemas. ``tools`` is an MCPServer, its list of tools, or that JSON."""
        return cls(derive.from_mcp_tools(tools, match).routes, **settings)

    def limits_with(self, route: RoutePolicy | None, rules: Iterable[Rule] = ()) -> LimitTable:
        """For the library's own use: ``limits``, and any that an app's own rules bring along."""
        routes = [route] if route else []
        given = [
            *_given(routes, {}),
            *(item for rule in rules for item in options_of(rule).items()),
        ]
        if all(value is self.limits.get(value.name) for _, value in given if type(value) is Limit):
            return self.limits
        given += _given(self.routes, self.settings)
        return LimitTable(self.given_limits, [(value, OPTIONS[key].unit) for key, value in given])

    def to_toml(self) -> str:
        """The text that ``from_toml`` reads back. Raises PolicyError if a setting is a function."""
        return writing.to_toml(self.routes, self.settings, self.given_limits)

    def merge(self, other: "Policy") -> Self:
        """A policy with the rules, settings and limits of ``other`` laid over these."""
        return type(self)(
            merge.merge_routes([*presets.giving_way(self.routes, other.settings)], other.routes),
            limits={**self.given_limits, **other.given_limits},
            **{**self.settings, **other.settings},
        )

    def check(
        self,
        request: str,
        data: T,
        *,
        tool: str | None = None,
        rpc_method: str | None = None,
        headers: check.Headers = (),
        strict: bool = False,
    ) -> T:
        """Return ``data`` with clamps applied, or raise LimitExceeded.

        ``request`` is like ``"POST /remember"``. ``data`` is a body as bytes, which ``headers``
        describe, or a Python value; with ``tool`` or ``rpc_method``, it is that call's arguments.
        With ``strict``, a request that matches no route is a PolicyError.
        """
        route, query = check.find_route(self.compiled.router, request)
        if strict and route is self.compiled.default:
            raise PolicyError(f"{request!r} matches no route of this policy.")
        return check.check(
            route, query, data, headers, tool, rpc_method, self.compiled.process.budget
        )

    def inventory(self, *, whole_table: bool = False) -> list[dict[str, Any]]:
        """Each limit in force, as JSON-ready rows. ``whole_table`` adds the unused named limits."""
        listed = self.limits if whole_table else self.given_limits
        return inventory.rows(self.compiled, listed)


def _given(routes: Iterable[RoutePolicy], settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each setting and rule option that is given anywhere, with its value."""
    yield from settings.items()
    for route in routes:
        yield from route.settings.items()
        for rules in (route.fields, route.query, *route.tools.values(), *route.methods.values()):
            for rule in rules.values():
                yield from options_of(rule).items()


def _check_names(explicit: Mapping[str, Amount], amounts: Iterable[object]) -> None:
    """A name of one's own is fine, but not one that is plainly meant to be something else."""
    used = {a.name if isinstance(a, Limit) else a for a in amounts if isinstance(a, Limit | str)}
    for name in explicit.keys() - TABLE.keys() - used:
        if name in SETTINGS:
            raise PolicyError(f"limits: {name!r} is a setting. In TOML, put it above [limits].")
        close = get_close_matches(str(name).upper(), TABLE, n=1, cutoff=0.92)
        if close:
            raise PolicyError(f"limits: nothing uses {name!r}. Did you mean {close[0]!r}?")
