"""What a lane's requests have been seen to need of memory, for bodies of about one size."""

import math
from collections import deque
from collections.abc import Callable

from limits_middleware.capacity.pool import ClientKey
from limits_middleware.capacity.seats import Seats
from limits_middleware.control.constants import CALM, MEMORY_SAMPLE, NEGLIGIBLE
from limits_middleware.rules.table import Cap


class Demand(Seats):
    """Each of its requests takes one seat. ``has_room`` says whether memory allows another."""

    def __init__(
        self, cap: Cap, has_room: Callable[["Demand"], bool], clock: Callable[[], float]
    ) -> None:
        super().__init__(cap)
        self._has_room = has_room
        self._clock = clock
        self.need = 0
        """What a request takes, and gives back at its end. It is promised for the whole run."""
        self.rise = 0
        """How much memory rises as a request goes in. It is promised only until that has shown."""
        self.most = 0
        """The largest ``amount`` of late. Memory that is freed can hide what a step takes."""
        self.most_at = -math.inf
        self.returns = deque[float](maxlen=MEMORY_SAMPLE)
        self.rises = deque[float](maxlen=MEMORY_SAMPLE)
        self.held_per_request = 0.0
        """Before memory last fell: how much of it there had been for each of its requests."""
        self.lowest = 0
        """The least memory in use since it last had no request running."""
        self.visitors = 0
        """Its requests that have not ended, including those that still wait for something else."""
        self.has_succeeded = False
        self.ran_at = -math.inf
        self.risen_alone_at = -math.inf
        self.claimed_fall = math.inf
        """When memory fell, the last time that one of its requests gave some back."""
        self._returned_nothing = 0
        self.step_size = 1
        """How many may go in before memory is looked at, while nothing is confirmed."""
        self.in_step = 0
        self.step_began = 0.0
        self.step_base = self.steps_before = 0

    @property
    def amount(self) -> int:
        """What is confirmed for each request."""
        return self.need or self.rise

    @property
    def may_be_hidden(self) -> bool:
        """Whether its requests may be taking memory just as others of them give it back."""
        could_have_some = 0 < self.amount <= self.held_per_request * self.used
        return could_have_some and 0 < self._returned_nothing < self.used

    def fits(self, client: ClientKey, amount: int, own: int = 0) -> bool:
        return self._has_room(self)

    def add(self, client: ClientKey, amount: int) -> None:
        super().add(client, amount)
        if amount > 0 and not self.in_step:
            self.step_began = self._clock()
        self.in_step += amount > 0

    def may_refuse(self) -> bool:
        return bool(self.amount)

    def update_most(self, now: float) -> None:
        if self.amount >= self.most or now - self.most_at > CALM:
            self.most = self.amount
            self.most_at = now

    def start_from(self, smaller: "Demand") -> None:
        """A larger body is unlikely to need less."""
        if smaller.need:
            self.need = smaller.need
            self.returns.extend(smaller.returns)

    def note_return(self, size: float) -> None:
        """Other work may free memory just as a request ends, so most requests must agree."""
        self._returned_nothing = self._returned_nothing + 1 if size < NEGLIGIBLE else 0
        if self.may_be_hidden:
            return
        self.returns.append(size)
        large = sorted(one for one in self.returns if one >= NEGLIGIBLE)
        is_confirmed = len(large) > max(len(self.returns) / 2, 2)
        self.need = int(large[len(large) // 2]) if is_confirmed else 0

    def note_rise(self, size: float) -> None:
        """The most that has been seen repeatedly. The top quarter may be other work's doing."""
        self.rises.append(size)
        repeated = sorted(self.rises, reverse=True)[math.ceil(len(self.rises) / 4) :]
        self.rise = int(repeated[0]) if repeated and repeated[0] >= NEGLIGIBLE else 0

    def note_trial(self, rise: float, now: float) -> None:
        """It has run while no other charged lane did, so this outweighs the earlier rises."""
        if rise < NEGLIGIBLE:
            self.rises.clear()
        else:
            self.risen_alone_at = now
