"""Watching the service: ``/metrics``, and ``/limits`` with its live counts."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, multiprocess

from limits_middleware import ENGINE, Policy

_BUDGET = {
    "limits_budget_bytes": "total",
    "limits_budget_in_use_bytes": "in_use",
    "limits_held_bytes": "held",
    "limits_waiting_requests": "waiting",
    "limits_spooled_bytes": "spooled",
}


def of_all_workers(own: CollectorRegistry) -> CollectorRegistry:
    if not (directory := os.environ.get("PROMETHEUS_MULTIPROC_DIR")):
        return own
    for file in Path(directory).glob("gauge_live*.db"):  # a killed worker can't clear its own
        try:
            os.kill(pid := int(file.stem.rpartition("_")[2]), 0)
        except ProcessLookupError:
            multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
    combined = CollectorRegistry()
    multiprocess.MultiProcessCollector(combined)  # type: ignore[no-untyped-call]
    return combined


def limits_document(policy: Policy, registry: CollectorRegistry) -> dict[str, Any]:
    budget = dict.fromkeys(_BUDGET.values(), 0)
    counts: Counter[str] = Counter()
    for metric in of_all_workers(registry).collect():
        for sample in metric.samples:
            if sample.name in _BUDGET:
                budget[_BUDGET[sample.name]] = int(sample.value)
            elif sample.name == "limits_decisions_total":
                counts[sample.labels["limit"] or "admitted"] += int(sample.value)
    inventory = policy.inventory(whole_table=True)
    return {"engine": ENGINE, "budget": budget, "counts": counts, "limits": inventory}
