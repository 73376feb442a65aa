"""MCP as a desktop client has it, set up as the manual says."""

import json
import re
import subprocess
import sys
from base64 import b64encode
from pathlib import Path

import jsonschema
import pytest
from mcp import Client, StdioServerParameters

from benchmarks.servers import ROOT
from demo_app.service import OPERATIONS
from limits_middleware import Limit, limits
from tests.support.pictures import png_claiming


def configured(tmp_path):
    text = re.search(r"```json\n(.*?)```", (ROOT / "docs" / "demo.md").read_text(), re.DOTALL)[1]
    given = json.loads(text)["mcpServers"]["memory"]
    command = str(Path(sys.executable).with_name(Path(given["command"]).name))
    return StdioServerParameters(command=command, args=given["args"], env={"HOME": str(tmp_path)})


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_session(tmp_path, mode):
    async with Client(configured(tmp_path), mode=mode) as mcp:
        for size, limit in (
            (limits.MAX_FACT_BYTES + 1, "MAX_FACT_BYTES"),
            (90_000_000, "MAX_FACT_BYTES"),
        ):
            refused = await mcp.call_tool("remember", {"fact": "x" * size, "embed": False})
            assert (refused.is_error, limit in refused.content[0].text) == (True, True)
        assert not (await mcp.call_tool("remember", {"fact": "Café 备份"})).is_error
        found = (
            await mcp.call_tool("recall", {"query": "备份", "limit": 10**6})
        ).structured_content
        assert (found["memories"][0]["content"], found["clamped"]) == (
            "Café 备份",
            {"/limit": 1000},
        )

        image = {"mime": "image/png", "bytes_b64": b64encode(png_claiming(2, 2)).decode()}
        ask = {"query": "q", "token_budget": 0, "fragments": [{"media": image}]}
        assert "decisions" not in (await mcp.call_tool("compile_context", ask)).structured_content
        whole = await mcp.call_tool("compile_context", ask | {"brief": False})
        [handle] = whole.structured_content["retrieval_handles"]
        _, shown = (await mcp.call_tool("retrieve_source", {"handle": handle})).content
        assert (shown.type, shown.mime_type, shown.data) == ("image", *image.values())


async def test_the_tools_describe_themselves(tmp_path):
    async with Client(configured(tmp_path)) as mcp:
        tools = {tool.name: tool for tool in (await mcp.list_tools()).tools}
    for name, operation in OPERATIONS.items():
        schema = tools[name].input_schema
        jsonschema.Draft202012Validator.check_schema(schema)
        assert not re.search(r'"g[te]"|\{[A-Z_]+\}', described := json.dumps(schema))
        for rule in operation.rules.values():
            caps = [
                v for option, v in vars(rule).items() if isinstance(v, Limit) and option != "cost"
            ]
            assert all(f"{cap:,}" in described for cap in caps), (name, rule)
    hints = {name: tool.annotations for name, tool in tools.items()}
    assert [name for name in hints if hints[name].destructive_hint] == ["forget"]
    assert [hints[name].read_only_hint for name in ("recall", "remember", "compile_context")] == [
        True,
        False,
        False,
    ]


def test_every_line_that_asks_is_answered(tmp_path):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    huge = {"arguments": {"fact": "x" * 2_000_000}, "name": "remember"}
    messages = [
        {"method": "initialize", "params": hello, "id": 0},
        {"method": "notifications/initialized"},
        {"method": "tools/call", "params": huge, "id": "last"},
        {"method": "notifications/x", "params": {"a": "k" * 99, "k" * 70_000: 1}},
        {"method": "ping", "id": 1.5},
        {"method": 5, "id": 2},
        {
            "method": "tools/call",
            "params": {"name": "remember", "arguments": {"fact": "\ud83d"}},
            "id": "\ud83d",
        },
        {
            "method": "tools/call",
            "params": {"name": "remember", "arguments": {"fact": "x"}},
            "id": 3,
        },
    ]
    lines = [json.dumps({"jsonrpc": "2.0", **message}) for message in messages]
    lines[2:2] = ["", "{oops", "[]"]
    command = [sys.executable, "-m", "demo_app.cli", "--stdio", "--db", tmp_path / "memory.db"]
    done = subprocess.run(
        command,
        input="\r\n".join(lines).encode("utf-8-sig"),
        capture_output=True,
        timeout=60,
        check=True,
    )
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [answer["id"] for answer in answers] == [0, None, None, "last", None, 2, "\ud83d", 3]
    assert answers[-1]["result"]["structuredContent"]["new"]
