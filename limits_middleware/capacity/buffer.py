"""Bytes that are kept for later: in memory while that is fair, then on disk."""

import tempfile
from collections import deque

from limits_middleware.capacity.lease import Lease, busy
from limits_middleware.capacity.spool import BLOCK, TRANSFER, Spooled

_TINY = 4096  # smaller chunks are joined: an object for each would outweigh its bytes
_SMALL_BODY = 64 * 1024


async def pin(lease: Lease, size: int, total: int) -> None:
    """Charge for ``size`` more bytes of ``total`` that can't go to disk, waiting if need be."""
    capacity = lease.capacity
    is_small = total <= _SMALL_BODY
    pools = [capacity.small_bodies, capacity.bodies] if is_small else [capacity.bodies]
    if any(lease.try_take(pool, size) for pool in pools):
        return
    pools.append(capacity.over_share)
    is_finishing = capacity.over_share in lease.held or capacity.over_size in lease.held
    if is_finishing or size > capacity.bodies.free():
        pools.append(capacity.over_size)
    await lease.take(dict.fromkeys(pools, size), lease.max_wait, capacity.budget)


def expect_to_spool(lease: Lease, size: int) -> None:
    """Raises LimitExceeded (503) if the client's other bodies leave no disk for this one."""
    disk = lease.capacity.disk
    if lease.client in disk.by_client and not disk.fits(lease.client, size):
        raise busy("max_spool", lease.capacity.settings.max_spool)


class Buffer:
    """Add to it, then read it once, and close it.

    A call that is cancelled loses nothing, and can be made again.
    """

    def __init__(self, lease: Lease, spool_after: int) -> None:
        self._lease = lease
        self._spool_after = spool_after
        self._can_spill = bool(lease.capacity.settings.max_spool)
        self.size = self._uncharged = self._charged = self._on_disk = self._read = 0
        self._spool: Spooled | None = None  # has the start of the bytes; ``_pieces`` has the rest
        self._pieces: deque[bytes | bytearray] = deque()
        self._fetched: deque[bytes] = deque()  # read back from the disk, but not yet asked for

    @property
    def unread(self) -> int:
        return self.size - self._read

    def add(self, data: bytes) -> bool:
        """False means that there is no room for it yet: call ``make_room`` next."""
        pieces = self._pieces
        size = len(data)
        if size >= _TINY or not pieces:
            pieces.append(data)
        elif isinstance(pieces[-1], bytearray) and len(pieces[-1]) < BLOCK:
            pieces[-1] += data
        else:
            pieces.append(bytearray(data))
        self.size += size
        room = self._spool_after if self._spool is None else min(self._spool_after, TRANSFER)
        if self._can_spill and self._charged + size <= room and self._try_keep(size):
            self._charged += size
            return True
        self._uncharged += size
        return False

    def _try_keep(self, size: int) -> bool:
        lease = self._lease
        capacity = self._lease.capacity
        if self.size <= _SMALL_BODY and lease.try_take(capacity.small_bodies, size):
            return True
        return lease.try_take(capacity.spoolable, size)

    async def make_room(self) -> None:
        """Move the bytes to disk or, without one, wait for memory. Raises LimitExceeded (503)."""
        if self._can_spill:
            return await self._move_to_disk()
        await pin(self._lease, self._uncharged, self.size)
        self._charged += self._uncharged
        self._uncharged = 0

    async def _move_to_disk(self) -> None:
        lease = self._lease
        directory = self._lease.capacity.settings.spool_dir
        if not lease.try_take(lease.capacity.disk, self.size - self._on_disk):
            raise busy("max_spool", lease.capacity.settings.max_spool)
        self._on_disk = self.size
        self._spool = self._spool or Spooled(lease.capacity.spool)
        pieces = list(self._pieces)
        try:
            await self._spool.write(self.size - self._charged - self._uncharged, pieces)
        except OSError as error:
            place = directory or tempfile.tempdir or "the temporary directory"
            lease.trouble = f"can't write to {place}: {error.strerror or error}"
            raise busy("spool_dir") from None
        finally:
            pieces.clear()  # an idle worker thread keeps its last arguments
        self._pieces.clear()
        self._uncharged = 0
        self.end_charge()

    def end_charge(self) -> None:
        """Return its memory, once the bytes have gone or the request's cost includes them."""
        if self._charged:
            self._lease.release(self._lease.capacity.for_bodies, self._charged)
            self._charged = 0

    async def read(self) -> bytes:
        """The next piece, which is then forgotten."""
        while self._spool and not self._fetched and (start := self._read) < self._on_disk:
            cost = self._lease.held.get(self._lease.capacity.main, 0)
            most = TRANSFER if cost >= TRANSFER else BLOCK
            fetched = await self._spool.read(start, min(start + most, self._on_disk))
            if start == self._read:  # else another task took it meanwhile
                self._fetched = fetched
        pieces = self._fetched or self._pieces
        piece = bytes(pieces.popleft()) if pieces else b""
        self._read += len(piece)
        return piece

    async def close(self) -> None:
        """Empty it, and return its memory and disk. It can then be used again."""
        spool = self._spool
        on_disk = self._on_disk
        self._spool = None
        self.end_charge()
        self._pieces.clear()
        self._fetched.clear()
        self.size = self._uncharged = self._on_disk = self._read = 0
        if spool is not None:
            try:
                await spool.close()
            finally:
                self._lease.release([self._lease.capacity.disk], on_disk)
