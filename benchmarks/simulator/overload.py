"""Families of services for overload control. Each function fills in a world from its seed.

An overloaded one is judged by its goodput: the share of its busiest backends' time that went on
answers which a client got. A healthy one is judged by its answers, beside the bare app's.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from string import ascii_lowercase

from benchmarks.simulator.backends import (
    Backend,
    ConnectionPool,
    EventLoop,
    Sessions,
    Threads,
    TimeSharing,
    log_uniform,
    spread,
)
from benchmarks.simulator.world import Call, Handler, World

ONSET = 10  # seconds of light traffic
_NAMES = ["".join(letters) for letters in product(ascii_lowercase, repeat=2)]
Curve = Callable[[float], float]


@dataclass
class Scene:
    """A world, with its traffic's habits and how it is to be judged."""

    world: World
    patience: float
    judged_from: float = 0
    until: float = 40
    useful_within: float = math.inf
    clients: int = 200
    backends: list[Backend] = field(default_factory=list)

    def offer(self, path: str, rate: Curve, handler: Handler, *, is_def: bool = False) -> None:
        self.world.route(path, handler, is_def=is_def)
        self.world.offer(path, rate, self.until, self.clients, patience=self.patience)

    def upstream(self, path: str, rate: Curve, mean: Curve, sigma: float) -> None:
        """A route that waits for something with no limit of its own."""
        self.offer(
            path, rate, lambda call: asyncio.sleep(spread(call.random, mean(self.world.now), sigma))
        )

    def service(
        self,
        routes: int,
        load: Curve,
        *,
        mean: float = 0,
        capacity: float = 0,
        kind: Callable[[int], Backend] = ConnectionPool,
        slowness: Curve = lambda _: 1,
        hits: float = 0,
    ) -> None:
        """Routes of uneven weight on one backend. ``load`` is a share of its capacity."""
        world = self.world
        random = world.random
        mean = mean or log_uniform(random, 0.03, 0.3)
        backend = kind(max(round(mean * (capacity or log_uniform(random, 25, 70))), 2))
        sigma = random.uniform(0.1, 0.9)
        weights = [1 / rank for rank in range(1, routes + 1)]
        means = [mean * log_uniform(random, 0.4, 2.5) for _ in weights]
        full = backend.size / sum(map(math.prod, zip(weights, means, strict=True))) / (1 - hits)

        def add(name: str, weight: float, own_mean: float) -> None:
            async def handler(call: Call) -> None:
                if not isinstance(backend, EventLoop):
                    await asyncio.sleep(0.002)
                if call.random.random() >= hits:
                    seconds = spread(call.random, own_mean * slowness(world.now), sigma)
                    await backend.work(call, seconds)

            path = f"/{_NAMES[len(self.backends)]}/{name}"
            is_def = isinstance(backend, Threads | Sessions)
            self.offer(path, lambda t: weight * full * load(t), handler, is_def=is_def)

        for name, weight, own_mean in zip(_NAMES, weights, means, strict=False):
            add(name, weight, own_mean)
        self.backends.append(backend)


def step(before: float, after: float) -> Curve:
    return lambda t: before if t < ONSET else after


def _flooded(world: World, settling: float = 25, judged: float = 20, patience: float = 0) -> Scene:
    """Two other routes stand by, and should notice nothing."""
    patience = patience or world.random.choice([2, 3, 5])
    start = ONSET + settling
    scene = Scene(world, patience, start, start + judged, clients=world.random.choice([1, 200]))
    scene.upstream("/health", lambda _: 2, lambda _: 0.001, 0.3)
    scene.upstream("/other", lambda _: 15, lambda _: 0.3, 0.3)
    return scene


def _flood(world: World) -> Curve:
    return step(0.5, world.random.uniform(1.5, 4))


def _few(world: World) -> int:
    return world.random.choice([1, 5])


def one_route(world: World) -> Scene:
    (scene := _flooded(world)).service(1, _flood(world))
    return scene


