"""What the load does to the server: a probe's latency, and the peak RSS."""

import asyncio
import math
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from time import monotonic
from typing import Self
from urllib.parse import unquote

import psutil

from limits_middleware.load.client import Target, send
from limits_middleware.load.scenario import Scenario

_LISTED_EVERY = 1  # seconds; finding a process's children reads the list of all processes


class Sampler(threading.Thread):
    """Takes samples during a ``with`` block. A thread, so that our sending doesn't skew it."""

    def __init__(self, measure: Callable[[], float | None] | None, pause: float = 0.01) -> None:
        super().__init__(daemon=True)
        self.samples: list[float] = []
        self.failures = 0
        self._measure = measure
        self._pause = pause
        self._done = threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        while self._measure is not None:
            sample = self._measure()
            if sample is None:
                self.failures += 1
            else:
                self.samples.append(sample)
            if self._done.wait(self._pause):
                return


def probe_request(target: Target, path: str) -> tuple[Target, Scenario]:
    """A probe's path starts at the server's root, whatever prefix the URL has."""
    path, _, query = path.lstrip("/").partition("?")
    return replace(target, prefix=""), Scenario("", "GET", f"/{unquote(path)}", query=query)


def probe(target: Target, path: str) -> float | None:
    """The seconds that a GET takes; None if it fails. Call it where no event loop is running."""
    outcome = asyncio.run(send(*probe_request(target, path)))
    return outcome.seconds if 0 < (outcome.status or 0) < 400 else None


def rss_meter(pid: int) -> Callable[[], float | None]:
    """Raises psutil.Error if there is no such process."""
    parent = psutil.Process(pid)
    family: list[psutil.Process] = []
    listed_at = -math.inf

    def measure() -> float | None:
        nonlocal listed_at
        if monotonic() - listed_at > _LISTED_EVERY:
            listed_at = monotonic()
            with suppress(psutil.Error):
                family[:] = [parent, *parent.children(recursive=True)]
        total = 0
        for process in family:
            with suppress(psutil.Error):  # A worker may end, and another take its place.
                total += process.memory_info().rss
        return total or None

    return measure
