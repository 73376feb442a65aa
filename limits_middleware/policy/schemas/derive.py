"""Routes from an OpenAPI document, or from MCP tools."""

import asyncio
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPMethod
from itertools import count
from typing import Any

from limits_middleware.policy.matching import Match
from limits_middleware.policy.route import RoutePolicy
from limits_middleware.policy.schemas.bounds import (
    Bounds,
    SchemaReader,
    as_list,
    follow,
    rules_for,
    unbounded,
)
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.errors import PolicyError
from limits_middleware.rules.rule import Rule

_PARAMETER = re.compile(r"\{([^{}/]*)\}")
_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")


@dataclass
class Derived:
    routes: list[RoutePolicy] = field(default_factory=list)
    unbounded: dict[str, list[str]] = field(default_factory=dict)  # paths, by route or tool


def operations(document: object) -> Iterator[tuple[str, str, Any, Any]]:
    """Each operation's method, path, path item and object."""
    if not isinstance(document, Mapping) or not str(document.get("openapi", "")).startswith("3"):
        raise PolicyError("expected an OpenAPI 3 document, such as FastAPI's app.openapi().")
    for path, given in _table(document.get("paths")).items():
        item = _resolved(document, given)
        for method, operation in item.items():
            if str(method).upper() in HTTPMethod.__members__ and isinstance(operation, Mapping):
                yield method.upper(), str(path), item, operation


def from_openapi(document: Mapping[str, Any]) -> Derived:
    derived = Derived()
    # A concrete path wins over a templated one. Each is listed, so that none takes another's rules.
    listed = sorted(operations(document), key=lambda found: ("{" in found[1], found[0] != "HEAD"))
    # Convertors such as {id:int} are not in the document, so look-alike paths can't be told apart.
    alike = Counter((method, _PARAMETER.sub("{}", path)) for method, path, _, _ in listed)
    for method, path, item, operation in listed:
        match, loose = f"{method} {_template(path)}", list[str]()
        parameters = [*as_list(item.get("parameters")), *as_list(operation.get("parameters"))]
        rules = _body(document, _resolved(document, operation.get("requestBody")), loose)
        rules["query"] = _query_rules(document, parameters)
        if alike[method, _PARAMETER.sub("{}", path)] > 1:
            rules, loose = {}, ["$"]
        try:
            Match.parse(match)
        except PolicyError:  # such as a literal *
            loose = ["$"]
        else:
            derived.routes.append(RoutePolicy(match, **rules))
        if loose:
            derived.unbounded[match] = loose
    return derived


def from_mcp_tools(tools: Any, match: str) -> Derived:
    # fastmcp 2 has get_tools, which gives them by name.
    if list_tools := getattr(tools, "list_tools", None) or getattr(tools, "get_tools", None):
        # In a thread, because a server may import the app inside its running event loop.
        with ThreadPoolExecutor(1) as pool:
            tools = pool.submit(asyncio.run, list_tools()).result()
    listed = getattr(tools, "tools", tools)
    if isinstance(tools, Mapping):
        listed = tools["tools"] if isinstance(tools.get("tools"), list) else tools.values()
    if not isinstance(listed, Iterable) or isinstance(listed, str):
        raise PolicyError("expected an MCPServer, or a list of its tools.")
    derived, rules = Derived(), {}
    for given in listed:
        tool = given.to_mcp_tool() if hasattr(given, "to_mcp_tool") else given  # fastmcp's own
        members = tool if isinstance(tool, Mapping) else getattr(tool, "__dict__", {})
        name, schema = members.get("name"), members.get("inputSchema", members.get("input_schema"))
        if not isinstance(name, str) or not isinstance(schema, Mapping):
            raise PolicyError("each MCP tool needs a name and an input schema.")
        bounds = SchemaReader(schema).read(schema)
        rules[name] = rules_for(bounds)
        if loose := [path for path in unbounded(bounds) if path != "$"]:
            derived.unbounded[name] = loose
    derived.routes.append(RoutePolicy(match, format="mcp", tools=rules))
    return derived


def _template(path: str) -> str:
    """OpenAPI allows parameter names that a match doesn't."""
    numbers = count(1)

    def rename(found: re.Match[str]) -> str:
        return (
            found[0] if found[1].isidentifier() and found[1].isascii() else f"{{p{next(numbers)}}}"
        )

    return _PARAMETER.sub(rename, re.sub(r"[?#].*", "", path))


def _body(document: Any, body: Mapping[str, Any], loose: list[str]) -> dict[str, Any]:
    content = _table(body.get("content"))
    kinds = {_kind(media_type) for media_type in content}
    schemas = [_table(entry).get("schema") for entry in content.values()]
    if not content:
        return {}
    if kinds not in ({"json"}, {"form"}):  # a named format would refuse the other kinds
        loose.append("$")
        return {}
    bounds = SchemaReader(document).read({"anyOf": schemas})
    if bounds is not None and bounds.sizes.keys() == {"string"}:
        loose.append("$")  # FastAPI describes raw bytes and text in this way, too
        return {}
    if kinds == {"json"}:
        loose += unbounded(bounds)
        return {"fields": rules_for(bounds)}
    fields = {}
    styled = {name for entry in content.values() for name in _table(_table(entry).get("encoding"))}
    for name, inner in bounds.properties.items() if bounds else ():
        if name not in styled and (rule := _flat_rule(inner)):
            fields[_flat_name(name)] = rule
        elif next(unbounded(inner), None):
            loose.append(name)
    return {"fields": fields, "format": "form"} if fields else {}


def _kind(media_type: str) -> str:
    essence = media_type.partition(";")[0].strip().lower()
    return "form" if essence in _FORMS else "json" if essence.endswith(("/json", "+json")) else ""


def _query_rules(document: Any, parameters: Iterable[Any]) -> dict[str, Rule]:
    resolved = (_resolved(document, parameter) for parameter in parameters)
    latest = {str(found.get("name")): found for found in resolved if found.get("in") == "query"}
    rules = {}
    for name, parameter in latest.items():
        repeats = parameter.get("explode", True) and parameter.get("style", "form") == "form"
        if repeats and (rule := _flat_rule(SchemaReader(document).read(parameter.get("schema")))):
            rules[_flat_name(name)] = rule
    return rules


def _flat_rule(bounds: Bounds | None) -> Rule | None:
    """For a form field or query parameter: one string, or a repeated one."""
    chars = items = UNLIMITED
    if bounds is not None and bounds.sizes.keys() == {"array"}:
        items, bounds = bounds.sizes["array"], bounds.item
    if bounds is not None and bounds.sizes.keys() == {"string"}:
        chars = bounds.sizes["string"]
    if chars == items == UNLIMITED:
        return None
    return Rule(
        max_chars=None if chars == UNLIMITED else chars,
        max_count=None if items == UNLIMITED else items,
    )


def _flat_name(name: str) -> str:
    return name if re.fullmatch(r"[\w.-]+", name) else f"[{json.dumps(name)}]"


def _resolved(document: Any, value: object) -> Mapping[str, Any]:
    table = _table(value)
    return _table(follow(document, table["$ref"])) if "$ref" in table else table


def _table(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