def shared_pool(world: World) -> Scene:
    (scene := _flooded(world)).service(world.random.choice([3, 5, 12, 30]), _flood(world))
    return scene


def two_pools(world: World) -> Scene:
    (scene := _flooded(world)).service(3, _flood(world), mean=0.04)
    scene.service(2, _flood(world), mean=0.4)
    return scene


def pool_slows(world: World) -> Scene:
    slowness = step(1, world.random.choice([4, 4, 6]))
    (scene := _flooded(world)).service(_few(world), lambda _: 0.6, mean=0.08, slowness=slowness)
    return scene


def slow_pool(world: World) -> Scene:
    scene = _flooded(world, 60, 60, patience=10)
    scene.service(world.random.choice([1, 3]), _flood(world), mean=1.5, capacity=8)
    return scene


def patient_clients(world: World) -> Scene:
    (scene := _flooded(world, 40, patience=120)).service(_few(world), _flood(world))
    scene.useful_within = 12
    return scene


def mild(world: World) -> Scene:
    (scene := _flooded(world, 45)).service(_few(world), step(0.5, 1.2))
    return scene


def no_queue(world: World) -> Scene:
    (scene := _flooded(world)).service(_few(world), _flood(world), kind=TimeSharing)
    return scene


def hidden_retries(world: World) -> Scene:
    world.hides_leaving = True
    world.retries = 2
    (scene := _flooded(world, 40)).service(_few(world), step(0.5, 1.6))
    return scene


def cold_flood(world: World) -> Scene:
    load = world.random.uniform(1.5, 4)
    (scene := _flooded(world, 15)).service(_few(world), lambda _: load)
    return scene


def threads(world: World) -> Scene:
    scene = _flooded(world, 10, 10)
    scene.service(_few(world), _flood(world), mean=0.3, kind=lambda _: Threads())
    return scene


def sql_tutorial(world: World) -> Scene:
    scene = _flooded(world, 10, 10)
    scene.service(_few(world), _flood(world), mean=0.15, kind=lambda _: Sessions(15))
    return scene


def computing(world: World) -> Scene:
    world.accept_cost = world.random.choice([0, 0.0002])
    scene = _flooded(world, 10, 10)
    scene.service(world.random.choice([1, 3]), _flood(world), mean=0.015, kind=lambda _: EventLoop(world))
    return scene


def _model_server(world: World, *, cancels: bool) -> Scene:
    """Its headers and a comment go out first, and then the call waits for one of its slots."""
    scene = _flooded(world, 55, 45, patience=8)
    scene.backends.append(pool := ConnectionPool(world.random.choice([32, 64])))
    mean = log_uniform(world.random, 1.5, 4)

    async def generate(call: Call) -> None:
        await call.stream(b": waiting\n\n")
        async with pool.connections:
            began = world.now
            await asyncio.sleep(spread(call.random, 0.2, 0.3))
            await call.stream(b"data: a token\n\n")
            await asyncio.sleep(spread(call.random, mean, 0.6))
        call.work[pool] = world.now - began

    flood = _flood(world)
    handler = _until_it_leaves(generate) if cancels else generate
    scene.offer("/chat", lambda t: flood(t) * pool.size / mean, handler)
    return scene


