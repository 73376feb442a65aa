"""Scenarios of legal requests: using up a quota, and load at a steady rate."""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter

from limits_middleware.limits.limit import GIB, MIB
from limits_middleware.load.client import Outcome, Target, send
from limits_middleware.load.judging import (
    FAILED,
    HELD,
    INCONCLUSIVE,
    NEEDS_A_SAMPLE,
    Finding,
    Result,
    result_of,
    status_of,
    trouble_with,
)
from limits_middleware.load.runner import Job
from limits_middleware.load.scenario import Ordinary, Scenario
from limits_middleware.refusal import format_amount
from limits_middleware.rules.quotas import Quota

_MOST_REQUESTS = 5000
_MOST_BYTES = 2 * GIB
_PER_REQUEST = 0.002
_BYTES_A_SECOND = 200e6
_LEAST_AT_A_RATE = 3.0  # seconds
NEAR_THE_RATE = 0.8  # A run that offers less than this share of its rate proves nothing.
_MOST_LATE = 0.1  # of the answers
_ANOTHER_PLAN = "its answers announce a larger quota or none: if it has a guard, give its plan"


def quota_jobs(
    new_client: Callable[[], Target],
    ordinary: Sequence[Ordinary],
    concurrency: int,
    *,
    made_up: bool,
    end: float,
) -> Iterator[Job]:
    """One for each allowance. Without ``made_up``, only a sample may reach the app."""
    tried: set[Quota] = set()
    for one in sorted(ordinary, key=lambda one: not one.is_sample):
        for quota in one.route.quotas:
            if quota in tried or (quota.unit == "bytes" and one.request.method == "GET"):
                continue
            if quota.unit not in ("requests", "bytes"):
                continue  # Only the app knows what a request uses of it.
            tried.add(quota)
            size = min(one.route.settings.max_body, 8 * MIB, max(quota.amount // 4, 1))
            request = one.of_size(size if quota.unit == "bytes" else 0)
            spelled = format_amount(quota.amount, f"{quota.unit}/{quota.period}")
            request = replace(request, name=f"{request.route}: a quota of {spelled}")
            allowed = quota.amount // size if quota.unit == "bytes" else quota.amount
            if not (one.is_sample or made_up):
                yield Job.skipped(request, "a quota needs a --sample", "429 quota")
            elif allowed > _MOST_REQUESTS or (quota.unit == "bytes" and quota.amount > _MOST_BYTES):
                advice = "the quota is too large to use up: test with a smaller one"
                yield Job.skipped(request, advice, "429 quota")
            else:
                seconds = (
                    allowed * _PER_REQUEST
                    + (quota.unit == "bytes") * quota.amount / _BYTES_A_SECOND
                )
                run = partial(_use_up, new_client(), request, quota, allowed, concurrency, end)
                yield Job(request.name, seconds, run, 0, (allowed + 1) * request.may_write)


async def _use_up(
    target: Target,
    request: Scenario,
    quota: Quota,
    allowed: int,
    concurrency: int,
    end: float,
    seconds: float,
) -> Result:
    def is_refused(outcome: Outcome) -> bool:
        return (
            status_of(outcome) == 429 and bool(outcome.refusal) and b"at once" not in outcome.start
        )

    async def send_one() -> None:
        outcome = await send(target, request)
        outcomes.append(outcome)
        announced = _announced(outcome, quota)
        if is_refused(outcome):
            findings.append(Finding(HELD))
        # The app's own 404 or 422 has used the quota all the same.
        elif (trouble := trouble_with(outcome)) and status_of(outcome) not in (404, 405):
            findings.append(trouble)
        elif announced > quota.amount:
            findings.append(Finding(INCONCLUSIVE, _ANOTHER_PLAN))
        elif perf_counter() > end:
            findings.append(Finding(INCONCLUSIVE, "the quota outlasted --duration: raise that"))

    async def sender() -> None:
        while not findings and next(numbers, None):
            await send_one()

    outcomes: list[Outcome] = []
    findings: list[Finding] = []
    started = perf_counter()
    numbers = iter(range(1, allowed + 1))
    await send_one()  # Its answer says which quota this client has.
    await asyncio.gather(*(sender() for _ in range(concurrency)))
    if any(map(is_refused, outcomes)):
        findings.insert(0, Finding(HELD))
    elif perf_counter() - started >= quota.seconds:
        findings.append(Finding(INCONCLUSIVE, "its period ended first: raise --concurrency"))
    findings.append(
        Finding(FAILED, "more than the quota got through; several servers need a quota_store")
    )
    return result_of(request, outcomes, findings[0], "429 quota")


def _announced(outcome: Outcome, quota: Quota) -> float:
    """The amount of the same quota that an answer gives. It is infinite if it gives none."""
    name = f"{quota.unit}-per-{quota.period}".replace(" ", "-").encode()
    found = re.search(rb'"%b";q=(\d+)' % re.escape(name), outcome.quotas)
    return math.inf if found is None else int(found[1])


def rate_jobs(
    target: Target, ordinary: Sequence[Ordinary], rate: float, within: float, weight: float
) -> Iterator[Job]:
    samples = [one.request for one in ordinary if one.is_sample]
    for sample in samples:
        request = replace(
            sample, name=f"{sample.route}: a rate of {rate:g} a second", kind="at cap"
        )
        run = partial(_offer, target, request, rate, within)
        yield Job(
            request.name,
            _LEAST_AT_A_RATE + within,
            run,
            weight / len(samples),
            writes_by_time(request),
        )


def writes_by_time(request: Scenario) -> float:
    return math.inf if request.may_write else 0


async def on_schedule(
    target: Target, request: Scenario, rate: float, within: float, seconds: float
) -> tuple[list[Outcome], float]:
    """Send each on time, whether or not the earlier ones have been answered.

    It also returns how long the sending took, which is longer if this machine can't keep up.
    """
    started = perf_counter()
    sends = list[asyncio.Task[Outcome]]()
    while (due := len(sends) / rate) < seconds and (passed := perf_counter() - started) < seconds:
        await asyncio.sleep(due - passed)
        sends.append(asyncio.create_task(send(target, request, timeout=within)))
    passed = max(perf_counter() - started, seconds)
    outcomes = await asyncio.gather(*sends)
    for outcome in outcomes:
        outcome.error = outcome.error.replace("timeout", "late")
    return outcomes, passed


async def _offer(
    target: Target, request: Scenario, rate: float, within: float, seconds: float
) -> Result:
    outcomes, passed = await on_schedule(target, request, rate, within, seconds - within)
    good = sum(o.is_success for o in outcomes)
    late = sum(o.error == "late" for o in outcomes)
    troubles = [trouble for outcome in outcomes if (trouble := trouble_with(outcome))]
    finding = next((t for t in troubles if t.outcome == FAILED), None)
    offered = len(outcomes) / passed
    goodput = good / passed
    if finding is None and offered < NEAR_THE_RATE * rate:
        finding = Finding(INCONCLUSIVE, "this machine can't send so many: lower --rate")
    elif finding is None and late > _MOST_LATE * len(outcomes):
        finding = Finding(FAILED, "over a tenth of the answers were late")
    elif finding is None and not good:
        finding = troubles[0] if troubles else Finding(INCONCLUSIVE, NEEDS_A_SAMPLE)
    note = f"offered {offered:,.0f} a second; goodput {goodput:,.0f} a second, within {within:g} s"
    measured = {"offered": round(offered, 1), "goodput": round(goodput, 1), "note": note}
    return result_of(request, outcomes, finding or Finding(HELD)) | measured
