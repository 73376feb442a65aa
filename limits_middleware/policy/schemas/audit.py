"""A policy beside an app's schemas: what it leaves without a bound, and what it misses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.policy.matching import Match
from limits_middleware.policy.schemas.derive import BODY_METHODS
from limits_middleware.policy.schemas.inputs import body_of, query_of
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.policy.schemas.places import Place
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
        loose = [path for path, is_bounded in verdicts.items() if not is_bounded]
        if loose:
            self.unbounded[owner] = loose


def coverage_of(policy: CompiledPolicy, operations: Sequence[Operation]) -> Coverage:
    coverage = Coverage()
    for operation in operations:
        routes = (
            policy.router.find_template(operation.method or "POST", p) for p in operation.paths
        )
        route = max(routes, key=lambda route: route is not policy.default)
        plan = route.plan
        verdicts = dict[str, bool]()
        formats, body = body_of([operation])
        if "json" in formats:
            verdicts |= _nested(body, plan.json, plan.root)
        elif formats and not body.is_anything:
            verdicts |= _flat(body.members, plan.form, "")
        elif operation.content or operation.method in BODY_METHODS:
            verdicts["$"] = "max_body" in route.own or route.has_rules
        verdicts |= _flat(query_of([operation]), plan.query or Table(), "?")
        coverage.add(operation.matches[0], verdicts)
    return coverage


def coverage_of_tools(policy: CompiledPolicy, tools: Mapping[str, Place]) -> Coverage:
    coverage = Coverage()
    table = next(_mcp_routes(policy), policy.default).plan.json
    for name, arguments in tools.items():
        verdicts = dict(_nested(arguments, table, table.roots.get(name, FREE)))
        coverage.add(name, {path: found for path, found in verdicts.items() if path != "$"})
    return coverage


def _nested(
    place: Place, table: Table, index: int, *, is_inside_a_cap: bool = False
) -> Iterator[tuple[str, bool]]:
    node = table.nodes[index]
    is_inside_a_cap = is_inside_a_cap or bool(node.json_cap)
    needs = [_caps_a_string(node)] if "string" in place.sizes else []
    if "array" in place.sizes:
        needs.append(bool(node.items_cap or table.nodes[node.item].counts))
    if "object" in place.sizes and not (place.same_as or place).members:
        needs.append(bool(node.items_cap or table.nodes[node.other_key].counts))
    if needs:
        yield format_path(place.path), is_inside_a_cap or all(needs)
    for inner in place.known_parts():
        step = inner.path[-1]
        if isinstance(step, str):
            child = node.keys.get(step.encode("utf-8", "surrogatepass"), node.other_key)
        else:
            child = node.item if step is Wildcard.ITEM else node.other_key
        yield from _nested(inner, table, child, is_inside_a_cap=is_inside_a_cap)


def _flat(fields: Mapping[str, Place], table: Table, mark: str) -> dict[str, bool]:
    root = table.nodes[table.roots.get(None, FREE)]
    return {
        mark + name: _caps_a_string(table.nodes[root.keys.get(name.encode(), root.other_key)])
        for name, place in fields.items()
        if place.sizes.keys() - {"scalar"}
    }


def _caps_a_string(node: Node) -> bool:
    decoded = node.media is not None and node.media.decoded_cap
    return bool(node.bytes_cap or node.chars_cap or node.totals or decoded)


def idle_rules(policy: CompiledPolicy, operations: Sequence[Operation]) -> Iterator[str]:
    """A sentence for each route and rule that no request to the app would meet."""
    served = [*_matches(operations)]
    earlier = list[Match]()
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
            query = Place(sizes={"object": 0})
            query.below = {name: Place((name,)) for name in query_of(met)}
            query.sizes = query.sizes if query.below else {}
            yield from _idle_in(route, "query", [query])
            bodies = [body_of([operation]) for operation in met]
            yield from _idle_in(
                route, "fields", [b if formats else Place() for formats, b in bodies]
            )


def idle_rules_of_tools(policy: CompiledPolicy, tools: Mapping[str, Place]) -> Iterator[str]:
    for route in _mcp_routes(policy):
        for group in (group for group in route.rules if group.startswith("tools.")):
            name = group.removeprefix("tools.")
            if name in tools:
                yield from _idle_in(route, group, [tools[name]])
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


def _idle_in(route: Route, group: str, schemas: Sequence[Place]) -> Iterator[str]:
    for rule in route.rules.get(group, ()):
        if not any(_has_path(root, rule.path) for root in schemas):
            known = [path for root in schemas for path, _ in _nested(root, Table(), FREE)]
            place = f"{route.name}: {group}: {rule.text}"
            yield f"{place} is not in the app's schema.{suggestion(rule.text, known)}"


def _has_path(place: Place, path: Path) -> bool:
    place = place.same_as or place
    if place.is_anything or not path:
        return True
    step = path[0]
    if step is Wildcard.ITEM:
        return "array" in place.sizes and _has_path(place.below.get(step, Place()), path[1:])
    found = [inner for key, inner in place.members.items() if step in (key, Wildcard.KEY)]
    other = place.below.get(Wildcard.KEY, None if place.members else Place())
    found += [other] if other and other.sizes else []
    return "object" in place.sizes and any(_has_path(inner, path[1:]) for inner in found)
