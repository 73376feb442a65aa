"""Prometheus metrics. With PROMETHEUS_MULTIPROC_DIR set, they add up across workers.

What every request changes is gathered here, and written out in batches: before each scrape, or,
where another worker may be the one that is scraped, within a twentieth of a second.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic
from weakref import WeakKeyDictionary, ref

import psutil

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram, Metric
    from prometheus_client.metrics import MetricWrapperBase
    from prometheus_client.multiprocess import mark_process_dead
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("metrics need an extra. In a checkout: pip install '.[metrics]'") from error

from limits_middleware.control.control import Control
from limits_middleware.observe.gauges import GAUGES, Reading
from limits_middleware.observe.usage import BUCKETS, Usage, label_of
from limits_middleware.policy.compiled import Route
from limits_middleware.policy.route import shown_name
from limits_middleware.rules.table import Cap
from limits_middleware.scan.verdict import Verdict

_USAGE_LABELS = ("route", "path", "limit")
_BATCH = 1024  # requests
_DELAY = 0.05  # seconds
_LOOK_EVERY = 1  # seconds, for workers that have died
# A change is written at once if writes are this rare, so a quiet worker is never behind.
_WRITE_EVERY = 0.01  # seconds
_WRITES_SAVED_UP = 50


class _Admitted:
    """What one route has admitted since the last write."""

    def __init__(self, route: Route) -> None:
        self.body = Usage([Cap("max_body", route.settings.max_body)])
        self.by_caps: dict[object, Usage] = {}


class _UpToDate(Collector):
    """Writes a metric before it is read. Each has its own, as a scrape may name only one."""

    def __init__(self, metric: MetricWrapperBase, write: Callable[[], None]) -> None:
        self._metric = metric
        self._write = write

    def describe(self) -> Iterable[Metric]:
        return self._metric.describe()

    def collect(self) -> Iterable[Metric]:
        self._write()
        return self._metric.collect()


def _gauge(name: str, reading: Reading) -> Gauge:
    return Gauge(
        name,
        reading.help,
        ["route"] if reading.is_by_route else [],
        registry=None,
        multiprocess_mode="livesum" if reading.adds_up else "livemax",
    )


class Metrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._lock = threading.RLock()
        self._admitted: dict[Route, _Admitted] = {}
        self._unwritten = 0
        self.followers: list[_Follower] = []
        self._is_shared = bool(_shared_folder())
        self._written_until = self._next_look = 0.0
        self._timer: threading.Timer | None = None
        self._decisions = Counter(
            "limits_decisions", "Decisions, by route and limit.",
            ("route", "decision", "limit"), registry=None,
        )  # fmt: skip
        self._usage = Histogram(
            "limits_cap_usage_ratio", "The share of a cap that an admitted request used.",
            _USAGE_LABELS, buckets=BUCKETS, registry=None,
        )  # fmt: skip
        self._near = Counter(
            "limits_near_cap", "Admitted requests that used 80% of a cap or more.",
            _USAGE_LABELS, registry=None,
        )  # fmt: skip
        self._waits = Histogram(
            "limits_wait_seconds", "How long the admitted requests that had to wait did so.",
            ("route",), buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30), registry=None,
        )  # fmt: skip
        self._store_down = Gauge(
            "limits_quota_store_down", "Processes that count for themselves, as their store fails.",
            registry=None, multiprocess_mode="livesum",
        )  # fmt: skip
        self._gauges = {_gauge(name, reading): reading for name, reading in GAUGES.items()}
        counted = (self._decisions, self._usage, self._near, self._waits, self._store_down)
        for metric in (*counted, *self._gauges):
            registry.register(_UpToDate(metric, self.write))

    def count(self, route: str, decision: str, limit: str) -> None:
        self._decisions.labels(shown_name(route), decision, limit).inc()

    def admitted(self, route: Route, verdict: Verdict) -> list[tuple[Cap, float]]:
        """Returns the caps that it came near, each with the share that it used."""
        near: list[tuple[Cap, float]] = []
        with self._lock:
            admitted = self._admitted.get(route)
            if admitted is None:
                admitted = self._admitted[route] = _Admitted(route)
            if admitted.body.add_one(verdict.size):
                near += admitted.body.near([verdict.size])
            for caps, tally in verdict.tallies:
                # A table's list lasts as long as its route. A single cap comes in a new one.
                key = id(caps) if len(caps) > 1 else caps[0]
                usage = admitted.by_caps.get(key)
                if usage is None:
                    usage = admitted.by_caps[key] = Usage(caps)
                if usage.add(tally):
                    near += usage.near(tally)
            self._unwritten += 1
        for cap, _ in near:
            self._near.labels(shown_name(route.name), cap.where, label_of(cap)).inc()
        if self._unwritten >= _BATCH:
            self.write()
        elif self._is_shared:
            self._write_soon()
        return near

    def write(self) -> None:
        if self._is_shared and (now := monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_EVERY
            _forget_dead_workers()
        with self._lock:
            batch = self._admitted
            self._admitted = {}
            self._unwritten = 0
            for route, admitted in batch.items():
                name = shown_name(route.name)
                self._decisions.labels(name, "admitted", "").inc(admitted.body.requests)
                for usage in (admitted.body, *admitted.by_caps.values()):
                    for cap, counts, total in usage.histograms():
                        # The library has no public way to observe many values at once.
                        child = self._usage.labels(name, cap.where, label_of(cap))
                        child._sum.inc(total)  # noqa: SLF001
                        for bucket, count in zip(child._buckets, counts, strict=True):  # noqa: SLF001
                            if count:
                                bucket.inc(count)
            self.followers = [follower for follower in self.followers if follower.update()]

    def _write_soon(self) -> None:
        if self._timer is not None:
            return
        with self._lock:
            if self._written_until < (now := monotonic()) + _WRITES_SAVED_UP * _WRITE_EVERY:
                self._written_until = max(self._written_until, now) + _WRITE_EVERY
                self.write()
            elif self._timer is None:
                # It is no daemon, so that a worker which exits waits for it.
                self._timer = timer = threading.Timer(_DELAY, self._write_late)
                timer.daemon = False
                try:
                    timer.start()
                except RuntimeError:  # no more threads, or the interpreter is ending
                    self._write_late()

    def in_child(self) -> None:
        """What the parent had gathered is the parent's to write."""
        self._lock = threading.RLock()
        self._timer = None
        self._admitted = {}

    def _write_late(self) -> None:
        self._timer = None  # whatever changes from here on starts another
        self.write()

    def waited(self, route: str, seconds: float) -> None:
        self._waits.labels(shown_name(route)).observe(seconds)

    def store_changed(self, *, is_down: bool) -> None:
        self._store_down.inc(1 if is_down else -1)

    def follow(self, control: Control) -> None:
        with self._lock:
            follower = _Follower(self._gauges, control)
            self.followers.append(follower)
        if self._is_shared:
            control.capacity.on_change = partial(self._changed, follower)

    def _changed(self, follower: "_Follower") -> None:
        follower.has_served = True
        self._write_soon()


