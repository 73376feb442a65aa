"""Carrying out an inspection's steps: keeping what passes, in turns with other requests."""

from collections import deque
from collections.abc import Iterator
from time import perf_counter

import anyio.lowlevel

from limits_middleware.capacity.buffer import Buffer
from limits_middleware.capacity.lease import Lease
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.inspection import Inspection
from limits_middleware.scan.steps import DISCARD, REPLAY, Forward, Park, Reserve, Step
from limits_middleware.scan.verdict import Verdict

_TURN_SECONDS = 0.002  # how long a scan may keep the event loop


class Intake:
    """Feed it, then ``advance``. What is forwarded goes into ``body``, if it is given one.

    The work that is left is kept here and not on the stack. So an app may cancel the
    ``receive()`` in which ``advance`` runs, and the next one goes on where it stopped.
    """

    failure: Refusal | None = None
    """Why the request can't go on, where the cause is not its content: time, or room."""
    _unfinished: Step | None = None
    _turn_ends = 0.0

    def __init__(self, inspection: Inspection, lease: Lease, body: Buffer | None = None) -> None:
        self.inspection, self._lease, self._body = inspection, lease, body
        self._parked = Buffer(lease, lease.capacity.settings.spool_after)
        self._work: deque[Iterator[Step]] = deque()

    @property
    def refusal(self) -> Refusal | None:
        return self.failure or self.inspection.refusal

    def verdict(self) -> Verdict:
        verdict = self.inspection.verdict()
        return verdict._replace(refusal=self.failure) if self.failure else verdict

    def fail(self, refusal: Refusal) -> None:
        if self.refusal is None:
            self.failure = refusal
            self.inspection.abandon()

    def feed(self, chunk: bytes, *, last: bool = False) -> None:
        if chunk:
            self._work.append(self.inspection.feed(bytes(chunk)))
        if last:
            self._work.append(self.inspection.finish())

    async def advance(self) -> None:
        work, inspection = self._work, self.inspection
        self._turn_ends = self._turn_ends or perf_counter() + _TURN_SECONDS
        while work:
            if (step := self._unfinished or next(work[0], None)) is None:
                work.popleft()
                continue
            is_retry, self._unfinished = self._unfinished is step, step
            try:
                if self.failure is not None or inspection.refusal is not None:
                    pass  # only the caller is being looked for, so nothing is kept
                elif isinstance(step, (Forward, Park)):
                    buffer = self._body if type(step) is Forward else self._parked
                    if buffer is not None and step.data and (is_retry or not buffer.add(step.data)):
                        await buffer.settle()
                elif isinstance(step, Reserve):
                    await self._lease.pin(step.size)
                elif step is REPLAY:
                    inspection.replay(await self._parked.read())
                elif step is DISCARD:
                    await self._parked.close()
            except LimitExceeded as error:
                self.fail(error.refusal)
            self._unfinished = None
            if perf_counter() > self._turn_ends:
                await anyio.lowlevel.checkpoint()
                self._turn_ends = perf_counter() + _TURN_SECONDS

    async def close(self) -> None:
        try:
            if self._body is not None:
                await self._body.close()
        finally:
            await self._parked.close()
