"""The metrics that are read off a Capacity: each one's name, its help, and how to read it."""

from collections.abc import Callable
from typing import TypeAlias

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.rules.amounts import UNLIMITED

ByRoute: TypeAlias = Callable[[Capacity], dict[str, int]]
Levels: TypeAlias = Callable[[Capacity], dict[tuple[str, ...], int]]


def _endpoints(capacity: Capacity) -> list[Endpoint]:
    """A name that may yet be forgotten would leave its label behind."""
    return [one for one in [*capacity.endpoints.by_name.values()] if one.is_established]


def _seats_in_use(capacity: Capacity) -> dict[str, int]:
    numbered = {route: seats.taken.used for route, seats in [*capacity.seats.items()]}
    automatic = {one.name: one.seats.used for one in _endpoints(capacity)}
    return {name: numbered.get(name, 0) + automatic.get(name, 0) for name in numbered | automatic}


def _seat_limits(capacity: Capacity) -> dict[str, int]:
    limits = {one.name: one.seats.limit for one in _endpoints(capacity)}
    for route, seats in [*capacity.seats.items()]:
        if numbers := [limit for limit in [*seats.by_limit] if limit < UNLIMITED]:
            limits[route] = max(numbers)
    return limits


GAUGES: dict[str, tuple[str, Callable[[Capacity], int]]] = {
    "limits_budget_bytes": ("The memory budget.", lambda c: int(c.budget.amount)),
    "limits_budget_in_use_bytes": (
        "The cost of the requests that are running.",
        lambda c: c.reserve.used + c.main.used - c.bodies.used,
    ),
    "limits_held_bytes": (
        "Memory taken by bodies that are arriving or waiting.",
        lambda c: c.small_bodies.used + c.bodies.used,
    ),
    "limits_waiting_requests": ("Requests waiting for a seat or for memory.", lambda c: c.waiting),
    "limits_active_clients": (
        "Clients that have or wait for room.",
        Capacity.count_clients,
    ),
    "limits_spooled_bytes": ("Bodies held in temporary files.", lambda c: c.disk.used),
}
ROUTE_GAUGES: dict[str, tuple[str, ByRoute]] = {
    "limits_seats_in_use": ("Requests in the app, on a route with seats.", _seats_in_use),
    "limits_concurrency_limit": ("A route's seats. It is 0 while there is no limit.", _seat_limits),
}


def _memory_in_use(capacity: Capacity) -> dict[tuple[str, ...], int]:
    return {(): capacity.memory.current()} if capacity.memory else {}


def _max_memory(capacity: Capacity) -> dict[tuple[str, ...], int]:
    return {(): int(capacity.memory.cap.amount)} if capacity.memory else {}


def _growths(capacity: Capacity) -> dict[tuple[str, ...], int]:
    measured = (one for one in _endpoints(capacity) if one.growths.by_class)
    return {(one.name,): max(g.each for g in [*one.growths.by_class.values()]) for one in measured}


# These don't add up over workers, so the highest is shown.
LEVELS: dict[str, tuple[str, tuple[str, ...], Levels]] = {
    "limits_memory_in_use_bytes": (
        "The memory that counts against max_memory.",
        (),
        _memory_in_use,
    ),
    "limits_max_memory_bytes": ("The setting max_memory.", (), _max_memory),
    "limits_route_memory_bytes": ("What a route's requests each take.", ("route",), _growths),
}
