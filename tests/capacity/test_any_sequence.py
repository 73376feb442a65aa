"""The pools and their queues, on a simulated clock, under any sequence of events.

No sequence of arrivals, cancellations and releases may deadlock, overdraw or leak.
"""

import asyncio
from itertools import accumulate

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from limits_middleware import LimitExceeded, Policy
from limits_middleware.capacity.buffer import pin
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.lease import Lease
from limits_middleware.capacity.seats import Seats
from limits_middleware.capacity.waiting import take_room

MIB, SEATS, PATIENCE = 2**20, (1, 3), 1000
BUDGET = 16 * MIB
AMOUNTS = st.sampled_from([100, 60_000, MIB, MIB + 1, 3 * MIB, 9 * MIB, 20 * MIB])


class SimulatedLoop(asyncio.SelectorEventLoop):
    now = 0.0

    def time(self):
        return self.now

    def go_round(self, times=30):
        for _ in range(times):
            self.call_soon(self.stop)
            self.run_forever()


class Request:
    """It pins the pieces of its body, takes its room, and runs until it is told to end."""

    def __init__(self, model, client, pieces, cost, seat):
        self.lease = Lease(model.capacity, client, PATIENCE)
        self.cost, self.seat, self.pieces = cost, seat, pieces
        self.state, self.end, self.is_released = "arriving", asyncio.Event(), False
        self.task = model.loop.create_task(self.live(model.capacity))
        self.task.add_done_callback(lambda _: self.lease.close())

    async def store(self):
        pass

    watch = store

    async def live(self, capacity):
        try:
            for total, piece in zip(accumulate(self.pieces), self.pieces, strict=True):
                await pin(self.lease, piece, total)
                await asyncio.sleep(0)
            seats = [capacity.seats["route"].up_to(self.seat)] if self.seat else []
            await take_room(self.lease, self, seats, self.cost)
            self.lease.release(capacity.for_bodies)
        except LimitExceeded as error:
            self.state = error.refusal.status
        else:
            self.state = "running"
            await self.end.wait()


class Model(RuleBasedStateMachine):
    @initialize(share=st.sampled_from([0.3, 0.75, 1]))
    def start(self, share):
        policy = Policy(budget=BUDGET, client_share=share)
        self.loop, self.requests = SimulatedLoop(), []
        self.capacity = Capacity(policy.compiled.process, MIB, self.loop.time)

    def live(self, state=None):
        return [r for r in self.requests if not r.task.done() and state in (None, r.state)]

    @rule(
        client=st.sampled_from("abcd"),
        pieces=st.lists(AMOUNTS, max_size=3),
        cost=AMOUNTS,
        seat=st.sampled_from([0, *SEATS]),
    )
    def arrive(self, client, pieces, cost, seat):
        self.requests.append(Request(self, client, pieces, cost, seat))

    @precondition(lambda self: self.live())
    @rule(data=st.data(), event=st.sampled_from(["cancel", "end", "release"]))
    def happen(self, data, event):
        request = self.live()[data.draw(st.integers(0, len(self.live()) - 1))]
        if event == "cancel":
            request.task.cancel()
        elif event == "end":
            request.end.set()
        elif request.state == "running":
            request.is_released = True
            request.lease.release([self.capacity.small_costs, self.capacity.main])

    @rule(rounds=st.sampled_from([1, 2, 30]), seconds=st.sampled_from([0, 0.5, 1, PATIENCE]))
    def let_time_pass(self, rounds, seconds):
        self.loop.now += seconds
        self.loop.go_round(rounds)

    @invariant()
    def nothing_is_overdrawn(self):
        capacity, running = self.capacity, self.live("running")
        costs = sorted(request.cost for request in running if not request.is_released)
        oversized = [cost for cost in costs if cost > capacity.whole_share]
        assert len(oversized) <= 1
        assert sum(costs) - sum(oversized) <= BUDGET - capacity.whole_share * len(oversized)
        assert sum(request.seat > 0 for request in running) <= max(SEATS)
        largest_body = max((sum(request.pieces) for request in self.requests), default=0)
        assert capacity.bodies.used <= BUDGET / 2 + largest_body
        for pool in self.pools():
            assert sum(pool.by_client.values()) == sum(
                request.lease.held.get(pool, 0) for request in self.requests
            )

    @invariant()
    def nobody_waits_who_could_go(self):
        for pool, queue in self.capacity.queues.items():
            for client, line in queue.lines.items():
                head = next(iter(line.waiters))
                may_overtake = pool.by_client.get(client, 0) + head.amount <= pool.overtaking
                assert not (
                    (isinstance(pool, Seats) or (may_overtake and head.amount <= pool.free()))
                    and pool.fits(client, head.amount, head.own)
                )

    def pools(self):
        capacity, seats = self.capacity, self.capacity.seats["route"]
        return capacity.small_costs, capacity.main, *capacity.for_bodies, *seats.by_limit.values()

    def teardown(self):
        """With the clock all but stopped nothing times out, so all who wait must be served."""
        if hasattr(self, "loop"):
            for request in self.requests:
                request.end.set()
            for _ in range(2 * len(self.requests)):
                self.loop.now += 0.01  # This is the longest that a seated request is delayed.
                self.loop.go_round(20 if self.live() else 0)
            stuck = self.live()
            for request in stuck:
                request.task.cancel()
            self.loop.go_round()
            self.loop.close()
            assert not stuck
            assert all(r.task.cancelled() or r.task.exception() is None for r in self.requests)
            assert not any(pool.used or pool.by_client for pool in self.pools())
            assert not (self.capacity.waiting or self.capacity.queues)


TestModel = Model.TestCase
TestModel.settings = settings(
    derandomize=True,
    phases=[Phase.generate],
    max_examples=100,
    stateful_step_count=50,
    deadline=None,
    database=None,
)
