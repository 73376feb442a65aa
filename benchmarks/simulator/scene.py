"""What the families for overload control are made of: routes on backends, and their traffic."""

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
    log_uniform,
    spread,
)
from benchmarks.simulator.world import Call, Handler, World

ONSET = 10  # seconds of light traffic
NAMES = ["".join(letters) for letters in product(ascii_lowercase, repeat=2)]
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

            path = f"/{NAMES[len(self.backends)]}/{name}"
            is_def = isinstance(backend, Threads | Sessions)
            self.offer(path, lambda t: weight * full * load(t), handler, is_def=is_def)

        for name, weight, own_mean in zip(NAMES, weights, means, strict=False):
            add(name, weight, own_mean)
        self.backends.append(backend)


def step(before: float, after: float) -> Curve:
    return lambda t: before if t < ONSET else after


def few(world: World) -> int:
    return world.random.choice([1, 5])


def played(family: Callable[[World], Scene], seed: int, *, is_guarded: bool) -> Scene:
    scene = family(World(f"{family.__name__} {seed}"))
    # The calls that come last need time to be answered, and their work to be done.
    tail = min(scene.patience, scene.useful_within) + 10
    scene.world.run(scene.until + tail, is_guarded=is_guarded)
    return scene
