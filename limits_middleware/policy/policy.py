"""The policy: routes, settings and named limits, checked once and immutable."""

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from difflib import get_close_matches
from types import EllipsisType, MappingProxyType
from typing import Any, Never, Self, TypeVar

from limits_middleware import limits as default_table
from limits_middleware.limits import Limit
from limits_middleware.policy import check, derive, inventory, merge, toml
from limits_middleware.policy.compiled import Route, compile_route, unreachable_caps
from limits_middleware.policy.matching import Match, Router
from limits_middleware.policy.route import CapSetting, Duration, RoutePolicy, given_settings
from limits_middleware.rules.amounts import Amount
from limits_middleware.rules.errors import PolicyError, at, unknown
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.rule import options_of
from limits_middleware.rules.settings import (
    PROCESS_KEYS,
    ROUTE_KEYS,
    Errors,
    Format,
    Mode,
    OversizedLines,
    ProcessSettings,
    resolve_settings,
)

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
    _explicit: Mapping[str, Amount] = field(repr=False)
    _process: ProcessSettings = field(repr=False)
    _compiled: tuple[Route, ...] = field(repr=False)  # the default route is last
    _router: Router[Route] = field(repr=False)

    def __init__(
        self,
        routes: Iterable[RoutePolicy] = (),
        *,
        limits: Mapping[str, Amount] | None = None,
        format: Format | EllipsisType = ...,
        errors: Errors | EllipsisType = ...,
        mode: Mode | EllipsisType = ...,
        hold: bool | EllipsisType = ...,
        max_body: CapSetting = ...,
        max_depth: CapSetting = ...,
        max_values: CapSetting = ...,
        max_number_chars: CapSetting = ...,
        max_key_bytes: CapSetting = ...,
        max_string_bytes: CapSetting = ...,
        max_container_items: CapSetting = ...,
        max_line: CapSetting = ...,
        max_lines: CapSetting = ...,
        oversized_lines: OversizedLines | EllipsisType = ...,
        max_parts: CapSetting = ...,
        max_part_bytes: CapSetting = ...,
        idle_timeout: Duration = ...,
        min_rate: CapSetting = ...,
        cost_factor: float | EllipsisType = ...,
        budget: CapSetting = ...,
        max_wait: Duration = ...,
        spool_after: CapSetting = ...,
        max_spool: CapSetting = ...,
        spool_dir: str | os.PathLike[str] | EllipsisType | None = ...,
        max_drain: CapSetting = ...,
        **mistyped: Never,
    ) -> None:
        arguments = dict(locals())
        if mistyped:
            raise unknown(
                "setting", next(iter(mistyped)), (*ROUTE_KEYS, *PROCESS_KEYS, "routes", "limits")
            )
        settings = given_settings(arguments, ROUTE_KEYS + PROCESS_KEYS)
        given = tuple(routes) if isinstance(routes, Iterable) else (None,)
        if not all(isinstance(route, RoutePolicy) for route in given):
            raise PolicyError("routes: expected a list of RoutePolicy.")
        own_routes = tuple(route for route in given if route is not None)
        if not isinstance(limits, Mapping | None):
            raise PolicyError(f"limits: expected a table of amounts by name, not {limits!r}.")
        explicit = MappingProxyType(dict(limits or {}))
        amounts = [*_amounts(own_routes, settings)]
        _check_names(explicit, [*amounts, *explicit.values()])
        names = LimitTable(explicit, [amount for amount in amounts if isinstance(amount, Limit)])
        default = compile_route(None, settings, names)
        compiled = []
        for route in own_routes:
            with at(f"route {route.match!r}"):
                compiled.append(compile_route(route, settings, names))
        vars(self).update(
            routes=own_routes,
            settings=settings,
            limits=names,
            _explicit=explicit,
            _process=ProcessSettings(**resolve_settings(PROCESS_KEYS, settings, names)),
            _compiled=(*compiled, default),
            _router=Router([(Match.parse(route.name), route) for route in compiled], default),
        )
        for checked in self._compiled:
            for warning in unreachable_caps(checked, settings):
                warnings.warn(warning, stacklevel=2)

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> Self:
        """Read a policy file. It has the same vocabulary as the constructor."""
        with at(os.fspath(path)):
            routes, settings = toml.read_policy(path)
            return cls(routes, **settings)

    @classmethod
    def from_openapi(cls, document: Mapping[str, Any], **settings: Any) -> Self:
        """Rules from the maxLength, maxItems and maxProperties of an OpenAPI 3 document."""
        return cls(derive.from_openapi(document).routes, **settings)

    @classmethod
    def from_mcp_tools(cls, tools: Any, match: str = "POST /mcp", **settings: Any) -> Self:
        """Rules from input schemas. ``tools`` is an MCPServer, its list of tools, or that JSON."""
        return cls(derive.from_mcp_tools(tools, match).routes, **settings)

    def merge(self, other: "Policy") -> Self:
        """A policy with the rules, settings and limits of ``other`` laid over these."""
        return type(self)(
            merge.merge_routes(self.routes, other.routes),
            limits={**self._explicit, **other._explicit},
            **{**self.settings, **other.settings},
        )

    def check(
        self, request: str, data: T, *, tool: str | None = None, rpc_method: str | None = None
    ) -> T:
        """Return ``data`` with clamps applied, or raise LimitExceeded.

        ``request`` is like ``"POST /remember"``. ``data`` is a body as bytes, or a Python value;
        with ``tool`` or ``rpc_method``, it is that call's arguments.
        """
        return check.check(self._router, request, data, tool, rpc_method)

    def inventory(self, *, whole_table: bool = False) -> list[dict[str, Any]]:
        """Each limit in force, as JSON-ready rows. ``whole_table`` adds the unused named limits."""
        listed = self.limits if whole_table else self._explicit
        return inventory.rows(self._compiled, self._process, self.limits, listed)


def _amounts(routes: Iterable[RoutePolicy], settings: Mapping[str, Any]) -> Iterator[object]:
    yield from settings.values()
    for route in routes:
        yield from route.settings.values()
        for rules in (route.fields, route.query, *route.tools.values(), *route.methods.values()):
            for rule in rules.values():
                yield from options_of(rule).values()


def _check_names(explicit: Mapping[str, Amount], amounts: Iterable[object]) -> None:
    """A name of one's own is fine, but not one that is plainly meant to be something else."""
    used = {a.name if isinstance(a, Limit) else a for a in amounts if isinstance(a, Limit | str)}
    for name in explicit.keys() - default_table._TABLE.keys() - used:
        if name in ROUTE_KEYS + PROCESS_KEYS:
            raise PolicyError(f"limits: {name!r} is a setting. In TOML, put it above [limits].")
        if close := get_close_matches(str(name).upper(), default_table._TABLE, n=1, cutoff=0.92):
            raise PolicyError(f"limits: nothing uses {name!r}. Did you mean {close[0]!r}?")
