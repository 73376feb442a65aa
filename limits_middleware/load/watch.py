"""What the load does to the server: a probe's latency, and the peak RSS."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Self

import psutil

from limits_middleware.load.client import Target, send
from limits_middleware.load.scenario import Scenario

_PROBE_TIMEOUT = 60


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


def probe(target: Target, path: str) -> float | None:
    """The seconds that a GET takes; None if it fails. Call it where no event loop is running."""
    request = Scenario("", "GET", path.partition("?")[0], query=path.partition("?")[2])
    sending = send(replace(target, prefix=""), request, chunked=False, timeout=_PROBE_TIMEOUT)
    outcome = asyncio.run(sending)
    return outcome.seconds if 0 < (outcome.status or 0) < 400 else None


def rss_meter(pid: int) -> Callable[[], float | None]:
    """Raises psutil.Error if there is no such process."""
    parent = psutil.Process(pid)
    family = [parent, *parent.children(recursive=True)]

    def measure() -> float | None:
        with suppress(psutil.Error):
            return sum(process.memory_info().rss for process in family)
        return None

    return measure
