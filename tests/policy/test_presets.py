"""The presets, with the vendors' own packages as clients."""

import asyncio
import json
from base64 import b64encode

import anthropic
import openai
import pytest
from anthropic.types import MessageCountTokensParams, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from anthropic.types.messages import batch_create_params
from openai.types import CompletionCreateParams, EmbeddingCreateParams
from openai.types.chat import CompletionCreateParams as ChatParams
from openai.types.responses import ResponseCreateParams

from benchmarks.servers import running
from limits_middleware import LimitsMiddleware, Policy, PolicyError
from limits_middleware.cli.main import main
from tests.support.harness import COMMAND, Spy, call, dumps, send
from tests.support.pictures import PICTURES, data_url, png_claiming
from tests.support.sdk_samples import leaves, nested

PNG, BOMB = PICTURES["png"], png_claiming(10_000, 10_000)
REQUEST_TYPES = [
    ("openai", "/v1/chat/completions", ChatParams),
    ("openai", "/completions", CompletionCreateParams),
    ("openai", "/v1/responses", ResponseCreateParams),
    ("openai", "/embeddings", EmbeddingCreateParams),
    ("anthropic", "/v1/messages", message_create_params.MessageCreateParams),
    ("anthropic", "/v1/messages/batches", batch_create_params.BatchCreateParams),
    ("anthropic", "/messages", beta_params.MessageCreateParams),
    ("anthropic", "/v1/messages/count_tokens", MessageCountTokensParams),
]
SMALL = """
idle_timeout = 2.5
[limits]
LLM_MAX_TEXT_BYTES = 1000
LLM_MAX_TOTAL_TEXT_BYTES = 2500
LLM_MAX_IMAGE_BYTES = 20_000
LLM_MAX_FILE_BYTES = 20_000
LLM_MAX_TOTAL_PIXELS = 130_000
LLM_MAX_OUTPUT_TOKENS = 100
"""


def is_image(path):
    return path[-1] == "image_url" or path[-2:] in (("image_url", "url"), ("source", "url"))


def is_file(path):
    return is_image(path) or path[-2:] == ("source", "data") or path[-1] == "file_data"


def statuses(policy, path, bodies):
    async def each():
        guarded = LimitsMiddleware(spy := Spy(), policy)
        answers = [await call(guarded, body, request=f"POST {path}") for body in bodies]
        assert [c["body"] for c in spy.calls] == [
            body for body, answer in zip(bodies, answers, strict=True) if answer.status == 200
        ]
        return [answer.status for answer in answers]

    return asyncio.run(each())


@pytest.mark.parametrize(("name", "path", "kind"), REQUEST_TYPES)
def test_everything_that_an_sdk_can_send_is_admitted_unchanged(name, path, kind):
    samples = [(at, data_url(PNG) if is_image(at) else value) for at, value in leaves(kind)]
    bodies = list(dict.fromkeys(dumps(nested(at, value)) for at, value in samples))
    assert len(bodies) > 5
    outcomes = zip(bodies, statuses(Policy.preset(name), path, bodies), strict=True)
    assert [body[:200] for body, status in outcomes if status != 200] == []


# These aren't shown to a model. Each is bounded by itself, and is no part of the text's total.
SETTINGS = {
    *("model", "user", "metadata", "stop", "stop_sequences", "safety_identifier", "modalities"),
    *(
        "prompt_cache_key",
        "prompt_cache_options",
        "background_options",
        "audio",
        "moderation",
        "web_search_options",
    ),
    *("tool_choice", "function_call", "conversation", "previous_response_id", "reasoning", "betas"),
    *("storage_routing", "container", "inference_geo", "fallback_credit_token", "fallbacks"),
    *(
        "mcp_servers",
        "resumption",
        "thread",
        "diagnostics",
        "user_profile_id",
        "workspace_id",
        "custom_id",
    ),
}
LABELS = {"detail", "format", "type", "role", "media_type", "encrypted_content", "signature"}
MEDIA = {"audio_url", "video_url", "file_url", "input_audio", "result"}


