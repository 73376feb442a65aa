"""What the load does to the server: a probe's latency, and the peak RSS."""

import http.client
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from time import perf_counter
from typing import Self

import psutil

from limits_middleware.load.client import Target

_PAUSE = 0.01
_PROBE_TIMEOUT = 60


class Sampler(threading.Thread):
    """Takes samples during a ``with`` block. A thread, so that our sending doesn't skew it."""

    def __init__(self, measure: Callable[[], float | None] | None) -> None:
        super().__init__(daemon=True)
        self.samples: list[float] = []
        self.failures = 0
        self._measure, self._done = measure, threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        while self._measure is not None:
            if (sample := self._measure()) is None:
                self.failures += 1
            else:
                self.samples.append(sample)
            if self._done.wait(_PAUSE):
                return


def probe(target: Target, path: str) -> float | None:
    """The seconds that a GET takes; None if it fails."""
    connect = http.client.HTTPSConnection if target.tls else http.client.HTTPConnection
    headers = {name.decode(): value for name, value in target.headers}
    started = perf_counter()
    with (
        suppress(OSError, http.client.HTTPException),
        closing(connect(target.host, target.port, timeout=_PROBE_TIMEOUT)) as connection,
    ):
        connection.request("GET", path, headers=headers)
        if connection.getresponse().status < 400:
            return perf_counter() - started
    return None


def rss_meter(pid: int) -> Callable[[], float | None]:
    """Raises psutil.Error if there is no such process."""
    parent = psutil.Process(pid)
    family = [parent, *parent.children(recursive=True)]

    def measure() -> float | None:
        with suppress(psutil.Error):
            return sum(process.memory_info().rss for process in family)
        return None

    return measure
