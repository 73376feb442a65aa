"""Noticing that the server has been told to stop.

ASGI tells an app only once every request has ended, which is too late for those that wait. So
when requests first have to wait, we put ourselves before the server's own handler for the signal.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class _Handler:
    has_been_called = False

    def __init__(self, servers: Callable[[int, FrameType | None], Any]) -> None:
        self._servers = servers

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        self.has_been_called = True
        return self._servers(number, frame)

    def __getattr__(self, name: str) -> Any:
        """sse-starlette finds the server through the handler's ``__self__``."""
        return getattr(self._servers, name)


def is_stopping() -> bool:
    """It can tell only of a signal that came after its first call."""
    if threading.current_thread() is not threading.main_thread():
        return False
    # A server handles SIGTERM. In any other program, Ctrl-C may not be the end.
    if not callable(signal.getsignal(signal.SIGTERM)):
        return False
    return any(_has_come(number) for number in (signal.SIGTERM, signal.SIGINT))


def _has_come(number: int) -> bool:
    handler = signal.getsignal(number)
    if isinstance(handler, _Handler):
        return handler.has_been_called
    if callable(handler) and handler is not signal.default_int_handler:
        signal.signal(number, _Handler(handler))
    return False
