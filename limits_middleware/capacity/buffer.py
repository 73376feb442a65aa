"""Bytes that are kept for later: in memory while that is fair, then on disk."""

import tempfile
from collections import deque

from limits_middleware.capacity.lease import Lease, busy
from limits_middleware.capacity.spool import BLOCK, TRANSFER, Spooled

_TINY = 4096  # smaller chunks are joined: an object for each would outweigh its bytes


class Buffer:
    """Add to it, then read it once, and close it.

    A call that is cancelled loses nothing, and can be made again.
    """

    def __init__(self, lease: Lease, spool_after: int) -> None:
        self._lease, self._spool_after = lease, spool_after
        self._can_spill = bool(lease.capacity.settings.max_spool)
        self.size = self._unsettled = self._charged = self._on_disk = self._read = 0
        self._spool: Spooled | None = None  # has the start of the bytes; ``_pieces`` has the rest
        self._pieces: deque[bytes | bytearray] = deque()
        self._fetched: deque[bytes] = deque()  # read back from the disk, but not yet asked for

    @property
    def unread(self) -> int:
        return self.size - self._read

    def add(self, data: bytes) -> bool:
        """False means that there is no room for it yet: call ``settle`` next."""
        pieces, size = self._pieces, len(data)
        if size >= _TINY or not pieces:
            pieces.append(data)
        elif isinstance(pieces[-1], bytearray) and len(pieces[-1]) < BLOCK:
            pieces[-1] += data
        else:
            pieces.append(bytearray(data))
        self.size += size
        room = self._spool_after if self._spool is None else min(self._spool_after, TRANSFER)
        if self._can_spill and self._charged + size <= room and self._lease.try_keep(size):
            self._charged += size
            return True
        self._unsettled += size
        return False

    async def settle(self) -> None:
        """Move the bytes to disk or, without one, wait for memory. Raises LimitExceeded (503)."""
        if self._can_spill:
            return await self._move_to_disk()
        await self._lease.pin(self._unsettled)
        self._charged, self._unsettled = self._charged + self._unsettled, 0

    async def _move_to_disk(self) -> None:
        lease, directory = self._lease, self._lease.capacity.settings.spool_dir
        lease.spool(self.size - self._on_disk)
        self._on_disk, self._spool = self.size, self._spool or Spooled(lease.capacity.spool)
        pieces = list(self._pieces)
        try:
            await self._spool.write(self.size - self._charged - self._unsettled, pieces)
        except OSError as error:
            place = directory or tempfile.tempdir or "the temporary directory"
            lease.trouble = f"can't write to {place}: {error.strerror or error}"
            raise busy("spool_dir") from None
        finally:
            pieces.clear()  # an idle worker thread keeps its last arguments
        self._pieces.clear()
        lease.let_go(self._charged)
        self._charged = self._unsettled = 0

    async def read(self) -> bytes:
        """The next piece, which is then forgotten."""
        while self._spool and not self._fetched and (start := self._read) < self._on_disk:
            most = TRANSFER if self._lease.covers(TRANSFER) else BLOCK
            fetched = await self._spool.read(start, min(start + most, self._on_disk))
            if start == self._read:  # else another task took it meanwhile
                self._fetched = fetched
        pieces = self._fetched or self._pieces
        piece = bytes(pieces.popleft()) if pieces else b""
        self._read += len(piece)
        return piece

    async def close(self) -> None:
        """Empty it, and return its memory and disk. It can then be used again."""
        spool, on_disk, self._spool = self._spool, self._on_disk, None
        if self._charged:
            self._lease.let_go(self._charged)
        self._pieces.clear()
        self._fetched.clear()
        self.size = self._unsettled = self._charged = self._on_disk = self._read = 0
        if spool is not None:
            try:
                await spool.close()
            finally:
                self._lease.spool(-on_disk)
