"""What a user sees of memory control. Handlers only pretend to allocate, and time is virtual."""

import asyncio
import json
from functools import partial
from itertools import count
from unittest.mock import patch

import psutil
import pytest

from benchmarks.simulator.backends import Threads
from benchmarks.simulator.memory import CEILING, MIB, using
from limits_middleware import Policy
from tests.support.harness import send
from tests.support.worlds import Service


class Hungry(Service):
    """Each call of /work takes the ``mib`` that it is given, after a wait."""

    def __init__(self, **settings):
        super().__init__(**{"max_memory": CEILING} | settings)
        self.route("/work", lambda call: using(self, call.given["mib"] * MIB, 0.3, 0.3)(call))

    def ask_for(self, mib, count, moment, **options):
        self.burst("/work", count, moment, given={"mib": mib}, **options)

    def one_by_one(self, mib, count=4, start=0, **options):
        for number in range(count):
            self.ask_for(mib, 1, start + number, **options)

    def longest_hold(self, start=0, **which):
        return max(call.began - call.sent for call in self.sent(start, **which))


@pytest.mark.parametrize("seats", ["auto", 30, "none"])
def test_a_burst_is_all_served_under_the_ceiling_and_the_gauges_say_why(seats, caplog):
    service = Hungry(max_concurrent=seats)
    service.one_by_one(60)
    service.ask_for(60, 40, 5)
    service.offer("/health", 20, 12)
    service.run()
    assert service.statuses == {200}
    assert 400 * MIB < service.peak <= CEILING
    assert service.slowest(route="/health") < 0.01
    assert service.gauge("route_memory_bytes") == 60 * MIB
    assert service.gauge("memory_in_use_bytes", None) == 50 * MIB
    assert service.gauge("max_memory_bytes", None) == CEILING
    [line] = caplog.messages
    assert line.startswith("memory is short")
    assert "of a max_memory of 512, and a request needs 60.0" in line


@pytest.mark.parametrize("settings", [{"max_memory": "none"}, {"mode": "report"}])
def test_it_can_be_turned_off_and_a_dry_run_delays_nothing(settings, caplog):
    service = Hungry(**settings)
    service.one_by_one(60)
    service.ask_for(60, 40, 5)
    assert service.run().peak == (50 + 40 * 60) * MIB
    is_dry_run = "mode" in settings
    assert ("requests that need it would wait" in caplog.text) == is_dry_run
    labels = {"route": "*", "decision": "would_wait", "limit": "max_memory"}
    counted = service.registry.get_sample_value("limits_decisions_total", labels)
    assert counted == (33 if is_dry_run else None)


def test_the_need_follows_the_size_of_the_body():
    service = Hungry()
    service.one_by_one(5, body=b"x" * 2000)
    service.one_by_one(150, start=5, body=b"x" * 60_000)
    service.ask_for(150, 12, 10, body=b"x" * 60_000)
    service.ask_for(5, 40, 20, body=b"x" * 2000)
    service.run()
    assert service.statuses == {200}
    assert service.peak < CEILING
    assert service.longest_hold(20) < 0.01


def test_a_need_is_forgotten_when_it_stops_being_true():
    service = Hungry()
    service.one_by_one(200)
    service.one_by_one(0, 12, start=5)
    service.ask_for(0, 100, 20)
    assert service.run().longest_hold(20) < 0.01


def test_a_cheap_route_is_not_blamed_for_a_hungry_one_beside_it():
    service = Hungry()
    service.route("/cheap", using(service, 0, 0, 0.3))
    service.offer("/work", 8, 12, given={"mib": 60})
    service.offer("/cheap", 30, 12)
    assert service.run().longest_hold(route="/cheap") < 1
    assert not service.gauge("route_memory_bytes", "GET /cheap")


def test_a_route_that_begins_to_take_memory_is_noticed():
    service = Hungry()
    service.offer("/work", 50, 3, given={"mib": 0})
    service.one_by_one(60, 12, start=4)
    service.ask_for(60, 40, 17)
    assert service.run().peak <= CEILING


