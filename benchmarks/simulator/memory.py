"""Families of services for memory control. Handlers only pretend to allocate.

A harmless one would stay under its ceiling bare, and is judged by the longest that a request was
held. A hungry one would not, and is judged by its peak.
"""

import asyncio
import math
from collections.abc import Callable
from string import ascii_lowercase

from benchmarks.simulator.backends import log_uniform, spread
from benchmarks.simulator.world import MIB, Call, Handler, World

CEILING = 512 * MIB
SETTLED = 30  # seconds; by then a route that allocates late has run a few times


def using(world: World, size: float, before: float, during: float, after: float = 0) -> Handler:
    """It has ``size`` bytes for the middle one of three spans of time."""

    async def handler(call: Call) -> None:
        await asyncio.sleep(spread(call.random, before, 0.1))
        world.allocate(size)
        await asyncio.sleep(spread(call.random, during, 0.2))
        world.allocate(-size)
        await asyncio.sleep(after)

    return handler


def _noise(world: World, size: float, until: float = 50) -> None:
    """A background job takes some memory now and then, and gives it back."""
    period = log_uniform(world.random, 0.5, 6)

    async def job() -> None:
        while world.now < until:
            await asyncio.sleep(spread(world.random, period, 0.3))
            world.allocate(size)
            await asyncio.sleep(spread(world.random, period / 3, 0.3))
            world.allocate(-size)

    world.at(0, job)


def _light_calls(world: World, status: int = 200) -> None:
    """A few, then steady traffic with a burst. Each takes only what its connection does."""
    handler = using(world, 40_000, 0, log_uniform(world.random, 0.05, 10))

    async def answering(call: Call) -> int:
        await handler(call)
        return status

    world.route("/call", answering)
    rate = log_uniform(world.random, 1, 30)
    world.offer("/call", lambda t: 0.5 if t < 10 else rate, 40)
    world.burst("/call", 300, world.random.uniform(0, 40))


def cold_burst(world: World) -> None:
    world.route("/call", using(world, 40_000, 0, log_uniform(world.random, 0.1, 10)))
    world.burst("/call", 500)


def lazy_model(world: World) -> None:
    size = world.random.uniform(0.4, 0.8) * CEILING
    seconds = log_uniform(world.random, 0.02, 4)
    is_loaded = asyncio.Event()

    async def predict(call: Call) -> None:
        if call is world.calls[0]:
            for _ in range(pieces := max(int(seconds / 0.01), 1)):
                world.allocate(size / pieces)
                await asyncio.sleep(seconds / pieces)
            is_loaded.set()
        await is_loaded.wait()
        await asyncio.sleep(spread(call.random, 1, 0.3))

    world.route("/predict", predict)
    world.offer("/predict", log_uniform(world.random, 5, 60), 20)


def filling_cache(world: World) -> None:
    each = log_uniform(world.random, 0.3, 30) * MIB
    full = world.random.uniform(0.5, 0.93) * CEILING

    async def look_up(call: Call) -> None:
        world.allocate(max(min(each, full - world.memory), 0))
        await asyncio.sleep(spread(call.random, 0.3, 0.5))

    world.route("/look-up", look_up)
    world.offer("/look-up", log_uniform(world.random, 5, 60), 30)


def background_job(world: World) -> None:
    _noise(world, world.random.uniform(0.2, 0.75) * CEILING)
    _light_calls(world)


def never_succeeds(world: World) -> None:
    _noise(world, 0.1 * CEILING)
    _light_calls(world, world.random.choice([404, 500]))


def nearly_full(world: World) -> None:
    world.allocate(0.9 * CEILING - world.memory)
    _noise(world, 0.02 * CEILING)
    _light_calls(world)


