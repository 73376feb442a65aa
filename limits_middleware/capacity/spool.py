"""The spool: one unlinked temporary file, in blocks that all buffers share.

A file for each body would take descriptors that the server needs for sockets. The file is used
from worker threads, so that the event loop never waits, and is closed whenever it is empty.
"""

import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from heapq import heappop
from typing import IO

import anyio

from limits_middleware.loops import Threads

BLOCK = 256 * 1024
TRANSFER = 4 * BLOCK
"""What is worth handing to a thread: that takes as long as copying a block does."""

_THREADS = 2


class Spool:
    """The file, and which of its blocks are free. Take ``lock`` for all but ``threads``."""

    def __init__(self, directory: str | None) -> None:
        self.lock = threading.Lock()
        self._directory = directory
        self._file: IO[bytes] | None = None
        self._free: list[int] = []  # A heap: using the lowest first lets the file shrink.
        self._blocks = 0
        self.threads = Threads(_THREADS, "limits-spool")

    def take_block(self) -> int:
        if self._free:
            return heappop(self._free)
        self._blocks += 1
        return self._blocks - 1

    def at(self, block: int, offset: int) -> IO[bytes]:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0, prefix="limits-", dir=self._directory)  # noqa: SIM115
        self._file.seek(block * BLOCK + offset)
        return self._file

    def free_blocks(self, blocks: Sequence[int]) -> None:
        self._free = sorted([*self._free, *blocks])
        while self._free and self._free[-1] == self._blocks - 1:
            self._blocks = self._free.pop()
        with suppress(OSError):
            if self._file is not None and self._blocks:
                self._file.truncate(self._blocks * BLOCK)
            elif self._file is not None:
                file = self._file
                self._file = None
                file.close()


class Spooled:
    """One buffer's bytes in the spool: written first, then read. Both raise OSError."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._closed = False
        self._blocks: list[int] = []

    async def write(self, offset: int, pieces: Sequence[bytes | bytearray]) -> None:
        await self._spool.threads.run(self._write, offset, pieces)

    async def read(self, offset: int, end: int) -> deque[bytes]:
        """The bytes from ``offset`` up to ``end``, a block at a time."""
        return await self._spool.threads.run(self._read, offset, end)

    async def close(self) -> None:
        try:
            with anyio.CancelScope(shield=True):  # freeing a large file's pages takes a while
                await self._spool.threads.run(self._close)
        finally:
            if not self._closed:  # asyncio can cancel a task through any shield
                self._close()

    def _write(self, offset: int, pieces: Sequence[bytes | bytearray]) -> None:
        rest = memoryview(b"".join(pieces))
        while rest:
            with self._spool.lock:
                if self._closed:  # a cancelled call's thread runs on
                    return
                index, start = divmod(offset, BLOCK)
                if index == len(self._blocks):
                    self._blocks.append(self._spool.take_block())
                written = self._spool.at(self._blocks[index], start).write(rest[: BLOCK - start])
            offset = offset + written
            rest = rest[written:]

    def _read(self, offset: int, end: int) -> deque[bytes]:
        pieces = deque[bytes]()
        while offset < end:
            index, start = divmod(offset, BLOCK)
            with self._spool.lock:
                if self._closed:
                    return deque([b""])
                file = self._spool.at(self._blocks[index], start)
                size = min(end - offset, BLOCK - start)
                pieces.append(file.read(size))
            offset += size
        return pieces

    def _close(self) -> None:
        with self._spool.lock:
            if not self._closed:
                self._closed = True
                self._spool.free_blocks(self._blocks)
