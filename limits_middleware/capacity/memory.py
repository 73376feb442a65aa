"""Admission by the memory that is really in use.

The pool's size follows the measurements: it is what is left under ``max_memory``, once the
requests that are running have taken what they are expected to. Each route also has a small
allowance that goes by no measurement, so that nothing sticks while memory stays high.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from limits_middleware import machine
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.growth import Ledger
from limits_middleware.capacity.pool import Pool
from limits_middleware.limits.limit import MIB
from limits_middleware.loops import Ticker
from limits_middleware.rules.table import Cap

if TYPE_CHECKING:
    from limits_middleware.capacity.claim import Claim

_TICK, _OTHERS_READ_EVERY = 0.02, 0.5  # seconds
_GUESS_LASTS, _WATCHED_AFTER_ANSWER, _WORKERS_COUNTED_EVERY = 3, 2, 30  # seconds
_ALLOWANCE = 1 / 64  # of max_memory


class Allowance(Pool):
    """It takes several small requests, or one of any size."""

    def __init__(self, memory: "Memory") -> None:
        super().__init__(memory.cap.amount * _ALLOWANCE, within=memory.pool, elastic=True)

    def free(self) -> float:
        return self.size - self.used


class Memory:
    """With ``is_shared``, the limit is for the whole container. ``report`` gets a line to log."""

    def __init__(self, capacity: Capacity, report: Callable[[str], None], *, is_shared: bool):
        self.capacity, self._report = capacity, report
        self.cap = Cap("max_memory", capacity.settings.max_memory)
        self.pool = Pool(self.cap.amount, share=capacity.settings.client_share)
        self.ledger, self._ticker = Ledger(machine.own_memory()), Ticker(_TICK, self._tick)
        self._container = machine.container() if is_shared else None
        self._of_others = self._container.in_use() - self.ledger.memory if self._container else 0
        self._workers, self._counted_at = 1, -math.inf
        self._measured_at = self._ticked_at = self._others_read_at = -math.inf
        self._is_short = self._is_unreadable = False
        self.charged = 0
        """What the requests that are in the ledger hold of the pool."""
        self._guessed: OrderedDict[Claim, float] = OrderedDict()
        self._answered: OrderedDict[Claim, float] = OrderedDict()

    @property
    def in_use(self) -> int:
        return self.ledger.memory + self._of_others

    @property
    def free(self) -> float:
        """Every worker sees the same free memory, so each may promise only its part of it."""
        return (self.cap.amount - self.in_use) / self._workers

    def current(self) -> int:
        """For the metrics, which any thread may ask for. It changes nothing here."""
        if self.capacity.clock() - self._measured_at > _TICK:
            with suppress(*machine.ERRORS):
                return self._container.in_use() if self._container else machine.own_memory()
        return self.in_use

    def measure(self, *, if_stale: bool = False, to_charge: bool = False) -> None:
        """The rest of the container is dear to read, and matters only if a request needs room."""
        now = self.capacity.clock()
        matters = to_charge or self.charged or self.pool in self.capacity.queues
        others_are_stale = now - self._others_read_at >= (_TICK if matters else _OTHERS_READ_EVERY)
        if self._is_unreadable or (if_stale and now - self._measured_at < _TICK):
            return
        try:
            own, self._measured_at = machine.own_memory(), now
            if self._container is not None and others_are_stale:
                self._of_others, self._others_read_at = self._container.in_use() - own, now
        except machine.ERRORS as error:
            self._is_unreadable = True
            self._report(unreadable(error))
        else:
            with self.capacity.lock:
                self.ledger.measured(own)
        self.resize()

    def resize(self) -> None:
        with self.capacity.lock:
            room = math.inf if self._is_unreadable else self.free - self.ledger.yet_to_take
            self.pool.size = self.charged + room
            if self.pool in self.capacity.queues:
                self.capacity.changed(None)

    def before_charging(self, amount: int, *, is_guess: bool) -> None:
        if self._container and self.capacity.clock() - self._counted_at > _WORKERS_COUNTED_EVERY:
            self._workers, self._counted_at = machine.count_workers(), self.capacity.clock()
        self.measure(to_charge=True)
        if self.cap.amount - self.in_use + self.ledger.taken > 2 * amount and not is_guess:
            self._is_short &= self.in_use > 0.9 * self.cap.amount

    def before_waiting(self, amount: int) -> None:
        """Say why, if not even the end of all that is running would make room."""
        kept = self.in_use - self.ledger.taken
        if not self._is_short and kept + amount > self.cap.amount:
            self._is_short = True
            self._report(
                f"memory is short: {kept / MIB:,.0f} MiB stays in use, of a max_memory of"
                f" {self.cap.amount / MIB:,.0f}, so costly routes run one request at a time"
            )

    def started(self, claim: "Claim", *, is_guess: bool) -> None:
        now = self.capacity.clock()
        if is_guess:
            self._guessed[claim] = now + _GUESS_LASTS
        if now - self._ticked_at > 2 * _TICK:
            self._ticker.start()

    def answered(self, claim: "Claim") -> None:
        """A stream may last for hours, and is not to be blamed for all that happens meanwhile."""
        self._answered[claim] = self.capacity.clock() + _WATCHED_AFTER_ANSWER

    def finished(self, claim: "Claim") -> None:
        self._guessed.pop(claim, None)
        self._answered.pop(claim, None)

    def _tick(self) -> bool:
        now = self.capacity.clock()
        self.measure()
        while self._guessed and next(iter(self._guessed.values())) <= now:
            self._guessed.popitem(last=False)[0].drop_guess()
        while self._answered and next(iter(self._answered.values())) <= now:
            self._answered.popitem(last=False)[0].finish()
        is_busy = bool(self.ledger.active) or self.pool in self.capacity.queues
        self._ticked_at = now if is_busy else -math.inf
        return is_busy


def unreadable(error: Exception) -> str:
    return f"memory can't be measured here, so only the budget applies ({error!r})"
