"""A body that is kept until its verdict: in memory while that is fair, then on disk."""

import tempfile
from collections import deque

import anyio

from limits_middleware.asgi.guard import Guard, busy
from limits_middleware.asgi.spool import Spool
from limits_middleware.refusal import LimitExceeded

_TINY = 4096  # smaller chunks are joined: an object for each would outweigh its bytes
_DISK_STEP = 256 * 1024


class HeldBody:
    """Add to it, then read it once, then close it. Adding raises LimitExceeded (503)."""

    __slots__ = (
        "_guard",
        "_in_memory",
        "_may_wait",
        "_on_disk",
        "_pieces",
        "_pinned",
        "_read",
        "_spool",
        "size",
        "spooled",
    )

    def __init__(self, guard: Guard, *, may_wait: bool = True) -> None:
        self._guard, self._may_wait = guard, may_wait
        self.size, self.spooled = 0, False
        self._spool: Spool | None = None  # has the start of the body; ``_pieces`` has the rest
        self._pieces: deque[bytes | bytearray] = deque()
        self._in_memory = self._on_disk = self._pinned = self._read = 0

    @property
    def unread(self) -> int:
        return self.size - self._read

    async def add(self, data: bytes) -> None:
        pieces, size, process = self._pieces, len(data), self._guard.process
        if size >= _TINY or not pieces:
            pieces.append(data)
        elif isinstance(pieces[-1], bytearray) and len(pieces[-1]) < _DISK_STEP:
            pieces[-1] += data
        else:
            pieces.append(bytearray(data))
        self.size += size
        self._in_memory += size
        if not process.max_spool:
            await self._pin(size)
            return
        room = process.spool_after if self._spool is None else min(process.spool_after, _DISK_STEP)
        if not self._guard.budget.hold(self, size, self.size) or self._in_memory > room:
            await self._move_to_disk()

    async def pin_decoder(self, size: int) -> None:
        """Charge for a decoder's window, which has grown to ``size``."""
        if size > self._pinned:
            await self._pin(size - self._pinned)
            self._pinned = size

    async def _pin(self, size: int) -> None:
        budget, process = self._guard.budget, self._guard.process
        waited, pause = 0.0, 0.005
        while not budget.pin(self, size, self.size + self._pinned):
            if waited >= process.max_wait or not self._may_wait:
                raise LimitExceeded(busy("budget", process.budget))
            await anyio.sleep(pause)
            waited, pause = waited + pause, min(2 * pause, 0.2)

    async def _move_to_disk(self) -> None:
        guard, size = self._guard, self._in_memory
        if not guard.budget.spool(size):
            raise LimitExceeded(busy("max_spool", guard.process.max_spool))
        self._on_disk, self.spooled = self._on_disk + size, True
        self._spool = self._spool or Spool(guard.process.spool_dir)
        pieces, self._pieces, self._in_memory = list(self._pieces), deque(), 0
        try:
            await self._spool.write(pieces)
        except OSError as error:
            directory = guard.process.spool_dir or tempfile.tempdir or "the temporary directory"
            cause = f"can't write to {directory}: {error.strerror or error}"
            raise SpoolFailed(cause) from None
        finally:
            pieces.clear()  # an idle worker thread keeps its last arguments
        guard.budget.let_go(self, size)

    async def read(self) -> bytes:
        """The next piece, which is then forgotten. Cancelling this loses nothing."""
        while self._spool is not None and (start := self._read) < self._on_disk:
            piece = await self._spool.read(start, _DISK_STEP)
            if start == self._read:  # else another task took it meanwhile
                self._read += len(piece)
                return piece
        return self.pop()

    def pop(self) -> bytes:
        """As ``read``, for a body that is not ``spooled``."""
        piece = bytes(self._pieces.popleft()) if self._pieces else b""
        self._read += len(piece)
        return piece

    async def close(self) -> None:
        spool, self._spool = self._spool, None
        self._pieces.clear()
        self._read = self.size
        self._guard.budget.let_go(self)
        if spool is not None:
            try:
                await spool.close()
            finally:
                self._guard.budget.spool(-self._on_disk)


class SpoolFailed(LimitExceeded):
    """The client is told "busy"; ``cause`` is for the log."""

    def __init__(self, cause: str) -> None:
        super().__init__(busy("spool_dir"))
        self.cause = cause
