"""The presets in front of LiteLLM and vLLM: no way round them, and room for what those take."""

import json
from base64 import b64encode

import httpx
import openai
import pytest

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy, Rule
from tests.support.harness import Spy, call, converse, dumps, send
from tests.support.pictures import PICTURES, data_url, picture, png_claiming

BOMB, LONG, MIB = png_claiming(10_000, 10_000), "x" * 1001, 2**20
LIMITS = {"LLM_MAX_TOTAL_TEXT_BYTES": 1000, "LLM_MAX_OUTPUT_TOKENS": 4096}
DEFAULTS = Policy.preset("openai").merge(Policy.preset("anthropic"))
TIGHT = DEFAULTS.merge(Policy(limits=LIMITS))
CHAT, TEXT = "/v1/chat/completions", "LLM_MAX_TOTAL_TEXT_BYTES"
SAID = {"messages": [{"role": "user", "content": LONG}]}


async def outcome(path, body, policy=TIGHT, **options):
    """The limit that refused it, or else what reached the app."""
    refusals = []
    guard = LimitsMiddleware(spy := Spy(), policy, on_refusal=lambda one, _: refusals.append(one))
    await call(
        guard, body if isinstance(body, bytes) else dumps(body), request=f"POST {path}", **options
    )
    if refusals:
        return refusals[0].limit or refusals[0].rule
    return spy.body if isinstance(body, bytes) else json.loads(spy.body)


def part(**members):
    return {"messages": [{"role": "user", "content": [members]}]}


def frames(*images):
    return "data:video/jpeg;base64," + ",".join(b64encode(image).decode() for image in images)


@pytest.mark.parametrize(
    ("path", "body", "limit"),
    [
        (CHAT, {"extra_body": SAID}, TEXT),
        (CHAT, {"extra_body": {"extra_body": SAID}}, TEXT),
        (CHAT, {"extra_body": json.dumps(SAID)}, "shape"),
        (CHAT, {"fallbacks": ["small", SAID]}, TEXT),
        (CHAT, {"n": 10**9}, "LLM_MAX_CHOICES"),
        ("/v1/completions", {"extra_body": {"best_of": "129"}}, "LLM_MAX_CHOICES"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "forbid"),
        ("/tokenize", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "forbid"),
        (CHAT, {"chat_template_kwargs": {"a": [LONG] * 17}}, "LLM_MAX_ARGUMENTS_BYTES"),
        ("/v1/messages", {"thinking": {"budget_tokens": 10_000}}, "LLM_MAX_THINKING_TOKENS"),
        ("/openai/v1/chat/completions", SAID, TEXT),
        ("/cursor/chat/completions", SAID, TEXT),
        ("/engines/a/b/completions", {"prompt": [LONG]}, TEXT),
        ("/anthropic/v1/messages", SAID, TEXT),
        ("/v1/messages/batches", {"requests": [{"params": SAID}]}, "LLM_MAX_BATCH_TEXT_BYTES"),
        ("/v1/chat/completions/batch", {"messages": [SAID["messages"]]}, TEXT),
        ("/invocations", SAID, TEXT),
        ("/score", {"data_2": {"content": [{"image_url": data_url(BOMB)}]}}, "LLM_MAX_PIXELS"),
        ("/v1/embeddings", SAID, TEXT),
        ("/v2/rerank", {"documents": [{"text": LONG}]}, TEXT),
        (CHAT, {"messages": [{"reasoning_content": LONG}]}, TEXT),
        (CHAT, {"messages": [{"thinking_blocks": [{"thinking": LONG}]}]}, TEXT),
        (CHAT, {"messages": [{"not invented yet": [[{"a": LONG}]]}]}, TEXT),
        (CHAT, {"tools": [{"function": {"parameters": {"a": {"enum": [LONG]}}}}]}, TEXT),
        ("/v1/messages", part(source={"url": data_url(BOMB)}), "LLM_MAX_PIXELS"),
        (CHAT, part(video_url={"url": frames(PICTURES["jpeg"], BOMB)}), "LLM_MAX_PIXELS"),
        (CHAT, part(video=[data_url(BOMB)]), "LLM_MAX_PIXELS"),
        (
            CHAT,
            part(video_url={"url": frames(*[png_claiming(9000, 9000)] * 30)}),
            "LLM_MAX_TOTAL_PIXELS",
        ),
        (CHAT, part(video_url={"url": frames() + "," * 10**6}), "image"),
        (CHAT, part(image_url={"url": "file:///etc/passwd"}), "image"),
        (CHAT, part(image_url="/etc/passwd"), "image"),
    ],
)
async def test_there_is_no_way_round(path, body, limit):
    assert await outcome(path, body) == limit


