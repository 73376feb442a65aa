"""Watching the service: ``/metrics``, and ``/limits`` with its live counts."""

import math
import os
from collections import Counter
from hashlib import sha256
from time import perf_counter
from typing import Any

from prometheus_client import CollectorRegistry, metrics, multiprocess
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from demo_app.service import Memory
from limits_middleware import ENGINE, Limit, Policy, limits

_BUDGET = {
    "limits_budget_bytes": "total",
    "limits_budget_in_use_bytes": "in_use",
    "limits_held_bytes": "held",
    "limits_waiting_requests": "waiting",
    "limits_spooled_bytes": "spooled",
    "limits_memory_in_use_bytes": "memory",
    "limits_max_memory_bytes": "max_memory",
}
# It tells the page of a restart. Workers share their folder of metrics, and so their counts.
_RUN = os.environ.get("PROMETHEUS_MULTIPROC_DIR", "").encode() or os.urandom(8)
_SECONDS = (0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
_OWN = [name for name, value in vars(limits.memory_service).items() if isinstance(value, Limit)]


def count_cuts(memory: Memory, registry: CollectorRegistry) -> None:
    about = "Answers that a limit has cut short."
    cuts = metrics.Counter("demo_cuts", about, ["limit"], registry=registry)
    memory.context.on_cut.append(lambda name: cuts.labels(name).inc())


class Timing:
    """It stands outside the guard, so a call's time includes its wait. One whose client is
    seen to have left is no answer."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self.app = app
        self._seconds = metrics.Histogram(
            "demo_answer_seconds", "Calls that succeeded.", buckets=_SECONDS, registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_left = False

        async def watched() -> Message:
            nonlocal has_left
            message = await receive()
            has_left |= message["type"] == "http.disconnect"
            return message

        async def timed(message: Message) -> None:
            if message.get("status") == 200 and not has_left:
                self._seconds.observe(perf_counter() - began)
            await send(message)

        began = perf_counter()
        await self.app(scope, watched, timed if scope.get("method") == "POST" else send)


def of_all_workers(own: CollectorRegistry) -> CollectorRegistry:
    if not os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        return own
    combined = CollectorRegistry()
    multiprocess.MultiProcessCollector(combined)  # type: ignore[no-untyped-call]
    return combined


def limits_document(policy: Policy, registry: CollectorRegistry) -> dict[str, Any]:
    budget = dict.fromkeys(_BUDGET.values(), 0)
    counts: Counter[str] = Counter()
    refused: Counter[str] = Counter()
    answers: dict[float, int] = {}
    for metric in of_all_workers(registry).collect():
        for name, labels, value, *_ in metric.samples:
            if name in _BUDGET:
                budget[_BUDGET[name]] = int(value)
            elif name == "demo_answer_seconds_bucket":
                answers[float(labels["le"])] = int(value)
            elif name in ("limits_decisions_total", "demo_cuts_total"):
                counts[labels["limit"] or "admitted"] += int(value)
                if labels.get("decision") == "refused":
                    refused[labels["limit"]] += int(value)
    rows = policy.inventory(whole_table=True)
    return {
        "engine": ENGINE,
        "started": sha256(_RUN).hexdigest()[:8],
        "budget": budget,
        # How many calls have succeeded within each number of seconds. The last is null, for any.
        "answers": [
            [le if le < math.inf else None, answers.get(le, 0)] for le in (*_SECONDS, math.inf)
        ],
        "refused": refused,
        "counts": counts,
        "own": _OWN,
        "limits": [row for row in rows if row["rule"] or row["limit"] in _OWN],
    }
