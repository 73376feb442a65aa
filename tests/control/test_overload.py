"""What a user sees of overload control. These run in virtual time."""

import asyncio
import json
from itertools import product
from statistics import median

import pytest

from benchmarks.simulator.backends import ConnectionPool, Sessions
from benchmarks.simulator.world import Call
from limits_middleware import Policy, RoutePolicy
from tests.support.worlds import Service

POLITE = "10.0.0.9"


def lines(caplog):
    return [line for line in caplog.messages if "limit" in line.partition(" /")[0]]


def flooded(kind="pool", until=20, **settings):
    service = Service(kind, **settings)
    service.offer("/work", lambda t: 10 if t < 2 else 150, until, 200, patience=2)
    return service


@pytest.mark.parametrize(
    ("kind", "evidence"),
    [
        ("pool", "late requests lost their clients"),
        ("cpu", "clients give up while they wait for the event loop"),
        ("threads", "clients give up while they wait for a thread"),
    ],
)
def test_the_log_says_when_a_limit_begins_and_why_and_when_it_ends(kind, evidence, caplog):
    service = flooded(kind)
    service.offer("/health", 5, 35)
    service.run()
    assert service.answered(14, 18, route="/work") > 0.85 * 50 * 4
    assert service.slowest(6, route="/health") < 1
    began, ended = lines(caplog)
    assert began.startswith("limiting GET /work: ")
    assert evidence in began
    assert ended == "no longer limiting GET /work"


def test_a_gauge_shows_the_limit_while_it_lasts():
    service = flooded()
    before, during, after = (service.gauge_at(t, "concurrency_limit") for t in (1.9, 18, 35))
    service.run()
    assert (before, after) == ([0], [0])
    assert 5 <= during[0] < 50


@pytest.mark.parametrize("kind", ["cpu", "pool", "threads"])
def test_clients_that_stay_are_refused_after_max_wait_but_a_polite_one_is_served(kind):
    service = Service(kind, max_wait=3, errors="openai")
    service.offer("/work", lambda t: 10 if t < 2 else 150, 25)
    service.offer("/work", 2, 25, client=POLITE)
    refused = service.run().sent(status=503)
    assert len(refused) > 1000
    assert all(call.seconds >= 3 and call.client != POLITE for call in refused)
    assert json.loads(refused[0].answer)["error"]["type"] == "server_error"
    assert len({call.headers[b"retry-after"] for call in refused[-100:]}) > 2
    assert service.slowest(18, client=POLITE) < 2


def test_light_clients_go_before_a_busy_one_even_once_their_requests_are_old():
    service = Service()
    service.offer("/work", lambda t: 10 if t < 2 else 300, 32, patience=2)
    light = [f"10.0.2.{number}" for number in range(200)]
    for client in light:
        service.burst("/work", 1, 20, client=client)
    assert [call.status for call in service.run().calls if call.client in light] == [200] * 200


def test_a_probe_that_needs_a_thread_is_next_in_line():
    service = flooded("threads")
    service.route("/ready", service.work, is_def=True)
    service.offer("/ready", 1, 20)
    assert service.run().slowest(route="/ready") < 1.3


def test_quick_failures_do_not_hide_a_queue():
    async def checks_first(call):
        return 401 if call.random.random() < 0.3 else await service.work(call)

    service = flooded()
    service.route("/work", checks_first)
    assert service.run().answered(14, 18) > 0.85 * 50 * 4


def test_it_can_be_turned_off(caplog):
    service = flooded(max_concurrent="none").run()
    assert max(call.began - call.sent for call in service.calls) < 0.01
    assert lines(caplog) == []


@pytest.mark.parametrize("kind", ["pool", "cpu", "threads"])
def test_a_dry_run_delays_nothing_but_logs_and_counts_what_it_would_do(kind, caplog):
    service = flooded(kind, until=8, mode="report").run()
    assert service.gauge("wait_seconds_count", "*") is None
    assert lines(caplog)[0].startswith("would limit GET /work: ")
    labels = {"route": "GET /work", "decision": "would_limit", "limit": "max_concurrent"}
    assert service.registry.get_sample_value("limits_decisions_total", labels) >= 1


