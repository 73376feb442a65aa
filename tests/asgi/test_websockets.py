"""A WebSocket's handshake and messages are admitted like requests."""

import asyncio
import json
from importlib.util import find_spec

import anyio
import pytest
from fastapi import FastAPI, WebSocket
from prometheus_client import CollectorRegistry

from limits_middleware import (
    LimitExceeded,
    LimitsMiddleware,
    Policy,
    Refusal,
    RoutePolicy,
    Rule,
    limit_exceeded_handler,
    limits,
)
from tests.support.guarded import LARGE, MIB, Guarded, until
from tests.support.harness import (
    Spy,
    call,
    converse,
    route,
    with_anyio,
    with_asyncio,
)


async def test_a_message_is_charged_until_the_next_receive():
    def in_use():
        return registry.get_sample_value("limits_budget_in_use_bytes")

    async def app(scope, receive, send):
        while (await receive())["type"] == "websocket.receive":
            await go_on.get()

    def open_socket():
        inbox, sent = asyncio.Queue(), asyncio.Queue()
        inbox.put_nowait({"type": "websocket.receive", "text": "[1]"})
        scope = {"type": "websocket", "path": "/", "headers": []}
        return asyncio.create_task(guarded(scope, inbox.get, sent.put)), sent

    registry, go_on = CollectorRegistry(), asyncio.Queue()
    guarded = LimitsMiddleware(app, Policy(budget=1, max_wait=0.05), metrics=registry)
    first, _ = open_socket()
    second, sent = open_socket()
    assert (await sent.get())["code"] == 1013
    await second
    assert in_use() > 0
    go_on.put_nowait(None)
    await asyncio.sleep(0.01)
    assert in_use() == 0
    first.cancel()


async def test_a_reader_that_the_app_leaves_behind_takes_nothing():
    async def app(scope, receive, send):
        readers.append(asyncio.create_task(receive()))
        await scope["leave"].wait()

    async def message():
        return {"type": "websocket.receive", "text": "[1]"}

    registry, readers, sockets = CollectorRegistry(), [], []
    guarded = LimitsMiddleware(app, Policy(budget=1), metrics=registry)
    for _ in range(2):  # the first has the budget, and the second waits for it
        scope = {"type": "websocket", "path": "/", "headers": [], "leave": asyncio.Event()}
        sockets.append((scope["leave"], asyncio.create_task(guarded(scope, message, None))))
        await asyncio.sleep(0.01)
    for leave, socket in reversed(sockets):
        leave.set()
        await socket
    await asyncio.wait(readers)
    assert registry.get_sample_value("limits_budget_in_use_bytes") == 0


async def test_a_waiting_message_is_kept_as_utf8_and_charged():
    async def app(scope, receive, send):
        if scope["type"] == "http":
            return await spy(scope, receive, send)
        got.append((await receive())["text"])

    spy, got, text = Spy(anyio.Event()), [], '["%s😀"]' % ("x" * MIB)
    guarded = Guarded(app, budget="8 MiB")
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "first", LARGE * 2)
        await until(lambda: spy.calls and not guarded.gauge("spooled_bytes"))
        for _ in range(3):
            tasks.start_soon(converse, guarded.app, [text])
        await until(lambda: guarded.gauge("waiting_requests") == 3)
        assert guarded.gauge("held_bytes") + guarded.gauge("spooled_bytes") == 3 * len(
            text.encode()
        )
        spy.gate.set()
    assert got == [text] * 3
    guarded.assert_idle()


QUERY = {"q": Rule(max_chars=2), "limit": Rule(clamp_max=9)}


async def test_a_handshake_is_refused_in_the_routes_dialect():
    app = LimitsMiddleware(Spy(), route(query=QUERY, errors="openai"))
    start, body = await converse(app, [], query="q=abc", extensions={"websocket.http.response": {}})
    assert (start["status"], json.loads(body["body"])["error"]["param"]) == (413, "q")


async def test_outer_layers_see_the_apps_route_after_a_handshakes_clamp():
    async def outer(scope, receive, send):
        await LimitsMiddleware(app, route(query=QUERY))(scope, receive, send)
        assert scope["route"].path == "/x"

    app = FastAPI()

    @app.websocket("/x")
    async def tell(socket: WebSocket, limit: int):
        await socket.accept()
        await socket.send_text(str(limit))

    accept, told = await converse(outer, [], query="limit=99", connect=True)
    assert (accept["headers"], told["text"]) == ([(b"limits-clamped", b"?limit=9")], "9")


@pytest.mark.parametrize("briefly", [with_anyio, with_asyncio])
async def test_a_message_survives_a_receive_that_is_cancelled_while_it_waits(briefly):
    async def app(scope, receive, send):
        if scope["type"] == "http":
            return await spy(scope, receive, send)
        assert [await briefly(receive) for _ in range(3)] == [None] * 3
        spy.gate.set()
        got.append(await receive())

    spy, got, inbox = Spy(anyio.Event()), [], asyncio.Queue()
    guarded = LimitsMiddleware(app, Policy(budget=1))
    inbox.put_nowait(message := {"type": "websocket.receive", "text": '["é"]'})
    with anyio.fail_after(5):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(call, guarded, b"{}")
            await until(lambda: spy.calls)
            await guarded({"type": "websocket", "path": "/", "headers": []}, inbox.get, None)
    assert got == [message]


async def echo(scope, receive, send):
    while (message := await receive())["type"] != "websocket.disconnect":
        if message["type"] == "websocket.receive":
            await send({"type": "websocket.send", "text": message["text"]})


async def test_a_socket_takes_one_seat_however_many_messages_it_has():
    guard = LimitsMiddleware(echo, Policy(max_concurrent=1, max_concurrent_per_client=1))
    assert [sent.get("text") for sent in await converse(guard, ["a", "b"])] == ["a", "b"]


async def test_a_client_that_leaves_while_its_handshake_waits_never_runs():
    guarded = Guarded(max_concurrent=1)
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "first", b"x")
        await until(lambda: guarded.running)
        with anyio.fail_after(5):  # max_wait is 10 s.
            assert await converse(guarded.app, [], connect=True) == []
        guarded.spy.gate.set()
    assert guarded.running == ["first"]


async def test_an_apps_own_refusal_is_reported_and_answered_in_the_routes_dialect():
    def refuse():
        raise LimitExceeded(Refusal.over(limits.MAX_FRAGMENTS))

    api, refusals = FastAPI(), []
    api.add_exception_handler(LimitExceeded, limit_exceeded_handler)
    api.post("/x")(refuse)

    @api.websocket("/x")
    async def talk(socket: WebSocket):
        await socket.accept()
        await socket.receive_text()
        refuse()

    policy = Policy([RoutePolicy("WS /x", format="jsonrpc")], errors="openai")
    guard = LimitsMiddleware(api, policy, on_refusal=lambda refusal, _: refusals.append(refusal))
    assert (await call(guard)).json["error"]["code"] == "MAX_FRAGMENTS"
    asked = '{"jsonrpc": "2.0", "id": 7, "method": "m"}'
    _, *answers, close = await converse(guard, [asked], connect=True)
    assert (close["code"], len(refusals)) == (1008, 2)
    # An early Starlette gives its handlers a new socket, which doesn't know that it is open.
    can_answer = find_spec("starlette._exception_handler") is not None
    assert [json.loads(answer["text"])["id"] for answer in answers] == [7] * can_answer
