"""The memory budget of one process.

A checked request takes its whole cost in one step, so no request that runs ever waits
for more. Small and large requests queue apart, each in order of arrival. An eighth of
the budget is kept for small ones, which may borrow beyond it only while no large one
waits. The first in either queue runs once none of its kind does, whatever it costs.

Bodies that are arriving or waiting are charged too (``hold``), up to a share that leaves
room to run. Past it they go to disk. What has nowhere else to go waits (``pin``), except
for the oldest holder, so that someone always finishes.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import anyio

from limits_middleware.asgi.deadlines import asyncio_task

_SMALL_BODY = 64 * 1024  # these get a larger share, so that stalled uploads don't crowd them out


@dataclass(slots=True, eq=False)
class _Waiter:
    cost: int
    holder: object
    wake: Callable[[], object]
    granted: bool = False


class Budget:
    def __init__(self, total: int, small_cost: int, max_spool: int) -> None:
        self.total = int(total)
        self.held = self.spooled = 0
        self.on_change: Callable[[Budget], None] | None = None
        self._small_cost, self._max_spool = int(small_cost), int(max_spool)
        self._reserve = self.total // 8
        self._small = self._large = 0
        self._holders: dict[object, int] = {}  # oldest first
        self._small_queue: deque[_Waiter] = deque()
        self._large_queue: deque[_Waiter] = deque()
        self._lock = threading.Lock()  # a handler may release from a worker thread

    @property
    def running(self) -> int:
        return self._small + self._large

    @property
    def waiting(self) -> int:
        return len(self._small_queue) + len(self._large_queue)

    def try_take(self, cost: int, holder: object = None) -> bool:
        """Take ``cost`` if it is this request's turn. The cost replaces what ``holder`` held."""
        with self._lock:
            if cost <= self._small_cost:
                if self._small_queue or (self._small and not self._fits(cost, holder)):
                    return False
                self._small += cost
            elif self._large_queue or not self._fits(cost, holder):
                return False
            else:
                self._large += cost
            if holder is not None:
                self.held -= self._holders.pop(holder, 0)
            if self.on_change is not None:
                self.on_change(self)
        return True

    async def take(self, cost: int, holder: object = None) -> None:
        """Wait for a turn. If this is cancelled, nothing has been taken."""
        turn = anyio.Event()
        waiter = _Waiter(cost, holder, _from_any_thread(turn.set))
        queue = self._small_queue if cost <= self._small_cost else self._large_queue
        with self._lock:
            queue.append(waiter)
            self._advance()
        try:
            await turn.wait()
        except BaseException:
            with self._lock:
                if not waiter.granted:
                    queue.remove(waiter)
                    self._advance()
            if waiter.granted:
                self.give_back(cost)
            raise

    def give_back(self, cost: int) -> None:
        with self._lock:
            if cost <= self._small_cost:
                self._small -= cost
            else:
                self._large -= cost
            if self._large_queue or self._small_queue or self.on_change is not None:
                self._advance()

    def hold(self, holder: object, size: int, body_size: int) -> bool:
        """Charge ``size`` bytes that have arrived. False means that they should go to disk."""
        with self._lock:
            self._charge(holder, size)
            if body_size <= _SMALL_BODY:
                return self.held <= self.total // 4
            return (
                self.held <= self._reserve and self._small + self._large + self.held <= self.total
            )

    def pin(self, holder: object, size: int, body_size: int) -> bool:
        """Charge ``size`` bytes that must stay in memory, or (False) nothing: ask again later."""
        with self._lock:
            held = self.held + size
            if body_size <= _SMALL_BODY:
                fits = held <= self.total * 3 // 4
            else:
                fits = held <= self.total // 2 and self.running + held <= self.total
            oldest = next(iter(self._holders), holder) is holder
            if allowed := fits or (oldest and not self._large):
                self._charge(holder, size)
            return allowed

    def let_go(self, holder: object, size: int | None = None) -> None:
        """End the charge for ``size`` bytes, or for all that ``holder`` holds."""
        with self._lock:
            if holder in self._holders:
                self._charge(holder, -(self._holders[holder] if size is None else size))
                if not self._holders[holder]:
                    del self._holders[holder]
                self._advance()

    def spool(self, size: int) -> bool:
        """Count ``size`` more bytes on disk (or fewer), unless that passes max_spool."""
        with self._lock:
            if fits := self.spooled + size <= self._max_spool:
                self.spooled += size
                self._advance()
            return fits

    def _charge(self, holder: object, size: int) -> None:
        self._holders[holder] = self._holders.get(holder, 0) + size
        self.held += size
        if self.on_change is not None:
            self.on_change(self)

    def _fits(self, cost: int, holder: object) -> bool:
        if cost <= self._small_cost and (not self._small or self._small + cost <= self._reserve):
            return True
        used = self._large + self.held - self._holders.get(holder, 0) + cost
        if cost <= self._small_cost:
            return not self._large_queue and used + self._small <= self.total
        alone = not self._large and self._small <= self._reserve
        return alone or used + max(self._small, self._reserve) <= self.total

    def _advance(self) -> None:
        for queue in (self._large_queue, self._small_queue):
            while queue and self._fits(queue[0].cost, queue[0].holder):
                waiter = queue.popleft()
                if queue is self._small_queue:
                    self._small += waiter.cost
                else:
                    self._large += waiter.cost
                self.held -= self._holders.pop(waiter.holder, 0)
                waiter.granted = True
                waiter.wake()
        if self.on_change is not None:
            self.on_change(self)


def _from_any_thread(call: Callable[[], object]) -> Callable[[], object]:
    if asyncio_task() is not None:
        return partial(asyncio.get_running_loop().call_soon_threadsafe, call)
    return partial(import_module("trio").lowlevel.current_trio_token().run_sync_soon, call)
