"""Traffic that looks like overload and is not, with ``protect(app)`` and no setting.

Clients wait for as long as it takes. A route counts as still limited if the log has said that
limiting began, and not that it ended, three seconds after the last answer.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial

from websockets.asyncio.client import connect

from benchmarks.clients import THIRD, ask, request
from benchmarks.offering import Outcome, offer, overload_app
from benchmarks.overload import HANDLERS, UVLOOP, capacity
from benchmarks.report import table
from benchmarks.servers import Server

Traffic = Callable[[Server], Awaitable[list[Outcome]]]


def upstream(seconds: Callable[[float], float], rate: float = 100) -> Traffic:
    return lambda server: offer(server, lambda t: f"/upstream?seconds={seconds(t)}", rate, 25)


async def with_a_pause(server: Server) -> list[Outcome]:
    steady = asyncio.create_task(offer(server, "/pool", 0.8 * capacity("/pool", UVLOOP), 15))
    await asyncio.sleep(4)
    await ask(server, THIRD, request("/pause", b""))
    return await steady


async def sockets(server: Server) -> list[Outcome]:
    async def listen(sent: float) -> Outcome:
        await asyncio.sleep(sent)
        async with connect(f"ws://127.0.0.1:{server.port}/socket") as socket:
            await socket.wait_closed()
        return Outcome(sent, 200 if socket.close_code == 1000 else 0, 15)

    return await asyncio.gather(*(listen(number / 100) for number in range(600)))


def cases() -> dict[str, Traffic]:
    found: dict[str, Traffic] = {}
    for path, name in HANDLERS.items():
        most = capacity(path, UVLOOP)
        found[f"80% of capacity: {name}"] = partial(offer, path=path, rate=0.8 * most, seconds=20)
        found[f"A burst of 20 s of work in 4: {name}"] = partial(
            offer, path=path, rate=5 * most, seconds=4
        )
    return found | {
        "An upstream goes from 0.1 s to 3 s at once": upstream(lambda t: 0.1 if t < 5 else 3),
        "The same over 20 s": upstream(lambda t: min(0.1 + t * 0.145, 3)),
        "A mix of 10 ms and 3 s": upstream(lambda _: random.choice((0.01, 3))),
        "Long polls of up to 20 s": upstream(lambda _: random.uniform(0, 20), 50),
        "600 streams of 15 s": partial(offer, path="/stream", rate=100, seconds=6),
        "600 WebSockets of 15 s": sockets,
        "The process pauses for 1.5 s": with_a_pause,
        "A limited route begins to call itself": lambda server: offer(
            server, lambda t: f"/recursive?again={4 < t < 4.5}", 200, 4.5
        ),
    }


def main() -> None:
    rows = []
    for name, traffic in cases().items():
        with overload_app("ours", *UVLOOP) as server:
            outcomes = asyncio.run(traffic(server))  # type: ignore[arg-type, var-annotated]
            time.sleep(3)
            ended = server.log.count("no longer limiting")
            began = server.log.count("limiting") - ended
        failed = sum(outcome.status != 200 for outcome in outcomes)
        slowest = max(outcome.seconds for outcome in outcomes)
        rows.append([name, len(outcomes), failed, f"{slowest:.1f}", began, began - ended])
    header = ["Traffic", "Requests", "Not served", "Slowest, s", "Limits tried", "Still limited"]
    table("Traffic that is not overload", header, rows)
