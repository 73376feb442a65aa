"""The operations as MCP tools, on the official SDK."""

from inspect import getdoc
from typing import Any

import orjson
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from demo_app.errors import Problem
from demo_app.service import OPERATIONS
from demo_app.web.calls import Calls
from limits_middleware import LimitExceeded


def session_manager(calls: Calls) -> StreamableHTTPSessionManager:
    tools = [
        types.Tool(
            name=name,
            description=getdoc(operation.run),
            input_schema=operation.arguments.model_json_schema(),
        )
        for name, operation in OPERATIONS.items()
    ]

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in OPERATIONS:
            raise MCPError(types.INVALID_PARAMS, "There is no such tool.")
        try:
            result = await calls.run(params.name, params.arguments or {}, context.request.scope)
        except LimitExceeded as error:
            return types.CallToolResult.model_validate(error.refusal.to_mcp())
        except Problem as problem:
            return _result(problem.detail, problem.to_problem(), is_error=True)
        return _result(orjson.dumps(result).decode(), result, is_error=False)

    return StreamableHTTPSessionManager(
        Server("limits-demo", on_list_tools=list_tools, on_call_tool=call_tool),
        json_response=True,
        stateless=True,  # so that any worker can answer
        # The SDK's own cap is lower than ours, and would answer first.
        max_request_body_size=calls.memory.policy.limits.MAX_COMPILE_BODY_BYTES,
    )


def _result(text: str, document: dict[str, Any], *, is_error: bool) -> types.CallToolResult:
    content = types.TextContent(type="text", text=text)
    return types.CallToolResult(content=[content], structured_content=document, is_error=is_error)
