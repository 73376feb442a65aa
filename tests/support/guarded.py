"""A middleware whose state the tests read from its metrics, and clients for it."""

import anyio
from prometheus_client import CollectorRegistry

from limits_middleware import LimitsMiddleware, Policy
from tests.support.harness import Spy, call

KIB, MIB = 2**10, 2**20
LARGE = b"x" * (2 * MIB)  # costs 4 MiB
GAUGES = ("budget_in_use_bytes", "held_bytes", "waiting_requests", "spooled_bytes")


class Guarded:
    def __init__(self, app=None, **settings):
        self.registry, self.answers = CollectorRegistry(), {}
        self.spy = app or Spy(anyio.Event())
        self.app = LimitsMiddleware(self.spy, Policy(**settings), metrics=self.registry)

    def gauge(self, name):
        return self.registry.get_sample_value(f"limits_{name}")

    def assert_idle(self):
        assert [self.gauge(name) for name in GAUGES] == [0, 0, 0, 0]

    def start(self, tasks, name, body, **options):
        async def request():
            self.answers[name] = await call(self.app, body, request=f"POST /{name}", **options)

        tasks.start_soon(request)

    @property
    def running(self):
        return [entry["scope"]["path"][1:] for entry in self.spy.calls]


async def until(condition):
    while not condition():
        await anyio.sleep(0.005)


def peer(number):
    return {"client": (f"127.0.1.{number}", 1)}


GREEDY, POLITE, THIRD = peer(1), peer(2), peer(3)


async def flood(guarded, tasks, count, body, name="greedy", **options):
    """Start ``count`` requests, and wait until each runs, waits or has its answer."""

    def settled():
        return len(guarded.running) + guarded.gauge("waiting_requests") + len(guarded.answers)

    for number in range(count):
        before = settled()
        guarded.start(tasks, f"{name}{number}", body, **(options or GREEDY))
        await until(lambda before=before: settled() > before)
