"""Watching the service: ``/metrics``, and ``/limits`` with its live counts."""

import os
from collections import Counter
from typing import Any

from prometheus_client import CollectorRegistry, metrics, multiprocess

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
_OWN = [name for name, value in vars(limits.memory_service).items() if isinstance(value, Limit)]


def count_cuts(memory: Memory, registry: CollectorRegistry) -> None:
    about = "Answers that a limit has cut short."
    cuts = metrics.Counter("demo_cuts", about, ["limit"], registry=registry)
    memory.context.on_cut.append(lambda name: cuts.labels(name).inc())


def of_all_workers(own: CollectorRegistry) -> CollectorRegistry:
    if not os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        return own
    combined = CollectorRegistry()
    multiprocess.MultiProcessCollector(combined)  # type: ignore[no-untyped-call]
    return combined


def limits_document(policy: Policy, registry: CollectorRegistry) -> dict[str, Any]:
    budget = dict.fromkeys(_BUDGET.values(), 0)
    counts: Counter[str] = Counter()
    calls = {"admitted": 0, "refused": 0}
    for metric in of_all_workers(registry).collect():
        for sample in metric.samples:
            if sample.name in _BUDGET:
                budget[_BUDGET[sample.name]] = int(sample.value)
            elif sample.name in ("limits_decisions_total", "demo_cuts_total"):
                counts[sample.labels["limit"] or "admitted"] += int(sample.value)
                decision = sample.labels.get("decision", "")
                # The page's own polls are on the default route.
                if decision == "refused" or (decision in calls and sample.labels["route"] != "*"):
                    calls[decision] += int(sample.value)
    inventory = policy.inventory(whole_table=True)
    return {
        "engine": ENGINE,
        "budget": budget,
        "calls": calls,
        "counts": counts,
        "own": _OWN,
        "limits": inventory,
    }
