"""Quotas in tokens, which the presets count by themselves."""

import asyncio
import gzip
import json
import time
import tracemalloc
import uuid

import anthropic
import httpx
import openai
import pytest

from benchmarks.servers import asgi, running
from limits_middleware import LimitsMiddleware, Policy, limits
from tests.support.harness import Spy, call, converse, dumps, split
from tests.support.model_api import READ, WRITTEN

TEXT = "x" * 4 * READ
MESSAGES = [{"role": "user", "content": TEXT}]
CHAT = {"request": "POST /v1/chat/completions"}


@pytest.fixture(scope="module")
def server():
    with running(asgi("uvicorn", "tests.support.model_api:app")) as server:
        yield server


class Tenant:
    def __init__(self, server):
        self.url, self.name = server.url, uuid.uuid4().hex
        self.options = {"api_key": "k", "max_retries": 0, "default_headers": {"tenant": self.name}}
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **self.options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **self.options)

    def used(self):
        return httpx.get(f"{self.url}/used/{self.name}").json()

    def ask(self, api, model="m", **options):
        if api == "responses":
            return self.openai.responses.create(model=model, input=TEXT, **options)
        create = self.openai.chat.completions if api == "chat" else self.anthropic.messages
        return create.create(model=model, messages=MESSAGES, max_tokens=2000, **options)


@pytest.fixture
def tenant(server):
    return Tenant(server)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_answer_is_charged_what_it_says_plain_or_streamed(tenant, api):
    tenant.ask(api)
    assert tenant.used() == READ + WRITTEN
    options = {"stream_options": {"include_usage": True}} if api == "chat" else {}
    assert len([*tenant.ask(api, stream=True, **options)]) > WRITTEN
    assert tenant.used() == 2 * (READ + WRITTEN)


def test_a_stream_without_usage_is_estimated(tenant):
    assert len([*tenant.ask("chat", stream=True)]) == WRITTEN
    assert tenant.used() == READ + WRITTEN


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_an_abandoned_stream_pays_for_what_was_sent(tenant, api):
    with tenant.ask(api, "slow", stream=True) as stream:
        assert len([event for _, event in zip(range(20), stream, strict=False)]) == 20
        assert tenant.used() == READ + (540 if api == "responses" else 2000)
    for _ in range(200):
        if (used := tenant.used()) < READ + WRITTEN:
            break
        time.sleep(0.02)
    assert READ + 19 <= used <= READ + 20


def test_an_error_and_a_count_of_tokens_use_none(tenant):
    with pytest.raises(openai.NotFoundError):
        tenant.ask("chat", "missing")
    assert tenant.anthropic.messages.count_tokens(model="m", messages=MESSAGES).input_tokens == READ
    assert tenant.used() == 0


async def test_fifty_at_once_dont_overshoot(tenant):
    client = openai.AsyncOpenAI(base_url=f"{tenant.url}/v1", **tenant.options)
    create = client.chat.completions.create
    asks = (create(model="slow", messages=MESSAGES, max_tokens=WRITTEN) for _ in range(50))
    answers = await asyncio.gather(*asks, return_exceptions=True)
    assert sum(isinstance(answer, openai.RateLimitError) for answer in answers) == 40
    assert tenant.used() == 5400


async def used_after(app, body, quota="1000000 tokens/day", **request):
    guard = LimitsMiddleware(app, Policy.preset("openai", quota=quota))
    answer = await call(guard, dumps(body), **(request or CHAT))
    return (await guard.usage("127.0.0.1"))[0]["used"], answer


@pytest.mark.parametrize(
    ("asked", "quota", "reserved"),
    [
        ({"max_tokens": 100}, 10**6, 600),
        ({"max_tokens": "100", "max_completion_tokens": 70, "n": 3}, 10**6, 800),
        ({}, 10**6, READ + limits.LLM_EXPECTED_OUTPUT_TOKENS),
        ({"max_tokens": -1, "n": 0}, 10**6, 1524),
        ({}, 1000, 600),
        ({"max_tokens": 9000}, 1000, 9500),
    ],
)
async def test_what_a_request_reserves(asked, quota, reserved):
    used, _ = await used_after(Spy(), {"messages": MESSAGES, **asked}, f"{quota} tokens/day")
    assert used == reserved


def answering(chunks, *headers):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for chunk in chunks:
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body"})

    return app


