"""Families of overloaded services. Each function fills in a world from its seed.

Each is judged by its goodput: the share of its busiest backends' time that went on answers which a
client got.
"""

import asyncio
from collections.abc import Callable

from benchmarks.simulator.backends import (
    ConnectionPool,
    EventLoop,
    Sessions,
    Threads,
    TimeSharing,
    log_uniform,
    spread,
)
from benchmarks.simulator.scene import ONSET, Curve, Scene, few, played, step
from benchmarks.simulator.world import Call, Handler, World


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


def one_route(world: World) -> Scene:
    scene = _flooded(world)
    scene.service(1, _flood(world))
    return scene


def shared_pool(world: World) -> Scene:
    scene = _flooded(world)
    scene.service(world.random.choice([3, 5, 12, 30]), _flood(world))
    return scene


def two_pools(world: World) -> Scene:
    scene = _flooded(world)
    scene.service(3, _flood(world), mean=0.04)
    scene.service(2, _flood(world), mean=0.4)
    return scene


def pool_slows(world: World) -> Scene:
    slowness = step(1, world.random.choice([4, 4, 6]))
    scene = _flooded(world)
    scene.service(few(world), lambda _: 0.6, mean=0.08, slowness=slowness)
    return scene


def slow_pool(world: World) -> Scene:
    scene = _flooded(world, 60, 60, patience=10)
    scene.service(world.random.choice([1, 3]), _flood(world), mean=1.5, capacity=8)
    return scene


def patient_clients(world: World) -> Scene:
    scene = _flooded(world, 40, patience=120)
    scene.service(few(world), _flood(world))
    scene.useful_within = 12
    return scene


def mild(world: World) -> Scene:
    scene = _flooded(world, 45)
    scene.service(few(world), step(0.5, 1.2))
    return scene


def no_queue(world: World) -> Scene:
    scene = _flooded(world)
    scene.service(few(world), _flood(world), kind=TimeSharing)
    return scene


def hidden_retries(world: World) -> Scene:
    world.hides_leaving = True
    world.retries = 2
    scene = _flooded(world, 40)
    scene.service(few(world), step(0.5, 1.6))
    return scene


def cold_flood(world: World) -> Scene:
    load = world.random.uniform(1.5, 4)
    scene = _flooded(world, 15)
    scene.service(few(world), lambda _: load)
    return scene


def threads(world: World) -> Scene:
    scene = _flooded(world, 10, 10)
    scene.service(few(world), _flood(world), mean=0.3, kind=lambda _: Threads())
    return scene


def sql_tutorial(world: World) -> Scene:
    scene = _flooded(world, 10, 10)
    scene.service(few(world), _flood(world), mean=0.15, kind=lambda _: Sessions(15))
    return scene


def computing(world: World) -> Scene:
    world.accept_cost = world.random.choice([0, 0.0002])
    scene = _flooded(world, 10, 10)
    scene.service(
        world.random.choice([1, 3]), _flood(world), mean=0.015, kind=lambda _: EventLoop(world)
    )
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


def goodput(family: Callable[[World], Scene], seed: int, *, is_guarded: bool = True) -> float:
    """It is 0 if the routes that stand by have suffered."""
    scene = played(family, seed, is_guarded=is_guarded)
    calls = scene.world.sent(scene.judged_from)
    others = [call for call in calls if call.route in ("/health", "/other")]
    if sum(call.seconds < 1.5 for call in others) < 0.95 * len(others):
        return 0
    useful = [call for call in calls if call.is_answered and call.seconds < scene.useful_within]
    span = scene.until - scene.judged_from
    shares = (sum(c.work.get(b, 0) for c in useful) / b.size / span for b in scene.backends)
    return min(1, *shares)
