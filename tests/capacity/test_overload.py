"""With no number of seats, a route finds its own limit. These run in virtual time."""

import asyncio
import time
from functools import partial
from itertools import product

import anyio
import pytest

from limits_middleware import LimitsMiddleware, Policy, RoutePolicy
from tests.support.harness import Spy, call
from tests.support.simulation import HANDLERS, Simulation, behind_a_pool

POLITE = "10.0.0.9"


def lines(caplog):
    return [record.message for record in caplog.records if "limiting" in record.message]


@pytest.mark.parametrize(
    ("kind", "times", "clients", "warm"),
    [
        ("cpu", 2, 200, False),
        ("cpu", 3, 1, True),
        ("threads", 2, 200, True),
        ("threads", 5, 1, False),
        ("pool", 2, 1, True),
        ("pool", 3, 200, False),
    ],
)
def test_overload_is_served_at_capacity_and_the_limit_lifts(kind, times, clients, warm, caplog):
    simulation, start = Simulation(HANDLERS[kind]), 2 * warm
    simulation.offer(20, 0, start)
    simulation.offer(100 * times, start, start + 15, clients, patience=1.5)
    simulation.offer(5, 0, start + 15, path="/health")
    simulation.run()
    assert simulation.in_time(start + 10, start + 14, path="/work")[0] > 0.9 * 100 * 4
    assert simulation.in_time(0, 99, 1, path="/health")[1] == 0
    assert (simulation.limits[start + 12] > 0, simulation.limits[-1]) == (True, 0)
    began, ended = lines(caplog)
    assert began.startswith("limiting GET /work: ")
    assert ("the event loop is saturated" in began) == (kind == "cpu")
    assert ended == "no longer limiting GET /work"


@pytest.mark.parametrize("kind", ["cpu", "pool"])
def test_clients_that_stay_are_refused_after_max_wait_but_a_polite_one_is_served(kind):
    simulation = Simulation(HANDLERS[kind], max_wait=3, errors="openai")
    simulation.offer(300, 0, 10)
    simulation.offer(2, 0, 10, client=POLITE)
    simulation.run()
    refused = [outcome for outcome in simulation.outcomes if outcome.status == 503]
    assert len(refused) > 900
    assert all(o.seconds >= 3 and int(o.headers["retry-after"]) >= 1 for o in refused)
    assert POLITE not in {outcome.client for outcome in refused}
    assert simulation.in_time(5, 10, client=POLITE)[1] == 0


def test_many_clients_that_stay_get_answers_to_their_newest_requests():
    simulation = Simulation(HANDLERS["threads"])
    simulation.offer(200, 0, 14, 200)
    assert simulation.run().in_time(8, 13)[0] > 0.85 * 100 * 5


def test_a_limit_is_found_even_if_the_first_answers_had_queued():
    async def slow_to_start(simulation, scope):
        await asyncio.sleep(max(1 - simulation.loop.time(), 0))
        await HANDLERS["pool"](simulation, scope)

    simulation = Simulation(slow_to_start)
    simulation.offer(200, 0, 22, patience=1.5)
    assert simulation.run().in_time(17, 21, 0.5)[0] > 0.85 * 100 * 4


def test_the_limit_follows_a_change_in_the_work():
    simulation = Simulation(behind_a_pool(20, lambda s: 0.2 if s.loop.time() < 8 else 0.6))
    simulation.offer(200, 0, 30, patience=1.5)
    assert simulation.run().in_time(22, 28)[0] > 0.85 * 33 * 6


def test_quick_failures_do_not_hide_a_queue():
    async def checks_first(simulation, scope):
        return (
            401 if simulation.random.random() < 0.3 else await HANDLERS["pool"](simulation, scope)
        )

    simulation = Simulation(checks_first)
    simulation.offer(400, 0, 10, patience=1.5)
    assert simulation.run().in_time(6, 9)[0] > 0.85 * 100 * 3


def test_it_recovers_when_the_kernel_has_a_backlog_of_clients_that_have_left():
    async def accept():
        """One connection in each turn, as uvloop does, after a pause."""
        sent, loop = 0, simulation.loop
        await asyncio.sleep(4)
        while (sent := sent + 1 / 400) < 12:
            await asyncio.sleep(max(sent - loop.time(), 0))
            loop.block(0.0003)
            simulation.at(0, simulation.ask, sent=sent, patience=1.5)

    simulation = Simulation(HANDLERS["cpu"])
    simulation.at(0, accept)
    assert simulation.run().in_time(8, 11)[0] > 0.7 * 100 * 3


def test_a_cheap_route_is_served_beside_one_that_saturates_the_loop():
    simulation = Simulation(HANDLERS["cpu"])
    simulation.offer(200, 0, 6, patience=1.5)
    simulation.offer(400, 0, 6, path="/health")
    assert simulation.run().in_time(3, 6, 0.5, path="/health")[1] == 0


@pytest.mark.parametrize("settings", [{"max_concurrent": "none"}, {"mode": "report"}])
def test_it_can_be_turned_off_and_a_dry_run_delays_nothing(settings, caplog):
    simulation = Simulation(HANDLERS["pool"], **settings)
    simulation.offer(300, 0, 4)
    simulation.run()
    assert (simulation.statuses, set(simulation.limits), lines(caplog)) == ({200}, {0}, [])
    assert simulation.gauge("wait_seconds_count", "*") is None


def test_a_number_replaces_it():
    simulation = Simulation(HANDLERS["pool"], routes=[RoutePolicy("GET /work", max_concurrent=70)])
    simulation.offer(300, 0, 4)
    assert set(simulation.run().limits) == {70}


