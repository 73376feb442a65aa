"""The guarded apps that the tests put on real servers."""

from contextlib import suppress

from fastapi import WebSocket, WebSocketDisconnect
from starlette.responses import JSONResponse

from limits_middleware import (
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    RoutePolicy,
    Rule,
    limit_exceeded_handler,
    limits,
)
from tests.support.frameworks import on_django, on_fastapi

RULES = {"t": Rule(max_bytes=4), "n": Rule(clamp_max=5)}
policy = Policy(
    [
        RoutePolicy("/upload", format="form", fields={"note": Rule(max_bytes=4)}),
        RoutePolicy("POST /echo", fields=RULES, idle_timeout=0.3),
        RoutePolicy("POST /sse", idle_timeout=0.05),
        RoutePolicy("POST /duplex/{rest:path}", hold=False, max_body=8),
        RoutePolicy(
            "POST /v1/chat/completions",
            errors="openai",
            fields={"messages[*].content": Rule(max_bytes=limits.MAX_FACT_BYTES)},
        ),
        RoutePolicy("WS /ws/raw", max_body=4, query={"q": Rule(max_bytes=1)}),
        RoutePolicy("WS /ws/json", fields=RULES),
        RoutePolicy("WS /ws/rpc", methods={"m": RULES}, max_body=1000),
        RoutePolicy("WS /ws/report", fields=RULES, mode="report"),
    ]
)
api, closes = on_fastapi(), []
api.add_exception_handler(LimitExceeded, limit_exceeded_handler)


@api.get("/closes")
async def list_closes():
    return closes


@api.post("/v1/chat/completions")
async def chat():
    choice = {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": "hi"},
    }
    return JSONResponse({"id": "1", "object": "chat.completion", "choices": [choice]})


@api.websocket("/ws/{kind}")
async def repeat(socket: WebSocket):
    await socket.accept()
    with suppress(WebSocketDisconnect):
        while (message := await socket.receive())["type"] == "websocket.receive":
            if message.get("text") == "{}":
                policy.check("WS /ws/json", {"t": "12345"})
            await socket.send({**message, "type": "websocket.send"})
        closes.append(message["code"])


async def duplex(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    while (message := await receive())["type"] == "http.request":
        await send({**message, "type": "http.response.body"})
        if not message["more_body"]:
            return
    await send({"type": "http.response.body"})


api.mount("/duplex", duplex)
fastapi_app = LimitsMiddleware(api, policy)
django_app = LimitsMiddleware(on_django(), policy)
