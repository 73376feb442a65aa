"""Traffic that looks like overload and is not, bare and behind ``protect(app)`` with no setting."""

import asyncio
import random
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from benchmarks.clients import THIRD, ask, request
from benchmarks.offering import Outcome, answered, keep_calling, offer, overload_app
from benchmarks.overload import UVLOOP
from benchmarks.report import table
from benchmarks.servers import Server

Traffic = Callable[[Server], Coroutine[Any, Any, list[Outcome]]]
_CHEAP = tuple(f"/trivial/{number}" for number in range(8))


def interrupted(traffic: Traffic, path: str) -> Traffic:
    """After three seconds, one request goes to ``path``."""

    async def both(server: Server) -> list[Outcome]:
        steady = asyncio.create_task(traffic(server))
        await asyncio.sleep(3)
        await ask(server, THIRD, request(path, b""))
        return await steady

    return both


async def slower_and_busier(server: Server) -> list[Outcome]:
    def path(moment: float) -> str:
        return f"/upstream?seconds={min(0.3 + moment / 3, 3)}"

    async def more() -> list[Outcome]:
        await asyncio.sleep(4)
        return await offer(server, lambda moment: path(moment + 4), 60, 10, 5)

    first, second = await asyncio.gather(offer(server, path, 30, 14, 5), more())
    return first + second


def _poll_or_read(moment: float) -> str:
    return f"/upstream?seconds={random.choice([0, random.uniform(0, moment)])}"


CASES: dict[str, Traffic] = {
    "A trivial handler, and a pause of 0.7 s": interrupted(
        partial(offer, path=_CHEAP, rate=1500, seconds=8, patience=2), "/pause"
    ),
    "512 clients that keep a trivial handler busy": partial(
        keep_calling, path=_CHEAP, clients=512, seconds=5
    ),
    "64 clients that keep a handler of 3 ms busy": partial(
        keep_calling, path="/cpu?seconds=0.003", clients=64, seconds=5
    ),
    "A batching model, at 75% of its capacity": partial(
        offer, path="/batching", rate=75, seconds=15, patience=8
    ),
    "A pool that is offered 110% for 20 s": partial(
        offer, path="/pool?size=10&seconds=0.1", rate=110, seconds=20, patience=30
    ),
    "A background task that computes for 20 ms at a time": interrupted(
        partial(offer, path=_CHEAP, rate=30, seconds=10, patience=2), "/background"
    ),
    "An upstream that goes from 0.3 to 3 s, as traffic rises": slower_and_busier,
    "Long polls that grow longer, among instant reads": partial(
        offer, path=_poll_or_read, rate=60, seconds=10, patience=20
    ),
}


def _result(guard: str, traffic: Traffic) -> str:
    random.seed(0)
    with overload_app(guard, *UVLOOP) as server:
        outcomes = asyncio.run(traffic(server))
    slowest = max(outcome.seconds for outcome in outcomes)
    return f"{answered(outcomes):,} of {len(outcomes):,}, {slowest:.1f} s"


def main() -> None:
    rows = [[name, _result("none", one), _result("ours", one)] for name, one in CASES.items()]
    table("Traffic that is not overload", ["Traffic", "Bare FastAPI", "protect(app)"], rows)
