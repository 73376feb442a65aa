"""The default budget, from the memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from limits_middleware.limits import Limit

_BUDGET_SHARE = 1 / 4
_ASSUMED_MEMORY = 4 << 30  # where the platform won't say


def worker_count() -> int | None:
    """WEB_CONCURRENCY, or None if it is no number. To servers, 0 means a single process."""
    workers = os.environ.get("WEB_CONCURRENCY", "").strip() or "1"
    return max(int(workers), 1) if workers.isdecimal() else None


def default_budget() -> Limit:
    memory = min(_memory_caps(), default=_ASSUMED_MEMORY)
    reason = "A quarter of the container's or machine's memory, divided by WEB_CONCURRENCY."
    return Limit(
        "DEFAULT_BUDGET", int(memory * _BUDGET_SHARE) // (worker_count() or 1), reason=reason
    )


def _memory_caps() -> Iterator[int]:
    with suppress(AttributeError, ValueError, OSError):
        yield os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    groups = {Path("/")}
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[-1])
            groups.update((group, *group.parents))  # a parent's cap binds too
    for group in groups:
        for file in (f"{group}/memory.max", f"/memory{group}/memory.limit_in_bytes"):
            with suppress(OSError, ValueError):  # absent, or "max"
                yield int(Path(f"/sys/fs/cgroup{file}").read_text())
