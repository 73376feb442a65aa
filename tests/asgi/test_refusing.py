"""When a refusal is sent, and what is read after it."""

import gc
import weakref

import anyio
import pytest
from starlette.responses import PlainTextResponse

from limits_middleware import LimitsMiddleware, Policy, Rule
from tests.support.harness import LEAVE, STALL, Spy, call, route, send

EIGHT = Policy(max_body=8)


def test_it_refuses_at_the_chunk_that_crosses():
    answer, _ = send(EIGHT, [b"aaaa", b"aaaa", b"a", b"more", b"more"])
    assert (answer.status, answer.receives_before_answer, answer.receives) == (413, 3, 5)
    assert answer.headers["connection"] == "close"
    assert answer.complete
    assert send(EIGHT, [b"aaaa", b"aaaa"])[1].body == b"a" * 8


def test_a_body_that_has_ended_keeps_its_connection():
    assert "connection" not in send(EIGHT, [b"a" * 9])[0].headers
    assert "connection" not in send(EIGHT, b"a" * 9, http_version="2")[0].headers


def test_an_expect_request_is_refused_without_asking_for_its_body():
    answer, _ = send(EIGHT, b"a" * 9, headers={"expect": "100-Continue"})
    assert (answer.status, answer.receives, answer.complete) == (413, 0, True)


@pytest.mark.parametrize(
    ("lengths", "body", "status", "receives"),
    [
        (["9"], b"a", 413, 0),
        ([str(2**63)], b"a", 413, 0),
        (["9" * 5000], b"a", 413, 0),
        (["1", "9"], b"a", 413, 0),
        (["1, 9"], b"a", 413, 0),
        (["0" * 5000 + "5"], b"a" * 5, 200, 1),
        (["1"], b"a" * 9, 413, 1),
        (["-1"], b"a" * 9, 413, 1),
        (["²"], b"a", 200, 1),
    ],
)
def test_a_declared_length_may_only_refuse_early(lengths, body, status, receives):
    answer, _ = send(EIGHT, [body], headers=[("content-length", length) for length in lengths])
    assert (answer.status, answer.receives_before_answer) == (status, receives)


def test_the_drain_is_bounded():
    long = [b"a" * 9] * 1000
    answer, _ = send(Policy(max_body=8, max_drain=90), [*long[:11], STALL])
    assert answer.complete
    assert answer.receives == 12  # the last one only keeps the server's queue moving
    for idle, heard in ((1, False), (2, True)):
        policy = Policy(max_body=8, limits={"MAX_DRAIN_IDLE_SECONDS": idle})
        answer, _ = send(policy, [b"a" * 9, 1.3, b"a", b"a", b"a"])
        assert (answer.complete, answer.receives == 4) == (True, heard)
    policy = Policy(max_body=8, limits={"MAX_DRAIN_SECONDS": 1})
    answer, _ = send(policy, [part for chunk in long for part in (chunk, 0.1)])
    assert answer.complete
    assert answer.receives < 20


@pytest.mark.parametrize("chunks", [[b"a", STALL], [b"a" * 9, STALL], [b"a" * 9, b"a"]])
async def test_nothing_keeps_the_connection_alive_after_a_refusal(chunks):
    """granian closes it only once nothing refers to its receive()."""

    async def server(scope, receive, send):
        references.append(weakref.ref(receive))
        await LimitsMiddleware(Spy(), Policy(max_body=8, idle_timeout=0.1))(scope, receive, send)

    references = []
    gc.disable()
    try:
        assert (await call(server, chunks)).status in (408, 413)
        await anyio.sleep(0.1)
        assert references[0]() is None
    finally:
        gc.enable()


def test_a_client_that_leaves_ends_the_request_quietly(caplog):
    async def leave():
        for chunks in ([LEAVE], [b'{"a', LEAVE]):
            assert (await call(LimitsMiddleware(spy), chunks)).status is None

    spy = Spy()
    anyio.run(leave)
    assert not spy.calls
    assert not caplog.records


async def test_lifespan_passes_through():
    async def app(scope, receive, send):
        seen.extend((scope, receive))
        await send({"type": "lifespan.startup.complete"})

    async def send(message):
        seen.append(message)

    seen = []
    await LimitsMiddleware(app)({"type": "lifespan"}, "receive", send)
    assert seen == [{"type": "lifespan"}, "receive", {"type": "lifespan.startup.complete"}]


def test_openai_errors():
    policy = route(errors="openai", fields={"messages[*].content": Rule(max_bytes=1)})
    answer, _ = send(policy, b'{"messages":[{"content":"12"}]}')
    assert (answer.status, answer.headers["content-type"]) == (413, "application/json")
    assert answer.json["error"] == {
        "message": "messages[0].content is larger than 1 byte.",
        "type": "invalid_request_error",
        "param": "messages[0].content",
        "code": "max_bytes",
    }


def test_an_apps_own_error_shape(caplog):
    def own(refusal):
        return PlainTextResponse(f"no: {refusal.rule}", 400, {"x-why": "size"})

    answer, _ = send(route(errors=own, max_body=1), [b"12", b"3"])
    assert (answer.status, answer.body, answer.headers["x-why"]) == (400, b"no: max_body", "size")
    answer, _ = send(route(errors=lambda refusal: 1 / 0, max_body=1), b"12")
    assert answer.json["rule"] == "max_body"
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.parametrize(("version", "raises"), [("2.3", False), ("2.4", True)])
async def test_hints_do_not_begin_a_response_and_a_send_after_a_refusal_fails(version, raises):
    async def hinting(scope, receive, send):
        await send({"type": "http.response.early_hint", "links": []})
        await receive()
        try:
            await send({"type": "http.response.start", "status": 200})
        except OSError:
            failed.append(True)
            raise

    failed, app = [], LimitsMiddleware(hinting, Policy(max_body=1, hold=False))
    answer = await call(app, [b"12"], asgi={"spec_version": version})
    assert (answer.status, bool(failed)) == (413, raises)
