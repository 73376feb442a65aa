"""Learning how much memory a route's requests take, from the memory of the whole process.

We see only the total, so its rises are shared out among what is running. They go first to routes
whose growth is *certain*, because it was seen while no other suspect ran. What those don't explain
goes in full to each other suspect, since too much is the safe mistake. Routes that are known to be
cheap are suspected only when nothing else is.

A growth is raised at once, and lowered by half for every few requests that took less. There is no
I/O here.
"""

import math
from dataclasses import dataclass

from limits_middleware.limits.limit import GIB, KIB, MIB

CHEAP = 256 * KIB
"""A request that is expected to take less is not charged."""
_SMALLEST_BODY = KIB  # Any smaller one counts as this.
_FIRST_GUESS, _PLENTY = 48 * MIB, 2 * GIB
_SUCCESSES_PER_STEP = 8


@dataclass(eq=False, slots=True)
class Growth:
    """What one route's requests take, for bodies within a factor of two in size."""

    route: "Growths"
    size: int
    """That of the latest body."""
    per_byte: float = 0
    highest: float = 0
    """The most that ``per_byte`` has been."""
    proven: int = 0
    """The most that have run at once, up to a success. It is 0 while the growth is unknown."""
    is_certain: bool = False
    running: int = 0
    running_bytes: int = 0
    taken: float = 0
    """What those that are running are thought to have taken so far."""
    lowest_taken: float = 0
    rise: float = 0
    successes: int = 0

    @property
    def each(self) -> int:
        return int(self.per_byte * self.size)

    @property
    def at_once(self) -> int:
        return self.running + self.route.uncounted

    @property
    def all_bytes(self) -> int:
        return self.running_bytes + self.route.uncounted * self.size

    @property
    def expected(self) -> float:
        return self.per_byte * self.all_bytes

    @property
    def is_suspect(self) -> bool:
        return not self.proven or self.each >= CHEAP

    def blame(self, amount: float, *, is_alone: bool = False) -> None:
        self.taken = max(self.taken + amount, 0)
        self.lowest_taken = min(self.lowest_taken, self.taken)
        self.rise = max(self.rise, self.taken - self.lowest_taken)
        if (seen := self.taken / self.all_bytes) > self.per_byte:
            if seen > 2 * self.per_byte:  # What we knew of it no longer holds.
                self.is_certain, self.proven = is_alone, min(self.proven, self.at_once)
            self.per_byte, self.highest = seen, max(self.highest, seen)
        self.is_certain |= is_alone and amount > 0

    def note_success(self, at_once: int) -> None:
        self.proven, self.successes = max(self.proven, at_once), self.successes + 1
        if self.successes % _SUCCESSES_PER_STEP == 0:
            # No one request can have taken more than all of them did together.
            self.per_byte = max(min(self.per_byte, self.rise / self.size), self.per_byte / 2)
            self.rise, self.lowest_taken = 0, self.taken


@dataclass(eq=False, slots=True)
class Run:
    """One request in the app."""

    growth: Growth
    size: int
    guess: int
    at_once: int


class Growths:
    """One route's, by the size of the body."""

    def __init__(self) -> None:
        self.by_class: dict[int, Growth] = {}
        self.uncounted = 0
        """Requests in the app that the ledger wasn't told of, since they should take nothing."""

    def of(self, size: int) -> Growth | None:
        return self.by_class.get((size // _SMALLEST_BODY).bit_length())

    def add(self, size: int) -> Growth:
        growth = self.by_class[(size // _SMALLEST_BODY).bit_length()] = Growth(self, size)
        return growth

    def is_free(self, size: int) -> bool:
        """Whether one more such request is known to take next to nothing."""
        if (growth := self.of(max(size, _SMALLEST_BODY))) is None or not growth.proven:
            return False
        is_proven = growth.running + self.uncounted < 2 * growth.proven
        return (growth.per_byte if is_proven else growth.highest) * growth.size < CHEAP


class Ledger:
    """The process's memory, and what the requests that are running are expected to take yet."""

    def __init__(self, memory: int) -> None:
        self.memory = self._lowest = memory
        self.active: set[Growth] = set()
        self._guessed, self._taken = 0, 0.0

    @property
    def taken(self) -> float:
        """How much of the memory in use belongs to the requests that are running."""
        return min(self._taken, self._expected)

    @property
    def yet_to_take(self) -> float:
        return max(self._expected - self._taken, 0)

    @property
    def _expected(self) -> float:
        return self._guessed + sum(one.expected for one in self.active)

    def expect(self, growths: Growths, size: int, parse: int, free: float) -> tuple[int, int]:
        """What a request has been learned to take, and what we guess that it takes on top."""
        own = growths.of(size := max(size, _SMALLEST_BODY))
        learned = own.per_byte * size if own else 0
        if own is None or not own.proven:
            first = _FIRST_GUESS * (_PLENTY / max(free, _PLENTY)) ** 2
            bounds = (_bound(one, size, first) for one in growths.by_class.values() if one.proven)
            most = max(min(bounds, default=first), parse)
        elif own.at_once >= 2 * own.proven:
            # It may only seem cheap because a few at a time reuse what the allocator has kept.
            most = min(own.highest * size, self.memory - self._lowest)
        else:
            most = 0
        return int(learned), int(max(most - learned, 0))

    def start(self, growths: Growths, size: int, guess: int) -> Run:
        size = max(size, _SMALLEST_BODY)
        growth = growths.of(size) or growths.add(size)
        growth.size, growth.running = size, growth.running + 1
        growth.running_bytes += size
        self.active.add(growth)
        self._guessed += guess
        return Run(growth, size, guess, growth.at_once)

    def drop_guess(self, run: Run) -> None:
        self._guessed, run.guess = self._guessed - run.guess, 0

    def finish(self, run: Run, *, succeeded: bool) -> None:
        """Whatever it has left behind now belongs to the process."""
        growth = run.growth
        self.drop_guess(run)
        if succeeded:
            growth.note_success(run.at_once)
        growth.running, growth.running_bytes = growth.running - 1, growth.running_bytes - run.size
        growth.taken = min(growth.taken, growth.expected) if growth.running else 0
        growth.lowest_taken = min(growth.lowest_taken, growth.taken)
        if not growth.running:
            self.active.remove(growth)
        if self._taken:
            self._taken = self.taken

    def measured(self, memory: int) -> None:
        change, self.memory, self._lowest = memory - self.memory, memory, min(self._lowest, memory)
        if change > 0:
            self._share_out(change)
        elif change < 0:
            for growth in self.active:
                growth.blame(change)
        self._taken = min(max(self._taken + change, 0), self._expected)

    def _share_out(self, rise: int) -> None:
        suspects = [growth for growth in self.active if growth.is_suspect]
        unexplained: float = rise
        for growth in (growth for growth in suspects if growth.is_certain):
            part = min(max(growth.expected - growth.taken, 0), rise)
            growth.blame(part)
            unexplained -= part
        if unexplained > 0:
            blamed = [one for one in suspects if not one.is_certain] or suspects or self.active
            for growth in blamed:
                growth.blame(unexplained, is_alone=len(suspects or blamed) == 1)


def _bound(other: Growth, size: int, first_guess: float) -> float:
    """The most that a body of this size should take, if memory grows no faster than the body."""
    scaled = max(other.each, CHEAP / 4) * max(size / other.size, 1)
    return min(scaled, first_guess if other.each < CHEAP else math.inf)
