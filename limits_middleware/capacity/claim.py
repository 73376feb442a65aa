"""One request's claim on measured memory."""

from limits_middleware.capacity.endpoints import Endpoint
from limits_middleware.capacity.growth import CHEAP, Run
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.memory import Allowance, Memory
from limits_middleware.capacity.pool import Pool


class Claim:
    """``size`` is the body's, and ``parse`` is its cost."""

    def __init__(self, memory: Memory, endpoint: Endpoint, lease: Lease, size: int, parse: int):
        self.memory, self._endpoint, self._lease = memory, endpoint, lease
        self._size, self._parse = size, parse
        allowance = endpoint.allowance = endpoint.allowance or Allowance(memory)
        self.pools: tuple[Pool, Pool] = allowance, memory.pool
        self.amount = self._charged = 0
        self._run: Run | None = None
        self._succeeded = False

    def try_start(self) -> bool:
        """Take what the request is now expected to need, beyond what a wait has granted it.

        If that fails it holds nothing, and should wait for ``amount`` in either of ``pools``.
        """
        memory, lease = self.memory, self._lease
        learned, guess = self._expected()
        amount = learned + guess if learned + guess >= CHEAP else 0
        if amount:
            memory.before_charging(amount, is_guess=guess > 0)
        else:
            memory.measure(if_stale=True)
        granted, self.amount = sum(map(lease.held.get, self.pools, (0, 0))), amount
        if granted > amount:
            lease.release(self.pools, granted - amount)
        elif granted < 0.9 * amount:
            lease.release(self.pools)
            if not any(lease.try_take(pool, amount) for pool in self.pools):
                return False
        else:
            amount = granted
        with lease.capacity.lock:
            self._run = memory.ledger.start(self._endpoint.growths, self._size, guess)
            memory.charged, self._charged = memory.charged + amount, amount
        memory.started(self, is_guess=guess > 0)
        return True

    def is_evidence(self) -> bool:
        """Whether it has been seen to need room, which a guess has not."""
        learned, guess = self._expected()
        return learned >= CHEAP and not guess

    def _expected(self) -> tuple[int, int]:
        growths, memory = self._endpoint.growths, self.memory
        with memory.capacity.lock:
            return memory.ledger.expect(growths, self._size, self._parse, memory.free)

    def answered(self, *, succeeded: bool) -> None:
        self._succeeded = succeeded
        if self._run is not None:
            self.memory.answered(self)
            if self._run.growth.is_suspect:  # The response may be what took the memory.
                self.memory.measure()

    def drop_guess(self) -> None:
        """It has run for a while, so we go by what it has been seen to take."""
        if (run := self._run) is not None:
            with self.memory.capacity.lock:
                self.memory.ledger.drop_guess(run)
            self._keep(run.growth.each if run.growth.each >= CHEAP else 0)

    def finish(self) -> None:
        """It is safe to repeat."""
        (run, self._run), memory = (self._run, None), self.memory
        if run is None:
            return
        if run.growth.is_suspect:
            memory.measure()
        with memory.capacity.lock:
            memory.ledger.finish(run, succeeded=self._succeeded)
        memory.finished(self)
        self._keep(0)

    def _keep(self, amount: int) -> None:
        if (spare := self._charged - amount) > 0:
            with self.memory.capacity.lock:
                self.memory.charged, self._charged = self.memory.charged - spare, amount
            self.memory.resize()
            self._lease.release(self.pools, spare)
