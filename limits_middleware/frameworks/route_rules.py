"""The limits of one of an app's routes: what its author wrote there, with a policy laid over it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from limits_middleware import limits
from limits_middleware.frameworks.core_schemas import (
    MODELS,
    Describer,
    all_in,
    is_a_file,
    model_bytes,
    rules_on,
)
from limits_middleware.frameworks.layers import layers
from limits_middleware.frameworks.operations import (
    Given,
    dependants_of,
    inputs_of,
    is_embedded,
    operation_for,
    own_inputs_of,
    parameters_of,
)
from limits_middleware.frameworks.routes import Served
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas import derive
from limits_middleware.policy.schemas.declared import VALIDATED, Occurrence
from limits_middleware.policy.schemas.inputs import body_of
from limits_middleware.policy.schemas.stating import misplaced, rules_for, sizes_only
from limits_middleware.refusal import pointer_to
from limits_middleware.rules.errors import PolicyError, at
from limits_middleware.rules.options import CLAMPS, OPTIONS
from limits_middleware.rules.rule import Rule, options_of

# A value that is a little past a schema's own bound is an ordinary mistake, which FastAPI explains
# better than we would. So such a bound becomes a cap only from these sizes on.
_LEAST_CHARS, _LEAST_ITEMS = 64 * 1024, 1024
_FORM_DEFAULTS = {"max_fields": 1000, "max_files": 1000, "max_part_size": 0}
_OF_MEDIA = {name for name, option in OPTIONS.items() if option.family == "media"}


class AppRoute:
    """``as_written`` raises PolicyError for a Rule that can't be enforced.

    ``own_limits`` has the app's ``max_body_size`` and ``form_limits`` for it. Where the router may
    not pick the route that we would (``is_certain``), its Rules are checked only in validation.
    """

    def __init__(
        self, served: Served, app: Any, own_limits: Mapping[str, int], *, is_certain: bool
    ) -> None:
        self.served, self.own_limits, self._is_certain = served, own_limits, is_certain
        self._mistake: PolicyError | None = None
        self._adapters: dict[Any, list[Any]] = {}
        """By dependency: the validator of each of its parameters."""
        try:
            self._tools = _tools_at(served, app)
            with at(served.name):
                self._read()
        except PolicyError as error:  # If it was added late, the other routes must go on working.
            self._mistake = error

    def _read(self) -> None:
        describer = Describer(_LEAST_CHARS, _LEAST_ITEMS)
        inputs = [*inputs_of(self.served.route, describer)]
        operation = operation_for(self.served, inputs, describer)
        self.is_described = operation.spec is not None
        if self.is_described:
            operation.document[VALIDATED] = True
        self._formats, self._body = body_of([operation])
        self._query = derive.query_rules([operation])
        derive.refuse_unusable(derive.outside_the_body(operation))
        if "json" in self._formats:
            derive.refuse_unusable(misplaced(*self._body))
        derive.refuse_unusable(self._out_of_reach(inputs, describer))
        self._reads_its_own_body = not any(given.place == "body" for given in inputs)
        for given in inputs:
            self._guard_validation(given, describer)
        for dependant in dependants_of(self.served.route):
            self._keep_adapters(dependant)

    def _out_of_reach(self, inputs: list[Given], describer: Describer) -> Iterator[str]:
        """The places that neither the scanner nor a check during validation can see."""
        for occurrence in chain.from_iterable(describer.occurrences.values()):
            if not occurrence.paths and occurrence.needs_scanner:
                yield "a map's keys or Json[...], in a model that has its own __init__"
            if not occurrence.paths and occurrence.rule.pool:
                yield f"a map's keys or Json[...], for the pool {occurrence.rule.pool!r}"
        for given in inputs if not self._is_certain else ():
            has_rules = given.beside or any(map(rules_on, all_in(given.core)))
            if has_rules and any(map(is_a_file, all_in(given.core))):
                yield f"the file {given.names[0]}, as its route has a matches() of its own"

    def _keep_adapters(self, dependant: Any) -> None:
        fields = (field for _, field in parameters_of(dependant))
        self._adapters[dependant.call] = [field._type_adapter for field in fields]  # noqa: SLF001

    def guard_again(self, dependant: Any) -> None:
        """For a dependency, or its override, that FastAPI has read anew for a request."""
        if not self.is_described:
            return
        if dependant.call not in self._adapters:
            describer = Describer()
            for given in [*own_inputs_of(dependant, describer)]:
                self._guard_validation(given, describer)
            self._keep_adapters(dependant)
        adapters = self._adapters[dependant.call]
        for (_, field), adapter in zip(parameters_of(dependant), adapters, strict=True):
            field._type_adapter = adapter  # noqa: SLF001

    def _guard_validation(self, given: Given, describer: Describer) -> None:
        from fastapi.params import Form
        from fastapi.routing import APIRoute

        from limits_middleware.frameworks.validators import GuardedAdapter

        route, is_body = self.served.route, given.place == "body"
        is_whole = is_body and not is_embedded(route)
        is_raw = is_whole and not isinstance(given.field.field_info, Form)
        handler = getattr(type(getattr(route, "original_route", route)), "get_route_handler", None)
        # A route class may decode the body, and FastAPI passes on one that is not JSON as it is.
        is_unseen = not self._is_certain or (is_body and handler is not APIRoute.get_route_handler)

        def late(found: list[Occurrence]) -> list[Occurrence]:
            return [
                occurrence
                for occurrence in found
                if is_unseen
                or occurrence.is_approximate
                or not occurrence.paths
                or (is_raw and not self._formats)
            ]

        parts = [*all_in(given.core)]
        checks = {id(part): late(describer.occurrences.get(id(part), [])) for part in parts}
        if is_raw and not self._formats and self._body.declared.options.keys() & _OF_MEDIA:
            derive.refuse_unusable(["the image in a body of raw bytes. Use format = 'raw'"])
        if (
            is_body
            or given.beside
            or any(checks.values())
            or any(p["type"] == "json" for p in parts)
        ):
            name = given.names[0].encode()
            pointer = "" if is_whole else pointer_to([name]) if is_body else f"?{given.names[0]}"
            largest = max((model_bytes(p) for p in parts if p["type"] in MODELS), default=0)
            plain = getattr(adapter := given.field._type_adapter, "plain", adapter)  # noqa: SLF001
            guarded = GuardedAdapter(plain, checks, late(given.beside), pointer, largest)
            given.field._type_adapter = guarded  # noqa: SLF001

    def as_written(self, method: str, own: Policy, over: Route) -> RoutePolicy | None:
        """Its rules, if it has any, to go beneath the route ``over`` of the policy ``own``."""
        if self._mistake is not None:
            raise PolicyError(str(self._mistake))
        given = {*own.settings, *over.own}
        settings = {key: value for key, value in self._settings().items() if key not in given}
        settings = {} if method == "WS" else settings  # The app's limits are for HTTP bodies.
        match = self.served.match_for(method)
        if self._tools is not None and method == "POST":
            return RoutePolicy(match, format="mcp", tools=self._tools, **settings)
        if not (self.is_described and self._is_certain):
            return RoutePolicy(match, **settings) if settings else None
        fields: dict[str, Rule] = {}
        if "json" in self._formats and self._reads_its_own_body:
            fields = rules_for(*self._body)
        elif "json" in self._formats:
            most = settings.get("max_values", over.settings.max_values)
            fields = dict(sizes_only(*self._body, most))
            settings["format"] = ("json", "auto")
        elif self._formats and (fields := _of_any_shape(derive.form_rules(self._body, []))):
            settings["format"] = "form"
        if "hold" not in over.own and any(options_of(r).keys() & CLAMPS for r in fields.values()):
            settings["hold"] = True  # A clamp rewrites the body.
        elif not over.settings.hold:  # The app runs before a cost could be taken.
            fields = {path: replace(rule, cost=None) for path, rule in fields.items()}
        return RoutePolicy(match, fields=fields, query=_of_any_shape(self._query), **settings)

    def _settings(self) -> dict[str, Any]:
        given, settings = self.own_limits, dict[str, Any]()
        if given.keys() & {"max_fields", "max_files"}:
            form = _FORM_DEFAULTS | dict(given)
            # With one more, FastAPI's own refusal comes first.
            settings["max_parts"] = form["max_fields"] + form["max_files"] + 1
        if "max_body_size" in given:
            settings["max_body"] = given["max_body_size"]
        elif "max_part_size" in given:
            settings["max_body"] = given["max_part_size"] + limits.DEFAULT_MAX_BODY
        if (times := settings.get("max_body", 0) / limits.DEFAULT_MAX_BODY) > 1:
            settings["max_values"] = int(limits.DEFAULT_MAX_VALUES * times)
        return settings


def _of_any_shape(rules: Mapping[str, Rule]) -> dict[str, Rule]:
    return {path: replace(rule, any_shape=True) for path, rule in rules.items()}


def _tools_at(served: Served, app: Any) -> Mapping[str, Mapping[str, Rule]] | None:
    """fastmcp's app, which ``app.mcp()`` makes too, says what it serves and where."""
    for layer in (app, *layers(getattr(served.route, "app", None))):
        state = getattr(layer, "state", None)
        server = getattr(state, "fastmcp_server", None)
        if server is not None and getattr(state, "path", None) == served.route.path:
            return derive.from_mcp_tools(server, "/").routes[0].tools
    return None
