"""The library's log, which a flood of requests can't flood."""

import logging
from time import monotonic

logger = logging.getLogger("limits_middleware")

_LINES_PER_WINDOW = 50  # of each kind
_WINDOW_SECONDS = 60


class Log:
    is_silent = False

    def __init__(self) -> None:
        self._windows: dict[tuple[str, ...], tuple[float, int]] = {}

    def write(
        self, kind: tuple[str, ...], line: str, *, error: bool = False, trace: bool = False
    ) -> None:
        """Log ``line``, unless there has been a flood of its kind."""
        now = monotonic()
        start, count = self._windows.get(kind, (now, 0))
        if now - start >= _WINDOW_SECONDS:
            if count > _LINES_PER_WINDOW:
                line += f" [after {count - _LINES_PER_WINDOW} that were not logged]"
            start = now
            count = 0
        self._windows[kind] = start, count + 1
        if count + 1 == _LINES_PER_WINDOW:
            line += " [no more of these are logged this minute]"
        if count < _LINES_PER_WINDOW and not self.is_silent:
            logger.log(logging.ERROR if error else logging.WARNING, "%s", line, exc_info=trace)
