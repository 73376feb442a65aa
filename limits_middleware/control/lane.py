"""One lane: the requests that it has in the app, how long they take, and its seats."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from starlette.types import Scope

from limits_middleware.capacity.pool import ClientKey, Pool
from limits_middleware.capacity.seats import Seats
from limits_middleware.control.constants import (
    BACKLOG_GROWTH,
    LATE_FACTOR,
    LATE_MARGIN,
    LATE_STREAK,
    LUCKY_ONE_IN,
    SAMPLE,
    TOLERATED_LOSS,
    TREND,
)
from limits_middleware.control.demand import Demand
from limits_middleware.policy.compiled import Route
from limits_middleware.rules.amounts import AUTO, UNLIMITED
from limits_middleware.rules.table import Cap


class Request(Protocol):
    """What a lane needs of a request."""

    scope: Scope

    @property
    def has_left(self) -> bool: ...

    def watch_client(self) -> None:
        """From now on, notice if the client leaves. It is safe to repeat."""


class State(Enum):
    """overload.py explains these."""

    WATCHING = auto()
    MEASURING = auto()
    LIMITING = auto()


WATCHING, MEASURING, LIMITING = State


class Outcome(NamedTuple):
    """How a late request ended."""

    at: float
    seconds: float
    is_lost: bool
    """Its client had left."""


@dataclass(slots=True)
class Slowdown:
    """A run of late requests, with hardly a prompt answer among them."""

    began: float
    answers_before: int
    late: int = 0
    recently_late: int = 0
    """Each prompt answer takes some of these away. The slowdown ends when there are too few."""
    outcomes: deque[Outcome] = field(default_factory=lambda: deque(maxlen=SAMPLE))


@dataclass(slots=True)
class _Backlog:
    """The requests that have come and not been answered, since a lane fell behind."""

    began: float
    dropped: int = 0
    at_first: int = 0
    """Its size once the burst that began it, if any, had arrived."""
    peak: int = 0
    peaked_at: float = -math.inf


class Lane(Seats):
    """A request takes one of its seats only while ``has_seats``. Until then it is only timed."""

    def __init__(self, name: str, family: str = "") -> None:
        super().__init__(Cap("max_concurrent", UNLIMITED))
        self.name = name
        self.label = name
        """Its name in the metrics, where a label stays for ever."""
        self.family = family
        """For a name that was guessed from a path: what it has in common with its likes."""
        self.is_established = True
        """A name that a client chose is kept only once it has had a success."""
        self.visitors = 0
        """Until then, the requests that have found it and not yet ended."""

        self.route: Route | None = None
        """That of its latest request. The next three come from it."""
        self.max_wait = 0.0
        self.is_automatic = self.is_enforced = False

        # Timing.
        self.on_time: dict[Request, float] = {}
        self.late: dict[Request, float] = {}
        """Both have the unanswered requests in the app, oldest first, with when each went in."""
        self.entries = 0
        """How many requests have gone into the app."""
        self.answers = 0
        self.mean = 0.0
        self.usual = math.inf
        """The lowest that ``mean`` has lately been."""
        self.slowdown: Slowdown | None = None
        self.rate = 0.0
        """Answers in a second."""
        self._counted = 0
        self._entries_at_tick = 0
        self.is_idle = False
        """At the last tick it had no request, and none had come and gone since the one before."""
        self._timed = 0

        # Seats.
        self.state = WATCHING
        self.left_alone_until = -math.inf
        """It was found to be just slow, so until then it is not measured again."""
        self.batch = math.inf
        """How many more the pacer lets in for now."""
        self.watches_all = False
        self.lost = 0
        """The pacer may have every request's client watched, and count those that had left."""
        self.is_growing = False
        self._backlog: _Backlog | None = None
        self._lost_share = 0.0

        # Memory, by the size of the body.
        self.demands: dict[int, Demand] = {}
        self.clean_runs = Counter[int]()
        self.free_below = 0
        """A request with a smaller body is known to take no memory."""

    def set_up(self, route: Route, threads: Pool | None) -> None:
        """``threads`` is for a ``def`` handler. Plans and reloads may change the ``route``."""
        self.route = route
        self.max_wait = route.settings.max_wait
        self.is_automatic = route.settings.max_concurrent == AUTO
        self.is_enforced = route.enforced
        if not self.used:
            self.within = self.within or threads

    @property
    def brief(self) -> str:
        """Its name for the log. Several of Django's paths may lead to one view."""
        return self.name.partition(" | ")[0]

    @property
    def has_seats(self) -> bool:
        return self.within is not None or self.size < math.inf or self.batch < math.inf

    @property
    def inside(self) -> int:
        return len(self.on_time) + len(self.late)

    @property
    def late_after(self) -> float:
        return self.usual * LATE_FACTOR + LATE_MARGIN

    def fits(self, client: ClientKey, amount: int, own: int = 0) -> bool:
        return self.batch >= 1 and self.free() >= 1

    def add(self, client: ClientKey, amount: int) -> None:
        super().add(client, amount)
        self.batch -= amount > 0

    def may_refuse(self) -> bool:
        """While a lane is being measured its limit is only a guess."""
        return self.is_growing and self.state is not MEASURING

    def end(self, request: Request, now: float, status: int) -> float | None:
        """Returns the request's time, if that says anything. ``status`` is 0 for no answer."""
        began = self.on_time.pop(request, None)
        is_late = began is None
        seconds = now - (self.late.pop(request) if began is None else began)
        if 0 < status < 400 and not is_late:
            if self.slowdown is not None:
                self.slowdown.recently_late -= LUCKY_ONE_IN
                self.slowdown = self.slowdown if self.slowdown.recently_late >= 0 else None
        elif not (is_late or 0 < status < 400):
            return None  # A quick failure has skipped the work, so it says nothing of the queue.
        elif self.slowdown is not None:
            self.slowdown.outcomes.append(Outcome(now, seconds, request.has_left))
        self.answers += status > 0
        if self.watches_all:
            self.lost += request.has_left
        self._timed += self._timed < SAMPLE
        self.mean += (seconds - self.mean) / self._timed
        if self.mean < self.usual and self.state is WATCHING:
            self.usual = self.mean
        return seconds

    def note_wait(self, *, was_in_vain: bool) -> None:
        """Call it when a request that waited for a seat has been answered, refused or given up."""
        self._lost_share += (was_in_vain - self._lost_share) / LATE_STREAK
        if self._backlog is not None:
            self._backlog.dropped += was_in_vain

    @property
    def is_failing_those_who_wait(self) -> bool:
        return self._lost_share > (TOLERATED_LOSS if self.is_growing else 1 / 2)

    def tick(self, now: float, passed: float, waiting: int, late_after: float) -> None:
        self.rate += (self.answers - self._counted - self.rate * passed) / max(TREND, passed)
        self._counted = self.answers
        self.is_idle = not (waiting or self.inside or self.entries > self._entries_at_tick)
        self._entries_at_tick = self.entries
        self._find_late(now, late_after)
        self._follow_backlog(now, waiting)

    def _find_late(self, now: float, late_after: float) -> None:
        for request, began in [*self.on_time.items()]:
            if now - began < late_after:
                break
            if self.on_time.pop(request, None) is None:
                continue  # Another thread's loop has just ended it.
            self.late[request] = began
            request.watch_client()
            self.slowdown = self.slowdown or Slowdown(now, self.answers)
            self.slowdown.late += 1
            self.slowdown.recently_late = min(self.slowdown.recently_late + 1, LATE_STREAK)
        if not self.inside:
            self.slowdown = None

    def _follow_backlog(self, now: float, waiting: int) -> None:
        """A burst, or a fixed number of callers, makes a backlog too. But that stops growing."""
        if not (waiting or self.slowdown):
            self._backlog = None
            self._lost_share = 0
            self.is_growing = False
            return
        backlog = self._backlog = self._backlog or _Backlog(now)
        size = self.inside + waiting + backlog.dropped
        if now - backlog.began < TREND / 2:
            backlog.at_first = size
        if size > backlog.peak:
            backlog.peak = size
            backlog.peaked_at = now
        has_grown = size > BACKLOG_GROWTH * backlog.at_first
        self.is_growing = has_grown and now - backlog.peaked_at < TREND
