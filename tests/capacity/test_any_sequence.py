"""The ledger and the queue, on a simulated clock, under any sequence of events.

No sequence of arrivals, cancellations and releases may deadlock, overdraw or leak.
"""

import asyncio

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from limits_middleware import LimitExceeded, Policy
from limits_middleware.capacity.capacity import Capacity
from limits_middleware.capacity.lease import Lease

MIB, SEATS, PER_CLIENT, PATIENCE = 2**20, 3, 4, 1000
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
        self.task = model.loop.create_task(self.live(model.route))
        self.task.add_done_callback(lambda _: self.lease.close())

    async def live(self, route):
        try:
            for piece in self.pieces:
                await self.lease.pin(piece)
                await asyncio.sleep(0)
            if self.seat:
                await self.lease.take_seat("route", route, self.cost)
            else:
                await self.lease.run(self.cost)
        except LimitExceeded as error:
            self.state = error.refusal.status
        else:
            self.state = "running"
            await self.end.wait()


class Model(RuleBasedStateMachine):
    @initialize(share=st.sampled_from([0.3, 0.75, 1]))
    def start(self, share):
        policy = Policy(
            budget=BUDGET,
            client_share=share,
            max_concurrent=SEATS,
            max_concurrent_per_client=PER_CLIENT,
        )
        self.loop, self.requests, self.route = SimulatedLoop(), [], policy.compiled.default.settings
        self.capacity = Capacity(policy.compiled.process, MIB, self.loop.time)
        self.capacity.counts_leases = True

    def live(self, state=None):
        return [r for r in self.requests if not r.task.done() and state in (None, r.state)]

    @rule(
        client=st.sampled_from("abcd"),
        pieces=st.lists(AMOUNTS, max_size=3),
        cost=AMOUNTS,
        seat=st.booleans(),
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
            request.lease.release()

    @rule(rounds=st.sampled_from([1, 2, 30]), seconds=st.sampled_from([0, 0.5, 1, PATIENCE]))
    def let_time_pass(self, rounds, seconds):
        self.loop.now += seconds
        self.loop.go_round(rounds)

    @invariant()
    def nothing_is_overdrawn(self):
        ledger, running = self.capacity.ledger, self.live("running")
        costs = sorted(request.cost for request in running if not request.is_released)
        very_dear = [cost for cost in costs if cost > ledger.whole_share]
        assert len(very_dear) <= 1
        assert sum(costs) - sum(very_dear) <= BUDGET - ledger.whole_share * len(very_dear)
        assert sum(request.seat for request in running) <= SEATS
        largest_body = max((sum(request.pieces) for request in self.requests), default=0)
        assert ledger.large_bodies.used <= BUDGET / 2 + largest_body
        for pool in self.pools():
            assert pool.used == sum(pool.by_client.values())
            assert all(amount > 0 for amount in pool.by_client.values())

    def pools(self):
        ledger, seats = self.capacity.ledger, self.capacity.seats["route"]
        bodies = ledger.small_bodies, ledger.large_bodies
        return (
            ledger.reserve,
            ledger.main,
            *bodies,
            seats.taken,
            seats.claimed,
            self.capacity.leases,
        )

    def teardown(self):
        """With the clock all but stopped nothing times out, so all who wait must be served."""
        if hasattr(self, "loop"):
            for request in self.requests:
                request.end.set()
            for _ in range(2 * len(self.requests)):
                self.loop.now += 0.01  # the longest pause at the door to the seats
                self.loop.go_round(20 if self.live() else 0)
            stuck = self.live()
            for request in stuck:
                request.task.cancel()
            self.loop.go_round()
            self.loop.close()
            assert not stuck
            assert all(r.task.cancelled() or r.task.exception() is None for r in self.requests)
            assert not any(pool.used or pool.by_client for pool in self.pools())
            assert not (
                self.capacity.waiting or self.capacity.finishers or self.capacity.overdrawn_by
            )
            assert not (
                self.capacity.ledger.very_dear_is_running
                or self.capacity.seats["route"].door_is_busy
            )


TestModel = Model.TestCase
TestModel.settings = settings(
    derandomize=True,
    phases=[Phase.generate],
    max_examples=150,
    stateful_step_count=50,
    deadline=None,
    database=None,
)
