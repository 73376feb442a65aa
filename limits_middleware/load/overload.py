"""More of a sample than the service can take: find its capacity, then offer multiples of it."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any

from limits_middleware.load.client import REQUEST_TIMEOUT, Outcome, Target, send
from limits_middleware.load.judging import (
    FAILED,
    HELD,
    INCONCLUSIVE,
    Finding,
    Result,
    judge,
    result_of,
    status_of,
)
from limits_middleware.load.runner import Job
from limits_middleware.load.scenario import Ordinary, Scenario
from limits_middleware.load.traffic import NEAR_THE_RATE, on_schedule, writes_by_time
from limits_middleware.load.watch import Sampler, probe_request

# Each is a multiple of the capacity, and its seconds. A guard gets some time to notice.
STAGES = ((0.5, 4.0), (2.0, 12.0), (3.0, 8.0))
_JUDGED = 0.4  # the last part of each stage
_AT_ONCE = (1, 4, 16, 64, 256)
_STEP_SECONDS = 1.5
_GAIN = 1.25
_LEAST_GOODPUT = 0.5  # of the capacity
_LEAST_PROBES = 0.9  # of those that were sent
_PROBES_A_SECOND = 5
LEAST_SECONDS = len(_AT_ONCE) * _STEP_SECONDS + sum(seconds + 1 for _, seconds in STAGES)


@dataclass(frozen=True)
class Overload:
    """``show`` is given a line about what it is doing."""

    target: Target
    within: float
    probe_path: str | None
    rss: Callable[[], float | None] | None
    show: Callable[[str], None]

    def jobs(self, ordinary: Sequence[Ordinary]) -> Iterator[Job]:
        for sample in (one.request for one in ordinary if one.is_sample):
            request = replace(sample, name=f"{sample.route}: overload", kind="sample")
            yield Job(
                request.name, LEAST_SECONDS, partial(self._run, request), 0, writes_by_time(request)
            )

    async def _run(self, request: Scenario, seconds: float) -> Result:
        # This also waits for the backlog of an earlier sample.
        first = await send(self.target, request)
        if not first.is_success:
            return result_of(request, [first], judge(request, first))
        capacity, latency = await self._find_capacity(request)
        if latency > self.within:
            why = "even with no overload its answers are late: raise --within"
            return result_of(request, [first], Finding(INCONCLUSIVE, why))
        outcomes: list[Outcome] = []
        stages = [await self._offer(request, capacity, *stage, outcomes) for stage in STAGES]
        shown = (f"{s['goodput'] / capacity:.0%} at {s['times']:g} times" for s in stages[1:])
        note = f"capacity {capacity:,.0f} a second; goodput {', '.join(shown)}"
        measured = {"capacity": round(capacity, 1), "stages": stages, "note": note}
        finding = _judge(capacity, stages, outcomes)
        return result_of(request, outcomes, finding) | measured | {"goodput": stages[-1]["goodput"]}

    async def _find_capacity(self, request: Scenario) -> tuple[float, float]:
        """The most successes a second, for clients that wait for each answer; and one's time."""

        async def client() -> None:
            while perf_counter() < started + _STEP_SECONDS:
                outcomes.append(await send(self.target, request))

        best = 0.0
        latency = 0.0
        for at_once in _AT_ONCE:
            self.show(f"{request.name}: finding the capacity, with {at_once} at once")
            outcomes = list[Outcome]()
            started = perf_counter()
            await asyncio.gather(*(client() for _ in range(at_once)))
            rate = sum(outcome.is_success for outcome in outcomes) / (perf_counter() - started)
            latency = latency or min(outcome.seconds for outcome in outcomes)
            if rate < _GAIN * best:
                return max(rate, best), latency
            best = max(rate, 1 / REQUEST_TIMEOUT)
        return best, latency

    async def _offer(
        self, request: Scenario, capacity: float, times: float, seconds: float, kept: list[Outcome]
    ) -> dict[str, Any]:
        async def tell() -> None:
            for left in range(round(seconds), 0, -1):
                self.show(
                    f"{request.name}: {times:g} times {capacity:,.0f} a second, {left} s left"
                )
                await asyncio.sleep(1)

        async def probe() -> list[Outcome]:
            if self.probe_path is None:
                return []
            root, asking = probe_request(self.target, self.probe_path)
            return (await on_schedule(root, asking, _PROBES_A_SECOND, self.within, seconds))[0]

        with Sampler(self.rss) as rss:
            (outcomes, passed), probes, _ = await asyncio.gather(
                on_schedule(self.target, request, times * capacity, self.within, seconds),
                probe(),
                tell(),
            )
        kept += outcomes
        probes = probes[int(len(probes) * (1 - _JUDGED)) :]
        offered = len(outcomes) / passed
        # Answers count by when they came. After the stage, the backlog has the server to itself.
        ends = (i / offered + one.seconds for i, one in enumerate(outcomes) if one.is_success)
        goodput = sum(passed * (1 - _JUDGED) <= end < passed for end in ends) / (passed * _JUDGED)
        answered = sum(0 < (outcome.status or 0) < 400 for outcome in probes)
        return {
            "times": times,
            "offered": round(offered, 1),
            "goodput": round(goodput, 1),
            "probes": round(answered / len(probes), 2) if probes else None,
            "peak_rss": max(rss.samples, default=None),
        }


def _judge(capacity: float, stages: list[dict[str, Any]], outcomes: Sequence[Outcome]) -> Finding:
    light, *heavy = stages
    if any(outcome.error == "no server" for outcome in outcomes):
        return Finding(FAILED, "no server")
    if any(status >= 500 and status != 503 for status in map(status_of, outcomes)):
        return Finding(FAILED, "server error")
    if any(status_of(outcome) == 429 for outcome in outcomes):
        return Finding(INCONCLUSIVE, "a quota refused it first: raise that for the test")
    if light["goodput"] < NEAR_THE_RATE * light["offered"]:
        return Finding(INCONCLUSIVE, "it is late at half its capacity: raise --within")
    if any(s["offered"] < NEAR_THE_RATE * s["times"] * capacity for s in heavy):
        why = "the tool couldn't send that fast, and may itself have been late: try a slower route"
        return Finding(INCONCLUSIVE, why)
    if any(stage["goodput"] < _LEAST_GOODPUT * capacity for stage in heavy):
        return Finding(
            FAILED, "under overload, less than half of its capacity was answered in time"
        )
    if any(stage["probes"] is not None and stage["probes"] < _LEAST_PROBES for stage in heavy):
        return Finding(FAILED, "under overload, over a tenth of the probes were late")
    return Finding(HELD)
