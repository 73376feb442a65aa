"""An event loop that never sleeps: its clock jumps to the next timer."""

import asyncio
import selectors
from typing import Any

_TURN = 2e-5  # seconds that one turn of the loop takes


class _JumpingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        assert timeout is not None, "everything waits for ever"
        self.now += max(timeout, _TURN)
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now

    def block(self, seconds: float) -> None:
        """As if a handler computed for so long."""
        self._clock.now += seconds