@pytest.mark.parametrize(
    ("path", "body", "changes"),
    [
        (CHAT, {}, {"max_tokens": 4096}),
        (CHAT, {"model": "gpt-5"}, {"max_completion_tokens": 4096}),
        (CHAT, {"max_tokens": 5}, {}),
        (CHAT, {"max_completion_tokens": None, "max_tokens": 5}, {}),
        (CHAT, {"max_tokens": None, "max_output_tokens": 5}, {"max_tokens": 4096}),
        (CHAT, {"max_tokens": 5, "extra_body": {"a": 1}}, {}),
        (
            CHAT,
            {"max_tokens": 5, "extra_body": {"max_tokens": 99999}},
            {"extra_body": {"max_tokens": 4096}},
        ),
        (
            CHAT,
            {"max_tokens": 5, "extra_body": {"max_tokens": None}},
            {"extra_body": {"max_tokens": 4096}},
        ),
        (CHAT, {"max_completion_tokens": 0}, {"max_tokens": 4096}),
        (CHAT, {"max_tokens": "inf"}, {"max_tokens": 4096}),
        ("/v1/messages/batches", {"requests": [{"params": {"max_tokens": 5}}] * 11_000}, {}),
        ("/v1/completions", {}, {"max_tokens": 4096}),
        ("/v1/responses", {"type": "other"}, {"max_output_tokens": 4096}),
        (
            "/v1/messages",
            {"max_tokens": 20_000, "thinking": {"budget_tokens": 4095}},
            {"max_tokens": 4096},
        ),
        ("/v1/messages/count_tokens", {}, {}),
        (
            "/v1/messages/batches",
            {"requests": [{"params": {}}]},
            {"requests": [{"params": {"max_tokens": 4096}}]},
        ),
        ("/v1/embeddings", {}, {}),
        ("/rooms/1/messages", SAID, {}),
    ],
)
async def test_the_output_cap_holds_whatever_the_request_names(path, body, changes):
    assert await outcome(path, body) == body | changes


def test_a_default_of_the_users_own_goes_into_the_field_that_it_names():
    preset = Policy.preset("openai", limits={"LLM_MAX_OUTPUT_TOKENS": 9})
    fields = {"max_completion_tokens": Rule(clamp_max=9, default=9)}
    own = RoutePolicy(preset.routes[0].match, fields=fields)
    _, spy = send(preset.merge(Policy([own])), b"{}", request=f"POST {CHAT}")
    assert json.loads(spy.body) == {"max_completion_tokens": 9}


async def test_a_repeated_key_cant_take_the_cap_away():
    seen = await outcome(CHAT, b'{"max_tokens": 5, "max_tokens": null}')
    assert json.loads(seen)["max_tokens"] == 4096


async def heard_over_a_socket(policy, path, *events):
    async def listen(scope, receive, send):
        while (message := await receive())["type"] == "websocket.receive":
            heard.append(json.loads(message["text"]))

    heard = []
    sent = await converse(LimitsMiddleware(listen, policy), map(json.dumps, events), path=path)
    return heard, [message["reason"].partition(":")[0] for message in sent]


async def test_responses_over_a_websocket_have_their_rules():
    create, cap = {"type": "response.create"}, {"max_output_tokens": 4096}
    events = (
        create,
        {"type": "response.cancel"},
        create | {"response": {}},
        create | {"input": LONG},
    )
    heard, closed = await heard_over_a_socket(TIGHT, "/v1/responses", *events)
    assert (heard, closed) == ([create | cap, events[1], create | cap | {"response": cap}], [TEXT])