EVENTS, ZIPPED = (b"content-type", b"text/event-stream"), (b"content-encoding", b"gzip")
USAGE = b'{"usage": {"total_tokens": 1234}}'
FORGED = dumps({"content": [{"input": {"usage": {"total_tokens": 9999}}, "text": USAGE.decode()}]})


@pytest.mark.parametrize("size", [1, 7, 10**6])
@pytest.mark.parametrize(
    ("body", "headers"),
    [
        (USAGE, []),
        (gzip.compress(USAGE), [ZIPPED]),
        (b'{"done": false}\r\n\n%b\n' % USAGE, [(b"content-type", b"application/x-ndjson")]),
        (b": hi\r\ndata: {oops\r\n\r\ndata:%b\r\n\r\ndata: %b\r\n\r\n" % (USAGE, FORGED), [EVENTS]),
        (gzip.compress(b"data: %b\n\ndata: [DONE]\n\n" % USAGE), [EVENTS, ZIPPED]),
    ],
)
async def test_usage_is_read_however_it_comes_and_no_byte_changes(body, headers, size):
    used, answer = await used_after(answering(split(body, size), *headers), {"messages": MESSAGES})
    assert (used, answer.body) == (1234, body)


def events(*documents):
    return [b"data: %b\n\n" % dumps(document) for document in documents]


def anthropics(read, written, cached=0):
    return {"input_tokens": read, "output_tokens": written, "cache_read_input_tokens": cached}


WORD = {"choices": [{"delta": {"content": "word"}}]}
OPENAIS = {"prompt_tokens": 1900, "completion_tokens": 100}
START = {"type": "message_start", "message": {"usage": anthropics(10_000, 1)}}
COMPACTED = {"iterations": [anthropics(150_000, 1900), anthropics(2000, 100)]}
STREAMS = {
    "only an error": (events({"id": 1, "error": {"message": "no", "code": 500}}), 0),
    "an error as text": (events({"error": "no"}), 0),
    "a response that failed": (events({"response": {"error": {"message": "no"}}}), 0),
    "an error of null": (events({"response": {"error": None}}), READ),
    "an error after a word": (events(WORD, {"error": {"message": "no"}}), READ + 1),
    "cached input, told late": (events(START, {"usage": anthropics(100, 50, 9900)}), 10_050),
    "cached input, told twice": (
        events({"usage": OPENAIS | {"cache_read_input_tokens": 1800}}),
        2000,
    ),
    "a compaction": (events(START, {"usage": anthropics(2000, 100) | COMPACTED}), 154_000),
    "a function's arguments": (
        events({"choices": [{"delta": {"function_call": {"arguments": "word" * 9}}}]}),
        READ + 9,
    ),
    "in a choice": (events(WORD, {"choices": [{"usage": OPENAIS}]}), 2000),
    "Groq's": (events(WORD, {"x_groq": {"usage": OPENAIS}}), 2000),
    "SGLang's": (events({"text": "a", "meta_info": OPENAIS}), 2000),
    "SGLang's for a batch": (events([{"meta_info": OPENAIS}] * 3), 6000),
    "llama.cpp's": (events({"timings": {"prompt_n": 9, "cache_n": 90, "predicted_n": 1}}), 100),
    "in two places": (events({"usage": OPENAIS, "x_groq": {"usage": OPENAIS}}), 2000),
}


@pytest.mark.parametrize(("chunks", "charged"), STREAMS.values(), ids=STREAMS)
async def test_a_stream_is_charged_what_it_used_once(chunks, charged):
    assert (await used_after(answering(chunks, EVENTS), {"messages": MESSAGES}))[0] == charged


@pytest.mark.parametrize("preset", ["openai", "anthropic"])
@pytest.mark.parametrize(
    ("path", "asked", "capped"),
    [
        ("/v1/messages", {"max_tokens": 9000}, {"max_tokens": 50}),
        ("/v1/chat/completions", {"model": "llama3"}, {"max_tokens": 50}),
        ("/v1/chat/completions", {"max_completion_tokens": 7}, {"max_tokens": 7}),
        ("/v1/chat/completions", {"model": "gpt-5"}, {"max_completion_tokens": 50}),
        ("/v1/chat/completions", {"model": "openai/o3", "max_completion_tokens": 7}, {}),
        ("/v1/generate", {"sampling_params": {}}, {"sampling_params": {"max_new_tokens": 50}}),
    ],
)
async def test_either_preset_caps_and_counts_both_apis(preset, path, asked, capped):
    async def app(scope, receive, send):
        got.append(json.loads((await receive())["body"]))
        await answering([USAGE])(scope, receive, send)

    got = []
    policy = Policy.preset(preset, quota="9999 tokens/day", limits={"LLM_MAX_OUTPUT_TOKENS": 50})
    guard = LimitsMiddleware(app, policy)
    await call(guard, dumps(asked), request=f"POST {path}")
    assert got == [asked | capped]
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 1234


