"""The operations as JSON-RPC methods on a WebSocket, one call for each message."""

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from starlette.types import Scope
from starlette.websockets import WebSocket, WebSocketDisconnect

from demo_app.errors import Problem
from demo_app.service import OPERATIONS
from demo_app.web.calls import Calls, parse
from limits_middleware import LimitExceeded

_INVALID_REQUEST = -32600
_NO_SUCH_METHOD = -32601
_INVALID_PARAMS = -32602
_INTERNAL = -32603


def websocket_endpoint(calls: Calls) -> Callable[[WebSocket], Awaitable[None]]:
    async def endpoint(socket: WebSocket) -> None:
        await socket.accept()
        with suppress(WebSocketDisconnect):
            while (message := await socket.receive())["type"] == "websocket.receive":
                request = parse(message.get("text") or message.get("bytes") or b"")
                response = await _answer(calls, request, socket.scope)
                if response is not None:
                    await socket.send_text(json.dumps({"jsonrpc": "2.0", **response}))
                del message, request, response  # the budget stops counting them at receive()

    return endpoint


async def _answer(calls: Calls, request: Any, scope: Scope) -> dict[str, Any] | None:
    match request:
        case {"id": str() | int() | None as id, "method": str(method)}:
            return {"id": id, **await _call(calls, method, request.get("params", {}), scope)}
        case {"method": str(method)} if "id" not in request:  # a notification
            await _call(calls, method, request.get("params", {}), scope)
            return None
    message = "Send one call in each message: an object with method, params and id."
    return {"id": None, "error": {"code": _INVALID_REQUEST, "message": message}}


async def _call(calls: Calls, method: str, params: object, scope: Scope) -> dict[str, Any]:
    if method not in OPERATIONS:
        return {"error": {"code": _NO_SUCH_METHOD, "message": "There is no such method."}}
    try:
        return {"result": await calls.run(method, params, scope)}
    except LimitExceeded as error:
        return {"error": error.refusal.to_jsonrpc()}
    except Problem as problem:
        code = _INTERNAL if problem.status >= 500 else _INVALID_PARAMS
        return {"error": {"code": code, "message": problem.detail, "data": problem.to_problem()}}
