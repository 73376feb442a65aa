"""The defaults that follow from the memory that this process may use."""

import os
from functools import cache

from limits_middleware import machine
from limits_middleware.limits import Limit

_BUDGET_SHARE = 1 / 4
_MEMORY_SHARE = 0.9
_ASSUMED_MEMORY = 4 << 30  # where the system won't say


def memory_defaults() -> dict[str, Limit]:
    try:
        memory = machine.container().limit
    except machine.ERRORS:
        memory = _ASSUMED_MEMORY
    stated = os.environ.get("WEB_CONCURRENCY", "").strip()
    workers = max(int(stated), 1) if stated.isdecimal() else _counted_workers(os.getpid())
    budget = Limit(
        "DEFAULT_BUDGET",
        int(memory * _BUDGET_SHARE) // workers,
        reason="A quarter of the container's or machine's memory, divided among the workers.",
    )
    most = Limit(
        "DEFAULT_MAX_MEMORY",
        int(memory * _MEMORY_SHARE),
        reason="90% of the container's or machine's memory, for all that runs in it.",
    )
    return {budget.name: budget, most.name: most}


@cache
def _counted_workers(pid: int) -> int:
    return machine.count_workers()
