"""One definition, four transports: a real server, and the MCP SDK's own client."""

import json
from base64 import b64encode

import httpx
import pytest
from mcp import Client
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from demo_app.errors import Problem
from demo_app.service import OPERATIONS
from limits_middleware import LimitExceeded, limits
from tests.support.pictures import png_claiming

MEDIA = limits.MAX_MEDIA_BYTES


def compiling(*fragments):
    return "compile_context", {"query": "q", "token_budget": 9, "fragments": list(fragments)}


def image(size):
    return {"media": {"mime": "image/png", "bytes_b64": "A" * size}}


def of_pixels(count):
    return {"media": {"mime": "image/png", "bytes_b64": b64encode(png_claiming(count, 1)).decode()}}


def sized(size):
    return {"m": "x" * (size - len('{"m":""}'))}


def link(relation):
    return {"target": "f_" + "0" * 24, "relation": relation}


# A limit, its pointer, and a call that uses n of it.
CAPS = [
    (
        "MAX_FACT_BYTES",
        "/fact",
        lambda n: ("remember", {"fact": "é" + "x" * (n - 2), "embed": False}),
    ),
    ("MAX_FACT_BYTES", "/text", lambda n: ("remember_extracted", {"text": "x" * n})),
    ("MAX_EMBEDDABLE_TEXT_BYTES", "/fact", lambda n: ("remember", {"fact": "é" + "x" * (n - 2)})),
    (
        "MAX_METADATA_BYTES",
        "/metadata",
        lambda n: ("remember", {"fact": "x", "metadata": sized(n)}),
    ),
    (
        "MAX_METADATA_BYTES",
        "/metadata",
        lambda n: ("remember_extracted", {"text": "x", "metadata": sized(n)}),
    ),
    (
        "MAX_METADATA_BYTES",
        "/fragments/0/metadata",
        lambda n: compiling({"content": "", "metadata": sized(n)}),
    ),
    (
        "MAX_RELATION_BYTES",
        "/relation",
        lambda n: ("relate", {"from": "a", "to": "b", "relation": "x" * n}),
    ),
    (
        "MAX_RELATION_BYTES",
        "/links/0/relation",
        lambda n: ("remember", {"fact": "x", "links": [link("x" * n)]}),
    ),
    ("MAX_LINKS", "/links", lambda n: ("remember", {"fact": "x", "links": [link("x")] * n})),
    ("MAX_TTL_SECONDS", "/ttl_seconds", lambda n: ("remember", {"fact": "x", "ttl_seconds": n})),
    ("MAX_NAME_BYTES", "/name", lambda n: ("entity", {"name": "x" * n})),
    ("MAX_QUERY_CHARS", "/query", lambda n: ("recall", {"query": "😀" * n})),
    ("MAX_CURSOR_BYTES", "/cursor", lambda n: ("list_memories", {"cursor": "x" * n})),
    (
        "MAX_BODY_BUDGET_CHARS",
        "/body_budget",
        lambda n: ("recall", {"query": "q", "body_budget": n}),
    ),
    (
        "MAX_RELATION_BUDGET_CHARS",
        "/relation_budget",
        lambda n: ("recall", {"query": "q", "relation_budget": n}),
    ),
    (
        "MAX_RELATION_EDGE_CAP",
        "/relation_edge_cap",
        lambda n: ("recall", {"query": "q", "relation_edge_cap": n}),
    ),
    ("MAX_FRAGMENTS", "/fragments", lambda n: compiling(*[{"content": "x"}] * n)),
    ("MAX_FRAGMENT_BYTES", "/fragments/0/content", lambda n: compiling({"content": "x" * n})),
    ("MAX_MEDIA_BYTES", "/fragments/0/media/bytes_b64", lambda n: compiling(image(n))),
    (
        "MAX_TOTAL_MEDIA_BYTES",
        "/fragments/16/media/bytes_b64",
        lambda n: compiling(*[image(MEDIA)] * 16, image(n - 16 * MEDIA)),
    ),
    ("MAX_MEDIA_PIXELS", "/fragments/0/media/bytes_b64", lambda n: compiling(of_pixels(n))),
    ("MAX_INGEST_FILES", "/fragments/64/path", lambda n: compiling(*[{"path": "note.txt"}] * n)),
    (
        "MAX_TRANSCRIPT_BYTES",
        "/transcript",
        lambda n: ("compile_transcript", {"query": "q", "token_budget": 9, "transcript": "x" * n}),
    ),
]


