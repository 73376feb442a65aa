"""The metrics that are read off a middleware's state: each one's name, help, and how to read it."""

import math
from collections.abc import Callable
from typing import TypeAlias

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.control.control import Control
from limits_middleware.control.lane import Lane

ByRoute: TypeAlias = Callable[[Control], dict[str, int]]
Levels: TypeAlias = Callable[[Control], dict[tuple[str, ...], int]]


def _lanes(control: Control) -> list[Lane]:
    """A name that may yet be forgotten would leave its label behind."""
    return [lane for lane in [*control.lanes.by_name.values()] if lane.is_established]


def _seats_in_use(control: Control) -> dict[str, int]:
    automatic = {lane.name: lane.inside for lane in _lanes(control) if lane.is_automatic}
    fixed = [*control.capacity.seats.items()]
    return automatic | {route: seats.taken.used for route, seats in fixed if seats.by_limit}


def _limit_of(lane: Lane) -> int:
    if lane.size < math.inf:
        return int(lane.size)
    return max(lane.used, 1) if lane.batch < math.inf else 0


def _seat_limits(control: Control) -> dict[str, int]:
    automatic = {lane.name: _limit_of(lane) for lane in _lanes(control)}
    fixed = [*control.capacity.seats.items()]
    return automatic | {route: max([*seats.by_limit]) for route, seats in fixed if seats.by_limit}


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


GAUGES: dict[str, tuple[str, Callable[[Control], int]]] = {
    "limits_budget_bytes": ("The memory budget.", lambda c: int(c.capacity.budget.amount)),
    "limits_budget_in_use_bytes": (
        "The cost of the requests that have not begun to answer.",
        lambda c: c.capacity.small_costs.used + c.capacity.main.used - c.capacity.bodies.used,
    ),
    "limits_held_bytes": (
        "Memory taken by bodies that are arriving or waiting.",
        lambda c: c.capacity.small_bodies.used + c.capacity.bodies.used,
    ),
    "limits_waiting_requests": (
        "Requests waiting for a seat or for memory.",
        lambda c: len(c.capacity.waiting),
    ),
    "limits_active_clients": ("Clients that have or wait for room.", _active_clients),
    "limits_spooled_bytes": ("Bodies held in temporary files.", lambda c: c.capacity.disk.used),
}
ROUTE_GAUGES: dict[str, tuple[str, ByRoute]] = {
    "limits_seats_in_use": ("Requests in the app, on a route with seats.", _seats_in_use),
    "limits_concurrency_limit": ("A route's seats. It is 0 while there is no limit.", _seat_limits),
}


def _memory_in_use(control: Control) -> dict[tuple[str, ...], int]:
    return {(): control.memory.gauge.current()} if control.memory else {}


def _max_memory(control: Control) -> dict[tuple[str, ...], int]:
    return {(): int(control.memory.cap.amount)} if control.memory else {}


def _needs(control: Control) -> dict[tuple[str, ...], int]:
    return {
        (lane.name,): max(demand.amount for demand in demands)
        for lane in _lanes(control)
        if (demands := [*lane.demands.values()])
    }


# These don't add up over workers, so the highest is shown.
LEVELS: dict[str, tuple[str, tuple[str, ...], Levels]] = {
    "limits_memory_in_use_bytes": (
        "The memory that counts against max_memory.",
        (),
        _memory_in_use,
    ),
    "limits_max_memory_bytes": ("The setting max_memory.", (), _max_memory),
    "limits_route_memory_bytes": ("What a route's requests each take.", ("route",), _needs),
}
