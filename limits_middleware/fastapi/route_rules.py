"""The limits of one of an app's routes: what its author wrote there, with a policy laid over it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fastapi.dependencies.utils import get_dependant
from fastapi.routing import APIRoute

from limits_middleware import limits
from limits_middleware.apps.routes import Served
from limits_middleware.fastapi.parameters import Parameter, Signature
from limits_middleware.fastapi.presets import fitted
from limits_middleware.fastapi.tools import tools_at
from limits_middleware.fastapi.types import LEAST_CHARS, LEAST_ITEMS, Kind, Type, TypeReader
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
        self,
        served: Served,
        app: Any,
        own_limits: Mapping[str, int],
        overrides: Mapping[Any, Any],
        looked_up: Sequence[Any],
    ) -> None:
        self._served = served
        self._arguments: dict[str, Any] = {}
        """For a RoutePolicy."""
        self._late: dict[Type, set[Path]] = {}
        """The types whose Rules the scanner can't judge, and the paths at which it meets them."""
        self._body: list[Parameter] = []
        self.checks: list[Check] = []
        self.is_complete = True
        tools = tools_at(served, app)
        if tools is not None:
            self._arguments = {"format": "mcp", "tools": tools}
        if getattr(served.route, "dependant", None) is not None:
            reader = TypeReader(LEAST_CHARS, LEAST_ITEMS)
            self._read(Signature(served.route, reader, overrides, looked_up))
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
            # A named format is strict, and a schema's own bounds are not worth that.
            fields = flat_rules(body.root.members, any_shape=True)
            if fields and body.paths:
                self._arguments |= {"fields": fields, "format": "form"}
        elif not is_raw:
            check_placement(body.root)
            fields = rules_for(body.root, any_shape=True)
            self._arguments |= {"fields": fields, "format": ("json", "auto")}
        route_class = type(getattr(self._served.route, "original_route", self._served.route))
        may_decode = (
            getattr(route_class, "get_route_handler", None) is not APIRoute.get_route_handler
        )
        may_be_text = self._body[0].is_json and "string" in body.root.sizes
        self._add_checks(signature, "body", body, is_scanned=not (may_be_text or may_decode))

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
                or not (parameter.is_json or _is_judged_flat(node, unfolded))
            ]
            for rule in (rule for node in hidden for rule in node.rules if rule.pool):
                raise unusable(f"a map's keys or Json[...], for the pool {rule.pool!r}")
            _check_defaults(nodes, late)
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


def _is_judged_flat(node: Type, unfolded: Unfolding) -> bool:
    """In a form or a query, the scanner has rules only for named fields, and reads them as UTF-8.

    Starlette reads some bytes as Latin-1, which makes more characters.
    """
    is_named = all(path and isinstance(path[0], str) for path in unfolded.paths[node])
    return is_named and all(rule.max_chars is None for rule in node.rules)


def _check_defaults(nodes: list[Type], late: list[Type]) -> None:
    """The scanner puts a default in under one name, and can't know which branch will get it."""
    several = (field.type for node in nodes for field in node.fields if len(field.ways) > 1)
    same_value = (node for field in several for node in field.same_value())
    if any(rule.default is not None for node in (*late, *same_value) for rule in node.rules):
        raise unusable(
            "a field in a union or with several names, if it has a default."
            " Give the field itself that default"
        )


def _add_first(handler: Any, call: Any) -> None:
    if all(dependency.call is not call for dependency in handler.dependencies):
        handler.dependencies.insert(0, get_dependant(path="", call=call))