def test_a_dry_run_is_not_silent_through_a_deadlock(caplog):
    service = Service("threads", mode="report")
    sessions = Sessions(15)
    service.route("/work", lambda call: sessions.work(call, 0.1), is_def=True)
    service.burst("/work", 120, patience=2)
    assert service.run(15).answered() < 60
    assert lines(caplog)[0].startswith("would limit GET /work: every thread is taken")


def test_retry_after_follows_the_pace_at_which_the_queue_moves():
    service = Service(max_concurrent=5, max_wait=1)
    service.offer("/work", 100, 10, 50)
    seconds = {int(call.headers[b"retry-after"]) for call in service.run().sent(5, status=503)}
    assert 2 <= max(seconds) <= 8  # About a hundred wait, and fifty go in each second.


def test_a_number_replaces_it():
    service = flooded(routes=[RoutePolicy("GET /work", max_concurrent=70)])
    limit = service.gauge_at(18, "concurrency_limit")
    service.run()
    assert limit == [70]


def test_a_route_with_a_number_is_still_paced_if_its_handler_never_awaits():
    service = flooded("cpu", routes=[RoutePolicy("GET /work", max_concurrent=70)])
    assert service.run().answered(14, 18) > 0.85 * 50 * 4


@pytest.mark.parametrize("pause", [2.5, 3, 3.5])
@pytest.mark.parametrize("seconds", [0.01, 0.02])
def test_a_handler_that_computes_recovers_from_a_backlog_of_clients_that_have_left(seconds, pause):
    async def compute(call):
        service.loop.block(seconds)

    service = Service()
    service.accept_cost = 0.0002
    service.route("/work", compute)
    service.offer("/work", lambda t: 10 if t < 2 else 2 / seconds, 10, 200, patience=2)
    service.at(2.1, lambda: service.loop.block(pause))
    assert service.run().answered(8, 10) > 0.8 * 2 / seconds


def test_a_handler_that_calls_its_own_route_does_not_deadlock():
    async def handler(call):
        await service.work(call)
        if service.now > 12 and call.client != "10.0.2.1":
            inner = Call("/work", service.now, call.random, client="10.0.2.1")
            return (await service.ask(inner)).status

    service = flooded(until=14, max_wait=600)
    service.route("/work", handler)
    service.burst("/work", 60, 13, client=POLITE)
    limit = service.gauge_at(11, "concurrency_limit")
    service.run()
    assert limit[0] > 0
    assert service.answered(client=POLITE) == 60


def chat(model):
    return json.dumps({"model": model, "messages": []}).encode()


def tool_call(tool):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool}}
    return json.dumps(call).encode()


@pytest.mark.parametrize(
    ("path", "policy", "body"),
    [
        ("/v1/chat/completions", Policy.preset("openai"), chat),
        ("/mcp", Policy([RoutePolicy("POST /mcp", format="mcp")]), tool_call),
    ],
    ids=["a model", "a tool"],
)
def test_a_flooded_model_or_tool_does_not_hold_up_an_idle_one(path, policy, body, caplog):
    async def handler(call):
        await (service.work(call) if call.body == body("busy") else asyncio.sleep(0.1))

    service = Service(policy=policy)
    service.route(path, handler)
    service.offer(path, lambda t: 10 if t < 2 else 150, 20, body=body("busy"), patience=2)
    service.offer(path, 2, 20, body=body("idle"))
    service.run()
    assert service.answered(14, 18, body=body("busy")) > 0.85 * 50 * 4
    assert service.slowest(body=body("idle")) < 0.2
    assert lines(caplog)[0].startswith(f"limiting POST {path} busy: ")