def _until_it_leaves(handler: Handler) -> Handler:
    """Starlette's StreamingResponse listens for a disconnect, and then cancels its generator."""

    async def cancelling(call: Call) -> None:
        async def listen() -> None:
            while (await call.given["receive"]())["type"] != "http.disconnect":
                pass
            call.given["is_cancelled"] = True

        tasks = [asyncio.ensure_future(handler(call)), asyncio.ensure_future(listen())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    return cancelling


def model_server(world: World) -> Scene:
    return _model_server(world, cancels=False)


def cancelled_streams(world: World) -> Scene:
    return _model_server(world, cancels=True)


OVERLOADED = [
    *(one_route, shared_pool, two_pools, pool_slows, slow_pool, patient_clients, mild, no_queue),
    *(hidden_retries, cold_flood, threads, sql_tutorial, computing, model_server),
    cancelled_streams,
]


def busy(world: World) -> Scene:
    (scene := Scene(world, 5)).service(world.random.choice([1, 8]), lambda _: 0.92)
    return scene


def bursts(world: World) -> Scene:
    (scene := Scene(world, 10)).service(_few(world), lambda t: 8 if t % 14 > 13.3 else 0.5)
    return scene


def long_burst(world: World) -> Scene:
    """Twenty seconds of work come in four, from clients who wait."""
    (scene := Scene(world, 120)).service(_few(world), lambda t: 5 if 5 < t < 9 else 0.3)
    return scene


def a_little_over(world: World) -> Scene:
    (scene := Scene(world, 30)).service(_few(world), lambda t: 1.12 if ONSET < t < 30 else 0.5)
    return scene


def batch_job(world: World) -> Scene:
    (scene := Scene(world, 60)).service(1, lambda _: 0.2)
    world.callers(next(iter(world.handlers)), 300, ONSET, scene.until, patience=60)
    return scene


def cache(world: World) -> Scene:
    """The misses are overloaded. But a limit would lose more hits than it could save misses."""
    hits = world.random.uniform(0.3, 0.7)
    (scene := Scene(world, 3, until=30)).service(_few(world), step(0.5, 2), hits=hits)
    return scene


def _slower_upstream(world: World, how_far: Curve, rate: Curve = lambda _: 40) -> Scene:
    quick = log_uniform(world.random, 0.05, 0.3)
    slow = log_uniform(world.random, 1, 4)
    sigma = world.random.uniform(0.1, 0.7)
    scene = Scene(world, 2.5 * slow)

    def mean(t: float) -> float:
        return quick + (slow - quick) * min(how_far(t - ONSET), 1) if t > ONSET else quick

    names = _NAMES[: _few(world)]
    for name in names:
        scene.upstream(f"/{name}", lambda t: rate(t) / len(names), mean, sigma)
    return scene


def sudden_slowdown(world: World) -> Scene:
    return _slower_upstream(world, lambda _: 1)


def gradual_slowdown(world: World) -> Scene:
    return _slower_upstream(world, lambda t: t / 12)


def slower_and_busier(world: World) -> Scene:
    return _slower_upstream(world, lambda t: t / 8, lambda t: 20 + 3 * t)


def brownouts(world: World) -> Scene:
    return _slower_upstream(world, lambda t: math.sin(t / 4) ** 2)


def outage(world: World) -> Scene:
    """For a while the upstream answers only long after every client has left."""
    scene = Scene(world, world.random.choice([2, 5]))
    ends = ONSET + world.random.uniform(3, 12)
    scene.upstream("/call", lambda _: 40, lambda t: 60 if ONSET < t < ends else 0.2, 0.3)
    return scene


def ten_times_the_traffic(world: World) -> Scene:
    mean = log_uniform(world.random, 0.1, 3)
    (scene := Scene(world, 15, until=25)).upstream("/call", step(15, 150), lambda _: mean, 0.8)
    return scene


def colder_cache(world: World) -> Scene:
    async def search(call: Call) -> None:
        is_hit = call.random.random() < step(0.9, 0.03)(world.now)
        await asyncio.sleep(spread(call.random, 0.02 if is_hit else 3, 0.8))

    (scene := Scene(world, 10)).offer("/search", lambda _: 50, search)
    return scene


def long_polls(world: World) -> Scene:
    """They grow longer, and share their route with instant reads."""
    reads = world.random.choice([0, 0.3])

    async def poll(call: Call) -> None:
        if call.random.random() >= reads:
            await asyncio.sleep(min(call.random.expovariate(1 / step(0.2, 30)(world.now)), 20))

    (scene := Scene(world, 25, until=50)).offer("/poll", lambda _: 40, poll)
    return scene


def batching_model(world: World) -> Scene:
    """Each step serves all who are inside, so more at once is slower, and serves more."""
    fixed = log_uniform(world.random, 0.02, 0.05)
    each = log_uniform(world.random, 0.001, 0.003)
    inside: set[Call] = set()

    async def decode(call: Call) -> None:
        inside.add(call)
        for _ in range(10):
            await asyncio.sleep(fixed + each * len(inside))
        inside.remove(call)

    rate = world.random.uniform(0.7, 0.85) / (10 * each)
    (scene := Scene(world, 8)).offer("/chat", step(5, rate), decode)
    return scene


def pause(world: World) -> Scene:
    """The process stops once, as for a garbage collection, under a trivial or a pooled handler."""
    scene = Scene(world, 2, until=15)
    if world.random.random() < 0.5:
        scene.service(_few(world), lambda _: 0.6)
    else:
        world.accept_cost = world.random.choice([0, 0.0002])
        scene.service(1, lambda _: 0.2, mean=0.0004, kind=lambda _: EventLoop(world))
    world.at(5, lambda: world.loop.block(0.7))
    return scene


def busy_loop(world: World) -> Scene:
    scene = Scene(world, 5, until=20)
    scene.service(1, lambda _: 0.8, mean=0.01, kind=lambda _: EventLoop(world))
    return scene


def background_work(world: World) -> Scene:
    scene = Scene(world, 2, until=20)

    async def compute() -> None:
        while world.now < scene.until:
            world.loop.block(0.02)
            await asyncio.sleep(0)

    world.at(2, compute)
    for name in _NAMES[:8]:
        scene.upstream(f"/{name}", lambda _: 20, lambda _: 0.005, 0.3)
    return scene


def waiting_dependency(world: World) -> Scene:
    """A ``def`` handler's requests spend most of their time in an async dependency."""
    wait = log_uniform(world.random, 0.3, 2)

    async def handler(call: Call) -> None:
        await asyncio.sleep(spread(call.random, wait, 0.3))
        await Threads().work(call, 0.01)

    (scene := Scene(world, 3 * wait + 1, until=20)).offer("/a", step(10, 120), handler, is_def=True)
    return scene


HEALTHY = [
    *(busy, bursts, long_burst, a_little_over, batch_job, cache, sudden_slowdown, gradual_slowdown),
    *(slower_and_busier, brownouts, outage, ten_times_the_traffic, colder_cache, long_polls),
    *(batching_model, pause, busy_loop, background_work, waiting_dependency),
]


def _played(family: Callable[[World], Scene], seed: int, *, is_guarded: bool) -> Scene:
    scene = family(World(f"{family.__name__} {seed}"))
    # The calls that come last need time to be answered, and their work to be done.
    tail = min(scene.patience, scene.useful_within) + 10
    scene.world.run(scene.until + tail, is_guarded=is_guarded)
    return scene


def goodput(family: Callable[[World], Scene], seed: int, *, is_guarded: bool = True) -> float:
    """It is 0 if the routes that stand by have suffered."""
    scene = _played(family, seed, is_guarded=is_guarded)
    calls = scene.world.sent(scene.judged_from)
    others = [call for call in calls if call.route in ("/health", "/other")]
    if sum(call.seconds < 1.5 for call in others) < 0.95 * len(others):
        return 0
    useful = [call for call in calls if call.is_answered and call.seconds < scene.useful_within]
    span = scene.until - scene.judged_from
    shares = (sum(c.work.get(b, 0) for c in useful) / b.size / span for b in scene.backends)
    return min(1, *shares)


def answers_kept(family: Callable[[World], Scene], seed: int) -> float:
    """The answers that clients get behind the guard, over the bare app's. One 503 makes it 0."""
    bare, guarded = (_played(family, seed, is_guarded=is_on).world for is_on in (False, True))
    if guarded.sent(status=503):
        return 0
    return sum(c.is_answered for c in guarded.calls) / sum(c.is_answered for c in bare.calls)
