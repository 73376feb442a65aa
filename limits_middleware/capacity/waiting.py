"""A request's wait for the room that it needs in order to run: a seat, its cost, and memory."""

import anyio

from limits_middleware.capacity.claim import Claim
from limits_middleware.capacity.lease import Lease, Sender, busy
from limits_middleware.capacity.seats import Seats
from limits_middleware.refusal import LimitExceeded

_PACING_WAIT = 0.05  # seconds; with seats free, even a max_wait of 0 allows for the pacer's batch


async def take_room(
    lease: Lease, seats: Seats | None, cost: int, sender: Sender, claim: Claim | None = None
) -> None:
    """Raises LimitExceeded (503) once it has waited ``max_wait`` in all."""
    capacity, wait = lease.capacity, _Wait(lease, seats, sender)
    await wait.for_seat()
    wanted = capacity.pools_for(cost)
    if wanted and not any(lease.try_take(pool, amount) for pool, amount in wanted.items()):
        await wait.stand_aside()
        # A small request never waits behind its own client's large ones.
        first_in = [capacity.main] if cost <= capacity.small_cost else []
        await lease.take(wanted, wait.patience, capacity.budget, sender, first_in=first_in)
    if claim is not None:
        await wait.for_memory(claim)
    await wait.for_seat()


class _Wait:
    def __init__(self, lease: Lease, seats: Seats | None, sender: Sender) -> None:
        self._lease, self._seats, self._sender = lease, seats, sender
        self._most_waited = lease.waited + lease.max_wait

    @property
    def patience(self) -> float:
        return self._most_waited - self._lease.waited

    async def stand_aside(self) -> None:
        """Else a client's requests that wait for its own share of memory could have every seat."""
        if self._seats is not None:
            self._lease.release([self._seats])
        await self._sender.store()

    async def for_seat(self) -> None:
        lease, seats, clock = self._lease, self._seats, self._lease.capacity.clock
        if seats is None or seats in lease.held or lease.try_take(seats, 1):
            return
        queue, patience = lease.capacity.queues.get(seats), self.patience
        if queue is not None and seats.is_hopeless(queue, lease.client, patience, clock()):
            raise busy(seats.cap.rule, seats.cap.amount, queue.retry_after(clock()))
        await self._sender.store()
        try:
            queue = await lease.take(
                {seats: 1},
                max(patience, _PACING_WAIT) if seats.empty > 0 else patience,
                seats.cap,
                self._sender,
                may_refuse=lambda: seats.may_refuse(lease.max_wait, clock()),
            )
        except LimitExceeded:
            seats.refused_at = clock()
            raise
        if delay := seats.delay(queue, clock()):
            await anyio.sleep(delay)

    async def for_memory(self, claim: Claim) -> None:
        """We may learn meanwhile that it needs more. It then waits again, and keeps its place."""
        memory, has_waited = claim.memory, False
        while not claim.try_start():
            memory.before_waiting(claim.amount)
            await self.stand_aside()
            is_small = claim.amount <= claim.pools[0].size
            await self._lease.take(
                dict.fromkeys(claim.pools, claim.amount),
                self.patience,
                memory.cap,
                self._sender,
                first_in=claim.pools if has_waited else claim.pools[1:] if is_small else (),
                may_refuse=claim.is_evidence,
            )
            has_waited = True
