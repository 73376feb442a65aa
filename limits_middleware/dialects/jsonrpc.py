"""JSON-RPC's error; or, for an MCP tool call, a result that the calling model gets to read."""

from typing import Any

from limits_middleware.dialects import problem
from limits_middleware.dialects.dialect import Dialect
from limits_middleware.refusal import Refusal
from limits_middleware.scan.verdict import Caller


def _document(refusal: Refusal, caller: Caller) -> object:
    if caller.is_tool_call and caller.id is not None:
        return {"jsonrpc": "2.0", "id": caller.id, "result": refusal.to_mcp()}
    return {"jsonrpc": "2.0", "id": caller.id, "error": refusal.to_jsonrpc()}


def _recognise(status: int, document: Any) -> tuple[int, str] | None:
    match document:
        case {"result": {"_meta": {"limits/refusal": inner}}} | {"error": {"data": inner}}:
            return problem.recognise(status, inner)
    return None


DIALECT = Dialect(_document, _recognise, in_band=True, selectable=False)
