"""One client can't shut out another: identities, shares, fair order and seats."""

import asyncio
import time
from functools import partial

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy, PolicyError, RoutePolicy, Rule
from tests.harness import STALL, Spy, call, converse, dumps, route, send, split
from tests.test_budget import LARGE, MIB, Guarded, run, until  # noqa: F401
from tests.test_protections import peer

GREEDY, POLITE, THIRD = peer(1), peer(2), peer(3)


@pytest.fixture
def play(run):  # noqa: F811
    """Runs a scenario with a task group, and then cancels what is left in it."""

    def play(scenario):
        async def with_tasks():
            async with anyio.create_task_group() as tasks:
                await scenario(tasks)
                tasks.cancel_scope.cancel()

        run(with_tasks)

    return play


async def flood(guarded, tasks, count, body, name="greedy", **options):
    """Start ``count`` requests, and wait until each runs, waits or has its answer."""

    def settled():
        return len(guarded.running) + guarded.gauge("waiting_requests") + len(guarded.answers)

    for number in range(count):
        before = settled()
        guarded.start(tasks, f"{name}{number}", body, **(options or GREEDY))
        await until(lambda before=before: settled() > before)


@pytest.mark.parametrize(("share", "running", "is_served"), [(0.75, 5, True), (1, 7, False)])
def test_long_requests_leave_room_for_another_client(play, share, running, is_served):
    async def scenario(tasks):
        guarded = Guarded(budget="32 MiB", client_share=share)
        await flood(guarded, tasks, 9, LARGE)
        assert len(guarded.running) == running
        await flood(guarded, tasks, 1, LARGE, "polite", **POLITE)
        assert ("polite0" in guarded.running) == is_served
        assert guarded.gauge("active_clients") == 2

    play(scenario)


def test_small_requests_leave_room_in_the_reserve(play):
    async def scenario(tasks):
        guarded = Guarded(budget="8 MiB")
        await flood(guarded, tasks, 40, b"x" * 100_000)
        assert guarded.gauge("waiting_requests")
        await flood(guarded, tasks, 1, b"x" * 100_000, "polite", **POLITE)
        assert "polite0" in guarded.running

    play(scenario)


def test_with_one_address_small_requests_never_wait_behind_large_ones(play):
    async def scenario(tasks):
        guarded = Guarded(budget="16 MiB")
        await flood(guarded, tasks, 1, LARGE, "running")
        await flood(guarded, tasks, 1, LARGE * 4, "waiting")
        await flood(guarded, tasks, 8, b"x" * 300_000, "small")  # more than the reserve
        assert (len(guarded.running), guarded.gauge("waiting_requests")) == (9, 1)

    play(scenario)


def test_a_request_that_cannot_fit_holds_back_only_dear_ones(play):
    async def scenario(tasks):
        guarded = Guarded(budget="96 MiB", max_body="40 MiB")
        await flood(guarded, tasks, 1, LARGE * 8, "running", **THIRD)
        await flood(guarded, tasks, 1, LARGE * 20, "dear")
        await flood(guarded, tasks, 2, LARGE, "modest", **POLITE)
        assert guarded.running == ["running0", "modest0"]
        guarded.spy.calls[0]["scope"]["limits"].release()
        await until(lambda: "dear0" in guarded.running)
        assert guarded.gauge("budget_in_use_bytes") <= 96 * MIB

    play(scenario)


def test_the_client_that_has_used_least_goes_first(play):
    async def scenario(tasks):
        guarded = Guarded(max_concurrent=3)
        await flood(guarded, tasks, 6, b"")
        await flood(guarded, tasks, 1, b"", "polite", **POLITE)
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 7)
        assert guarded.running[3:] == ["polite0", "greedy3", "greedy4", "greedy5"]
        waits = [entry["scope"]["limits"].waited for entry in guarded.spy.calls]
        assert (waits[0], waits[3] > 0) == (0, True)
        assert guarded.registry.get_sample_value("limits_wait_seconds_count", {"route": "*"}) == 4
        assert guarded.gauge("active_clients") == 0

    play(scenario)


def test_websocket_messages_have_a_share_too(play):
    async def app(scope, receive, send):
        await receive()
        served.append(scope["client"])
        await anyio.sleep_forever()

    async def scenario(tasks):
        guarded = Guarded(app, budget="32 MiB")
        for _ in range(9):
            tasks.start_soon(partial(converse, guarded.app, [LARGE], **GREEDY))
        await until(lambda: len(served) + guarded.gauge("waiting_requests") == 9)
        tasks.start_soon(partial(converse, guarded.app, [LARGE], **POLITE))
        await until(lambda: POLITE["client"] in served)

    served = []
    play(scenario)


