"""MCP servers other than the official package's, and its legacy transport."""

import warnings
from typing import Annotated

import pytest
from fastmcp import FastMCP
from mcp.server import MCPServer
from pydantic import Field

from limits_middleware import LimitExceeded, LimitsMiddleware, Policy
from limits_middleware.cli.main import main
from tests.support.harness import route

server = FastMCP("notes")


@server.tool
def save(text: Annotated[str, Field(max_length=5)]) -> str:
    return text


def test_rules_are_derived_from_a_fastmcp_server(capsys):
    policy = Policy.from_mcp_tools(server)
    policy.check("POST /mcp", {"text": "12345"}, tool="save")
    with pytest.raises(LimitExceeded, match="text"):
        policy.check("POST /mcp", {"text": "123456"}, tool="save")
    assert main(["derive", f"{__name__}:server"]) == 0
    assert "max_chars = 5" in capsys.readouterr().out


@pytest.mark.parametrize(
    "build", [MCPServer("a").sse_app, lambda: server.http_app(transport="sse")]
)
def test_the_legacy_sse_transport_is_warned_of(build):
    with pytest.warns(UserWarning, match="/messages is MCP's legacy SSE transport"):
        LimitsMiddleware(build())
    with warnings.catch_warnings(action="error", category=UserWarning):
        LimitsMiddleware(build(), route("/messages", mode="report"))
        LimitsMiddleware(server.http_app())
