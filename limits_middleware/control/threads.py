"""Seats for the requests that need one of anyio's threads, which run ``def`` handlers.

anyio's own queue is first come, first served, and a request joins it again for each sync
dependency. So new requests can take every thread and wait for a database connection, while those
that hold the connections wait for a thread. With one seat fewer than there are threads, that
deadlock can't form, and the wait is in our queue, where routes take turns.
"""

import anyio.to_thread

from limits_middleware.capacity.pool import Pool


class Threads(Pool):
    """The lanes of ``def`` handlers are within this pool."""

    def __init__(self) -> None:
        super().__init__()
        self._limiter: anyio.CapacityLimiter | None = None
        self._unused = 0

    def find(self) -> None:
        """Call it from a request. Each event loop has its own threads."""
        limiter = anyio.to_thread.current_default_thread_limiter()
        if limiter is not self._limiter:
            self._limiter = limiter
            self.size = max(limiter.total_tokens - 1, 1)

    def tick(self) -> None:
        """Requests that wait for something else, such as an async dependency, shouldn't count."""
        if self._limiter is None:
            return
        threads = self._limiter.total_tokens
        busy = self._limiter.borrowed_tokens
        unused = max(self.used - busy, 0) if busy < threads / 2 else 0
        # Requests that have only just gone in are not on their threads yet, so we look twice.
        self.size = max(threads - 1, 1) + min(unused, self._unused)
        self._unused = unused

    @property
    def are_all_busy(self) -> bool:
        return self._limiter is not None and self._limiter.available_tokens <= 0
