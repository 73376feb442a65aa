"""The metrics that are read off a middleware's state: each one's name, help, and how to read it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.control.control import Control
from limits_middleware.control.lane import Lane


class Reading(NamedTuple):
    help: str
    read: Callable[[Control], dict[str, int]]
    """It gives the value for each route, or else one value under ""."""
    is_by_route: bool = False
    adds_up: bool = True
    """Otherwise the highest of the workers' values is shown."""


def _total(help: str, read: Callable[[Control], int]) -> Reading:
    return Reading(help, lambda control: {"": read(control)})


def _lanes(control: Control) -> Iterator[Lane]:
    """A name that has had no success may be a scanner's, and would leave its label behind."""
    return (lane for lane in [*control.lanes.by_name.values()] if lane.is_established)


def _seats_in_use(control: Control) -> dict[str, int]:
    automatic = Counter[str]()
    for lane in _lanes(control):
        if lane.is_automatic:
            automatic[lane.label] += lane.inside
    fixed = [*control.capacity.seats.items()]
    return {**automatic, **{route: seats.taken.used for route, seats in fixed if seats.by_limit}}


def _limit_of(lane: Lane) -> int:
    if lane.size < math.inf:
        return int(lane.size)
    return max(lane.used, 1) if lane.batch < math.inf else 0


def _seat_limits(control: Control) -> dict[str, int]:
    automatic = Counter[str]()
    for lane in _lanes(control):
        automatic[lane.label] += _limit_of(lane)
    fixed = [*control.capacity.seats.items()]
    return {**automatic, **{route: max([*s.by_limit]) for route, s in fixed if s.by_limit}}


def _needs(control: Control) -> dict[str, int]:
    needs: dict[str, int] = {}
    for lane in _lanes(control):
        for demand in [*lane.demands.values()]:
            needs[lane.label] = max(needs.get(lane.label, 0), demand.amount)
    return needs


def _active_clients(control: Control) -> int:
    capacity = control.capacity
    pools = [
        capacity.small_costs,
        capacity.main,
        *capacity.for_bodies,
        capacity.disk,
        capacity.sockets,
    ]
    pools += [seats for route in [*capacity.seats.values()] for seats in [*route.by_limit.values()]]
    pools += [*control.active]
    waiting = [queue.lines for queue in [*capacity.queues.values()]]
    return len(set[ClientKey]().union(*(pool.by_client for pool in pools), *waiting))


GAUGES = {
    "limits_budget_bytes": _total("The memory budget.", lambda c: int(c.capacity.budget.amount)),
    "limits_budget_in_use_bytes": _total(
        "The cost of the requests that have not begun to answer.",
        lambda c: c.capacity.small_costs.used + c.capacity.main.used - c.capacity.bodies.used,
    ),
    "limits_held_bytes": _total(
        "Memory taken by bodies that are arriving or waiting.",
        lambda c: c.capacity.small_bodies.used + c.capacity.bodies.used,
    ),
    "limits_waiting_requests": _total(
        "Requests waiting for a seat or for memory.", lambda c: len(c.capacity.waiting)
    ),
    "limits_active_clients": _total("Clients that have or wait for room.", _active_clients),
    "limits_spooled_bytes": _total(
        "Bodies held in temporary files.", lambda c: c.capacity.disk.used
    ),
    "limits_seats_in_use": Reading(
        "Requests in the app, on a route with seats.", _seats_in_use, is_by_route=True
    ),
    "limits_concurrency_limit": Reading(
        "A route's seats. It is 0 while there is no limit.", _seat_limits, is_by_route=True
    ),
    "limits_memory_in_use_bytes": Reading(
        "The memory that counts against max_memory.",
        lambda c: {"": c.memory.gauge.current()} if c.memory else {},
        adds_up=False,
    ),
    "limits_max_memory_bytes": Reading(
        "The setting max_memory.",
        lambda c: {"": int(c.memory.cap.amount)} if c.memory else {},
        adds_up=False,
    ),
    "limits_route_memory_bytes": Reading(
        "What a route's requests each take.", _needs, is_by_route=True, adds_up=False
    ),
}
