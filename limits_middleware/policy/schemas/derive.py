"""Routes from an app's operations, or from MCP tools."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from starlette.routing import PARAM_REGEX

from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.inputs import body_of, query_of
from limits_middleware.policy.schemas.json_schema import read_schema
from limits_middleware.policy.schemas.operations import Operation
from limits_middleware.policy.schemas.places import Place, Unfolding
from limits_middleware.policy.schemas.stating import (
    check_placement,
    flat_name,
    flat_rules,
    rules_for,
    unbounded,
    unusable,
)
from limits_middleware.rules.errors import PolicyError, at
from limits_middleware.rules.paths import format_path
from limits_middleware.rules.rule import Rule

BODY_METHODS = ("POST", "PUT", "PATCH", "QUERY")


@dataclass
class Derived:
    routes: list[RoutePolicy] = field(default_factory=list)
    unbounded: dict[str, list[str]] = field(default_factory=dict)
    """Paths, by route or tool."""


def from_operations(operations: Iterable[Operation], *, name_formats: bool = False) -> Derived:
    """Each gets a route, so that none takes another's rules.

    With ``name_formats``, a route that takes JSON is named so even if it has no rules.
    """
    derived = Derived()
    alike = dict[Match, list[Operation]]()
    firsts: dict[object, Match] = {}
    for operation in operations:
        try:
            match = Match.parse(operation.matches[-1])
        except PolicyError:  # such as a literal *
            derived.unbounded[operation.matches[-1]] = ["$"]
        else:
            # A request can't tell /n from /n/, or /{id} from /{name}, so those share a route.
            key = match.methods, PARAM_REGEX.sub(r"{\2}", match.path)
            alike.setdefault(firsts.setdefault(key, match), []).append(operation)
    for group in alike.values():
        name = " | ".join(group[0].matches)
        loose = list[str]()
        with at(name):
            formats, body = body_of(group)
            arguments = arguments_for_body(formats, body, loose, name_formats=name_formats)
            arguments["query"] = flat_rules(query_of(group))
            for operation in group:
                check_parameters(operation)
        takes_a_body = any(o.content or o.method in BODY_METHODS for o in group)
        if not formats and takes_a_body:
            loose.append("$")
        if group[0].spec is not None or _is_in_the_way(group[0], alike):
            derived.routes.append(RoutePolicy(group[0].matches, **arguments))
        if loose:
            derived.unbounded[name] = loose
    return derived


def _is_in_the_way(operation: Operation, alike: Mapping[Match, Sequence[Operation]]) -> bool:
    """Whether, without a route of its own, it might fall under the rules of another."""
    ours = Match.parse(operation.matches[-1])
    return any(group[0].spec is not None and ours.meets(match) for match, group in alike.items())


def arguments_for_body(
    formats: tuple[str, ...], body: Place, loose: list[str], *, name_formats: bool
) -> dict[str, Any]:
    """The arguments for a RoutePolicy. Each field that gets no bound is added to ``loose``."""
    if not formats:
        if any(place.options for place in body.all()):
            raise unusable("a body that may be neither JSON nor a form")
        return {}
    if "json" in formats:
        loose += unbounded(body)
        rules = checked_rules(body)
        is_implied = formats == ("json",) and rules
        # FastAPI gives text of any kind to a body that may be a string.
        is_named = (rules or (name_formats and "string" not in body.sizes)) and not is_implied
        return {"fields": rules, "format": formats if is_named else ...}
    rules = flat_rules(body.members)
    for name, place in body.members.items():
        if flat_name(name) not in rules and any(unbounded(place)):
            loose.append(name)
    return {"fields": rules, "format": "form"} if rules else {}


def checked_rules(root: Place, *, any_shape: bool = False) -> dict[str, Rule]:
    """For a scanner that has to judge them all. Raises PolicyError if it can't."""
    check_placement(root)
    for place in root.all():
        if place.has_rule_on_keys:
            raise unusable(f"the keys of {format_path(place.path)}. Use the setting max_key_bytes")
    return rules_for(root, any_shape=any_shape)


def check_parameters(operation: Operation) -> None:
    """Raises PolicyError for a rule that is neither in the body nor in the query."""
    for place in ("path", "header", "cookie"):
        for name, member in Unfolding(operation.parameters(place)).root.members.items():
            if any(inner.options for inner in member.all()):
                raise unusable(f"the {place} parameter {name!r}")


def from_mcp_tools(tools: Any, match: str) -> Derived:
    derived = Derived()
    rules = {}
    for name, arguments in tool_inputs(tools).items():
        with at(name):
            rules[name] = checked_rules(arguments)
        loose = [path for path in unbounded(arguments) if path != "$"]
        if loose:
            derived.unbounded[name] = loose
    derived.routes.append(RoutePolicy(match, format="mcp", tools=rules))
    return derived


def _listed_by(list_tools: Any) -> Any:
    """In a thread, because a server may import the app inside its running event loop."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, list_tools()).result()


def tools_of(tools: Any) -> Iterable[Any]:
    """Those of a server, of a listing, or of a list."""
    # fastmcp 2 has get_tools, which gives them by name.
    list_tools = getattr(tools, "list_tools", None) or getattr(tools, "get_tools", None)
    if list_tools:
        tools = _listed_by(list_tools)
        provider = getattr(list_tools.__self__, "local_provider", None)
        if provider:
            # fastmcp hides from a stranger the tools that need authorisation.
            tools = [*_listed_by(provider.list_tools), *tools]
    listed = getattr(tools, "tools", tools)
    if isinstance(tools, Mapping):
        listed = tools["tools"] if isinstance(tools.get("tools"), list) else tools.values()
    if not isinstance(listed, Iterable) or isinstance(listed, str):
        raise PolicyError("expected an MCPServer, or a list of its tools.")
    return listed


def tool_inputs(tools: Any) -> dict[str, Place]:
    inputs = {}
    for given in tools_of(tools):
        tool = given.to_mcp_tool() if hasattr(given, "to_mcp_tool") else given  # fastmcp's own
        members = tool if isinstance(tool, Mapping) else getattr(tool, "__dict__", {})
        name = members.get("name")
        schema = members.get("inputSchema", members.get("input_schema"))
        if not isinstance(name, str) or not isinstance(schema, Mapping):
            raise PolicyError("each MCP tool needs a name and an input schema.")
        with at(name):
            inputs[name] = Unfolding(read_schema(schema, schema)).root
    return inputs
