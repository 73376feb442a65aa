"""A request's wait for the room that it needs in order to run: seats, its cost, and memory."""

from collections.abc import Sequence

import anyio

from limits_middleware.capacity.lease import Lease, Transport, busy
from limits_middleware.capacity.seats import FixedSeats, Seats
from limits_middleware.refusal import LimitExceeded


async def take_room(
    lease: Lease,
    transport: Transport,
    seats: Sequence[Seats],
    cost: int = 0,
    memory: Seats | None = None,
) -> None:
    """Raises LimitExceeded (503) once it has waited ``max_wait`` in all."""
    capacity = lease.capacity
    wait = _Wait(lease, transport, seats)
    await wait.for_seats()
    wanted = capacity.pools_for(cost)
    if wanted and not any(lease.try_take(pool, amount) for pool, amount in wanted.items()):
        await wait.give_up_seats()
        # A small request never waits behind its own client's large ones.
        first_in = [capacity.main] if cost <= capacity.small_cost else []
        await lease.take(wanted, wait.patience, capacity.budget, transport, first_in=first_in)
    if memory is not None and not lease.try_take(memory, 1):
        await wait.give_up_seats()
        await lease.take(
            {memory: 1}, wait.patience, memory.cap, transport, may_refuse=memory.may_refuse
        )
    await wait.for_seats()


class _Wait:
    def __init__(self, lease: Lease, transport: Transport, seats: Sequence[Seats]) -> None:
        self._lease = lease
        self._transport = transport
        self._seats = [one for one in seats if one not in lease.held]
        self._most_waited = lease.waited + lease.max_wait

    @property
    def patience(self) -> float:
        return self._most_waited - self._lease.waited

    async def give_up_seats(self) -> None:
        """Else a client's requests that wait for its own share of memory could have every seat."""
        self._lease.release(self._seats)
        await self._transport.store()

    async def for_seats(self) -> None:
        lease = self._lease
        for seats in self._seats:
            if seats in lease.held or lease.try_take(seats, 1):
                continue
            if isinstance(seats, FixedSeats):
                await self._for_a_fixed_seat(seats)
            else:
                await self._transport.store()
                await lease.take(
                    {seats: 1},
                    self.patience,
                    seats.cap,
                    self._transport,
                    may_refuse=seats.may_refuse,
                )

    async def _for_a_fixed_seat(self, seats: FixedSeats) -> None:
        lease = self._lease
        clock = lease.capacity.clock
        queue = lease.capacity.queues.get(seats)
        if queue is not None and seats.is_hopeless(queue, lease.client, self.patience, clock()):
            raise busy(seats.cap.rule, seats.cap.amount, queue.retry_after(clock()))
        await self._transport.store()
        try:
            queue = await lease.take({seats: 1}, self.patience, seats.cap, self._transport)
        except LimitExceeded:
            seats.refused_at = clock()
            raise
        delay = seats.delay(queue, clock())
        if delay:
            await anyio.sleep(delay)
