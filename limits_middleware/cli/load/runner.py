"""Running scenarios, and judging the answers."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from statistics import median
from time import perf_counter
from typing import Any

from limits_middleware.cli.load.client import Outcome, Target, send
from limits_middleware.cli.load.payloads import size_of
from limits_middleware.cli.load.scenarios import Scenario
from limits_middleware.cli.load.watch import Sampler

_REQUEST_TIMEOUT = 60
_SLOW_MARGIN = 3  # seconds past its deadline, after which a slow body counts as never cut
_REFUSALS = (408, 413, 414, 431, 503)  # whoever sent them, the payload didn't get in


@dataclass(frozen=True)
class Run:
    target: Target
    concurrency: int
    duration: float
    probe: Callable[[], float | None] | None = None
    rss: Callable[[], float | None] | None = None
    progress: Callable[[int, Scenario], None] | None = None

    async def all(self, scenarios: Sequence[Scenario]) -> list[dict[str, Any]]:
        """Slow bodies wait in the background, while the other scenarios take turns."""
        slow = [asyncio.create_task(self._slow(s)) for s in scenarios if s.kind == "slow"]
        others = [scenario for scenario in scenarios if scenario.kind != "slow"]
        end, results = perf_counter() + self.duration, []
        for done, scenario in enumerate(others):
            if self.progress:
                self.progress(done, scenario)
            results.append(await self.one(scenario, (end - perf_counter()) / (len(others) - done)))
            if results[-1]["answers"].keys() & {"no server", "timeout"}:
                break  # it is down or stuck; more would only take longer
        return [*results, *await asyncio.gather(*slow)]

    async def one(self, scenario: Scenario, seconds: float) -> dict[str, Any]:
        outcomes: list[Outcome] = []
        end, numbers = perf_counter() + seconds, count()

        async def sender() -> None:
            # At least one request of each framing, and one for each sender.
            while (number := next(numbers)) < max(2, self.concurrency) or perf_counter() < end:
                chunked = bool(number % 2 and size_of(scenario.body))
                outcomes.append(
                    await send(self.target, scenario, chunked=chunked, timeout=_REQUEST_TIMEOUT)
                )
                if outcomes[-1].error == "no server":
                    return

        with Sampler(self.probe) as probe, Sampler(self.rss) as rss:
            await asyncio.gather(*(sender() for _ in range(self.concurrency)))
        return _summary(scenario, outcomes) | {
            "probe_ms": _percentiles(probe.samples),
            "probe_failures": probe.failures,
            "peak_rss": max(rss.samples, default=None),
        }

    async def _slow(self, scenario: Scenario) -> dict[str, Any]:
        needed = scenario.patience + _SLOW_MARGIN
        timeout = min(needed, max(self.duration, 1))
        sends = (send(self.target, scenario, chunked=c, timeout=timeout) for c in (False, True))
        outcomes = await asyncio.gather(*sends)
        for outcome in outcomes:
            if outcome.error == "timeout":
                outcome.error = "never cut" if timeout == needed else "run too short to tell"
        return _summary(scenario, outcomes) | {
            "probe_ms": None,
            "probe_failures": 0,
            "peak_rss": None,
        }


def _summary(scenario: Scenario, outcomes: Sequence[Outcome]) -> dict[str, Any]:
    expected = {"at cap": "admitted", "slow": "408", "abandoned": "left"}.get(scenario.kind)
    if scenario.expected is not None:
        expected = f"{scenario.expected.status} {scenario.expected.rule}"
    sent = {
        framing: round(median([o.sent for o in outcomes if o.chunked == chunked] or [0]))
        for framing, chunked in (("declared", False), ("chunked", True))
    }
    return {
        "scenario": scenario.name,
        "size": size_of(scenario.body),
        "expected": expected,
        "answers": dict(Counter(map(_answer, outcomes))),
        "failure": next(filter(None, (_failure(scenario, outcome) for outcome in outcomes)), None),
        "bytes_sent": sent,
        "response_bytes": max(outcome.response_bytes for outcome in outcomes),
        "latency_ms": _percentiles([outcome.seconds for outcome in outcomes]),
    }


def _answer(outcome: Outcome) -> str:
    if refusal := outcome.refusal:
        return f"{refusal['status']} {refusal['rule']}"
    return str(outcome.status or outcome.error)


def _failure(scenario: Scenario, outcome: Outcome) -> str | None:
    if outcome.status is None:
        return outcome.error if outcome.error in ("no server", "timeout", "never cut") else None
    if outcome.status >= 500 and outcome.status != 503:
        return "server error"
    # An app's own 400 or 422 comes after it has read and parsed the payload.
    names_the_limit = (
        scenario.expected and (scenario.expected.limit or "\0").encode() in outcome.start
    )
    refused = outcome.refusal or outcome.status in _REFUSALS or names_the_limit
    return "got through" if scenario.kind == "oversized" and not refused else None


def _percentiles(seconds: Sequence[float]) -> dict[str, float] | None:
    ordered = sorted(seconds)
    if not ordered:
        return None
    shares = {"p50": 0.5, "p95": 0.95, "p99": 0.99, "max": 1}
    return {
        name: round(1000 * ordered[min(int(share * len(ordered)), len(ordered) - 1)], 1)
        for name, share in shares.items()
    }
