"""The default budget, from the memory that this process may use."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from limits_middleware.limits import Limit
from limits_middleware.rules.errors import PolicyError

_ASSUMED_MEMORY = 4 << 30  # where the platform won't say


def default_budget() -> Limit:
    workers = os.environ.get("WEB_CONCURRENCY", "").strip() or "1"
    if not workers.isdecimal() or int(workers) < 1:
        raise PolicyError(f"WEB_CONCURRENCY must be a number of workers, not {workers!r}.")
    memory = min(_memory_caps(), default=_ASSUMED_MEMORY)
    reason = "A quarter of the container's or machine's memory, divided by WEB_CONCURRENCY."
    return Limit("DEFAULT_BUDGET", memory // 4 // int(workers), reason=reason)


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
