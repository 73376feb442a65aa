"""Carrying out an inspection's steps: keeping what passes, in turns with other requests."""

from collections import deque
from collections.abc import Iterator

from limits_middleware.asgi.turns import Turns
from limits_middleware.capacity.buffer import Buffer, pin
from limits_middleware.capacity.lease import Lease
from limits_middleware.refusal import LimitExceeded, Refusal
from limits_middleware.scan.inspection import DONE, Inspection
from limits_middleware.scan.steps import PAUSE, REPLAY, Forward, Park, Reserve, Signal, Step
from limits_middleware.scan.verdict import Verdict


class Intake:
    """Call ``advance`` at first, and after each ``feed``. What is forwarded goes into ``body``.

    The work that is left is kept here and not on the stack. So an app may cancel the
    ``receive()`` in which ``advance`` runs, and the next one goes on where it stopped.
    """

    failure: Refusal | None = None
    """Why the request can't go on, where the cause is not its content: time, or room."""
    _unfinished: Step | None = None
    _reserved = 0

    def __init__(self, inspection: Inspection, lease: Lease, body: Buffer | None = None) -> None:
        self.inspection = inspection
        self._lease = lease
        self._body = body
        self._parked = Buffer(lease, lease.capacity.settings.spool_after)
        self._work: deque[Iterator[Step]] = deque([inspection.begin()])
        self._turns = Turns()

    @property
    def refusal(self) -> Refusal | None:
        return self.failure or self.inspection.refusal

    def verdict(self) -> Verdict:
        verdict = self.inspection.verdict()
        return verdict._replace(refusal=self.failure) if self.failure else verdict

    def dry_verdict(self) -> Verdict:
        """In report mode a 503 is only the dry run's own lack of room, so it is left out."""
        is_own = self.failure is not None and self.failure.status == 503
        return self.inspection.verdict() if is_own else self.verdict()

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
        work = self._work
        inspection = self.inspection
        turns = self._turns
        turns.start()
        while work:
            step = self._unfinished or next(work[0], None)
            if step is None:
                work.popleft()
                continue
            is_retry = self._unfinished is step
            self._unfinished = step
            try:
                if isinstance(step, (Forward, Park)):
                    buffer = self._body if type(step) is Forward else self._parked
                    # After a refusal only the caller is being looked for, so nothing is kept.
                    wanted = step.data and self.failure is None and inspection.refusal is None
                    if buffer is not None and wanted and (is_retry or not buffer.add(step.data)):
                        await buffer.make_room()
                        turns.start()
                elif step is not PAUSE:
                    await self._carry_out(step)
            except LimitExceeded as error:
                self.fail(error.refusal)
            self._unfinished = None
            if turns.is_over():
                await turns.take_next()
        if inspection.state is DONE and self._reserved:
            await self._reserve(0)
        if turns.is_over():
            await turns.take_next()

    async def _carry_out(self, step: Reserve | Signal) -> None:
        if isinstance(step, Reserve):
            is_first = not self._reserved
            await self._reserve(step.size)
            if is_first:  # a few bytes may now become much work, so that must wait its turn
                await self._turns.take_next()
        elif step is REPLAY:
            self.inspection.replay(await self._parked.read())
        else:
            await self._parked.close()
        self._turns.start()

    async def _reserve(self, size: int) -> None:
        try:
            if size > self._reserved:
                await pin(self._lease, size - self._reserved, size)
            else:
                self._lease.release(self._lease.capacity.for_bodies, self._reserved - size)
        except LimitExceeded:
            self.inspection.stop()  # without its memory, it can't even look for the caller
            raise
        self._reserved = size

    async def close(self) -> None:
        """Free the bytes that were kept. The inspection may still go on to find the caller."""
        try:
            if self._body is not None:
                await self._body.close()
        finally:
            await self._parked.close()
