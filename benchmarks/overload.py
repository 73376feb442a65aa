"""More requests than a service can handle, with ``protect(app)`` and no setting.

Clients give up after 2 s. Goodput is the rate of the answers that they do get, over the last five
seconds of the flood. Probes and a polite client each send 5 a second, before, during and after it.
"""

import asyncio
from functools import cache
from itertools import product
from typing import NamedTuple

from benchmarks.clients import POLITE, THIRD
from benchmarks.offering import Outcome, Paths, answered, keep_calling, offer, overload_app
from benchmarks.report import table
from benchmarks.servers import Server

BEFORE = 2  # seconds, as are the next four
FLOOD = 25
JUDGED = 5
AFTER = 8
PATIENCE = 2
LIGHT = 5  # requests a second
_ROUTES = ("users", "items", "orders", "search")
SERVICES: dict[str, Paths] = {
    "Four async routes on one pool": tuple(f"/async/{name}" for name in _ROUTES),
    "The same with def handlers": tuple(f"/sync/{name}" for name in _ROUTES),
    "10 ms of CPU": "/cpu",
}
UVLOOP = ("uvicorn", "--loop", "uvloop")
GUARDS = {
    "Bare FastAPI": ("none", *UVLOOP),
    "uvicorn --limit-concurrency 35": ("none", *UVLOOP, "--limit-concurrency", "35"),
    "protect(app)": ("ours", *UVLOOP),
}
LOADS = (2, 3)  # times capacity
CROWD = [f"127.0.1.{number}" for number in range(1, 201)]
OTHER_KINDS: dict[str, tuple[Paths, tuple[str, ...]]] = {
    "def handlers, with `client=Depends(current_user)`": (
        SERVICES["The same with def handlers"],
        ("lookup", *UVLOOP),
    ),
    "A def handler that computes for 10 ms": ("/cpu-in-a-thread", GUARDS["protect(app)"]),
    "An async handler that has a thread compute": ("/cpu-handed-off", GUARDS["protect(app)"]),
    "A stream that queues after its headers": ("/stream", GUARDS["protect(app)"]),
    "The async routes on granian": (SERVICES["Four async routes on one pool"], ("ours", "granian")),
    "10 ms of CPU, without uvloop": ("/cpu", ("ours", "uvicorn", "--loop", "asyncio")),
}


class Result(NamedTuple):
    goodput: float
    """A share of capacity."""
    probes: float
    """The share that were answered within a second."""
    recovery: float
    """From the end of the flood until the polite client's last failure, in seconds."""

    def __str__(self) -> str:
        recovery = f"over {AFTER - 1}" if self.recovery > AFTER - 1 else f"{self.recovery:.1f}"
        return f"{self.goodput:.0%}, {self.probes:.0%}, {recovery} s"


@cache
def capacity(paths: Paths) -> float:
    """What the bare app serves each second to 30 clients. Many more would deadlock the tutorial."""
    with overload_app("none", *UVLOOP) as bare:
        return answered(asyncio.run(keep_calling(bare, paths, 30, 5)), 1, 5) / 4


@cache
def run(guard: tuple[str, ...], paths: Paths, times: float) -> Result:
    seconds = FLOOD if times > 1 else JUDGED + 2  # Below capacity, there is nothing to settle.

    async def flood(server: Server) -> list[Outcome]:
        await asyncio.sleep(BEFORE)
        return await offer(server, paths, times * most - LIGHT, seconds, PATIENCE, CROWD)

    async def load(server: Server) -> tuple[list[Outcome], ...]:
        return await asyncio.gather(
            flood(server),
            offer(server, paths, LIGHT, end + AFTER * (times > 1), PATIENCE, [POLITE]),
            offer(server, ("GET /health", "GET /readyz"), LIGHT, end, 1, [THIRD]),
        )

    most = capacity(paths)
    end = BEFORE + seconds
    with overload_app(*guard) as server:
        crowd, polite, probes = asyncio.run(load(server))
    in_time = answered(crowd, seconds - JUDGED, seconds) + answered(polite, end - JUDGED, end)
    last_failure = max((one.sent for one in polite if one.status != 200), default=0)
    probes_answered = answered(probes) / len(probes)
    return Result(in_time / JUDGED / most, probes_answered, max(last_failure - end, 0))


def main() -> None:
    rows = [
        [name, f"{times}×", *(run(guard, paths, times) for guard in GUARDS.values())]
        for (name, paths), times in product(SERVICES.items(), LOADS)
    ]
    table("Goodput, probes and recovery", ["Service", "Load", *GUARDS], rows)
    rows = [[name, run(guard, paths, 3)] for name, (paths, guard) in OTHER_KINDS.items()]
    table("Other services at three times capacity", ["Service", "protect(app)"], rows)
