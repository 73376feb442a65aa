"""Starting the benchmarks' app, and sending it payloads with the load tool's client."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.servers import Server, asgi, running
from limits_middleware.load.client import Outcome, Target, send
from limits_middleware.load.payloads import Payload, array
from limits_middleware.load.scenario import Scenario
from limits_middleware.load.watch import Sampler, probe


@dataclass(frozen=True)
class Measured:
    outcomes: list[Outcome]
    growth: int  # of the peak RSS over the idle one, by the kernel's high-water mark
    probe: float  # the worst, in seconds

    @property
    def status(self) -> str:
        """One number, if all the requests fared alike."""
        return ", ".join(
            sorted({str(outcome.status or outcome.error) for outcome in self.outcomes})
        )


@contextmanager
def guarded(
    guard: str, factory: str = "build", *flags: str, **settings: object
) -> Iterator[Server]:
    """A fresh uvicorn process, which has served a few small requests."""
    command = asgi("uvicorn", f"benchmarks.apps:{factory}", "--factory", *flags)
    with running(command, {"GUARD": guard, "SETTINGS": json.dumps(settings)}) as server:
        measure(server, compiling(b"{}", 1), 4)
        yield server


def compiling(fragment: Payload, count: int) -> Scenario:
    return Scenario("", "POST", "/compile", (b'{"fragments":', array(fragment, count), b"}"))


def measure(
    server: Server,
    scenario: Scenario,
    clients: int = 1,
    *,
    chunked: bool = False,
    probed: bool = True,
) -> Measured:
    target = Target("127.0.0.1", server.port)

    async def all_at_once() -> list[Outcome]:
        sends = (send(target, scenario, chunked=chunked, timeout=300) for _ in range(clients))
        return await asyncio.gather(*sends)

    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # resets the high-water mark
    idle = server.memory("VmRSS")
    if not probed:
        return Measured(asyncio.run(all_at_once()), 0, 0)
    with Sampler(partial(probe, target, "/health")) as probes:
        outcomes = asyncio.run(all_at_once())
    return Measured(outcomes, max(server.memory("VmHWM") - idle, 0), max(probes.samples))