def long_streams(world: World) -> None:
    world.settings |= {"budget": CEILING // 4, "spool_after": CEILING}  # A disk takes real time.

    async def chat(call: Call) -> None:
        world.allocate(2 * len(call.body))
        await asyncio.sleep(0.1)
        await call.stream(b"data: a token\n\n")
        await asyncio.sleep(30)
        world.allocate(-2 * len(call.body))

    world.route("/chat", chat)
    world.offer("/chat", 1.5, 30, body=b'["%b"]' % (b"x" * 2 * MIB))


def modest_buffers(world: World) -> None:
    """Each request does take memory, but there are never enough at once to matter."""
    size = log_uniform(world.random, 1, 30) * MIB
    before, during = (log_uniform(world.random, 0.01, 0.5) for _ in range(2))
    world.route("/render", using(world, size, before, during))
    world.offer("/render", min(0.2 * CEILING / size / during, 100), 30)


HARMLESS = [
    *(cold_burst, lazy_model, filling_cache, background_job, never_succeeds, nearly_full),
    *(long_streams, modest_buffers),
]


def _size(world: World) -> float:
    return log_uniform(world.random, 4, 200) * MIB


def _flood(world: World, path: Callable[[int], str], size: float, moment: float) -> None:
    for number in range(int(4 * CEILING / size)):
        world.burst(path(number), 1, moment)
    _noise(world, 0.02 * CEILING, moment + 10)
    world.route("/cheap", using(world, 0, 0, 0.02))
    world.offer("/cheap", 10, moment + 10)


def _known(world: World, handler: Handler, size: float) -> None:
    world.route("/work", handler)
    for number in range(4):
        world.burst("/work", 1, number * SETTLED / 5)
    _flood(world, lambda _: "/work", size, SETTLED)


def at_once_and_cold(world: World) -> None:
    size = _size(world)
    world.route("/work", using(world, size, 0.002, log_uniform(world.random, 0.1, 3)))
    _flood(world, lambda _: "/work", size, 0)


def late_and_known(world: World) -> None:
    size = _size(world)
    before, during = (log_uniform(world.random, 0.1, 2) for _ in range(2))
    _known(world, using(world, size, before, during, world.random.choice([0, 0.03])), size)


def background_tasks(world: World) -> None:
    size = _size(world)

    async def handler(call: Call) -> None:
        call.given["afterwards"] = lambda: using(world, size, 0.2, 1)(call)

    _known(world, handler, size)


def slugs(world: World) -> None:
    size = _size(world)

    def path(number: int) -> str:
        slug = "".join(ascii_lowercase[int(digit)] for digit in str(number))
        world.route(f"/reports/{slug}", using(world, size, 0.002, 0.5))
        return f"/reports/{slug}"

    _flood(world, path, size, 0)


def slow_readers(world: World) -> None:
    """The app returns, and the server keeps the response until its client has read it."""
    size = log_uniform(world.random, 4, 50) * MIB

    async def handler(call: Call) -> None:
        world.allocate(size)
        world.loop.call_later(20, world.allocate, -size)

    world.route("/export", handler)
    _flood(world, lambda _: "/export", size, 0)


def growing_queue(world: World) -> None:
    """The route has long been known to take nothing, until its consumer stops."""
    size = log_uniform(world.random, 0.5, 8) * MIB

    async def enqueue(call: Call) -> None:
        world.allocate(size * (world.now > 5))

    world.route("/enqueue", enqueue)
    world.offer("/enqueue", CEILING / size / 4, 25)
    _flood(world, lambda _: "/cheap", 100 * MIB, 15)


HUNGRY = [at_once_and_cold, late_and_known, background_tasks, slugs, slow_readers, growing_queue]


def _played(family: Callable[[World], None], seed: int, *, is_guarded: bool) -> World:
    world = World(f"{family.__name__} {seed}")
    world.settings["max_memory"] = CEILING
    family(world)
    return world.run(is_guarded=is_guarded)


def longest_hold(family: Callable[[World], None], seed: int) -> float:
    """The seconds for which a request was kept from the app. It is infinite if one was refused."""
    assert _played(family, seed, is_guarded=False).peak <= CEILING, "it isn't harmless bare"
    return max(call.began - call.sent for call in _played(family, seed, is_guarded=True).calls)


def peak(family: Callable[[World], None], seed: int, *, is_guarded: bool = True) -> float:
    """As a share of the ceiling. It is infinite if a route that takes nothing has suffered."""
    world = _played(family, seed, is_guarded=is_guarded)
    if any(not call.is_answered or call.seconds > 1.1 for call in world.sent(route="/cheap")):
        return math.inf
    return world.peak / CEILING
