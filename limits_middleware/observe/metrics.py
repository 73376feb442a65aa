"""Prometheus metrics. With PROMETHEUS_MULTIPROC_DIR set, they add up across workers."""

import os
import sys
from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary, WeakSet

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ImportError as error:
    raise ImportError("metrics need: pip install 'limits-middleware[metrics]'") from error

from limits_middleware.capacity.capacity import Capacity

_GAUGES: dict[str, tuple[str, Callable[[Capacity], int]]] = {
    "limits_budget_bytes": ("The memory budget.", lambda c: c.ledger.total),
    "limits_budget_in_use_bytes": (
        "The cost of the requests that are running.",
        lambda c: c.ledger.reserve.used + c.ledger.main.used,
    ),
    "limits_held_bytes": (
        "Memory taken by bodies that are arriving or waiting.",
        lambda c: c.ledger.small_bodies.used + c.ledger.large_bodies.used,
    ),
    "limits_waiting_requests": ("Requests waiting for a seat or for memory.", lambda c: c.waiting),
    "limits_active_clients": (
        "Clients that have or wait for room.",
        lambda c: len(c.leases.by_client),
    ),
    "limits_spooled_bytes": ("Bodies held in temporary files.", lambda c: c.ledger.disk.used),
}
_USAGE_LABELS = ("route", "path", "limit")


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._decisions = Counter(
            "limits_decisions", "Decisions, by route and limit.",
            ("route", "decision", "limit"), registry=registry,
        )  # fmt: skip
        self._usage = Histogram(
            "limits_cap_usage_ratio", "The share of a cap that an admitted request used.",
            _USAGE_LABELS, buckets=(0.1, 0.25, 0.5, 0.8, 0.95, 1), registry=registry,
        )  # fmt: skip
        self._near = Counter(
            "limits_near_cap", "Admitted requests that used 80% of a cap or more.",
            _USAGE_LABELS, registry=registry,
        )  # fmt: skip
        self._waits = Histogram(
            "limits_wait_seconds", "How long the admitted requests that had to wait did so.",
            ("route",), buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30), registry=registry,
        )  # fmt: skip
        self._seats = Gauge(
            "limits_seats_in_use", "Requests in the app, on a route with seats.",
            ("route",), registry=registry, multiprocess_mode="livesum",
        )  # fmt: skip
        self._store_down = Gauge(
            "limits_quota_store_down", "Processes that count for themselves, as their store fails.",
            registry=registry, multiprocess_mode="livesum",
        )  # fmt: skip
        self._gauges = {
            Gauge(name, text, registry=registry, multiprocess_mode="livesum"): read
            for name, (text, read) in _GAUGES.items()
        }

    def count(self, route: str, decision: str, limit: str) -> None:
        self._decisions.labels(route, decision, limit).inc()

    def observe(self, route: str, path: str, limit: str, share: float, *, near: bool) -> None:
        self._usage.labels(route, path, limit).observe(share)
        if near:
            self._near.labels(route, path, limit).inc()

    def waited(self, route: str, seconds: float) -> None:
        self._waits.labels(route).observe(seconds)

    def store_changed(self, *, is_down: bool) -> None:
        self._store_down.inc(1 if is_down else -1)

    def follow(self, capacity: Capacity) -> None:
        capacity.on_change = _Follower(self._gauges, self._seats, capacity).update


class _Follower:
    """Keeps the gauges in step with one capacity. It adds changes, as middlewares may share them.

    A server may build the app once and then fork its workers. Each of those then has the budget,
    and the parent, which serves nothing, has none.
    """

    def __init__(
        self, gauges: dict[Gauge, Callable[[Capacity], int]], seats: Gauge, capacity: Capacity
    ) -> None:
        self._gauges, self._seats, self._capacity = gauges, seats, capacity
        self._seats_shown: dict[str, int] = {}
        self._shown = dict.fromkeys(gauges, 0)
        self.update(capacity)
        self._has_served = False
        _followers.add(self)

    def update(self, capacity: Capacity) -> None:
        self._has_served = True
        for gauge, read in self._gauges.items():
            if change := read(capacity) - self._shown[gauge]:
                self._shown[gauge] += change
                gauge.inc(change)
        for route, seats in capacity.seats.items():
            if change := seats.taken.used - self._seats_shown.get(route, 0):
                self._seats_shown[route] = seats.taken.used
                self._seats.labels(route).inc(change)

    def before_fork(self) -> None:
        if not self._has_served:
            for gauge, shown in self._shown.items():
                gauge.dec(shown)
            self._shown = dict.fromkeys(self._gauges, 0)

    def in_child(self) -> None:
        self._shown = dict.fromkeys(self._gauges, 0)  # a new process's gauges start from nothing
        if not self._has_served:
            self.update(self._capacity)
            self._has_served = False


def _tell_followers(event: Callable[[_Follower], None]) -> None:
    if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        for follower in _followers:
            event(follower)


_followers: WeakSet[_Follower] = WeakSet()
if sys.platform != "win32":
    os.register_at_fork(
        before=partial(_tell_followers, _Follower.before_fork),
        after_in_child=partial(_tell_followers, _Follower.in_child),
    )


_by_registry: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


def metrics_in(given: object) -> Metrics:
    """A registry takes each name once, so middlewares that share one share its metrics."""
    registry = REGISTRY if given is True else given
    if not isinstance(registry, CollectorRegistry):
        raise TypeError("metrics is True (the default registry) or a prometheus CollectorRegistry.")
    if registry not in _by_registry:
        _by_registry[registry] = Metrics(registry)
    return _by_registry[registry]
