"""What the system says about memory, and about the other workers of this server."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

ERRORS = (OSError, ValueError, KeyError, psutil.Error)
"""What the functions here raise where the system won't say."""

ROOT = Path("/")
# For cgroups 2 and 1: the folder, the limit's file, and the counts that can't be reclaimed.
_CGROUPS = (
    ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


class Container(NamedTuple):
    """The cgroup with the lowest memory limit over this process; else the whole machine."""

    limit: int
    statistics: Path | None = None
    counts: tuple[str, ...] = ()

    def in_use(self) -> int:
        """It leaves out the page cache, which the system takes back when it needs to."""
        if self.statistics is None:
            return self.limit - psutil.virtual_memory().available
        words = self.statistics.read_text().split()
        return sum(int(words[words.index(count) + 1]) for count in self.counts)


def container() -> Container:
    found = [Container(psutil.virtual_memory().total), *_limited_cgroups()]
    return min(found, key=lambda one: one.limit)


def _limited_cgroups() -> Iterator[Container]:
    groups = {Path("/")}  # A container may see its own cgroup there, whatever its path is.
    with suppress(OSError):
        for line in (ROOT / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[-1])
            groups.update((group, *group.parents))  # A parent's limit binds too.
    for group in sorted(groups):
        for mount, name, counts in _CGROUPS:
            with suppress(OSError, ValueError):  # It is absent, or "max".
                folder = ROOT / mount / group.relative_to("/")
                yield Container(int((folder / name).read_text()), folder / "memory.stat", counts)


def own_memory() -> int:
    """This process's anonymous memory, where the system tells that from the rest."""
    memory = _process(os.getpid()).memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def master() -> int | None:
    """The process that started this one, if it is one of a server's workers."""
    if (parent := multiprocessing.parent_process()) is not None:
        # A test may start separate servers with multiprocessing too, so look at what this one runs.
        target = getattr(multiprocessing.current_process(), "_target", None)
        module = getattr(target, "__module__", None) or ""
        if module.startswith(("uvicorn.", "granian.", "hypercorn.")) and module != "uvicorn.main":
            return parent.pid
    arbiter = sys.modules.get("gunicorn.arbiter")
    return os.getppid() if arbiter is not None and _is_forked() else None


def _is_forked() -> bool:
    """gunicorn may also load the app in its master, before it forks."""
    with suppress(*ERRORS):
        own, parent = _process(os.getpid()), psutil.Process(os.getppid())
        return own.cmdline() == parent.cmdline() or "gunicorn: master" in " ".join(parent.cmdline())
    return False


def count_workers() -> int:
    """It reads the list of all processes, so don't ask often."""
    if (pid := master()) is not None:
        with suppress(*ERRORS):
            commands = (" ".join(child.cmdline()) for child in psutil.Process(pid).children())
            return max(sum("resource_tracker" not in command for command in commands), 1)
    return 1
