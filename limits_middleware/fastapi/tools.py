"""The rules for the tools of a fastmcp server, which ``app.mcp()`` makes too."""

import sys
from typing import Any

from pydantic import TypeAdapter

from limits_middleware.apps.layers import layers
from limits_middleware.apps.routes import Served
from limits_middleware.fastapi.types import LEAST_CHARS, LEAST_ITEMS, Kind, Type, TypeReader
from limits_middleware.policy.schemas import derive
from limits_middleware.policy.schemas.places import Unfolding
from limits_middleware.policy.schemas.shapes import reachable
from limits_middleware.policy.schemas.stating import unusable
from limits_middleware.rules.errors import at
from limits_middleware.rules.paths import Wildcard
from limits_middleware.rules.rule import Rule


def tools_at(served: Served, app: Any) -> dict[str, dict[str, Rule]] | None:
    """fastmcp's app says what it serves, and where. Raises PolicyError."""
    for layer in (app, *layers(getattr(served.route, "app", None))):
        state = getattr(layer, "state", None)
        server = getattr(state, "fastmcp_server", None)
        if server is not None and getattr(state, "path", None) == served.route.path:
            return {tool.name: _rules_of(tool) for tool in derive.tools_of(server)}
    return None


def _rules_of(tool: Any) -> dict[str, Rule]:
    """A tool's function says what it really takes. Any other kind of tool has only a schema."""
    module = sys.modules.get("fastmcp.server.dependencies")
    as_called = getattr(module, "without_injected_parameters", None)
    if as_called is None or type(tool).__name__ != "FunctionTool":
        return dict(derive.from_mcp_tools([tool], "/").routes[0].tools.get(tool.name, {}))
    root = TypeReader(LEAST_CHARS, LEAST_ITEMS).read(TypeAdapter(as_called(tool.fn)).core_schema)
    root.inside.pop(Wildcard.ITEM, None)  # MCP has no positional arguments.
    with at(tool.name):
        texts = (node for node in reachable([root], Type.children) if node.kind is Kind.JSON)
        if any(node.rules for node in reachable((t.inner[0] for t in texts), Type.children)):
            raise unusable("what is inside a tool's Json[...]")
        return derive.checked_rules(Unfolding(root).root, any_shape=True)
