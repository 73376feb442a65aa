"""What the system says about memory, and about the other workers of this server."""

import ctypes
import multiprocessing
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from traceback import walk_stack
from typing import Any, NamedTuple

import psutil

ERRORS = (OSError, ValueError, KeyError, psutil.Error)
"""What the functions here raise where the system won't say."""

ROOT = Path("/")
# For cgroups 2 and 1: the folder, the files with a limit, and the counts that can't be reclaimed.
_CGROUPS = (
    ("sys/fs/cgroup", ("memory.max", "memory.high"), ("anon", "shmem")),
    ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), ("total_rss", "total_shmem")),
)
_PARENTS_LIMIT = "hierarchical_memory_limit"  # In cgroups 1, it shows even an unseen parent's.

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_KEPT_BY_MALLOC = 2**20  # bytes


class Container(NamedTuple):
    """The cgroup with the lowest memory limit over this process; else the whole machine."""

    limit: int
    statistics: Path | None = None
    counts: tuple[str, ...] = ()

    def in_use(self) -> int:
        """It leaves out the page cache, which the system takes back when it needs to."""
        if self.statistics is None:
            return self.limit - psutil.virtual_memory().available
        found = _read_statistics(self.statistics)
        if self.counts[0] not in found:  # Sandboxes such as gVisor show only the limit.
            return _memory_of_the_server()
        return sum(found.get(count, 0) for count in self.counts)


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
        for mount, names, counts in _CGROUPS:
            folder = ROOT / mount / group.relative_to("/")
            statistics = folder / "memory.stat"
            for name in names:
                with suppress(OSError, ValueError):  # It is absent, or "max".
                    yield Container(int((folder / name).read_text()), statistics, counts)
            limit = _read_statistics(statistics).get(_PARENTS_LIMIT)
            if limit:
                yield Container(limit, statistics, counts)


def _read_statistics(path: Path) -> dict[str, int]:
    with suppress(OSError):
        words = path.read_text().split()
        return dict(zip(words[::2], map(int, words[1::2]), strict=False))
    return {}


def own_memory() -> int:
    return _memory_of(_process(os.getpid()))


def _memory_of(process: psutil.Process) -> int:
    """Its anonymous memory, where the system tells that from the rest."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _memory_of_the_server() -> int:
    pid = master()
    if pid is None:
        return own_memory()
    total = 0
    for process in (_process(pid), *_process(pid).children()):
        with suppress(psutil.NoSuchProcess):
            total += _memory_of(process)
    return total


@cache
def _process(pid: int) -> psutil.Process:
    return psutil.Process(pid)


def return_freed_memory() -> None:
    """Make glibc give the system what has been freed, now and from now on.

    By itself it keeps freed blocks of up to 32 MiB, in a separate heap for each thread.
    """
    libc = _glibc()
    if libc is not None:
        libc.mallopt(_M_MMAP_THRESHOLD, _KEPT_BY_MALLOC)
        libc.mallopt(_M_TRIM_THRESHOLD, _KEPT_BY_MALLOC)
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def master() -> int | None:
    """The process that started this one, if it is one of a server's workers."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        # A test may start separate servers with multiprocessing too, so look at what this one runs.
        target = getattr(multiprocessing.current_process(), "_target", None)
        module = getattr(target, "__module__", None) or ""
        if module.startswith(("uvicorn.", "granian.", "hypercorn.")) and module != "uvicorn.main":
            return parent.pid
    pid: int | None = getattr(_gunicorns_arbiter(), "pid", None)
    return None if pid == os.getpid() else pid


def _gunicorns_arbiter() -> Any:
    """It is on the stack while it preloads the app, and in every worker that it forks."""
    kind = getattr(sys.modules.get("gunicorn.arbiter"), "Arbiter", None)
    if kind is None:
        return None
    top = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    frames = (
        frame for frame, _ in walk_stack(top) if frame.f_globals["__name__"] == kind.__module__
    )
    return next((f.f_locals["self"] for f in frames if "self" in f.f_locals), None)


def count_workers() -> int:
    """It may read the list of all processes, so don't ask often."""
    arbiter = _gunicorns_arbiter()
    if arbiter is not None:
        return max(int(arbiter.num_workers), 1)
    pid = master()
    if pid is not None:
        with suppress(*ERRORS):
            commands = (" ".join(child.cmdline()) for child in psutil.Process(pid).children())
            return max(sum("resource_tracker" not in command for command in commands), 1)
    return 1
