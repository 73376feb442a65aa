"""A mock of OpenAI's and Anthropic's APIs. Each answer has 40 words, and says that it read 500."""

import json

import anyio
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy

READ, WRITTEN = 500, 40
CHAT = {"prompt_tokens": READ, "completion_tokens": WRITTEN, "total_tokens": READ + WRITTEN}
RESPONSE = {"input_tokens": READ, "output_tokens": WRITTEN, "total_tokens": READ + WRITTEN}
CACHED = {"input_tokens": 100, "cache_read_input_tokens": READ - 100}


def streamed(body, first, word, last):
    async def events():
        for index, event in enumerate([*first, *[word] * WRITTEN, *last]):
            if body["model"] == "slow" and index == 20:
                await anyio.sleep(60)
            name = f"event: {event['type']}\n" if "type" in event else ""
            yield f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


async def chat(request):
    body = await request.json()
    if body["model"] == "missing":
        return JSONResponse({"error": {"message": "no such model"}}, 404)
    if not body.get("stream"):
        await anyio.sleep(0.3 * (body["model"] == "slow"))
        return JSONResponse(
            {"choices": [{"message": {"content": "word" * WRITTEN}}], "usage": CHAT}
        )
    last = [{"choices": [], "usage": CHAT}] if body.get("stream_options") else []
    word = {"choices": [{"delta": {"content": "word"}}], "usage": None}
    return streamed(body, [], word, [*last, "[DONE]"])


async def responses(request):
    if not (body := await request.json()).get("stream"):
        return JSONResponse({"output": [], "usage": RESPONSE})
    word = {"type": "response.output_text.delta", "delta": "word"}
    return streamed(
        body, [], word, [{"type": "response.completed", "response": {"usage": RESPONSE}}]
    )


async def messages(request):
    if not (body := await request.json()).get("stream"):
        return JSONResponse({"content": [], "usage": CACHED | {"output_tokens": WRITTEN}})
    start = {"type": "message_start", "message": {"usage": CACHED | {"output_tokens": 1}}}
    word = {"type": "content_block_delta", "delta": {"type": "text_delta", "text": "word"}}
    end = {"type": "message_delta", "delta": {}, "usage": {"output_tokens": WRITTEN}}
    return streamed(body, [start], word, [end])


async def count_tokens(request):
    return JSONResponse({"input_tokens": READ})


async def used(request):
    return JSONResponse((await app.usage(request.path_params["key"]))[0]["used"])


handlers = {"chat/completions": chat, "responses": responses, "messages": messages}
handlers["messages/count_tokens"] = count_tokens
routes = [Route(f"/v1/{path}", handler, methods=["POST"]) for path, handler in handlers.items()]
app = LimitsMiddleware(
    Starlette(routes=[*routes, Route("/used/{key}", used)]),
    Policy.preset("openai")
    .merge(Policy.preset("anthropic"))
    .merge(
        Policy(
            [RoutePolicy("/used/{key}", quota="none")],
            quota="5400 tokens/month",
            client="header:tenant",
        )
    ),
)
