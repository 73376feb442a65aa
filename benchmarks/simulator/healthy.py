"""Families of services that only look overloaded. Each is judged beside the bare app."""

import asyncio
import math
from collections.abc import Callable

from benchmarks.simulator.backends import (
    EventLoop,
    Threads,
    log_uniform,
    spread,
)
from benchmarks.simulator.scene import NAMES, ONSET, Curve, Scene, few, played, step
from benchmarks.simulator.world import Call, World


def busy(world: World) -> Scene:
    scene = Scene(world, 5)
    scene.service(world.random.choice([1, 8]), lambda _: 0.92)
    return scene


def bursts(world: World) -> Scene:
    scene = Scene(world, 10)
    scene.service(few(world), lambda t: 8 if t % 14 > 13.3 else 0.5)
    return scene


def long_burst(world: World) -> Scene:
    """Twenty seconds of work come in four, from clients who wait."""
    scene = Scene(world, 120)
    scene.service(few(world), lambda t: 5 if 5 < t < 9 else 0.3)
    return scene


def a_little_over(world: World) -> Scene:
    scene = Scene(world, 30)
    scene.service(few(world), lambda t: 1.12 if ONSET < t < 30 else 0.5)
    return scene


def batch_job(world: World) -> Scene:
    scene = Scene(world, 60)
    scene.service(1, lambda _: 0.2)
    world.callers(next(iter(world.handlers)), 300, ONSET, scene.until, patience=60)
    return scene


def cache(world: World) -> Scene:
    """The misses are overloaded. But a limit would lose more hits than it could save misses."""
    hits = world.random.uniform(0.3, 0.7)
    scene = Scene(world, 3, until=30)
    scene.service(few(world), step(0.5, 2), hits=hits)
    return scene


def _slower_upstream(world: World, how_far: Curve, rate: Curve = lambda _: 40) -> Scene:
    quick = log_uniform(world.random, 0.05, 0.3)
    slow = log_uniform(world.random, 1, 4)
    sigma = world.random.uniform(0.1, 0.7)
    scene = Scene(world, 2.5 * slow)

    def mean(t: float) -> float:
        return quick + (slow - quick) * min(how_far(t - ONSET), 1) if t > ONSET else quick

    names = NAMES[: few(world)]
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
    scene = Scene(world, 15, until=25)
    scene.upstream("/call", step(15, 150), lambda _: mean, 0.8)
    return scene


def colder_cache(world: World) -> Scene:
    async def search(call: Call) -> None:
        is_hit = call.random.random() < step(0.9, 0.03)(world.now)
        await asyncio.sleep(spread(call.random, 0.02 if is_hit else 3, 0.8))

    scene = Scene(world, 10)
    scene.offer("/search", lambda _: 50, search)
    return scene


def long_polls(world: World) -> Scene:
    """They grow longer, and share their route with instant reads."""
    reads = world.random.choice([0, 0.3])

    async def poll(call: Call) -> None:
        if call.random.random() >= reads:
            await asyncio.sleep(min(call.random.expovariate(1 / step(0.2, 30)(world.now)), 20))

    scene = Scene(world, 25, until=50)
    scene.offer("/poll", lambda _: 40, poll)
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
    scene = Scene(world, 8)
    scene.offer("/chat", step(5, rate), decode)
    return scene


def pause(world: World) -> Scene:
    """The process stops once, as for a garbage collection, under a trivial or a pooled handler."""
    scene = Scene(world, 2, until=15)
    if world.random.random() < 0.5:
        scene.service(few(world), lambda _: 0.6)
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
    for name in NAMES[:8]:
        scene.upstream(f"/{name}", lambda _: 20, lambda _: 0.005, 0.3)
    return scene


def waiting_dependency(world: World) -> Scene:
    """A ``def`` handler's requests spend most of their time in an async dependency."""
    wait = log_uniform(world.random, 0.3, 2)

    async def handler(call: Call) -> None:
        await asyncio.sleep(spread(call.random, wait, 0.3))
        await Threads().work(call, 0.01)

    scene = Scene(world, 3 * wait + 1, until=20)
    scene.offer("/a", step(10, 120), handler, is_def=True)
    return scene


HEALTHY = [
    *(busy, bursts, long_burst, a_little_over, batch_job, cache, sudden_slowdown, gradual_slowdown),
    *(slower_and_busier, brownouts, outage, ten_times_the_traffic, colder_cache, long_polls),
    *(batching_model, pause, busy_loop, background_work, waiting_dependency),
]


def answers_kept(family: Callable[[World], Scene], seed: int) -> float:
    """The answers that clients get behind the guard, over the bare app's. One 503 makes it 0."""
    bare, guarded = (played(family, seed, is_guarded=is_on).world for is_on in (False, True))
    if guarded.sent(status=503):
        return 0
    return sum(c.is_answered for c in guarded.calls) / sum(c.is_answered for c in bare.calls)
