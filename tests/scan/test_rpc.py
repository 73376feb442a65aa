import gzip
import itertools
import json
import random

import anyio
import pytest

from limits_middleware import Limit, LimitExceeded, LimitsMiddleware, Policy, RoutePolicy, Rule
from tests.support import samples
from tests.support.harness import Spy, call, converse, dumps, passes, route, send, split, verdict
from tests.support.rpc import MCP, RPC, RULES, problem, tool_call


def why(policy, message, **options):
    found = problem(
        verdict(policy, message if isinstance(message, bytes) else dumps(message), **options)
    )
    return found["rule"], found.get("pointer")


def orders(message):
    for params in itertools.permutations(message["params"].items()):
        for keys in itertools.permutations(["id", "method", "params"]):
            yield dumps({key: dict(params) if key == "params" else message[key] for key in keys})


def test_a_refused_tool_call_is_a_result_in_any_key_order():
    for body in orders(tool_call({"fact": "12345"})):
        reply = verdict(MCP, body)
        assert reply["id"] == 0
        assert reply["result"] == {
            "content": [{"type": "text", "text": "fact is larger than 4 bytes."}],
            "isError": True,
            "resultType": "complete",
            "_meta": {"limits/refusal": problem(reply)},
        }
        assert problem(reply)["pointer"] == "/fact"
    answer, _ = send(MCP, body)
    assert (answer.status, answer.headers["content-type"]) == (200, "application/json")


def test_rules_are_chosen_by_the_body_in_any_key_order():
    policy = route(tools={"remember": {"fact": Rule(max_bytes=20)}}, max_string_bytes=10)
    for body in orders(tool_call({"fact": "x" * 20})):
        assert passes(policy, body, headers={"mcp-name": "other"})
    for body in orders(tool_call({"fact": "x" * 11}, "other")):
        assert why(policy, body, headers={"mcp-name": "remember"}) == ("max_string_bytes", "/fact")
    for body in orders(tool_call({"limit": 9})):
        assert verdict(MCP, body) == body.replace(b"9", b"5")
    assert (
        why(MCP, dumps(tool_call({"fact": "12345"})).replace(b"rem", rb"\u0072em"))[0]
        == "max_bytes"
    )
    assert passes(MCP, dumps(tool_call({"fact": "12345"}, method="prompts/get")))


@pytest.mark.parametrize(
    "message",
    [
        {"id": 1, "method": "initialize", "params": {"capabilities": {}}},
        {"method": "notifications/initialized"},
        {"id": 1, "result": {"fact": "12345"}},
        {"id": 1, "method": "tools/call", "params": {"name": "remember"}},
        {"id": 1, "method": ["x"], "params": {"name": 5, "arguments": [1]}},
        [],
        "text",
    ],
)
def test_other_messages_pass(message):
    assert passes(MCP, dumps(message))


def test_jsonrpc_errors():
    reply = verdict(RPC, dumps({"params": {"fact": "12345"}, "method": "remember", "id": "é"}))
    assert (reply["id"], reply["error"]["code"], problem(reply)["pointer"]) == (
        "é",
        -32602,
        "/fact",
    )
    assert why(RPC, {"id": 1, "method": "remember", "params": ["12345"]}) == ("shape", "")
    reply = verdict(RPC, b'{"id":7,"method":"remember","params":{,}}')
    assert (reply["id"], reply["error"]["code"]) == (7, -32700)


@pytest.mark.parametrize(
    "given", [..., None, "x" * 10_000, "é" * 40, [1], True, float("nan"), 10**200]
)
def test_without_a_usable_id_the_status_is_the_refusals(given):
    message = {k: v for k, v in tool_call({"fact": "12345"}, id=given).items() if v is not ...}
    answer, _ = send(MCP, dumps(message))
    assert (answer.status, answer.json["id"], answer.json["error"]["code"]) == (413, None, -32602)
    assert answer.headers["content-type"] == "application/json"


def test_a_clients_own_response_is_not_answered_with_its_id():
    answer, _ = send(route(format="mcp", max_depth=2), dumps({"id": 1, "result": [[]]}))
    assert (answer.status, answer.json["id"]) == (422, None)


def test_the_longest_reply_is_under_a_kibibyte():
    policy = route(format="mcp", max_container_items=Limit("L" * 64, 5, hint="Please. " * 99))
    value = list(range(6))
    for _ in range(9):
        value = {"\0" * 99: value}
    answer, _ = send(policy, dumps(tool_call(value, id="i" * 98)))
    assert answer.status == 200
    assert len(answer.body) < 1024


@pytest.mark.parametrize(
    "arguments", [{"fact": "x" * 300_000}, {"z": "x" * 300_000}, {"z": 10**2000}]
)
@pytest.mark.parametrize("how", ["declared", "chunked", "gzip", "utf-16"])
def test_the_id_is_found_after_the_violation(arguments, how):
    policy = route(tools={"remember": RULES}, max_body=100_000)
    message = {
        "params": {"arguments": arguments, "name": "remember"},
        "method": "tools/call",
        "id": 9,
    }
    body = json.dumps(message).encode("utf-16" if how == "utf-16" else "utf-8")
    body = gzip.compress(body) if how == "gzip" else body
    headers = {"content-encoding": "gzip"} if how == "gzip" else {}
    answer, _ = send(policy, body if how == "declared" else split(body, 9000), headers=headers)
    assert (answer.status, answer.json["id"], answer.json["result"]["isError"]) == (200, 9, True)
    assert answer.receives_before_answer == answer.receives
    assert "connection" not in answer.headers


