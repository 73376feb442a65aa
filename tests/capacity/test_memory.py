"""Admission by measured memory. Handlers only pretend to allocate, and time is virtual."""

import asyncio
import json

import psutil
import pytest

from limits_middleware import Policy
from tests.support.harness import send
from tests.support.simulation import MIB, Simulation

CEILING = 512 * MIB


async def hungry(simulation, scope):
    """It takes ``mib`` after ``after`` seconds. With ``keeps``, it never gives that back."""
    await asyncio.sleep(scope.get("after", 0.3))
    simulation.allocate(size := int(scope.get("mib", 0) * MIB))
    await asyncio.sleep(scope.get("holds", 0.3))
    simulation.allocate(0 if scope.get("keeps") else -size)
    return scope.get("status")


def limited(handler=hungry, **settings):
    return Simulation(handler, **{"max_memory": CEILING} | settings)


def one_by_one(simulation, count, start=0, **options):
    for number in range(count):
        simulation.burst(1, start + number, **options)


def slowest(simulation, **which):
    return max(o.seconds for o in simulation.outcomes if which.items() <= vars(o).items())


def learned(simulation, route="GET /work"):
    return simulation.gauge("route_memory_bytes", route) / MIB


@pytest.mark.parametrize("after", [0, 0.3])
@pytest.mark.parametrize(("warm", "most"), [(1, 512), (0, 600)], ids=["known", "new"])
def test_a_burst_is_all_served_under_the_ceiling(warm, most, after):
    simulation = limited()
    one_by_one(simulation, warm, mib=60)
    simulation.burst(40, 2, mib=60, after=after)
    simulation.offer(20, 0, 8, path="/health")
    simulation.run()
    assert (simulation.statuses, 300 * MIB < simulation.peak < most * MIB) == ({200}, True)
    assert slowest(simulation, path="/health") < 0.01
    assert 55 < learned(simulation) < 70
    assert simulation.gauge("memory_in_use_bytes", None) == 50 * MIB
    assert simulation.gauge("max_memory_bytes", None) == CEILING


@pytest.mark.parametrize("settings", [{"max_memory": "none"}, {"mode": "report"}])
def test_it_can_be_turned_off_and_a_dry_run_delays_nothing(settings):
    simulation = limited(**settings)
    simulation.burst(40, mib=60)
    assert simulation.run().peak == (50 + 40 * 60) * MIB


@pytest.mark.parametrize("seats", [30, "none"])
def test_it_holds_whatever_the_seats_are(seats):
    simulation = limited(max_concurrent=seats)
    simulation.burst(40, mib=60)
    assert (simulation.run().statuses, simulation.peak < 600 * MIB) == ({200}, True)


def test_those_who_wait_are_charged_what_has_been_learned_meanwhile():
    simulation = limited(max_wait=60)
    simulation.burst(20, mib=200)
    simulation.loop.call_at(0.65, setattr, simulation, "peak", 0)  # The first few went by a guess.
    assert simulation.run().peak < CEILING


def test_growth_follows_the_size_of_the_body():
    simulation = limited()
    one_by_one(simulation, 1, body=b"x" * 2000, mib=5)
    simulation.burst(12, 2, body=b"x" * 60_000, mib=150)
    simulation.burst(40, 12, body=b"x" * 2000, mib=5, client="small")
    simulation.run()
    assert (simulation.statuses, simulation.peak < CEILING) == ({200}, True)
    assert slowest(simulation, client="small") < 0.7


def test_growth_is_forgotten_when_it_stops_being_true():
    simulation = limited()
    one_by_one(simulation, 2, mib=200)
    one_by_one(simulation, 100, 2)
    simulation.burst(100, 105, client="later")
    assert learned(simulation.run()) < 1
    assert slowest(simulation, client="later") < 0.7


