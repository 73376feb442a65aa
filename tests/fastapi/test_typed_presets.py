"""A preset suits an app that has typed bodies, and loosens nothing that the app says."""

from typing import Annotated

import anthropic
import openai
import pytest
from fastapi import Body, FastAPI, Request, UploadFile
from fastapi.testclient import TestClient
from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from benchmarks.servers import asgi, running
from limits_middleware import Policy, RoutePolicy, Rule, protect

CHAT = "/v1/chat/completions"
HELLO = {"model": "m", "messages": [{"role": "user", "content": "Hello"}]}


class Message(BaseModel):
    role: str
    content: Annotated[str, Rule(max_bytes=100)]


class Chat(BaseModel):
    model_config = ConfigDict(extra="forbid")
    model: Annotated[str, Field(max_length=50)]
    messages: list[Message] | str


def serving(kind, policy, path=CHAT):
    app = protect(FastAPI(), policy)

    @app.post(path)
    def chat(body: kind):
        return body

    return TestClient(app)


def saying(text):
    return HELLO | {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(("name", "path"), [("openai", CHAT), ("anthropic", "/v1/messages")])
def test_a_typed_chat_passes_and_the_tighter_cap_holds(name, path):
    client = serving(Chat, Policy.preset(name), path)
    assert client.post(path, json=HELLO).json() == HELLO
    assert client.post(path, json=HELLO | {"messages": "Hello"}).status_code == 200
    assert "100 bytes" in client.post(path, json=saying("x" * 101)).json()["error"]["message"]
    tighter = serving(Chat, Policy.preset(name, limits={"LLM_MAX_TEXT_BYTES": 9}), path)
    assert "LLM_MAX_TEXT_BYTES" in tighter.post(path, json=saying("x" * 10)).text


@pytest.mark.parametrize("name", ["openai", "anthropic"])
def test_an_app_starts_with_any_of_a_presets_routes(name):
    async def takes_a_file(file: UploadFile): ...

    async def takes_anything(request: Request): ...

    preset = Policy.preset(name, quota="999 tokens/day")
    for handler in (takes_a_file, takes_anything):
        app = protect(FastAPI(), preset)
        for method, path in (match.split() for route in preset.routes for match in route.matches):
            if method == "POST" and path.startswith("/v1/"):
                app.post(path)(handler)
        with TestClient(app) as http:
            assert http.post("/v1/files", files={"file": b"a"}).status_code == 200
            assert http.get("/openapi.json").status_code == 200


def test_only_the_users_own_rule_replaces_the_apps():
    own = RoutePolicy(f"POST {CHAT}", fields={"messages[*].content": Rule(max_bytes=200)})
    client = serving(Chat, Policy.preset("openai").merge(Policy([own])))
    assert [client.post(CHAT, json=saying("x" * n)).status_code for n in (200, 201)] == [200, 413]


def test_the_apps_own_upload_route_keeps_its_rule():
    app = protect(FastAPI(), Policy.preset("openai"))

    @app.post("/files")
    def upload(file: Annotated[UploadFile, Rule(max_bytes="1 KiB")]): ...

    answers = (TestClient(app).post("/files", files={"file": b"x" * n}) for n in (1024, 1025))
    assert [answer.status_code for answer in answers] == [200, 413]
    client = serving(Message, Policy.preset("openai"), "/files")
    answers = (client.post("/files", json={"role": "", "content": "x" * n}) for n in (100, 101))
    assert [answer.status_code for answer in answers] == [200, 413]


@pytest.mark.parametrize(
    ("fields", "got"),
    [
        ({}, {}),
        ({"max_tokens": (int | None, None)}, {"max_tokens": 500}),
        ({"max_tokens": (int, 16)}, {"max_tokens": 16}),
        ({"max_tokens": (int, 9000)}, {"max_tokens": 500}),
        ({"max_tokens": (int | None, Field(None, le=100))}, {"max_tokens": None}),
        ({"max_tokens": (Annotated[int | None, Rule(clamp_max=9)], None)}, {"max_tokens": 9}),
        ({"max_tokens": (Annotated[int | None, Rule(max_value=9)], None)}, {"max_tokens": 9}),
    ],
)
def test_the_output_cap_is_put_only_where_the_model_takes_it(fields, got):
    policy = Policy.preset("openai", limits={"LLM_MAX_OUTPUT_TOKENS": 500})
    client = serving(create_model("Capped", __base__=Chat, **fields), policy)
    assert client.post(CHAT, json=HELLO).json() == HELLO | got


def typed_api():
    class Request(Chat):
        max_tokens: int = 16

    app = protect(FastAPI(), Policy.preset("openai").merge(Policy.preset("anthropic")))

    @app.post(CHAT)
    def complete(request: Request):
        return {"choices": [{"message": request.messages[0]}]}

    @app.post("/v1/messages")
    def answer(request: Request):
        return {"content": [{"type": "text", "text": request.messages[0].content}]}

    return app


def test_the_real_sdks_can_call_a_typed_api():
    with running(asgi("uvicorn", f"{__name__}:typed_api", "--factory")) as server:
        chats = openai.OpenAI(base_url=f"{server.url}/v1", api_key="k").chat.completions
        messages = anthropic.Anthropic(base_url=server.url, api_key="k").messages
        assert chats.create(**HELLO).choices[0].message.content == "Hello"
        assert messages.create(**HELLO, max_tokens=9).content[0].text == "Hello"
        with pytest.raises(openai.APIStatusError, match="larger than 100 bytes"):
            chats.create(**saying("x" * 101))
        with pytest.raises(anthropic.APIStatusError, match="larger than 100 bytes"):
            messages.create(**saying("x" * 101), max_tokens=9)


CAPPED = Policy.preset("openai", limits={"LLM_MAX_OUTPUT_TOKENS": 500})


class Checked(Chat):
    @model_validator(mode="before")
    @classmethod
    def look(cls, given):
        return given


@pytest.mark.parametrize(
    "kind", [Checked, Chat | create_model("Other", __base__=Chat, max_tokens=(int, 9000))]
)
def test_the_output_cap_is_kept_from_a_model_behind_a_validator_or_in_a_union(kind):
    assert serving(kind, CAPPED).post(CHAT, json=HELLO).status_code == 200


def test_the_output_cap_follows_parameters_that_are_embedded():
    app = protect(FastAPI(), CAPPED)

    @app.post(CHAT)
    def chat(messages: list[Message], max_tokens: int = Body(16)):
        return max_tokens

    assert TestClient(app).post(CHAT, json=HELLO).json() == 16


def test_the_app_may_name_its_uploads_as_it_likes():
    app = protect(FastAPI(), Policy.preset("openai"))

    @app.post("/files")
    def upload(documents: list[UploadFile]): ...

    assert TestClient(app).post("/files", files={"documents": b"x" * 3_000_000}).status_code == 200