def test_the_search_for_an_id_is_bounded():
    policy = Policy([RoutePolicy("/x", format="mcp")], max_body=1000, max_drain=200_000)
    body = dumps({"method": "tools/call", "params": "x" * 900_000, "id": 1})
    for chunks, headers in (
        (split(body, 1000), {}),
        ([gzip.compress(body)], {"content-encoding": "gzip"}),
    ):
        answer, _ = send(policy, chunks, headers=headers)
        assert (answer.status, answer.json["id"]) == (413, None)


async def test_busy_is_an_error_with_the_id():
    spy = Spy(anyio.Event())
    app = LimitsMiddleware(spy, Policy(format="jsonrpc", budget=1, max_wait=0))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, app, b'{"method":"m"}')
        await anyio.wait_all_tasks_blocked()
        answer = await call(app, b'{"method":"m","id":4}')
        spy.gate.set()
    assert (answer.status, answer.json["id"], answer.json["error"]["code"]) == (200, 4, -32603)


def test_a_batch_is_checked_member_by_member_and_refused_whole():
    def member(method="remember", **params):
        return {"params": params, "id": 1, "method": method}

    assert passes(RPC, dumps([member(fact="1234"), member("other", fact="12345"), 5]))
    answer, _ = send(RPC, dumps([member(fact="1"), member(fact="12345")]))
    assert (answer.status, answer.json["id"], problem(answer.json)["pointer"]) == (
        413,
        None,
        "/fact",
    )
    assert why(RPC, [member(tags=["1234"]), member(tags=["123"])]) == ("max_total_bytes", "/tags/0")


@pytest.mark.parametrize("key", ["method", "params", "name", "arguments"])
def test_a_repeated_key_is_refused(key):
    for body in orders(tool_call({})):
        repeated = body.replace(b'"%b"' % key.encode(), b'"%b":{},"%b"' % ((key.encode(),) * 2))
        assert f'more than one "{key}"' in problem(verdict(MCP, repeated))["detail"]


def test_a_string_that_holds_json_is_checked_as_json():
    def holding(**arguments):
        return tool_call({key: " \n" + json.dumps(value) for key, value in arguments.items()})

    assert passes(MCP, dumps(holding(tags=["😀", "é"], meta={"n": 5})))
    assert why(MCP, holding(tags=[1, 2, 3])) == ("max_items", "/tags")
    assert why(MCP, tool_call({"tags": '["😀","あ"]'})) == ("max_total_bytes", "/tags/1")
    assert why(MCP, holding(meta={"n": 6})) == ("clamp_max", "/meta/n")
    for name in ("remember", "no rules"):
        assert why(MCP, tool_call({"z": "[" * 200}, name))[0] == "max_depth"
    for text in ("plain", "[oops", "[1", ""):
        assert why(MCP, tool_call({"tags": text})) == ("shape", "/tags")
        assert passes(MCP, dumps(tool_call({"z": text, "fact": "[[[["})))
    assert why(RPC, {"id": 1, "method": "remember", "params": {"tags": "[]"}})[0] == "shape"


def test_an_argument_that_a_header_mirrors_is_refused_not_clamped():
    assert why(MCP, tool_call({"limit": 9}), headers={"mcp-param-n": "9"}) == (
        "clamp_max",
        "/limit",
    )
    assert b"5" in verdict(MCP, dumps(tool_call({"limit": 9})), headers={"mcp-param-region": "eu"})


def test_in_process():
    assert MCP.check("POST /x", {"limit": 9}, tool="remember") == {"limit": 5}
    assert MCP.check("POST /x", {"fact": "12345"}, tool="other") == {"fact": "12345"}
    with pytest.raises(LimitExceeded, match="tags has more than 2"):
        MCP.check("POST /x", {"tags": "[1,2,3]"}, tool="remember")
    with pytest.raises(LimitExceeded, match="fact is larger"):
        RPC.check("POST /x", b'{"fact":"12345"}', rpc_method="remember")


def test_one_verdict_for_any_chunking():
    rng, kinds = random.Random(0), set()
    for _ in range(200):
        value = samples.text(rng, 1)
        value = json.dumps(value) if rng.random() < 0.5 else value
        body = rng.choice([*orders(tool_call({rng.choice([*RULES, "z"]): "@"}))]).replace(
            b'"@"', value.encode()
        )
        body = b"[%b,%b]" % (body, body) if rng.random() < 0.2 else body
        policy = route(tools={"remember": RULES}, max_body=rng.choice([9999, 600]), max_values=25)
        outcome = verdict(policy, samples.damaged(rng, body) if rng.random() < 0.2 else body)
        kinds.add(problem(outcome)["rule"] if isinstance(outcome, dict) else None)
    assert kinds >= {None, "malformed", "shape", "max_bytes", "max_body", "max_values"}


async def test_on_a_websocket_a_refused_notification_gets_no_reply():
    async def listen(scope, receive, send):
        assert (await receive())["type"] == "websocket.disconnect"

    call = {"method": "remember", "params": {"fact": "12345"}}
    messages = [
        json.dumps(call),
        json.dumps(call | {"id": "漢" * 17}),
        json.dumps(call | {"id": "\ud83d"}),
        "{",
    ]
    sent = await converse(LimitsMiddleware(listen, RPC), messages)
    assert [json.loads(reply["text"].encode())["id"] for reply in sent] == [
        "漢" * 17,
        "\ud83d",
        None,
    ]
