"""Small services for the simulator, and ways to read what happened in one."""

import asyncio

from prometheus_client import CollectorRegistry

from benchmarks.simulator.backends import ConnectionPool, EventLoop, Threads
from benchmarks.simulator.world import World


class Service(World):
    """It has a /work of one ``kind``, which can serve 50 a second, and an instant /health."""

    def __init__(self, kind="pool", **settings):
        super().__init__()
        self.settings |= settings
        self.registry = CollectorRegistry()
        backend, seconds = {
            "pool": (ConnectionPool(5), 0.1),
            "cpu": (EventLoop(self), 0.02),
            "threads": (Threads(), 0.8),
        }[kind]
        self.work = lambda call: backend.work(call, seconds * call.random.uniform(0.8, 1.2))
        self.route("/work", self.work, is_def=kind == "threads")
        self.route("/health", lambda call: asyncio.sleep(0))

    def run(self, seconds=900, **options):
        return super().run(seconds, metrics=self.registry, **options)

    def gauge(self, name, route="GET /work"):
        with self.pretending():
            labels = {"route": route} if route else {}
            return self.registry.get_sample_value(f"limits_{name}", labels)

    def gauge_at(self, moment, name, route="GET /work"):
        """A list, which gets the gauge's value when the moment comes."""
        self.at(moment, lambda: values.append(self.gauge(name, route)))
        values = []
        return values

    def answered(self, start=0, end=1e9, within=1e9, **which):
        calls = self.sent(start, end, **which)
        return sum(call.is_answered and call.seconds <= within for call in calls)

    def slowest(self, start=0, **which):
        return max(call.seconds for call in self.sent(start, **which))

    @property
    def statuses(self):
        return {call.status for call in self.calls}