def test_made_up_tools_do_not_keep_a_real_one_from_having_its_own_limit(caplog):
    service = Service(policy=Policy([RoutePolicy("POST /work", format="mcp")]))
    for number in range(200):
        service.burst("/work", 1, number / 10, body=tool_call(f"made_up_{number}"))
    real = {"body": tool_call("real"), "patience": 2}
    service.offer("/work", lambda t: 0 if t < 70 else 10 if t < 72 else 150, 80, **real)
    service.run()
    assert lines(caplog)[0].startswith("limiting POST /work real: ")
    labels = {"route": "POST /work {other}", "decision": "limited", "limit": "max_concurrent"}
    assert service.registry.get_sample_value("limits_decisions_total", labels) == 1


@pytest.mark.parametrize(
    "filler", [b"\n", b": ping\n\n", b"event: ping\ndata: {}\n\n", b"id: 1\r\ndata: \r\n\r\n"]
)
def test_a_stream_is_timed_to_its_first_real_bytes(filler):
    async def handler(call):
        await call.stream(filler)
        await service.work(call)

    service = Service()
    service.route("/work", handler)
    service.offer("/work", lambda t: 10 if t < 2 else 150, 20)
    limit = service.gauge_at(19, "concurrency_limit")
    service.run()
    assert limit[0] > 0


def word(number):
    return "".join("abcdefghij"[int(digit)] for digit in str(number))


def names_after(paths, spacing):
    async def handler(call):
        await asyncio.sleep(spacing or 0.1)
        return 404 if call.route.startswith("/missing") else 200

    service = Service()
    for number, path in enumerate(paths):
        service.route(path, handler)
        service.burst(path, 1, number * spacing + (not path.startswith("/missing")))
    limits = next(m for m in service.run().registry.collect() if m.name.endswith("ncy_limit"))
    return {sample.labels["route"] for sample in limits.samples}


def test_each_route_is_named_without_its_ids_and_a_client_cannot_add_names_without_end():
    paths = [f"/users/{n}" for n in range(9)] + [f"/missing/{word(n)}" for n in range(99)]
    paths += [f"/posts/{word(n)}" for n in range(99)] + [f"/{word(n)}/x" for n in range(1200)]
    names = names_after(paths, 0.01)
    assert {"GET /users/{p2}", "GET /posts/{other}", "*"} < names
    assert len(names) < 1010
    assert not any("missing" in name for name in names)


def test_many_missing_paths_at_once_leave_room_for_real_names():
    missing = [f"/missing{word(a)}/{word(b)}" for a, b in product(range(30), range(40))]
    assert names_after([*missing, "/real"], 0) - {"*"} == {"GET /real"}


def test_a_limit_keeps_a_short_queue_inside():
    service = flooded().run()
    inside = [c.sent + c.seconds - c.began for c in service.sent(14, 18) if c.is_answered]
    assert 0.15 < median(inside) < 0.5  # The work itself takes 0.1 s.
    assert len(inside) > 0.85 * 50 * 4


def test_work_that_has_only_become_slow_is_tried_once_and_then_left_alone(caplog):
    service = Service()
    service.route("/work", lambda call: asyncio.sleep(0.1 if service.now < 2 else 3))
    service.offer("/work", 30, 30, 200, patience=2)
    service.run()
    began, ended = lines(caplog)
    assert "lost their clients" in began
    assert ended == "no longer limiting GET /work"
    assert max(call.began - call.sent for call in service.sent(20)) < 0.01


@pytest.mark.parametrize(("max_wait", "before", "after"), [(3, 3, 6), (10, 6, 9)])
def test_a_growing_queue_is_limited_once_it_would_outlast_max_wait(max_wait, before, after, caplog):
    service = Service(max_wait=max_wait)
    service.offer("/work", lambda t: 10 if t < 2 else 150, after)
    early, late = (service.gauge_at(t, "concurrency_limit") for t in (before, after))
    service.run(after + 1)
    assert (early[0], late[0] > 0) == (0, True)
    assert "a growing queue would make a new request wait" in lines(caplog)[0]


