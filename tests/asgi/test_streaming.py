"""``hold = false`` and report mode, which call the app before the verdict."""

import gzip
from contextlib import nullcontext

import anyio
import pytest

from limits_middleware import (
    LimitsMiddleware,
    Policy,
    RoutePolicy,
    Rule,
)
from tests.support.guarded import LARGE, MIB, Guarded, until
from tests.support.harness import (
    STALL,
    Spy,
    call,
    dumps,
    route,
    with_anyio,
    with_asyncio,
)


def test_without_holding_chunks_go_on_as_they_are_checked(run):
    async def scenario():
        spy = Spy()
        app = LimitsMiddleware(
            spy, route(hold=False, fields={"t": Rule(max_bytes=4)}, idle_timeout=0.1)
        )
        assert (await call(app, [b'{"t":', b'"1234"}'])).status == 200
        for rest, status in (([b'"12345"', b"}"], 413), ([b'"1"'], 400), ([STALL], 408)):
            assert (await call(app, [b'{"t":', *rest])).status == status
            assert (spy.body, spy.calls[-1]["disconnected"]) == (b'{"t":', True)
        assert (await call(app, [b"{}"], headers={"content-length": "99999999"})).status == 413
        assert len(spy.calls) == 4

    run(scenario)


async def test_a_dry_run_takes_nothing_from_others():
    routes = [RoutePolicy("/dry", format="mcp", mode="report")]
    app = LimitsMiddleware(Spy(), Policy(routes, max_spool="4 MiB"))
    stalled = [b'{"params":{"arguments":{"a":"' + b"x" * (3 * MIB), STALL]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: call(app, stalled, request="POST /dry"))
        await anyio.sleep(0.5)
        assert (await call(app, LARGE)).status == 200
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("briefly", [with_anyio, with_asyncio])
@pytest.mark.parametrize("settings", [{"mode": "report"}, {"hold": False}])
async def test_an_app_that_cancels_its_receive_loses_no_bytes(briefly, settings):
    async def impatient(scope, receive, send):
        async def polling():
            while (message := await briefly(receive)) is None:
                pass
            return message

        await spy(scope, polling, send)

    spy, body = Spy(), gzip.compress(dumps([[]] * 750_000))
    app = LimitsMiddleware(impatient, Policy(**settings))
    with anyio.fail_after(30):
        await call(app, body, headers={"content-encoding": "gzip"})
    assert spy.body == body


@pytest.mark.parametrize("has_ended", [False, True])
async def test_a_refusal_breaks_off_an_answer_only_if_that_is_under_way(has_ended):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"a", "more_body": not has_ended})
        while (await receive())["type"] == "http.request":
            pass

    guard = LimitsMiddleware(app, Policy(hold=False, max_body=10))
    with nullcontext() if has_ended else pytest.raises(RuntimeError, match="larger than 10"):
        assert (await call(guard, [b"x" * 9] * 2)).body == b"a"


@pytest.mark.parametrize(("size", "most"), [(1, 65), (60_000, 3)])
async def test_a_waiting_request_reads_only_a_little_ahead(size, most):
    guarded = Guarded(hold=False, max_concurrent=1, max_wait=0.1)
    async with anyio.create_task_group() as tasks:
        guarded.start(tasks, "first", b"x")
        await until(lambda: guarded.running)
        answer = await call(guarded.app, [b"x" * size] * 150)
        guarded.spy.gate.set()
    assert answer.status == 503
    assert 0 < answer.receives_before_answer <= most


async def test_everyone_who_asks_is_told_that_the_client_has_left():
    async def app(scope, receive, send):
        await anyio.sleep(0.5)  # It is late by now, so the guard has been listening.
        kinds.extend([(await receive())["type"] for _ in range(3)])

    async def quick_at_first(scope, receive, send):
        await (app if scope["query_string"] else Spy())(scope, receive, send)

    guard, kinds, left = LimitsMiddleware(quick_at_first, Policy(hold=False)), [], anyio.Event()
    left.set()
    await call(guard)
    await call(guard, b"x", request="POST /x?late", leave=left)
    assert kinds == ["http.request", "http.disconnect", "http.disconnect"]
