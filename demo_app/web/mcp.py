"""The operations as MCP tools, on the official SDK."""

from collections.abc import Callable, Mapping
from inspect import getdoc
from typing import Any

import orjson
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.types import Scope

from demo_app.errors import Problem
from demo_app.operations.base import Operation, Result
from demo_app.service import OPERATIONS
from demo_app.web.calls import Calls
from limits_middleware import LimitExceeded


def session_manager(calls: Calls) -> StreamableHTTPSessionManager:
    return StreamableHTTPSessionManager(
        mcp_server(calls, lambda context: context.request.scope, {}),
        json_response=True,
        stateless=True,  # so that any worker can answer
        # The SDK's own cap is lower than ours, and would answer first.
        max_request_body_size=calls.memory.policy.limits.MAX_COMPILE_BODY_BYTES,
    )


def mcp_server(calls: Calls, scope_of: Callable[[Any], Scope], defaults: Result) -> Server[Any]:
    """``defaults`` replace those of the arguments that have their names."""
    table = calls.memory.policy.limits.items()
    amounts = {name: f"{limit:,} {limit.unit}".removesuffix(" items") for name, limit in table}
    tools = [_tool(operation, amounts, defaults) for operation in OPERATIONS.values()]

    async def list_tools(context: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=tools)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in OPERATIONS:
            raise MCPError(types.INVALID_PARAMS, "There is no such tool.")
        known = OPERATIONS[params.name].arguments.model_fields
        arguments = {k: v for k, v in defaults.items() if k in known} | (params.arguments or {})
        try:
            result = await calls.run(params.name, arguments, scope_of(context))
        except LimitExceeded as error:
            return types.CallToolResult.model_validate(error.refusal.to_mcp())
        except Problem as problem:
            return _result(problem.detail, problem.to_problem(), is_error=True)
        return _result(orjson.dumps(result).decode(), result, is_error=False)

    return Server("limits-demo", on_list_tools=list_tools, on_call_tool=call_tool)


def _tool(operation: Operation[Any], amounts: Mapping[str, str], defaults: Result) -> types.Tool:
    def filled(text: str) -> str:
        return " ".join(text.format_map(amounts).split())

    schema = operation.arguments.model_json_schema()
    for model in (schema, *schema.get("$defs", {}).values()):
        for name, argument in model["properties"].items():
            argument["description"] = filled(argument["description"])
            if name in defaults:
                argument["default"] = defaults[name]
    return types.Tool(
        name=operation.name,
        description=filled(getdoc(operation.run) or ""),
        input_schema=schema,
        annotations=types.ToolAnnotations(
            read_only_hint=operation.effect == "reads",
            destructive_hint=operation.effect == "deletes",
            idempotent_hint=True,
            open_world_hint=False,
        ),
    )


def _result(text: str, document: Result, *, is_error: bool) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=text)]
    match document:
        case {"media": {"mime": mime, "bytes_b64": data}} if mime.lower().startswith("image/"):
            unwrapped = "".join(data.split())
            content.append(types.ImageContent(type="image", data=unwrapped, mime_type=mime.lower()))
    return types.CallToolResult(content=content, structured_content=document, is_error=is_error)