@pytest.mark.parametrize(("name", "path", "kind"), REQUEST_TYPES)
def test_every_text_is_in_the_total_and_every_image_measured(name, path, kind):
    def limits_met(places, value, **limits):
        guard = LimitsMiddleware(Spy(), Policy.preset(name, limits=limits), on_refusal=note)
        for at in places:
            met[:] = [None]
            asyncio.run(call(guard, dumps(nested(at, value)), request=f"POST {path}"))
            yield at, met[-1]

    def note(refusal, scope):
        met.append(refusal.limit)

    met, places = [], {at for at, value in leaves(kind) if value == "text"}
    files = {at for at in places if is_file(at) or MEDIA & {*at[-2:]}}
    others = {
        at
        for at in places - files
        if SETTINGS & {at[0], *at[2:4] * (at[0] == "requests")} or at[-1] in LABELS
    }
    found = limits_met(places - files - others, "x" * 99, LLM_MAX_TOTAL_TEXT_BYTES=98)
    assert [at for at, limit in found if not str(limit).endswith("_TEXT_BYTES")] == []
    assert [
        at for at, limit in limits_met(files, data_url(BOMB)) if limit != "LLM_MAX_PIXELS"
    ] == []
    found = limits_met(others, "x" * 99, LLM_MAX_OTHER_BYTES=98, LLM_MAX_TEXT_BYTES=98)
    assert {at[-1] for at, limit in found if limit is None} <= {"encrypted_content", "signature"}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Each preset under ``serve``, with small limits from a file."""
    (file := tmp_path_factory.mktemp("presets") / "limits.toml").write_text(SMALL)

    def serve(name):
        serve = [*COMMAND, "serve", "tests.support.echo:echo", "--port", "{port}"]
        return running([*serve, "--preset", name, "--policy", file])

    with serve("openai") as first, serve("anthropic") as second:
        yield (
            openai.OpenAI(base_url=f"{first.url}/v1", api_key="k", max_retries=0),
            anthropic.Anthropic(base_url=second.url, api_key="k", max_retries=0),
        )


def ask_openai(client, texts=(), images=(), **options):
    parts = [{"type": "text", "text": text} for text in texts]
    parts += [{"type": "image_url", "image_url": {"url": data_url(data)}} for data in images]
    create = client.chat.completions.with_raw_response.create
    return create(model="m", messages=[{"role": "user", "content": parts}], **options)


def ask_anthropic(client, texts=(), images=(), max_tokens=9):
    parts = [{"type": "text", "text": text} for text in texts]
    for data in images:
        source = {"type": "base64", "media_type": "image/png", "data": b64encode(data).decode()}
        result = [{"type": "image", "source": source}]
        parts.append({"type": "tool_result", "tool_use_id": "1", "content": result})
    create = client.messages.with_raw_response.create
    return create(model="m", messages=[{"role": "user", "content": parts}], max_tokens=max_tokens)


@pytest.mark.parametrize(("vendor", "ask"), [(0, ask_openai), (1, ask_anthropic)])
@pytest.mark.parametrize(
    ("content", "limit"),
    [
        ({"texts": ["x" * 1001]}, "LLM_MAX_TEXT_BYTES"),
        ({"texts": ["x" * 1000] * 3}, "LLM_MAX_TOTAL_TEXT_BYTES"),
        ({"images": [PNG + bytes(20_000)]}, "LLM_MAX_IMAGE_BYTES|LLM_MAX_FILE_BYTES"),
        ({"images": [BOMB]}, "LLM_MAX_PIXELS"),
        ({"images": [PNG] * 3}, "LLM_MAX_TOTAL_PIXELS"),
    ],
)
def test_each_sdk_shows_our_message(served, vendor, ask, content, limit):
    assert ask(served[vendor], ["x" * 1000] * 2, [PNG] * 2).status_code == 200
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=limit) as caught:
        ask(served[vendor], **content)
    assert caught.value.status_code == 413
    if ask is ask_anthropic:
        assert caught.value.body["error"]["type"] == "request_too_large"


LINKED = {"source": {"data": "https://example.com/a.png"}}


@pytest.mark.parametrize(
    ("name", "path"), [("openai", "/chat/completions"), ("anthropic", "/messages")]
)
@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("LLM_MAX_BODY", {"model": "x" * 99}),
        ("LLM_MAX_MESSAGES", {"messages": [{}] * 31}),
        ("LLM_MAX_TOOLS", {"tools": [{}] * 31}),
        ("LLM_MAX_FILES", {"messages": [{"content": [LINKED] * 31}]}),
        ("LLM_MAX_TOTAL_FILE_BYTES", {"messages": [{"content": [LINKED] * 2}]}),
        ("LLM_MAX_OTHER_BYTES", {"user": "x" * 31}),
        ("LLM_MAX_OTHER_ITEMS", {"stop": ["x"] * 31}),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_other_limits(name, path, limit, content):
    answer, _ = send(
        Policy.preset(name, limits={limit: 30}), dumps(content), request=f"POST {path}"
    )
    assert f"({limit})" in answer.json["error"]["message"]


def test_uploads(served):
    client = served[0]
    client.files.create(file=("a.pdf", b"%PDF-1.7"), purpose="user_data")
    client.audio.transcriptions.create(file=("a.wav", b"RIFF\0\0\0\0WAVE"), model="m")
    client.images.edit(image=[("a.png", PNG)] * 2, prompt="p")
    for upload in (
        lambda: client.files.create(file=("a.png", BOMB), purpose="vision"),
        lambda: client.images.edit(image=("a.png", BOMB), prompt="p"),
        lambda: client.images.edit(image=[("a.png", PNG), ("b.png", BOMB)], prompt="p"),
        lambda: client.images.edit(image=("a.png", PNG), mask=("b.png", BOMB), prompt="p"),
    ):
        with pytest.raises(openai.APIStatusError, match="LLM_MAX_PIXELS"):
            upload()
    with pytest.raises(openai.APIStatusError, match="LLM_MAX_UPLOAD_BYTES"):
        client.audio.transcriptions.create(file=("a.wav", bytes(20_001)), model="m")


@pytest.mark.parametrize("key", ["max_tokens", "max_completion_tokens", "max_output_tokens"])
@pytest.mark.parametrize(("asked", "given"), [(99, 99), (10**6, 100), (-1, 100)])
def test_one_limit_clamps_every_spelling_of_the_output_tokens(served, key, asked, given):
    answer = ask_openai(served[0], ["hi"], extra_body={key: asked})
    assert json.loads(answer.text)[key] == given
    _, spy = send(Policy.preset("openai"), body := dumps({key: asked}), request="POST /responses")
    assert spy.body == body  # the limit is off until it is given a value


def test_anthropics_output_tokens(served):
    assert (
        ask_anthropic(served[1], ["hi"], max_tokens=999).http_response.json()["max_tokens"] == 100
    )


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_a_body_of_nearly_32_mib_is_admitted(name):
    text = b64encode(PNG + bytes(5 * 2**20)).decode()
    part = {"image_url": text} if name == "openai" else {"source": {"data": text}}
    body = dumps({"messages": [{"content": [part] * 4}, {"content": "x" * 5 * 2**20}]})
    path = "/v1/chat/completions" if name == "openai" else "/v1/messages"
    assert statuses(Policy.preset(name), path, [body, body + b" " * 2**20]) == [200, 413]


def test_toml_a_prefix_and_routes_of_ones_own(tmp_path):
    (file := tmp_path / "limits.toml").write_text(
        'preset = "OpenAI"\nprefix = "/api/"\n[limits]\nLLM_MAX_TOOLS = 1\n'
        '[[route]]\nmatch = "POST /api/v1/chat/completions"\nfields.n = { clamp_max = 1 }\n'
    )
    policy, options = Policy.from_toml(file), {"request": "POST /api/v1/chat/completions"}
    assert json.loads(send(policy, b'{"n": 5}', **options)[1].body) == {"n": 1}
    assert send(policy, b'{"tools": [1, 2]}', **options)[0].json["error"]["param"] == "tools"
    assert send(policy, b'{"tools": [1, 2]}', request="POST /v1/chat/completions")[0].status == 200
    with pytest.raises(PolicyError, match="Did you mean 'anthropic'"):
        Policy.preset("antropic")


@pytest.mark.parametrize("vendor", [0, 1])
def test_the_load_tool_finds_that_a_preset_holds(served, vendor, tmp_path, capsys):
    name = ("openai", "anthropic")[vendor]
    (file := tmp_path / "limits.toml").write_text(f'preset = "{name}"\n{SMALL}')
    url = str(served[vendor].base_url).removesuffix("/v1/")
    assert main(["load", url, "--policy", str(file), "--duration", "0"]) == 0, (
        capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("count", "content"),
    [(100_000, "Hello"), (1501, [{"type": "image", "source": {"url": "https://a.test/a.png"}}])],
)
def test_the_vendors_largest_batches_pass(count, content):
    params = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": content}]}
    body = dumps({"requests": [{"custom_id": "a", "params": params}] * count})
    policy = Policy.preset("anthropic", limits={"LLM_MAX_OUTPUT_TOKENS": 4096})
    assert send(policy, body, request="POST /v1/messages/batches")[0].status == 200


@pytest.mark.parametrize(
    "text", ["Image size (px),name\n640,a", "#define max_width 80\n", "Image type: a good image"]
)
def test_text_that_begins_like_an_image_is_text(text):
    for data in (text, b64encode(text.encode() * 50).decode()):
        source = {"type": "text", "media_type": "text/plain", "data": data}
        body = dumps({"messages": [{"content": [{"type": "document", "source": source}]}]})
        assert send(Policy.preset("anthropic"), body, request="POST /v1/messages")[0].status == 200


@pytest.mark.parametrize(
    ("limit", "met"),
    [
        ("LLM_MAX_BODY", "LLM_MAX_BATCH_BODY"),
        ("LLM_MAX_FILES", "LLM_MAX_BATCH_FILES"),
        ("LLM_MAX_TOTAL_FILE_BYTES", "LLM_MAX_BATCH_FILE_BYTES"),
        ("LLM_MAX_TOTAL_PIXELS", "LLM_MAX_BATCH_PIXELS"),
        ("LLM_MAX_BATCH_VALUES", "LLM_MAX_BATCH_VALUES"),
    ],
)
def test_a_limit_that_is_tightened_for_one_request_holds_for_a_batch(limit, met):
    image = {"type": "image", "source": {"data": b64encode(png_claiming(9, 9)).decode()}}
    body = dumps({"requests": [{"params": {"messages": [{"content": [image]}]}}] * 3})
    refusals = []
    policy = Policy.preset("anthropic", limits={limit: 2})
    guard = LimitsMiddleware(Spy(), policy, on_refusal=lambda one, _: refusals.append(one.limit))
    asyncio.run(call(guard, body, request="POST /v1/messages/batches"))
    assert refusals == [met]


def test_a_merged_policys_errors_replace_the_presets():
    policy = Policy.preset("openai").merge(Policy(errors="problem"))
    answer, _ = send(policy, b"[" * 200, request="POST /v1/chat/completions")
    assert answer.json["rule"] in ("max_depth", "shape")
