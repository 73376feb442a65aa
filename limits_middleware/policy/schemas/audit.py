"""A policy beside an app's schemas: what it leaves without a bound, and what it misses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.policy.matching import Match
from limits_middleware.policy.schemas.bounds import Bounds
from limits_middleware.policy.schemas.derive import BODY_METHODS
from limits_middleware.policy.schemas.inputs import Input, body_of, query_of
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.rules.errors import PolicyError, suggestion
from limits_middleware.rules.paths import Path, Wildcard, format_path
from limits_middleware.rules.table import FREE, Node, Table


@dataclass
class Coverage:
    """A field is a string, an array or a map. Numbers and fixed sets of keys need no bound."""

    fields: int = 0
    unbounded: dict[str, list[str]] = field(default_factory=dict)

    def add(self, owner: str, verdicts: Mapping[str, bool]) -> None:
        self.fields += len(verdicts)
        if loose := [path for path, is_bounded in verdicts.items() if not is_bounded]:
            self.unbounded[owner] = loose


def coverage_of(policy: CompiledPolicy, operations: Sequence[Operation]) -> Coverage:
    coverage = Coverage()
    for operation in operations:
        routes = (
            policy.router.find_template(operation.method or "POST", p) for p in operation.paths
        )
        route = max(routes, key=lambda route: route is not policy.default)
        plan, verdicts = route.plan, dict[str, bool]()
        formats, body = body_of([operation])
        if "json" in formats:
            verdicts |= _nested(body.bounds, plan.json, plan.root, ())
        elif formats and body.bounds is not None:
            verdicts |= _flat(body.bounds.properties, plan.form, "")
        elif operation.content or operation.method in BODY_METHODS:
            verdicts["$"] = "max_body" in route.own or route.has_rules
        query = {name: given.bounds for name, given in query_of([operation]).items()}
        verdicts |= _flat(query, plan.query or Table(), "?")
        coverage.add(operation.matches[0], verdicts)
    return coverage


def coverage_of_tools(policy: CompiledPolicy, tools: Mapping[str, Input]) -> Coverage:
    coverage, table = Coverage(), next(_mcp_routes(policy), policy.default).plan.json
    for name, arguments in tools.items():
        verdicts = dict(_nested(arguments.bounds, table, table.roots.get(name, FREE), ()))
        coverage.add(name, {path: found for path, found in verdicts.items() if path != "$"})
    return coverage


def _nested(
    bounds: Bounds | None, table: Table, index: int, path: Path, *, is_inside_a_cap: bool = False
) -> Iterator[tuple[str, bool]]:
    node, shape = table.nodes[index], bounds or Bounds()
    is_inside_a_cap = is_inside_a_cap or bool(node.json_cap)
    needs = [_caps_a_string(node)] if "string" in shape.sizes else []
    if "array" in shape.sizes:
        needs.append(bool(node.items_cap or table.nodes[node.item].counts))
    if "object" in shape.sizes and not shape.properties:
        needs.append(bool(node.items_cap or table.nodes[node.other_key].counts))
    if needs:
        yield format_path(path), is_inside_a_cap or all(needs)
    for step, inner in bounds.children() if bounds else ():
        if isinstance(step, str):
            child = node.keys.get(step.encode("utf-8", "surrogatepass"), node.other_key)
        else:
            child = node.item if step is Wildcard.ITEM else node.other_key
        yield from _nested(inner, table, child, (*path, step), is_inside_a_cap=is_inside_a_cap)


def _flat(fields: Mapping[str, Bounds | None], table: Table, mark: str) -> dict[str, bool]:
    root = table.nodes[table.roots.get(None, FREE)]
    return {
        mark + name: _caps_a_string(table.nodes[root.keys.get(name.encode(), root.other_key)])
        for name, bounds in fields.items()
        if bounds is None or bounds.sizes
    }


def _caps_a_string(node: Node) -> bool:
    decoded = node.media is not None and node.media.decoded_cap
    return bool(node.bytes_cap or node.chars_cap or node.totals or decoded)


def idle_rules(policy: CompiledPolicy, operations: Sequence[Operation]) -> Iterator[str]:
    """A sentence for each route and rule that no request to the app would meet."""
    served, earlier = [*_matches(operations)], list[Match]()
    for route in policy.routes:
        met = [operation for ours in route.matches for operation in _reached(ours, served)]
        is_hidden = all(any(match.covers(ours) for match in earlier) for ours in route.matches)
        earlier += route.matches
        if route.settings.optional:
            continue
        if not met:
            names = [operation.matches[0] for operation in operations]
            yield f"{route.name}: the app has no such route.{suggestion(route.name, names)}"
        elif is_hidden:
            yield f"{route.name}: an earlier route takes all of its requests."
        elif all(operation.spec is not None for operation in met):
            query = {name: None for operation in met for name in query_of([operation])}
            bodies = [body_of([operation])[1].bounds for operation in met]
            yield from _idle_in(
                route, "query", [Bounds({"object": 0} if query else {}, properties=query)]
            )
            yield from _idle_in(route, "fields", bodies)


def idle_rules_of_tools(policy: CompiledPolicy, tools: Mapping[str, Input]) -> Iterator[str]:
    for route in _mcp_routes(policy):
        for group in (group for group in route.rules if group.startswith("tools.")):
            if (name := group.removeprefix("tools.")) in tools:
                yield from _idle_in(route, group, [tools[name].bounds])
            else:
                yield f"{route.name}: the server has no tool {name!r}.{suggestion(name, [*tools])}"


def _mcp_routes(policy: CompiledPolicy) -> Iterator[Route]:
    return (route for route in policy.routes if route.plan.format.rule_group == "tools")


def _matches(operations: Sequence[Operation]) -> Iterator[tuple[Match, Operation]]:
    for operation in operations:
        try:
            yield from ((Match.parse(text), operation) for text in operation.matches)
        except PolicyError:  # no route could name it
            continue


def _reached(ours: Match, served: Sequence[tuple[Match, Operation]]) -> Iterator[Operation]:
    for match, operation in served:
        if ours.meets(match):
            yield operation
        if match.covers(ours):  # no request gets past it
            return


def _idle_in(route: Route, group: str, schemas: Sequence[Bounds | None]) -> Iterator[str]:
    for rule in route.rules.get(group, ()):
        if not any(_has_path(bounds, rule.path) for bounds in schemas):
            known = [path for bounds in schemas for path, _ in _nested(bounds, Table(), FREE, ())]
            place = f"{route.name}: {group}: {rule.text}"
            yield f"{place} is not in the app's schema.{suggestion(rule.text, known)}"


def _has_path(bounds: Bounds | None, path: Path) -> bool:
    if bounds is None or not path:
        return True
    step, rest = path[0], path[1:]
    if step is Wildcard.ITEM:
        return "array" in bounds.sizes and _has_path(bounds.item, rest)
    named = [found for key, found in bounds.properties.items() if step in (key, Wildcard.KEY)]
    others = [bounds.other] if bounds.expects_others or not bounds.properties else []
    return "object" in bounds.sizes and any(_has_path(inner, rest) for inner in named + others)
