"""More requests than a handler can serve, with ``protect(app)`` and no setting.

Clients give up after 1.5 s. Goodput is the rate of the answers that they do get, from the tenth
second to the fifteenth. Probes and a polite client each send 5 a second throughout.
"""

import asyncio
from functools import cache
from itertools import product
from typing import NamedTuple

from benchmarks.clients import GREEDY, POLITE, THIRD
from benchmarks.offering import Outcome, capacity_of, offer, overload_app
from benchmarks.report import table
from benchmarks.servers import Server

SETTLING, SECONDS, IN_TIME, PROBE_IN_TIME, LIGHT = 10, 15, 1.5, 1, 5
HANDLERS = {
    "/cpu": "10 ms of CPU",
    "/thread": "400 ms in one of 40 threads",
    "/pool": "50 ms on one of 5 connections",
}
UVLOOP = ("uvicorn", "--loop", "uvloop")
CAPPED = (*UVLOOP, "--limit-concurrency", "100")
SERVERS = {
    "uvicorn without uvloop": ("uvicorn", "--loop", "asyncio"),
    "granian": ("granian",),
    "hypercorn on trio": ("hypercorn", "--worker-class", "trio", "--backlog", "4096"),
}
CROWD = [f"127.0.1.{number}" for number in range(1, 201)]


class Result(NamedTuple):
    """Each is a share: of capacity, of the probes, and of the polite client's later requests."""

    goodput: float
    probes: float
    polite: float


@cache
def capacity(path: str, server: tuple[str, ...]) -> float:
    with overload_app("none", *server) as bare:
        return asyncio.run(capacity_of(bare, path))


@cache
def run(
    guard: str, server: tuple[str, ...], path: str, times: float, crowd: bool, warm: bool
) -> Result:
    async def load(running: Server) -> tuple[list[Outcome], ...]:
        if warm:
            await offer(running, path, 20, 2)
        senders = CROWD if crowd else [GREEDY]
        return await asyncio.gather(
            offer(running, path, times * most - LIGHT, SECONDS, IN_TIME, senders),
            offer(running, path, LIGHT, SECONDS, IN_TIME, [POLITE]),
            offer(running, "/health", LIGHT, SECONDS, PROBE_IN_TIME, [THIRD]),
        )

    most = capacity(path, UVLOOP if server == CAPPED else server)
    with overload_app(guard, *server) as running:
        flood, polite, probes = asyncio.run(load(running))
    ends = (o.sent + o.seconds for o in flood + polite if o.status == 200)
    goodput = sum(SETTLING <= end < SECONDS for end in ends) / (SECONDS - SETTLING) / most
    late = [outcome.status == 200 for outcome in polite if outcome.sent >= SETTLING]
    answered = sum(outcome.status == 200 for outcome in probes) / len(probes)
    return Result(goodput, answered, sum(late) / len(late))


def main() -> None:
    rows = []
    for path, times in product(HANDLERS, (2, 3, 5)):
        ours = [
            run("ours", UVLOOP, path, times, *kind) for kind in product((False, True), repeat=2)
        ]
        others = [run("none", server, path, times, False, True) for server in (UVLOOP, CAPPED)]
        worst = Result(*map(min, zip(*ours, strict=True)))
        cells = (f"{result.goodput:.0%}, {result.probes:.0%}" for result in (*others, worst))
        rows.append([HANDLERS[path], f"{times}×", *cells, f"{ours[1].polite:.0%}"])
    header = ["Bare app", "`--limit-concurrency 100`", "`protect(app)`", "Polite client served"]
    table("Goodput and probes under overload", ["Handler", "Load", *header], rows)
    rows = []
    for name, server in SERVERS.items():
        results = (run("ours", server, path, 3, True, False) for path in HANDLERS)
        rows.append([name, *(f"{result.goodput:.0%}, {result.probes:.0%}" for result in results)])
    table("The same on other servers", ["Server", *HANDLERS.values()], rows)