async def everywhere(server, memory, name, arguments):
    """The result or problem from HTTP, MCP, the WebSocket and Python."""
    async with httpx.AsyncClient(timeout=60) as http:
        answers = [(await http.post(f"{server.url}/{name}", json=arguments)).json()]
    async with Client(f"{server.url}/mcp") as mcp:
        result = await mcp.call_tool(name, arguments)
        answers.append((result.meta or {}).get("limits/refusal") or result.structured_content)
        assert result.is_error == ("status" in answers[-1])
    async with connect(f"ws://127.0.0.1:{server.port}/ws", proxy=None, compression=None) as socket:
        await socket.send(
            json.dumps({"jsonrpc": "2.0", "method": name, "params": arguments, "id": 0})
        )
        reply = json.loads(await socket.recv())
        answers.append(reply["result"] if "result" in reply else reply["error"]["data"])
    try:
        return [*answers, getattr(memory, name)(**arguments)]
    except LimitExceeded as error:
        return [*answers, error.refusal.to_problem()]
    except Problem as problem:
        return [*answers, problem.to_problem()]


@pytest.mark.parametrize(("limit", "pointer", "make"), CAPS)
async def test_the_same_cap_on_every_transport(server, memory, tmp_path, limit, pointer, make):
    (tmp_path / "root" / "note.txt").write_text("a note")
    cap = int(getattr(limits, limit))
    for answer in await everywhere(server, memory, *make(cap)):
        assert "limit" not in answer
        assert "status" not in answer or limit in (
            "MAX_RELATION_BYTES",
            "MAX_LINKS",
            "MAX_CURSOR_BYTES",
        )
    first, *others = await everywhere(server, memory, *make(cap + 1))
    assert (first["limit"], first["max"], first["pointer"]) == (limit, cap, pointer)
    assert others == [first] * 3