def test_a_dry_run_says_nothing_of_threads_that_are_busy_but_keep_up(caplog):
    service = Service("threads", mode="report")
    service.offer("/work", 5, 14)
    service.burst("/work", 100, 12, patience=5)
    assert service.run().statuses == {200}
    assert lines(caplog) == []


def test_one_thread_is_always_left_for_those_that_are_inside():
    service = Service("threads")
    service.burst("/work", 100)
    assert sum(call.began < 0.5 for call in service.run().calls) == 39


def test_a_tool_that_is_in_use_keeps_its_place_among_made_up_ones():
    service = Service(policy=Policy([RoutePolicy("POST /work", format="mcp")]))
    for number in range(200):
        service.burst("/work", 1, 100 + number / 10, body=tool_call(f"tool_{number}"))
    service.burst("/work", 1, 125, body=tool_call("tool_0"))
    seats = service.gauge_at(125.05, "seats_in_use", "POST /work tool_0")
    service.run()
    assert seats == [1]


def test_a_limit_grows_with_the_pool():
    small, large = ConnectionPool(5), ConnectionPool(30)
    service = Service()
    service.route("/work", lambda call: (small if service.now < 12 else large).work(call, 0.2))
    service.offer("/work", lambda t: 10 if t < 2 else 70 if t < 12 else 160, 22, 200, patience=2)
    limits = [service.gauge_at(t, "concurrency_limit") for t in (11.9, 20)]
    assert service.run().answered(17, 20) > 0.85 * 150 * 3
    assert 0 < limits[0][0] < 20 < limits[1][0]


def test_a_limit_shrinks_again_once_answers_are_late():
    small, large = ConnectionPool(5), ConnectionPool(30)
    service = Service()
    service.route("/work", lambda call: (large if 12 < service.now < 18 else small).work(call, 0.2))
    service.offer("/work", lambda t: 10 if t < 2 else 70 if t < 12 else 160, 30, 200, patience=2)
    limits = [service.gauge_at(t, "concurrency_limit") for t in (17.9, 29)]
    service.run()
    assert limits[0][0] > 30 > 20 > limits[1][0]


def test_a_limit_is_raised_where_more_at_once_gets_more_answered():
    async def decode(call):
        inside.add(call)
        for _ in range(10):
            await asyncio.sleep(0.02 + 0.002 * len(inside))
        inside.remove(call)

    service, inside = Service(), set()
    service.route("/work", decode)
    service.offer("/work", lambda t: 5 if t < 2 else 80, 40, 200, patience=4)
    assert service.run().answered(30, 38) > 0.75 * 50 * 8  # Batches without end would serve 50.


def test_a_route_with_many_cache_hits_is_not_limited(caplog):
    async def cached(call):
        await (asyncio.sleep(0) if call.random.random() < 0.7 else service.work(call))

    service = Service()
    service.route("/work", cached)
    service.offer("/work", lambda t: 10 if t < 2 else 300, 10, 200, patience=2)
    service.run()
    assert lines(caplog) == []


@pytest.mark.parametrize(("lucky", "slower"), [(0.05, 1), (0, 5)], ids=["queue jumpers", "a dip"])
def test_a_trial_outlasts_what_happens_while_the_old_queue_drains(lucky, slower):
    async def query(call):
        """An async SQLAlchemy pool may serve a newcomer first, and shrinks when none comes."""
        if call.random.random() < lucky:
            return await asyncio.sleep(0.1)
        async with connections:
            await asyncio.sleep(0.1 * (slower if 7 < service.now < 14 else 1))

    service, connections = Service(), asyncio.Semaphore(5)
    for path in ("/a", "/b", "/c", "/d"):
        service.route(path, query)
        service.offer(path, lambda t: 2 if t < 2 else 40, 28, 200, patience=2)
    assert service.run().answered(22, 26) > 0.85 * 50 * 4
