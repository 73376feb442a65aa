"""The limits of one of an app's routes: what its author wrote there, with a policy laid over it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi.dependencies.utils import get_dependant
from fastapi.routing import APIRoute

from limits_middleware import limits
from limits_middleware.apps.layers import layers
from limits_middleware.apps.routes import Served
from limits_middleware.fastapi.parameters import Parameter, Signature
from limits_middleware.fastapi.presets import fitted
from limits_middleware.fastapi.types import Kind, Type, TypeReader
from limits_middleware.fastapi.validation import Check, GuardedAdapter, check_as_sent
from limits_middleware.policy.compiled import Route, compile_route
from limits_middleware.policy.matching import Match
from limits_middleware.policy.merge import laid_over, replaced_options
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas import derive
from limits_middleware.policy.schemas.inputs import body_of
from limits_middleware.policy.schemas.places import Unfolding
from limits_middleware.policy.schemas.shapes import leading_to, reachable
from limits_middleware.policy.schemas.stating import (
    check_placement,
    flat_rules,
    rules_for,
    unusable,
)
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.options import CLAMPS, OPTIONS
from limits_middleware.rules.paths import Path
from limits_middleware.rules.rule import Rule, options_of
from limits_middleware.scan.plan import Plan

# A value that is a little past a schema's own bound is an ordinary mistake, which FastAPI explains
# better than we would. So such a bound becomes a cap only from these sizes on.
_LEAST_CHARS = 64 * 1024
_LEAST_ITEMS = 1024
_OF_MEDIA = {name for name, option in OPTIONS.items() if option.family == "media"}
_NO_SETTINGS = dict.fromkeys(("max_values", "max_depth", "max_watched_values", "max_key_bytes"))


class Compiled(NamedTuple):
    """What a request for one of the app's routes runs against, under one route of one policy."""

    route: Route
    checks: dict[int, tuple[Check, dict[Type, list[Plan]]]]