async def test_an_answer_is_read_in_constant_memory():
    async def discard(message):
        pass

    async def discarding(scope, receive, send):
        await guard(scope, receive, discard)

    chunks = [b'data: {"pad": "', *[b"x" * 65536] * 200, b'", ' + USAGE[1:]]
    guard = LimitsMiddleware(
        answering(chunks, EVENTS), Policy.preset("openai", quota="9999 tokens/day")
    )
    tracemalloc.start()
    await call(discarding, b"{}", **CHAT)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ((await guard.usage("127.0.0.1"))[0]["used"], peak < 2**21) == (1234, True)


@pytest.mark.parametrize("path", ["images/edits", "audio/transcriptions"])
async def test_a_presets_route_with_no_text_to_estimate_is_counted_and_then_held(path):
    guard = LimitsMiddleware(answering([USAGE]), Policy.preset("openai", quota="999 tokens/day"))
    assert [(await call(guard, request=f"POST /v1/{path}")).status for _ in range(2)] == [200, 429]


async def test_what_the_handler_settles_stands():
    async def app(scope, receive, send):
        scope["limits"].settle(tokens=7)
        await answering([USAGE])(scope, receive, send)

    assert (await used_after(app, {"messages": MESSAGES}))[0] == 7


async def test_each_answer_on_a_websocket_counts_and_so_does_one_that_is_cut_off():
    async def app(scope, receive, send):
        while (message := await receive())["type"] == "websocket.receive":
            for event in json.loads(message["text"])["metadata"]:
                await send({"type": "websocket.send", "text": json.dumps(event, indent=1)})

    word, end = {"delta": "word"}, {"response": {"usage": {"total_tokens": 1000}}}
    asks = [(TEXT, [word, end]), (TEXT, [word]), ("", [end]), (TEXT, [word] * 9)]
    texts = [json.dumps({"input": text, "metadata": events}) for text, events in asks]
    guard = LimitsMiddleware(app, Policy.preset("openai", quota="99999 tokens/day"))
    await converse(guard, texts, path="/v1/responses", client=("127.0.0.1", 1))
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 2000 + READ + 9


async def test_an_error_uses_none_when_the_body_is_streamed_too():
    async def app(scope, receive, send):
        await receive()
        await send({"type": "http.response.start", "status": 502, "headers": []})
        await send({"type": "http.response.body"})

    guard = LimitsMiddleware(app, Policy.preset("openai", quota="9999 tokens/day", hold=False))
    await call(guard, dumps({"messages": MESSAGES}), **CHAT)
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 0


async def test_what_a_sockets_handler_settled_is_not_charged_again():
    async def app(scope, receive, send):
        await receive()
        scope["limits"].settle(tokens=7)
        await receive()

    guard = LimitsMiddleware(app, Policy.preset("openai", quota="9999 tokens/day"))
    texts = [json.dumps({"input": TEXT}), "{}"]
    await converse(guard, texts, path="/v1/responses", client=("127.0.0.1", 1))
    assert (await guard.usage("127.0.0.1"))[0]["used"] == 7


async def test_a_reservation_counts_while_it_is_open_and_ends_with_the_answer():
    async def app(scope, receive, send):
        seen.append((await scope["limits"].usage())[0]["used"])
        if len(seen) == 1:
            seen.append(await call(guard, body, **CHAT))
            await answering([USAGE])(scope, receive, send)
            seen.append((await scope["limits"].usage())[0]["used"])  # A background task is next.

    guard, seen = LimitsMiddleware(app, Policy.preset("openai", quota="3000 tokens/day")), []
    body = dumps({"messages": MESSAGES, "max_tokens": 1500})
    answer = await call(guard, body, **CHAT)
    reserved, second, used = seen
    assert (reserved, used) == (READ + 1500, 1234)
    assert (second.status, second.headers["retry-after"]) == (429, "5")
    assert ";r=1000;" in answer.headers["ratelimit"]
