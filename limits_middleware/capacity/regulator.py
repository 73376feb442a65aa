"""Running the overload controllers: it gives them the time, and applies what they decide."""

import math
from collections.abc import Callable

from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.loops import Ticker, threads_are_all_busy

_TICK = 0.1  # seconds
_CALM = 2  # seconds without a backlog, after which a saturated loop counts as recovered


class Regulator:
    """``report`` is told a route's name and why it is limited, or None when that has ended."""

    def __init__(self, capacity: Capacity, report: Callable[[str, str | None], None]) -> None:
        self._capacity, self._report, self._ticker = capacity, report, Ticker(_TICK, self._tick)
        self._watched: dict[Endpoint, float] = {}
        """Those with a limit or a queue, and when the loop last held each of them back."""

    def watch(self, endpoint: Endpoint) -> None:
        """Call it before a request waits for the endpoint's seats."""
        self._watched.setdefault(endpoint, -math.inf)
        self._ticker.start()

    def answered(self, endpoint: Endpoint, began: float, *, failed: bool) -> None:
        seats, now = endpoint.seats, self._capacity.clock()
        controller = seats.controller
        if controller.answered(began, now, seats.used, failed=failed):
            self.watch(endpoint)
            if not seats.is_reported and controller.limit < math.inf:
                place = "for the thread pool" if threads_are_all_busy() else "inside the app"
                times = f"{controller.quick:.2f} s, up from {controller.best:.2f} s"
                self._tell(endpoint, f"requests seem to queue {place}: quick answers take {times}")
            with self._capacity.lock:
                seats.size = controller.limit
                self._capacity.changed(None)

    def _tick(self) -> bool:
        capacity, now = self._capacity, self._capacity.clock()
        with capacity.lock:
            for endpoint in [*self._watched]:
                endpoint.seats.tick(capacity.queues.get(endpoint.seats), now)
            capacity.changed(None)
        for endpoint, paced_at in [*self._watched.items()]:
            seats, has_queue = endpoint.seats, endpoint.seats in capacity.queues
            if capacity.pacer.is_closed and has_queue and (seats.is_reported or seats.is_behind):
                self._watched[endpoint] = now
                if not seats.is_reported:
                    self._tell(endpoint, "the event loop is saturated")
            elif seats.size == math.inf and not has_queue and now - paced_at > _CALM:
                del self._watched[endpoint]
                if seats.is_reported:
                    self._tell(endpoint, None)
        return bool(self._watched)

    def _tell(self, endpoint: Endpoint, cause: str | None) -> None:
        endpoint.seats.is_reported = cause is not None
        self._report(endpoint.name, cause)
