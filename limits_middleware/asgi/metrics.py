"""Prometheus metrics. With PROMETHEUS_MULTIPROC_DIR set, they add up across workers."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ImportError as error:
    raise ImportError("metrics need: pip install 'limits-middleware[metrics]'") from error

from limits_middleware.asgi.budget import Budget

_GAUGES = {
    "total": ("limits_budget_bytes", "The memory budget."),
    "running": ("limits_budget_in_use_bytes", "The cost of the requests that are running."),
    "held": ("limits_held_bytes", "Memory taken by bodies that are arriving or waiting."),
    "waiting": ("limits_waiting_requests", "Requests waiting for room in the budget."),
    "spooled": ("limits_spooled_bytes", "Bodies held in temporary files."),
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
        self._gauges = {
            attribute: Gauge(name, text, registry=registry, multiprocess_mode="livesum")
            for attribute, (name, text) in _GAUGES.items()
        }

    def count(self, route: str, decision: str, limit: str) -> None:
        self._decisions.labels(route, decision, limit).inc()

    def observe(self, route: str, path: str, limit: str, share: float, *, near: bool) -> None:
        self._usage.labels(route, path, limit).observe(share)
        if near:
            self._near.labels(route, path, limit).inc()

    def follower(self) -> Callable[[Budget], None]:
        """Keeps the gauges in step with a budget. It adds changes, as budgets may share them."""
        last = dict.fromkeys(self._gauges, 0)

        def follow(budget: Budget) -> None:
            for attribute, gauge in self._gauges.items():
                if change := getattr(budget, attribute) - last[attribute]:
                    last[attribute] += change
                    gauge.inc(change)

        return follow


_by_registry: WeakKeyDictionary[CollectorRegistry, Metrics] = WeakKeyDictionary()


def metrics_in(given: object) -> Metrics:
    """A registry takes each name once, so middlewares that share one share its metrics."""
    registry = REGISTRY if given is True else given
    if not isinstance(registry, CollectorRegistry):
        raise TypeError("metrics is True (the default registry) or a prometheus CollectorRegistry.")
    if registry not in _by_registry:
        _by_registry[registry] = Metrics(registry)
    return _by_registry[registry]
