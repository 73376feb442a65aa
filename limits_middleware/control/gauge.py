"""Reading the memory that counts against ``max_memory``."""

import math
from collections.abc import Callable
from contextlib import suppress

from limits_middleware import machine
from limits_middleware.control.constants import MEMORY_TICK

_OTHERS_READ_EVERY = 0.5  # seconds; the container's figure takes ten times as long as our own
_WORKERS_COUNTED_EVERY = 30  # seconds; that reads the list of all processes


class Gauge:
    """With ``is_shared`` it reads the whole container, and otherwise this process alone.

    ``report`` gets the error if the system won't say. From then on it reads 0.
    """

    def __init__(self, report: Callable[[Exception], None], *, is_shared: bool) -> None:
        self._report = report
        self._is_shared = is_shared
        self._is_unreadable = False
        self._container: machine.Container | None = None
        self._of_others = 0
        self._others_read_at = self._counted_at = -math.inf
        self.workers = 1
        """How many processes share the ceiling."""

    def read(self, now: float, *, is_urgent: bool = False) -> int:
        """It ``is_urgent`` while some request needs room."""
        if self._is_unreadable:
            return 0
        try:
            own = machine.own_memory()
            if self._is_shared:
                self._read_others(own, now, is_urgent=is_urgent)
        except machine.ERRORS as error:
            self._is_unreadable = True
            self._report(error)
            return 0
        return own + self._of_others

    def _read_others(self, own: int, now: float, *, is_urgent: bool) -> None:
        if now - self._others_read_at >= (MEMORY_TICK if is_urgent else _OTHERS_READ_EVERY):
            self._container = self._container or machine.container()
            self._of_others = self._container.in_use() - own
            self._others_read_at = now
        if is_urgent and now - self._counted_at >= _WORKERS_COUNTED_EVERY:
            self.workers = machine.count_workers()
            self._counted_at = now

    def current(self) -> int:
        """For the metrics, which any thread may ask for. It changes nothing here."""
        with suppress(*machine.ERRORS):
            return self._container.in_use() if self._container else machine.own_memory()
        return 0
