"""More requests than a handler can serve, on uvicorn, with 40 seats and a max_wait of 0.25 s.

Requests are sent on a schedule, whether or not earlier ones have been answered. Capacity is what
the bare app serves to 40 connections that each wait for their answer.
The first second is left out.
"""

import asyncio
import resource
from dataclasses import dataclass
from itertools import product
from time import perf_counter

from benchmarks.busy_app import SEATS
from benchmarks.clients import GREEDY, POLITE, Connection, busy_app, request
from benchmarks.report import table
from benchmarks.servers import Server

SECONDS, SETTLING, IN_TIME, POLITE_RATE = 5, 1, 1, 10
HANDLERS = {"cpu": "10 ms of CPU", "thread": "400 ms in a thread", "await": "awaits 400 ms"}


@dataclass
class Tally:
    in_time: int = 0  # after the first second
    sent: int = 0
    lost: int = 0


async def offer(server: Server, handler: str, rate: float, address: str, *, keep: bool) -> Tally:
    async def one() -> None:
        connection, status = None, 0
        try:
            async with asyncio.timeout(IN_TIME):
                connection = idle.pop() if idle else await Connection.open(server, address)
                status = await connection.ask(data)
        except (TimeoutError, OSError):
            pass
        tally.sent, tally.lost = tally.sent + 1, tally.lost + (status != 200)
        tally.in_time += status == 200 and SETTLING <= perf_counter() - begun < SECONDS
        if connection is not None and keep and status:
            idle.append(connection)
        elif connection is not None:
            connection.close()

    data, tally = request(f"/work/{handler}", b"{}"), Tally()
    idle = [await Connection.open(server, address) for _ in range(int(rate) if keep else 0)]
    begun = perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for number in range(int(rate * SECONDS)):
            await asyncio.sleep(max(begun + number / rate - perf_counter(), 0))
            tasks.create_task(one())
    for connection in idle:
        connection.close()
    return tally


async def capacity_of(server: Server, handler: str) -> float:
    async def one() -> None:
        connection = await Connection.open(server, GREEDY)
        for _ in range(rounds):
            assert await connection.ask(request(f"/work/{handler}", b"{}")) == 200
        connection.close()

    rounds, started = 8, perf_counter()
    await asyncio.gather(*(one() for _ in range(SEATS)))
    return rounds * SEATS / (perf_counter() - started)


async def load(
    server: Server, handler: str, rate: float, *, keep: bool
) -> tuple[float, float, int]:
    """The answers in time each second, the share that the polite client lost, and all that were."""
    greedy, polite = await asyncio.gather(
        offer(server, handler, rate - POLITE_RATE, GREEDY, keep=keep),
        offer(server, handler, POLITE_RATE, POLITE, keep=keep),
    )
    goodput = (greedy.in_time + polite.in_time) / (SECONDS - SETTLING)
    return goodput, polite.lost / polite.sent, greedy.lost + polite.lost


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8000), hard))
    rows = []
    for handler, loop, keep in product(HANDLERS, ("uvloop", "asyncio"), (True, False)):
        with busy_app("none", "--loop", loop) as server:
            capacity = asyncio.run(capacity_of(server, handler))
            bare, _, _ = asyncio.run(load(server, handler, 5 * capacity, keep=keep))
        with busy_app("ours", "--loop", loop) as server:
            light, *heavy = (
                asyncio.run(load(server, handler, times * capacity, keep=keep))
                for times in (0.6, 2, 5)
            )
        worst = max(lost for _, lost, _ in heavy)
        rows.append(
            [
                HANDLERS[handler],
                loop,
                "kept alive" if keep else "new",
                f"{capacity:.0f}",
                str(light[2]),
                *(f"{goodput / capacity:.0%}" for goodput, _, _ in heavy),
                f"{bare / capacity:.0%}",
                f"{worst:.0%}",
            ]
        )
    header = [
        "Handler",
        "Loop",
        "Connections",
        "Capacity, a second",
        "Refused at 60%",
        "At 2×",
        "At 5×",
    ]
    table(
        "The share of capacity that is answered within 1 s",
        [*header, "Bare app at 5×", "Polite client lost"],
        rows,
    )
