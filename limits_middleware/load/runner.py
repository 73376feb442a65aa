"""Running scenarios within the time that there is, while the server is watched."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from time import perf_counter
from typing import NamedTuple

from limits_middleware.load.client import REQUEST_TIMEOUT, Outcome, Target, send
from limits_middleware.load.judging import (
    FAILED,
    HELD,
    INCONCLUSIVE,
    Finding,
    Result,
    conclude,
    percentiles,
    result_of,
)
from limits_middleware.load.payloads import size_of
from limits_middleware.load.report import size
from limits_middleware.load.scenario import Scenario
from limits_middleware.load.sockets import converse
from limits_middleware.load.watch import Sampler

_SLOW_MARGIN = 3  # seconds past its deadline, after which a slow body counts as never cut
_KEPT_BACK = 0.03  # of the time, for a scenario that overruns


class Job(NamedTuple):
    name: str
    least: float
    """About the seconds that it needs."""
    run: Callable[[float], Awaitable[Result]]
    """It is given the seconds that it may take."""
    weight: float = 1
    """Its part of the time that is to spare."""
    writes: float = 0
    """The most requests that it sends which the app may store. It is infinite if time decides."""

    @classmethod
    def skipped(cls, scenario: Scenario, advice: str, expected: str) -> "Job":
        """It sends nothing, and its result says why."""

        async def give_advice(seconds: float) -> Result:
            return result_of(scenario, [], Finding(INCONCLUSIVE, advice), expected)

        return cls(scenario.name, 0, give_advice, 0)


@dataclass(frozen=True)
class Run:
    target: Target
    concurrency: int
    end: float
    progress: Callable[[int, Job], None]
    probe: Callable[[], float | None] | None = None
    rss: Callable[[], float | None] | None = None
    max_probe_ms: float | None = None
    max_rss: int | None = None
    keeps_to_time: bool = True
    too_late: list[Job] = field(default_factory=list)
    """The jobs that were left out, since they wouldn't have ended in time."""

    def job_for(self, scenario: Scenario) -> Job:
        run = partial(self._repeat, scenario)
        if scenario.kind in ("sample", "at cap"):  # The app may store each, so it gets only two.
            writes = 2 * scenario.may_write
            return Job(scenario.name, 2 * scenario.seconds, lambda _: run(0), 0, writes)
        return Job(scenario.name, 2 * scenario.seconds, run)

    async def all(self, jobs: Sequence[Job], slow: Sequence[Scenario]) -> list[Result]:
        """Slow bodies wait in the background, while the jobs take turns."""
        waiting = [asyncio.create_task(self._slow(s)) for s in slow]
        results = list[Result]()
        end = self.end - _KEPT_BACK * (self.end - perf_counter())
        for done, job in enumerate(jobs):
            if self.keeps_to_time and perf_counter() + job.least > self.end:
                self.too_late.append(job)
                continue
            self.progress(done, job)
            spare = max(end - perf_counter() - sum(j.least for j in jobs[done:]), 0)
            share = job.weight and job.weight / sum(j.weight for j in jobs[done:])
            results.append(await self._watched(job, job.least + spare * share))
            if results[-1]["failure"] in ("no server", "timeout"):
                break  # it is down or stuck; more would only take longer
        results += await asyncio.gather(*waiting)
        _doubt_the_unopposed(results)
        return results

    async def _watched(self, job: Job, seconds: float) -> Result:
        with Sampler(self.probe) as probe, Sampler(self.rss) as rss:
            result = await job.run(seconds)
        times = percentiles(probe.samples)
        peak = max(rss.samples, default=None)
        result |= {"probe_ms": times, "probe_failures": probe.failures, "peak_rss": peak}
        why = figure = ""
        if self.max_probe_ms is not None and probe.failures:
            why = "the probe failed"
            figure = f"{probe.failures} times"
        elif self.max_probe_ms is not None and times and times["max"] > self.max_probe_ms:
            why = "the probe was past --max-probe-ms"
            figure = f"{times['max']:,.0f} ms"
        elif self.max_rss is not None and peak and peak > self.max_rss:
            why = "the RSS was past --max-rss"
            figure = size(peak)
        if why and not result["failure"]:
            conclude(result, Finding(FAILED, why))["note"] = figure
        return result

    async def _repeat(self, scenario: Scenario, seconds: float) -> Result:
        """Once with a declared length and once chunked; then for as long as there is time."""
        end = perf_counter() + seconds
        numbers = count()
        outcomes = list[Outcome]()

        async def one() -> float:
            started = perf_counter()
            chunked = bool(next(numbers) % 2 and size_of(scenario.body))
            if scenario.method == "WS":
                outcomes.append(await converse(self.target, scenario, REQUEST_TIMEOUT))
            else:
                outcomes.append(await send(self.target, scenario, chunked=chunked))
            return perf_counter() - started

        async def sender(needs: float) -> None:
            while perf_counter() + needs < end and outcomes[-1].error != "no server":
                needs = await one()

        first = await one()
        has_time = not self.keeps_to_time or perf_counter() + first < self.end
        if (
            has_time
            and scenario.method != "WS"
            and not outcomes[0].error.startswith(("no", "time"))
        ):
            first = max(first, await one())
        await asyncio.gather(*(sender(first * self.concurrency) for _ in range(self.concurrency)))
        return result_of(scenario, outcomes)

    async def _slow(self, scenario: Scenario) -> Result:
        needed = scenario.patience + _SLOW_MARGIN
        timeout = min(needed, max(self.end - perf_counter(), 1)) if self.keeps_to_time else needed
        sends = (send(self.target, scenario, chunked=c, timeout=timeout) for c in (False, True))
        outcomes = await asyncio.gather(*sends)
        for outcome in outcomes:
            if outcome.error == "timeout":
                outcome.error = "never cut" if timeout == needed else "not cut yet"
        return result_of(scenario, outcomes)


def _doubt_the_unopposed(results: Sequence[Result]) -> None:
    """An app with no guard also takes a legal payload, and also lets a client leave."""
    if not any(r["outcome"] == HELD and r["expected"] not in ("left", "admitted") for r in results):
        for result in results:
            if result["outcome"] == HELD and "goodput" not in result:
                why = "no oversized payload was refused, so this shows no guard"
                conclude(result, Finding(INCONCLUSIVE, why))