@pytest.mark.parametrize(
    "body",
    [
        part(audio_url={"url": "data:audio/wav;base64," + "AAAA" * MIB}),
        part(image_url={"url": "gs://bucket/a.png"}),
        part(
            image_url={"url": "data:application/pdf;base64," + b64encode(b"%PDF-1.7" * 9).decode()}
        ),
        part(image_url=data_url(PICTURES["heic"], "heic")),
        part(video_url={"url": frames(*[picture("JPEG")] * 32)}),
        part(type="tool_use", input={"image_url": "cat.png", "type": {"data": 1}}),
        {"prompt": {"variables": {"image": "a red fox", "tools": "hammer, saw"}}},
        {"n": 128, "chat_template": None, "chat_template_kwargs": {"enable_thinking": False}},
    ],
)
async def test_what_gateways_take_passes_unchanged(body):
    assert await outcome(CHAT, body, DEFAULTS) == body


async def test_a_realtime_append_of_nine_mib_passes():
    append = {"type": "input_audio_buffer.append", "audio": "AAAB" * (9 * MIB // 3)}
    assert await heard_over_a_socket(DEFAULTS, "/v1/realtime", append) == ([append], [])


async def test_the_sdks_own_chunked_upload_passes():
    async def api(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        paths.append(scope["path"])
        headers = [(b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b'{"id": "u"}'})

    paths, transport = [], httpx.ASGITransport(LimitsMiddleware(api, DEFAULTS))
    client = openai.AsyncOpenAI(
        api_key="k",
        base_url="http://127.0.0.1/v1",
        http_client=httpx.AsyncClient(transport=transport),
    )
    size = 64 * MIB + 1
    await client.uploads.upload_file_chunked(
        file=bytes(size), filename="a", bytes=size, mime_type="text/plain", purpose="batch"
    )
    assert paths.count("/v1/uploads/u/parts") == 2


@pytest.mark.parametrize(
    ("path", "name", "content", "limit"),
    [
        ("/v1/images/edits", "image[0]", BOMB, "LLM_MAX_PIXELS"),
        ("/v1/images/edits", "image[0]", PICTURES["png"] + bytes(3 * MIB), None),
        *(("/v1/files", "file", PICTURES[kind], None) for kind in ("heic", "tiff", "bmp")),
    ],
    ids=lambda value: str(value)[:16],
)
async def test_images_in_forms(path, name, content, limit):
    request = httpx.Request("POST", "http://x", files={name: ("a", content)})
    headers = {"content-type": request.headers["content-type"]}
    assert await outcome(path, request.read(), DEFAULTS, headers=headers) == (
        limit or request.read()
    )


async def test_a_policy_that_is_merged_over_a_preset_holds_beside_it():
    assert await outcome(CHAT, SAID, DEFAULTS.merge(Policy(max_body=1000))) == "max_body"
    wide = TIGHT.merge(Policy([RoutePolicy("/api/{rest:path}", max_concurrent=4)]))
    for path in ("/api/chat/completions", "/api/a/b/chat/completions", "/api/v1/messages"):
        assert await outcome(path, SAID, wide) == TEXT
    own = {"chat_template": Rule(forbid=False), "messages[*].content": Rule(max_bytes=5)}
    allowing = DEFAULTS.merge(Policy([RoutePolicy(f"POST {CHAT}", fields=own)]))
    body = part(text="longer than five") | {"chat_template": "x"}
    assert await outcome(CHAT, body, allowing) == body
    assert await outcome(CHAT, SAID, allowing) == "max_bytes"


@pytest.mark.parametrize(
    ("given", "upload", "body"),
    [({}, 512 * MIB, 513 * MIB), ({"LLM_MAX_FILE_BYTES": 5, "LLM_MAX_BODY": 9}, 5, 9)],
)
def test_uploads_follow_the_limits_that_were_changed(given, upload, body):
    limits = Policy.preset("openai", limits=given).limits
    assert (upload, body) == (limits.LLM_MAX_UPLOAD_BYTES, limits.LLM_MAX_UPLOAD_BODY)