@pytest.mark.parametrize(
    ("limit", "name", "key", "arguments"),
    [
        (limits.MAX_RECALL_LIMIT, "recall", "limit", {"query": "unheard"}),
        (limits.MAX_WHY_HOPS, "why", "max_hops", {"decision": "unheard"}),
        (limits.MAX_WHY_HOPS, "recall_fused", "hops", {"query": "unheard"}),
        (limits.MAX_TOKEN_BUDGET, "compile_context", "token_budget", compiling()[1]),
    ],
)
async def test_a_clamp_is_in_every_answer(server, memory, limit, name, key, arguments):
    for value, clamped in (
        (int(limit), None),
        (limit + 1, {f"/{key}": limit}),
        (10**30, {f"/{key}": limit}),
    ):
        answers = await everywhere(server, memory, name, arguments | {key: value})
        assert [answer.get("clamped") for answer in answers] == [clamped] * 4
        assert "status" not in answers[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_mcp_client_survives_a_huge_call(server, mode):
    async with Client(f"{server.url}/mcp", mode=mode) as mcp:
        assert {tool.name for tool in (await mcp.list_tools()).tools} == set(OPERATIONS)
        for size in (30_000_000, 90_000_000):
            result = await mcp.call_tool("remember", {"fact": "x" * size})
            assert result.is_error
            assert (
                "MAX_FACT_BYTES" if size < 80e6 else "MAX_COMPILE_BODY_BYTES"
            ) in result.content[0].text
        assert not (await mcp.call_tool("remember", {"fact": "Small."})).is_error


def test_an_id_that_comes_last_is_found(server):
    call = {
        "method": "tools/call",
        "params": {"arguments": {"fact": "x" * 30_000_000}, "name": "remember"},
    }
    answer = httpx.post(
        f"{server.url}/mcp", json=call | {"jsonrpc": "2.0", "id": "last"}, timeout=30
    ).json()
    assert (answer["id"], answer["result"]["isError"]) == ("last", True)


def test_a_compile_body_at_its_cap(server):
    body = json.dumps(compiling()[1]).encode().ljust(limits.MAX_COMPILE_BODY_BYTES)
    url = f"{server.url}/compile_context"
    assert httpx.post(url, content=body, timeout=30).status_code == 200
    assert (
        httpx.post(url, content=body + b" ", timeout=30).json()["limit"] == "MAX_COMPILE_BODY_BYTES"
    )


AWKWARD = [
    '"',
    "NEAR(a b) OR * ^c:d -",
    "a\0b",
    "\0",
    "\ud83d",
    "_",
    "'; DROP TABLE facts; --",
    "../..",
    "",
]
AWKWARD += [
    float("nan"),
    10**400,
    -(2**63),
    2**63 - 1,
    -1,
    1.5,
    True,
    None,
    [],
    {"a": float("inf")},
    {"\ud83d": 2**64},
]
VALID = {"fact": "x", "text": "x", "query": "x", "from": "a", "to": "b", "relation": "r", "id": "i"}
VALID |= {
    "decision": "x",
    "name": "x",
    "token_budget": 1,
    "fragments": [],
    "handle": "h",
    "transcript": "x",
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_awkward_arguments_never_give_a_500(server, name):
    keys = OPERATIONS[name].arguments.model_json_schema()["properties"]
    base = {key: VALID[key] for key in keys if key in VALID}
    calls = [base | {key: value} for key in (*keys, "\ud83d") for value in AWKWARD]
    if "fragments" in keys:
        for value in AWKWARD:
            fragments = [
                {"content": "x", key: value} for key in ("content", "metadata", "priority")
            ]
            fragments += [{"path": value}, {"media": {"mime": value, "bytes_b64": value}}]
            calls += [base | {"fragments": [fragment]} for fragment in fragments]
    with httpx.Client() as http:
        for arguments in (*calls, 5, None):
            answer = http.post(f"{server.url}/{name}", content=json.dumps(arguments))
            assert answer.status_code in (200, 404, 422), arguments
            assert answer.is_success or len(answer.content) < 1024


async def test_the_websocket_answers_every_message(server):
    async with connect(f"ws://127.0.0.1:{server.port}/ws", proxy=None) as socket:
        for message, code in {
            "{": -32700,
            "": -32600,
            "[]": -32600,
            '{"id":1,"method":"nothing"}': -32601,
            '{"id":1,"method":"remember","params":{"fact":"\\ud83d"}}': -32602,
        }.items():
            await socket.send(message)
            assert json.loads(await socket.recv())["error"]["code"] == code
        await socket.send('{"method":"remember","params":{"fact":"A quiet notification."}}')
        await socket.send(b'{"id":2,"method":"recall","params":{"query":"notification"}}')
        assert json.loads(await socket.recv())["result"]["memories"]


async def test_another_sites_page_cannot_call_it(server):
    foreign = "https://elsewhere.example"
    assert httpx.post(f"{server.url}/recall", headers={"origin": foreign}).status_code == 403
    with pytest.raises(InvalidStatus):
        await connect(f"ws://127.0.0.1:{server.port}/ws", origin=foreign, proxy=None)


def test_json_as_windows_saves_it(server):
    for encoding in ("utf-8-sig", "utf-16"):
        body = '{\r\n"fact": "Café"\r\n}\r\n'.encode(encoding)
        assert (
            httpx.post(f"{server.url}/remember", content=body).json()["id"]
            == httpx.post(f"{server.url}/remember", json={"fact": "Café"}).json()["id"]
        )
