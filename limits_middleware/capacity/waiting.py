"""A request's wait for the room that it needs in order to run: a seat, and then its cost."""

import anyio

from limits_middleware.capacity.lease import Lease, Sender, busy
from limits_middleware.capacity.seats import Seats
from limits_middleware.refusal import LimitExceeded

_PACING_WAIT = 0.05  # seconds; with seats free, even a max_wait of 0 allows for the pacer's batch


async def take_room(lease: Lease, seats: Seats | None, cost: int, sender: Sender) -> None:
    """Raises LimitExceeded (503) once it has waited ``max_wait`` in all."""
    capacity, most_waited = lease.capacity, lease.waited + lease.max_wait
    if seats is not None:
        await _take_seat(lease, seats, most_waited, sender)
    wanted = capacity.pools_for(cost)
    if not wanted or any(lease.try_take(pool, amount) for pool, amount in wanted.items()):
        return
    if seats is not None:
        # Else one client's requests, waiting for its own share of memory, could have every seat.
        lease.release([seats])
    await sender.store()
    # A small request never waits behind its own client's large ones.
    first_in = [capacity.main] if cost <= capacity.small_cost else []
    await lease.take(wanted, most_waited - lease.waited, capacity.budget, sender, first_in=first_in)
    if seats is not None:
        await _take_seat(lease, seats, most_waited, sender)


async def _take_seat(lease: Lease, seats: Seats, most_waited: float, sender: Sender) -> None:
    def may_refuse() -> bool:
        return seats.may_refuse(lease.max_wait, clock())

    if seats in lease.held or lease.try_take(seats, 1):
        return
    clock, queue = lease.capacity.clock, lease.capacity.queues.get(seats)
    patience = most_waited - lease.waited
    if queue is not None and seats.is_hopeless(queue, lease.client, patience, clock()):
        raise busy(seats.cap.rule, seats.cap.amount, queue.retry_after(clock()))
    if seats.empty > 0:
        patience = max(patience, _PACING_WAIT)
    await sender.store()
    try:
        queue = await lease.take({seats: 1}, patience, seats.cap, sender, may_refuse=may_refuse)
    except LimitExceeded:
        seats.refused_at = clock()
        raise
    if delay := seats.delay(queue, clock()):
        await anyio.sleep(delay)
