"""An unlinked temporary file, used from worker threads so that the event loop never waits."""

import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, TypeVar

import anyio
import anyio.to_thread
from anyio.lowlevel import RunVar

T = TypeVar("T")

# Our own threads: the default pool may be full of the app's handlers.
_THREADS = 2
_limiter: RunVar[anyio.CapacityLimiter] = RunVar("limits_middleware.spool")


async def _in_thread(call: Callable[..., T], *arguments: Any) -> T:
    limiter = _limiter.get(None)
    if limiter is None:
        _limiter.set(limiter := anyio.CapacityLimiter(_THREADS))
    return await anyio.to_thread.run_sync(call, *arguments, limiter=limiter)


class Spool:
    """Written first, then read. Both raise OSError."""

    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._closed = False
        self._lock = threading.Lock()  # a cancelled call's thread runs on

    async def write(self, offset: int, pieces: Sequence[bytes | bytearray]) -> None:
        await _in_thread(self._write, offset, pieces)

    async def read(self, offset: int, size: int) -> bytes:
        return await _in_thread(self._read, offset, size)

    async def close(self) -> None:
        try:
            with anyio.CancelScope(shield=True):  # freeing a large file's pages takes a while
                await _in_thread(self._close)
        finally:
            self._close()

    def _write(self, offset: int, pieces: Sequence[bytes | bytearray]) -> None:
        with self._lock:
            if self._closed:
                return
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="limits-", dir=self._directory)  # noqa: SIM115
            self._file.seek(offset)
            self._file.writelines(pieces)
            self._file.flush()

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._file is None:
                return b""
            self._file.seek(offset)
            return self._file.read(size)

    def _close(self) -> None:
        with self._lock, suppress(OSError):  # a full disk fails the last flush again
            file, self._file, self._closed = self._file, None, True
            if file is not None:
                file.close()