def test_memory_that_the_allocator_keeps_does_not_make_a_route_seem_cheap():
    async def reusing(simulation, scope):
        await asyncio.sleep(0.3)
        inside.append(None)
        simulation.allocate(max(50 * MIB + len(inside) * 60 * MIB - simulation.memory, 0))
        await asyncio.sleep(0.3)
        inside.pop()

    inside, simulation = [], limited(reusing, max_wait=60)
    one_by_one(simulation, 100)
    simulation.burst(12, 105)
    assert (simulation.run().statuses, simulation.peak < 650 * MIB) == ({200}, True)


@pytest.mark.parametrize("is_new", [False, True])
def test_a_cheap_route_is_not_blamed_for_a_dear_one_beside_it(is_new):
    simulation = limited()
    one_by_one(simulation, 1, mib=60)
    one_by_one(simulation, 0 if is_new else 1, 1, path="/cheap")
    simulation.offer(8, 3, 12, mib=60)
    simulation.offer(30, 4, 10, path="/cheap")
    assert learned(simulation.run(), "GET /cheap") < 1


def test_a_cheap_route_that_turns_dear_is_noticed():
    simulation = limited()
    simulation.offer(50, 0, 3)
    simulation.offer(5, 4, 6, mib=60)
    simulation.burst(40, 8, mib=60)
    simulation.loop.call_at(7.9, setattr, simulation, "peak", 0)
    assert simulation.run().peak < 600 * MIB


def test_when_memory_stays_high_each_route_still_runs_and_cheap_ones_run_freely(caplog):
    simulation = limited()
    simulation.burst(1, path="/cheap")
    simulation.burst(1, 1, path="/cache", mib=600, keeps=True)
    simulation.burst(8, 2, mib=60)
    simulation.burst(100, 2, path="/cheap")
    simulation.run()
    assert (simulation.statuses, simulation.peak) == ({200}, (50 + 600 + 60) * MIB)
    assert slowest(simulation, path="/cheap") < 0.7
    assert [record.message for record in caplog.records] == [
        "memory is short: 650 MiB stays in use, of a max_memory of 512,"
        " so costly routes run one request at a time"
    ]


def test_past_max_wait_a_route_that_is_known_to_be_dear_is_refused():
    simulation = limited(max_wait=1)
    one_by_one(simulation, 1, mib=300)
    simulation.burst(4, 2, mib=300)
    refused = [outcome for outcome in simulation.run().outcomes if outcome.status == 503]
    assert [json.loads(outcome.body)["rule"] for outcome in refused] == ["max_memory"] * 2
    assert all("retry-after" in outcome.headers for outcome in refused)


@pytest.mark.parametrize("options", [{"holds": 30}, {"lasts": 600}], ids=["polls", "streams"])
def test_a_guess_refuses_nobody_and_wears_off(options):
    simulation = limited(max_wait=0.5)
    simulation.burst(30, **options)
    assert (simulation.run().statuses, slowest(simulation) < 15 + max(options.values())) == (
        {200},
        True,
    )


def test_a_quick_failure_does_not_make_a_route_known():
    simulation = limited()
    simulation.burst(1, path="/work", mib=0, status=401, holds=3)
    simulation.burst(20, 0.1, status=401, after=0, holds=0)
    simulation.burst(40, 2, mib=60)
    assert simulation.run().peak < 600 * MIB


def test_with_plenty_of_memory_nothing_waits_and_an_idle_guard_does_nothing():
    simulation, readings = limited(max_memory="8 GiB"), []
    simulation.burst(500)
    simulation.at(9, asyncio.sleep, delay=0)
    for moment in (1, 8):
        simulation.loop.call_at(moment, lambda: readings.append(simulation.readings))
    simulation.gauge = lambda name: 0  # A scrape would read the memory.
    assert slowest(simulation.run()) < 0.7
    assert readings[0] == readings[1] > 0


def test_where_memory_cannot_be_read_the_log_says_so_and_requests_go_on(monkeypatch, caplog):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_info", denied)
    assert send(Policy(), b"{}")[0].status == 200
    assert caplog.text.count("memory can't be measured here") == 1