def upstream(seconds, rate=60):
    async def handler(simulation, scope):
        await asyncio.sleep(seconds(simulation.loop.time(), simulation.random))

    return handler, lambda simulation: simulation.offer(rate, 0, 35)


def burst(simulation):
    simulation.offer(40, 0, 30)
    simulation.offer(600, 2, 5, 20)


def pause(simulation):
    simulation.offer(80, 0, 15)
    simulation.loop.call_at(5, simulation.loop.block, 1.5)


def many_users(simulation):
    async def user():
        while simulation.loop.time() < 15:
            await simulation.ask()

    for number in range(300):
        simulation.at(number / 100, user)


NEVER_LIMITED = {
    **{f"80% of {kind}": (HANDLERS[kind], lambda s: s.offer(80, 0, 25)) for kind in HANDLERS},
    **{f"a pause, with {kind}": (HANDLERS[kind], pause) for kind in ("threads", "pool")},
    "a sudden slowdown": upstream(lambda now, _: 0.1 if now < 5 else 3),
    "quick and slow": upstream(lambda _, random: random.choice([0.01, 2, 2, 5])),
    "long polls": upstream(lambda _, random: random.uniform(0, 30)),
    "streams": (HANDLERS["pool"], lambda s: s.offer(60, 0, 20, lasts=30)),
}
MAYBE_DELAYED = {
    **{f"a burst of {kind}": (HANDLERS[kind], burst, 30) for kind in HANDLERS},
    "a pause, with cpu": (HANDLERS["cpu"], pause, 4),
    "users who wait for each answer": (HANDLERS["pool"], many_users, 6),
    "a gradual slowdown": (*upstream(lambda now, _: min(0.1 + now / 10, 3)), 9),
    "a steep one": (*upstream(lambda now, _: min(0.1 + max(now - 5, 0), 4)), 14),
}


@pytest.mark.parametrize(("handler", "traffic"), NEVER_LIMITED.values(), ids=NEVER_LIMITED)
def test_ordinary_traffic_is_never_limited(handler, traffic, caplog):
    traffic(simulation := Simulation(handler))
    assert (simulation.run().statuses, lines(caplog)) == ({200}, [])


@pytest.mark.parametrize(("handler", "traffic", "most"), MAYBE_DELAYED.values(), ids=MAYBE_DELAYED)
def test_a_guess_may_delay_but_never_refuses(handler, traffic, most):
    traffic(simulation := Simulation(handler))
    assert (simulation.run().statuses, simulation.limits[-1]) == ({200}, 0)
    assert max(outcome.seconds for outcome in simulation.outcomes) < most


def test_a_slower_upstream_is_not_refused_even_with_a_short_max_wait():
    handler, traffic = upstream(lambda now, _: min(0.1 + now / 4, 4), 100)
    traffic(simulation := Simulation(handler, max_wait=0.2))
    assert (simulation.run().statuses, any(simulation.limits)) == ({200}, True)


def test_a_handler_that_calls_its_own_route_does_not_deadlock():
    async def handler(simulation, scope):
        await HANDLERS["pool"](simulation, scope)
        if simulation.loop.time() > 4 and "is_inner" not in scope:
            return (await simulation.ask(client="10.0.1.0", is_inner=True)).status

    simulation = Simulation(handler, max_wait=600)
    simulation.offer(200, 0, 5)
    assert (simulation.run().statuses, simulation.limits[3] > 0) == ({200}, True)


def test_each_route_is_named_without_its_ids_and_a_client_cannot_add_names_without_end():
    async def handler(simulation, scope):
        return 404 if scope["path"].startswith("/missing") else 200

    def word(number):
        return "".join("abcdefghij"[int(digit)] for digit in str(number))

    simulation = Simulation(handler)
    paths = [f"/users/{n}" for n in range(9)] + [f"/missing/{word(n)}" for n in range(99)]
    paths += [f"/posts/{word(n)}" for n in range(99)] + [f"/{word(n)}/x" for n in range(1200)]
    for number, path in enumerate(paths):
        simulation.at(number / 100, simulation.ask, path=path)
    limits = next(m for m in simulation.run().registry.collect() if m.name.endswith("ncy_limit"))
    names = {sample.labels["route"] for sample in limits.samples}
    assert {"GET /users/{p2}", "GET /posts/{other}", "*"} < names
    assert len(names) < 1010
    assert not any("missing" in name for name in names)


def test_many_missing_paths_at_once_leave_no_name_behind():
    async def handler(simulation, scope):
        await asyncio.sleep(0.1)
        return 404

    simulation = Simulation(handler)
    for first, second in product("abcdefghi", repeat=2):
        simulation.at(0, simulation.ask, path=f"/missing/{first}{second}")
    limits = next(m for m in simulation.run().registry.collect() if m.name.endswith("ncy_limit"))
    assert not [sample for sample in limits.samples if "missing" in sample.labels["route"]]


def test_in_real_time_the_log_names_the_thread_pool(play, caplog):
    async def blocking(scope, receive, send):
        await anyio.to_thread.run_sync(time.sleep, 0.02)
        await Spy()(scope, receive, send)

    async def scenario(tasks):
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        app = LimitsMiddleware(blocking, Policy(max_concurrent=" Auto "))
        while not lines(caplog):
            tasks.start_soon(partial(call, app))
            await anyio.sleep(0.005)

    play(scenario)
    assert "limiting POST /x: requests seem to queue for the thread pool" in lines(caplog)[0]