def test_what_cannot_get_room_is_refused_by_name_until_memory_falls():
    service = Hungry(max_wait=1)
    service.route("/cheap", using(service, 0, 0, 0.1))
    service.one_by_one(200)
    service.at(5, lambda: service.allocate(450 * MIB))
    service.ask_for(200, 4, 6)
    service.burst("/cheap", 50, 6)
    service.at(10, lambda: service.allocate(-450 * MIB))
    service.ask_for(200, 2, 11)
    refused = service.run().sent(6, 7, route="/work")
    assert [json.loads(call.answer)["rule"] for call in refused] == ["max_memory"] * 4
    assert all(call.status == 503 and b"retry-after" in call.headers for call in refused)
    assert (service.answered(route="/cheap"), service.answered(11)) == (50, 2)


def test_a_quick_failure_does_not_make_a_route_seem_cheap():
    async def checks_first(call):
        return 401 if service.now < 1 else await using(service, 60 * MIB, 0.002, 1)(call)

    service = Hungry()
    service.route("/work", checks_first)
    service.offer("/work", 50, 0.9)
    service.burst("/work", 40, 2)
    assert service.run().peak < 1.15 * CEILING


def test_an_idle_guard_reads_nothing():
    service = Hungry()
    service.ask_for(60, 3, 0)
    reading = patch("limits_middleware.machine.own_memory", side_effect=lambda: service.memory)

    async def count_readings():
        with reading as read:
            await asyncio.sleep(2)
            counts.append(read.call_count)
            await asyncio.sleep(5)
            counts.append(read.call_count)

    counts = []
    service.at(0, count_readings)
    service.run()
    assert counts[0] == counts[1] > 0


def test_where_memory_cannot_be_read_the_log_says_so_and_requests_go_on(monkeypatch, caplog):
    def denied(process):
        raise psutil.AccessDenied

    monkeypatch.setattr(psutil.Process, "memory_info", denied)
    assert send(Policy(), b"{}")[0].status == 200
    assert caplog.text.count("memory can't be measured here") == 1


def test_the_ceiling_holds_for_requests_that_first_had_to_wait_for_a_thread():
    service = Hungry()
    service.route("/work", using(service, 100 * MIB, 0.3, 0.3), is_def=True)
    service.route("/nap", partial(Threads().work, seconds=2), is_def=True)
    service.one_by_one(100)
    service.burst("/nap", 40, 5)
    service.ask_for(100, 20, 5.5)
    assert service.run().statuses == {200}
    assert service.peak <= CEILING


def test_a_route_that_takes_nothing_costs_no_reading_of_its_own():
    service, readings = Hungry(), []
    service.offer("/health", 1000, 2)
    service.at(1, readings.clear)
    with patch.object(Hungry, "memory", property(lambda _: readings.append(1) or MIB), create=True):
        service.run()
    assert len(readings) < 100  # A thousand requests have come since.


@pytest.mark.parametrize(("mib", "is_told"), [(1, False), (60, True)])
def test_the_allocator_is_told_to_give_back_only_large_buffers(mib, is_told):
    service = Hungry()
    service.one_by_one(mib)
    assert bool(service.run().trims) == is_told


def test_a_larger_body_starts_from_the_need_of_a_smaller_one():
    service = Hungry()
    service.one_by_one(60, body=b"x" * 2000)
    service.ask_for(60, 40, 5, body=b"x" * 60_000)
    assert service.run().peak <= 1.15 * CEILING


def test_a_buffer_that_is_freed_as_the_next_is_taken_does_not_clear_the_route():
    async def handler(call):
        """As threads do, the third takes its buffer just as the second lets go of its own."""
        number = next(numbers)
        service.allocate(200 * MIB)
        if number == 2:
            service.allocate(-200 * MIB)
        await asyncio.sleep(0.4 if number == 1 else 0.3)
        service.allocate(-200 * MIB * (number != 1))

    service, numbers = Hungry(), count()
    service.route("/work", handler)
    service.burst("/work", 8)
    assert service.run().peak <= CEILING