class _Follower:
    """Keeps the gauges in step with one middleware. It adds changes, as middlewares may share them.

    A server may build the app once and then fork its workers. Each of those then has the budget,
    and the parent, which serves nothing, has none.
    """

    def __init__(self, gauges: dict[Gauge, Reading], control: Control) -> None:
        self._gauges = gauges
        self._control = ref(control)
        self._shown: dict[tuple[Gauge, str], int] = {}
        self.has_served = False
        self.update()

    def update(self) -> bool:
        """Returns whether the middleware is still there."""
        control = self._control()
        values = dict.fromkeys(self._shown, 0)
        if control is not None:
            for gauge, reading in self._gauges.items():
                for route, value in reading.read(control).items():
                    if reading.adds_up:
                        values[gauge, route] = value
                    else:
                        _child(gauge, route).set(value)
        self._show(values)
        return control is not None

    def _show(self, values: dict[tuple[Gauge, str], int]) -> None:
        for (gauge, route), value in values.items():
            shown = self._shown.get((gauge, route))
            if value != shown:
                self._shown[gauge, route] = value
                _child(gauge, route).inc(value - (shown or 0))

    def before_fork(self) -> None:
        if not self.has_served:
            self._show(dict.fromkeys(self._shown, 0))

    def in_child(self) -> None:
        self._shown = {}  # A new process's gauges start from nothing.
        if not self.has_served:
            self.update()


def _child(gauge: Gauge, route: str) -> Gauge:
    return gauge.labels(shown_name(route)) if route else gauge


def _shared_folder() -> str:
    return os.getenv("PROMETHEUS_MULTIPROC_DIR") or os.getenv("prometheus_multiproc_dir", "")  # noqa: SIM112


def _forget_dead_workers() -> None:
    """The library leaves this to a hook of the server's, which only gunicorn has."""
    for file in Path(folder := _shared_folder()).glob("gauge_live*.db"):
        pid = file.stem.rpartition("_")[2]
        if pid.isdigit() and not psutil.pid_exists(int(pid)):
            with suppress(OSError):  # Another worker was quicker.
                mark_process_dead(int(pid), folder)  # type: ignore[no-untyped-call]


def _after_fork() -> None:
    for metrics in _by_registry.values():
        metrics.in_child()
    _tell_followers(_Follower.in_child)


def _tell_followers(event: Callable[[_Follower], None]) -> None:
    for metrics in [*_by_registry.values()] if _shared_folder() else ():
        for follower in metrics.followers:
            event(follower)


if sys.platform != "win32":
    os.register_at_fork(
        before=partial(_tell_followers, _Follower.before_fork),
        after_in_child=_after_fork,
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