class RouteRules:
    """Raises PolicyError for a Rule that can't be enforced.

    ``own_limits`` has the app's ``max_body_size`` and ``form_limits`` for the route.
    """

    def __init__(
        self, served: Served, app: Any, own_limits: Mapping[str, int], overrides: Mapping[Any, Any]
    ) -> None:
        self._served = served
        self._arguments: dict[str, Any] = {}
        """For a RoutePolicy."""
        self._late: dict[Type, set[Path]] = {}
        """The types whose Rules the scanner can't judge, and the paths at which it meets them."""
        self._body: list[Parameter] = []
        self.checks: list[Check] = []
        self.is_complete = True
        tools = _tools_at(served, app)
        if tools is not None:
            self._arguments = {"format": "mcp", "tools": tools}
        if getattr(served.route, "dependant", None) is not None:
            self._read(Signature(served.route, TypeReader(_LEAST_CHARS, _LEAST_ITEMS), overrides))
            if overrides and self.checks:
                _add_first(served.route.dependant, check_as_sent)
        self._max_body = own_limits.get("max_body_size")
        if self._max_body is None and "max_part_size" in own_limits:
            self._max_body = own_limits["max_part_size"] + limits.DEFAULT_MAX_BODY

    def _read(self, signature: Signature) -> None:
        self.is_complete = signature.is_complete
        operation = signature.operation()
        derive.check_parameters(operation)
        query = Unfolding(signature.shape_at("query"), is_validated=True)
        self._arguments["query"] = flat_rules(query.root.members, any_shape=True)
        self._add_checks(signature, "query", query, is_scanned=True)
        if signature.at("body"):
            self._read_body(signature)
        elif operation.content:
            self._arguments |= derive.arguments_for_body(
                *body_of([operation]), [], name_formats=False
            )

    def _read_body(self, signature: Signature) -> None:
        self._body = signature.at("body")
        body = Unfolding(signature.shape_at("body"), is_validated=True)
        # FastAPI gives the bytes as they came to a body that is only a string.
        is_raw = body.root.sizes.keys() == {"string"}
        if is_raw and body.root.options.keys() & _OF_MEDIA:
            raise unusable("the image in a body of raw bytes. Use format = 'raw'")
        if not self._body[0].is_json:
            fields = flat_rules(body.root.members, any_shape=True)
            if fields:
                self._arguments |= {"fields": fields, "format": "form"}
        elif not is_raw:
            check_placement(body.root)
            fields = rules_for(body.root, any_shape=True)
            self._arguments |= {"fields": fields, "format": ("json", "auto")}
        route_class = type(getattr(self._served.route, "original_route", self._served.route))
        may_decode = (
            getattr(route_class, "get_route_handler", None) is not APIRoute.get_route_handler
        )
        self._add_checks(signature, "body", body, is_scanned=not (is_raw or may_decode))

    def _add_checks(
        self, signature: Signature, place: str, unfolded: Unfolding, *, is_scanned: bool
    ) -> None:
        for parameter in signature.at(place):
            check = Check(parameter, is_counted=is_scanned)
            nodes = check.costs.nodes
            inside_text = (node.inner[0] for node in nodes if node.kind in (Kind.JSON, Kind.MAP))
            hidden = set(reachable(inside_text, Type.children))
            late = [
                node
                for node in nodes
                if node.rules
                if not (is_scanned and unfolded.judges(node))
                or node in hidden
                or _may_be_decoded_otherwise(parameter, node)
            ]
            for rule in (rule for node in hidden for rule in node.rules if rule.pool):
                raise unusable(f"a map's keys or Json[...], for the pool {rule.pool!r}")
            self._late |= {node: unfolded.paths.get(node, set()) for node in late}
            if late or not check.is_bounded:
                self.checks.append(check)
                field = parameter.field
                adapter = field._type_adapter  # noqa: SLF001
                if not isinstance(adapter, GuardedAdapter):
                    field._type_adapter = GuardedAdapter(adapter, id(field))  # noqa: SLF001

    def written_out(self, policy: Policy, served: Served) -> Iterator[RoutePolicy]:
        """Routes for a policy that says all of this, where the app serves it as ``served``."""
        for method in served.named_methods or ["POST", ""]:
            over = policy.compiled.router.find_template(method or "POST", served.path)
            if self._arguments or self._max_body is not None:
                given = self._beneath(policy, over.given, method)
                yield laid_over(given, None, [served.match_for(method)])

    def _beneath(self, policy: Policy, top: RoutePolicy | None, method: str) -> RoutePolicy | None:
        """Its rules beneath the policy's route ``top``. It is None if neither says anything."""
        arguments = {key: given for key, given in self._arguments.items() if given}
        if top is not None and top.is_preset:
            top = fitted(top, self._body, policy.limits, self._max_body)
        settings = {**policy.settings, **(top.settings if top else {})}
        if self._max_body is not None and "max_body" not in settings and method != "WS":
            arguments["max_body"] = self._max_body
        if "tools" in arguments and method != "POST":
            arguments = {key: arguments[key] for key in arguments.keys() - {"tools", "format"}}
        fields = arguments.get("fields", {})
        if any(options_of(rule).keys() & CLAMPS for rule in fields.values()):
            arguments["hold"] = True  # A clamp rewrites the body.
        elif fields and settings.get("hold") is False:  # The app runs before a cost could be taken.
            arguments["fields"] = {path: replace(rule, cost=None) for path, rule in fields.items()}
        base = RoutePolicy(self._served.match_for(method), **arguments) if arguments else None
        if top is None:
            return base
        # It is named for the narrower of the two.
        is_within = any(self._served.match.covers(Match.parse(text)) for text in top.matches)
        return laid_over(top, base, (top if base is None or is_within else base).matches)

    def compile(self, policy: Policy, top: RoutePolicy | None, method: str) -> Compiled:
        given = self._beneath(policy, top, method)
        late_rules = [rule for node in self._late for rule in node.rules]
        names = policy.limits_with(given, late_rules)
        counted = [check.costs for check in self.checks if check.parameter.is_json]
        each = max((costs.repeated_instance_bytes for costs in counted), default=None)
        route = compile_route(
            given, policy.settings, names, policy.compiled.process.max_drain, each
        )
        checks = {}
        for check in self.checks:
            leading = leading_to(self._late.__contains__, check.parameter.type, Type.children)
            plans = {node: self._plans_for(node, top, names) for node in leading}
            checks[id(check.parameter.field)] = check, plans
        return Compiled(route, checks)

    def _plans_for(self, node: Type, top: RoutePolicy | None, names: LimitTable) -> list[Plan]:
        """For a check during validation. It leaves out the options that the policy has replaced."""
        plans = []
        for rule in node.rules if node in self._late else ():
            options: dict[str, Any] = options_of(rule) | {
                "cost": None,
                "any_shape": node.bare.kind is not Kind.UNKNOWN,
            }
            for name in replaced_options(top, self._late[node], rule) if top else ():
                options[name] = None
            alone = RoutePolicy("/", fields={"$": Rule(**options)})
            plans.append(compile_route(alone, _NO_SETTINGS, names, 0).plan)
        return plans


def _may_be_decoded_otherwise(parameter: Parameter, node: Type) -> bool:
    """The scanner reads a form as UTF-8. Starlette reads some of it as Latin-1, which is longer."""
    return not parameter.is_json and any(rule.max_chars is not None for rule in node.rules)


def _add_first(handler: Any, call: Any) -> None:
    if all(dependency.call is not call for dependency in handler.dependencies):
        handler.dependencies.insert(0, get_dependant(path="", call=call))


def _tools_at(served: Served, app: Any) -> Mapping[str, Mapping[str, Rule]] | None:
    """fastmcp's app, which ``app.mcp()`` makes too, says what it serves and where."""
    for layer in (app, *layers(getattr(served.route, "app", None))):
        state = getattr(layer, "state", None)
        server = getattr(state, "fastmcp_server", None)
        if server is not None and getattr(state, "path", None) == served.route.path:
            return derive.from_mcp_tools(server, "/").routes[0].tools
    return None