@pytest.mark.parametrize("max_spool", ["16 MiB", 0])
def test_stalled_uploads_leave_room_for_another_client(play, max_spool):
    async def scenario(tasks):
        guarded = Guarded(Spy(), budget="64 MiB", max_spool=max_spool, max_wait=5)
        for number in range(20):
            guarded.start(tasks, number, [LARGE, STALL], **GREEDY)
        await until(lambda: len(guarded.answers) == 14 or guarded.gauge("waiting_requests") == 7)
        assert (await call(guarded.app, split(LARGE, 100_000), **POLITE)).status == 200
        if max_spool:
            answer = await call(guarded.app, LARGE, **GREEDY)
            assert (answer.json["rule"], answer.receives_before_answer) == ("max_spool", 0)
            assert (await call(guarded.app, b"{}", **GREEDY)).status == 200

    play(scenario)


def by_name(scope):
    return scope["user"]


@pytest.mark.parametrize(
    ("client", "first", "same", "other"),
    [
        ("address", ("10.0.0.1", 1), ("10.0.0.1", 2), ("10.0.0.2", 1)),
        ("address", ("10.0.0.1", 1), ("::ffff:10.0.0.1", 1), ("::ffff:10.0.0.2", 1)),
        ("address", ("2001:db8::1", 1), ("2001:DB8:0:0:f::%eth0", 1), ("2001:db8:0:1::1", 1)),
        ("address", None, None, ("no:address", 1)),
        (
            " Header: X-Api-Key",
            {"x-api-key": "SECRET"},
            {"X-API-Key": "SECRET"},
            {"x-api-key": "b"},
        ),
        ("header:X-Api-Key", {}, {"x-api-key": ""}, {"x-api-key": "127.0.0.1"}),
        (by_name, "SECRET", "SECRET", "b"),
    ],
)
async def test_who_counts_as_one_client(client, first, same, other, caplog):
    def options(who):
        return {{dict: "headers", str: "user"}.get(type(who), "client"): who}

    guarded = Guarded(client=client, max_concurrent_per_client=1)
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 1, b"", "first", **options(first))
        answer = await call(guarded.app, **options(same))
        await flood(guarded, tasks, 1, b"", "other", **options(other))
        guarded.spy.gate.set()
    assert (answer.status, answer.headers["retry-after"]) == (429, "1")
    assert answer.json["detail"] == "This client has more than 1 request at once."
    assert guarded.running == ["first0", "other0"]
    assert "SECRET" not in caplog.text + answer.body.decode()


def test_a_client_function_that_raises_is_logged_and_the_address_applies(caplog):
    assert send(Policy(client=by_name), b"{}")[0].status == 200
    assert "the client function failed" in caplog.text


@pytest.mark.parametrize("client", [lambda scope: {}[scope["user"]], lambda scope: object()])
def test_an_identity_stays_out_of_the_log_and_an_object_is_none(client, caplog):
    assert send(Policy(client=client), b"{}", user="sec".upper() + "RET")[0].status == 200
    assert "the client function failed" in caplog.text
    assert "SECRET" not in caplog.text


def test_a_peer_without_a_host():
    assert send(Policy(), b"{}", client=(None, 0))[0].status == 200


def test_a_request_that_waits_for_memory_has_no_seat(play):
    async def scenario(tasks):
        guarded = Guarded(budget="16 MiB", max_concurrent=4)
        await flood(guarded, tasks, 6, LARGE)
        await flood(guarded, tasks, 1, b"{}", "polite", **POLITE)
        await anyio.sleep(0.05)
        assert "polite0" in guarded.running
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 7)
        assert {answer.status for answer in guarded.answers.values()} == {200}

    play(scenario)


async def test_with_seats_free_a_max_wait_of_zero_refuses_nobody():
    app = LimitsMiddleware(Spy(), Policy(max_concurrent=100, max_wait=0))
    assert {a.status for a in await asyncio.gather(*(call(app) for _ in range(5)))} == {200}


@pytest.mark.parametrize(
    "settings",
    [
        {"client": "x-api-key"},
        {"client": call},
        {"client_share": 0},
        {"client_share": 75},
        {"max_concurrent": 0},
    ],
)
def test_a_wrong_setting_is_named(settings):
    with pytest.raises(PolicyError, match=f"^{next(iter(settings))}: "):
        Policy(**settings)


@pytest.mark.parametrize("settings", [{}, {"hold": False}, {"errors": "openai"}])
@pytest.mark.parametrize("body", [b"", b"{}", [b"a", b"b"]])
def test_past_its_seats_a_route_makes_requests_wait_then_refuses_them(play, settings, body):
    async def scenario(tasks):
        seated = RoutePolicy("/seated{n}", max_concurrent=2, max_wait=0.05, **settings)
        guarded = Guarded(routes=[seated], max_wait=60)
        await flood(guarded, tasks, 2, body, "seated")
        answer = await call(guarded.app, body, request="POST /seated2")
        assert answer.status == 503
        assert answer.json.get("rule", answer.json.get("error", {}).get("code")) == "max_concurrent"
        await flood(guarded, tasks, 1, body, "elsewhere")
        assert guarded.running == ["seated0", "seated1", "elsewhere0"]
        seats = partial(
            guarded.registry.get_sample_value, "limits_seats_in_use", {"route": seated.match}
        )
        assert seats() == 2
        guarded.spy.gate.set()
        await until(lambda: len(guarded.answers) == 3)
        assert seats() == 0
        guarded.assert_idle()

    play(scenario)


