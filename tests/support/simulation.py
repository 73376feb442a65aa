"""A guarded service under load, in virtual time: a minute of traffic takes about a second."""

import asyncio
import random
import selectors
from dataclasses import dataclass
from unittest.mock import patch

from prometheus_client import CollectorRegistry

from limits_middleware import LimitsMiddleware, Policy
from tests.support.harness import call

MIB = 2**20
_TURN = 2e-5  # seconds that one turn of the loop takes


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "everything waits for ever"
        self.now += max(timeout, _TURN)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def block(self, seconds):
        """As if a handler computed for so long."""
        self._clock.now += seconds


@dataclass
class Outcome:
    path: str
    client: str
    sent: float
    seconds: float = float("inf")
    status: int | None = None
    headers: dict | None = None
    body: bytes = b""


class Simulation:
    """``handler(simulation, scope)`` does the work of each request but those for /health."""

    def __init__(self, handler, seed=0, **settings):
        self.loop, self.random = VirtualLoop(), random.Random(seed)
        self.handler, self.outcomes, self.limits, self._tasks = handler, [], [], []
        self.registry, self.memory, self.peak, self.readings = CollectorRegistry(), 50 * MIB, 0, 0
        policy = Policy(**{"max_memory": "16 GiB"} | settings)
        with (
            self._pretending(),
            patch("limits_middleware.capacity.capacity.monotonic", self.loop.time),
        ):
            self.guard = LimitsMiddleware(self._app, policy, metrics=self.registry)

    def _pretending(self):
        def read():
            self.readings += 1
            return self.memory

        return patch("limits_middleware.machine.own_memory", read)

    def allocate(self, size):
        self.memory += size
        self.peak = max(self.peak, self.memory)

    async def _app(self, scope, receive, send):
        status = None if scope["path"] == "/health" else await self.handler(self, scope)
        await send({"type": "http.response.start", "status": status or 200, "headers": []})
        if "lasts" in scope:
            await asyncio.sleep(scope["lasts"])
        await send({"type": "http.response.body", "body": b""})

    async def ask(
        self, path="/work", client="10.0.0.1", patience=None, sent=None, body=b"", **scope
    ):
        """With ``patience``, its client disconnects after so many seconds."""
        sent, leave = self.loop.time() if sent is None else sent, asyncio.Event()
        self.outcomes.append(outcome := Outcome(path, client, sent))
        if patience is not None:
            self.loop.call_at(sent + patience, leave.set)
        answer = await call(
            self.guard, body, request=f"GET {path}", client=(client, 1), leave=leave, **scope
        )
        outcome.seconds = self.loop.time() - sent
        outcome.status, outcome.headers, outcome.body = answer.status, answer.headers, answer.body
        return outcome

    def offer(self, rate, start, end, clients=1, **options):
        """Requests at random moments, whether or not earlier ones have been answered."""
        while (start := start + self.random.expovariate(rate)) < end:
            client = {"client": f"10.0.1.{self.random.randrange(clients)}"}
            self.at(start, self.ask, sent=start, **client | options)

    def burst(self, count, moment=0, **options):
        for _ in range(count):
            self.at(moment, self.ask, **options)

    def at(self, moment, function, **options):
        self._tasks.append(None)
        self.loop.call_at(moment, lambda: self.loop.create_task(self._run(function, options)))

    async def _run(self, function, options):
        await function(**options)
        self._tasks.pop()

    def gauge(self, name, route="GET /work"):
        with self._pretending():
            return self.registry.get_sample_value(
                f"limits_{name}", {"route": route} if route else {}
            )

    def run(self):
        """Until all is answered, and a little longer. ``limits`` gets the limit of each second."""

        async def watch():
            quiet = 0
            while (quiet := 0 if self._tasks else quiet + 1) < 5:
                assert self.loop.time() < 900, "some requests never end"
                await asyncio.sleep(1)
                self.limits.append(self.gauge("concurrency_limit") or 0)

        with self._pretending(), asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(watch())
        return self

    def in_time(self, start, end, seconds=1.5, **which):
        """How many of the requests sent in this span were served in time, and how many not."""
        served = [
            outcome.status == 200 and outcome.seconds <= seconds
            for outcome in self.outcomes
            if start <= outcome.sent < end and which.items() <= vars(outcome).items()
        ]
        return sum(served), len(served) - sum(served)

    @property
    def statuses(self):
        return {outcome.status for outcome in self.outcomes}


async def computes(simulation, scope):
    """Each of these three handlers can serve 100 requests a second."""
    simulation.loop.block(0.01)


def behind_a_pool(size, seconds):
    """``seconds`` is a number, or a function of the simulation."""

    async def handler(simulation, scope):
        async with vars(simulation).setdefault("pool", asyncio.Semaphore(size)):
            await asyncio.sleep(seconds(simulation) if callable(seconds) else seconds)

    return handler


HANDLERS = {"cpu": computes, "threads": behind_a_pool(40, 0.4), "pool": behind_a_pool(5, 0.05)}