def test_an_open_websocket_has_a_seat(play):
    async def app(scope, receive, send):
        opened.append(scope)
        await anyio.sleep_forever()

    async def scenario(tasks):
        guarded = LimitsMiddleware(app, Policy(max_concurrent=1, max_wait=0))
        tasks.start_soon(converse, guarded, [])
        await until(lambda: opened)
        assert [message["code"] for message in await converse(guarded, [])] == [1013]
        assert (await call(guarded)).status == 503

    opened = []
    play(scenario)


async def test_a_dry_run_takes_no_seat_and_a_client_that_leaves_gives_up_its_place():
    guarded, leave = (
        Guarded(routes=[RoutePolicy("/dry{n}", mode="report")], max_concurrent=1),
        anyio.Event(),
    )
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 2, b"{}", "dry")
        await flood(guarded, tasks, 2, b"{}", "enforced", leave=leave)
        leave.set()
        await until(lambda: not guarded.gauge("waiting_requests"))
        guarded.spy.gate.set()
    assert guarded.running == ["dry0", "dry1", "enforced0"]


async def test_retry_after_follows_the_queue():
    guarded, seconds = Guarded(max_concurrent=1, max_wait=0.5), []
    async with anyio.create_task_group() as tasks:
        await flood(guarded, tasks, 1, b"", "running")
        for waiting in (1, 20):
            guarded.answers.clear()
            for number in range(waiting):
                guarded.start(tasks, number, b"")
            await until(lambda waiting=waiting: len(guarded.answers) == waiting)
            seconds.append(max(int(a.headers["retry-after"]) for a in guarded.answers.values()))
        guarded.spy.gate.set()
    assert seconds[0] == 1
    assert seconds[1] >= 9


def test_a_backlog_forms_in_the_queue_even_if_the_handler_never_awaits(play):
    async def blocking(scope, receive, send):
        time.sleep(0.02)
        await Spy()(scope, receive, send)

    async def scenario(tasks):
        guarded = Guarded(blocking, max_concurrent=40, max_wait=0.1)
        for number in range(30):
            guarded.start(tasks, number, b"{}", **GREEDY)
        guarded.start(tasks, "polite", b"{}", **POLITE)
        await until(lambda: len(guarded.answers) == 31)
        assert [answer.status for answer in guarded.answers.values()].count(503) > 15

    play(scenario)


def test_the_cost_option_is_charged_for_each_match():
    def added(body, fields=None, query=None, request="POST /x", **settings):
        priced = route(fields=fields, query=query, **settings)
        costs = [
            send(p, body, request=request)[1].scope["limits"].cost
            for p in (priced, route(**settings))
        ]
        return (costs[0] - costs[1]) / MIB

    rule, files = Rule(cost="1 MiB"), [{"path": "a"}, {"path": None}, {}, {"path": ["b"]}]
    assert added(dumps(files), {"[*].path": rule}) == 2
    assert added(split(dumps(files), 5), {"[*].path": rule}, cost_factor=3) == 2
    assert added(b'{"path":1}\n' * 3, {"path": rule}, format="jsonl") == 3
    assert added(b"path=1&path=2&other=3", {"path": rule}, format="form") == 2
    assert added(b"", query={"path": rule}, request="GET /x?path=a") == 1
    rows = route(fields={"path": rule}).merge(route(fields={"path": Rule(max_bytes=9)})).inventory()
    assert [(row["rule"], row["overflow"]) for row in rows[-2:]] == [
        ("max_bytes", "refuse 413"),
        ("cost", "charge"),
    ]
    with pytest.raises(PolicyError, match="needs hold"):
        route(fields={"path": rule}, hold=False)


async def test_under_overload_a_client_with_a_backlog_is_refused_without_waiting():
    async def slow(scope, receive, send):
        await anyio.sleep(0.02)
        await Spy()(scope, receive, send)

    async def timed(options):
        started = anyio.current_time()
        status = (await call(app, **options)).status
        return status, anyio.current_time() - started < 0.2

    async def send_one():
        outcomes.append(await timed(GREEDY))

    app, outcomes = LimitsMiddleware(slow, Policy(max_concurrent=1, max_wait=0.2)), []
    async with anyio.create_task_group() as tasks:
        for _ in range(300):
            tasks.start_soon(send_one)
            await anyio.sleep(0.002)
        assert (await timed(POLITE))[0] == 200
    assert outcomes.count((503, True)) > 30
