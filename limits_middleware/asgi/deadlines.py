"""Slow clients. Only time spent waiting in ``receive()`` counts against a client."""

from starlette.types import Message

from limits_middleware.loops import TICK
from limits_middleware.policy.compiled import Route
from limits_middleware.refusal import LimitExceeded, past


class Deadline:
    """``idle_timeout`` and ``min_rate`` for one body."""

    __slots__ = ("_idle", "_received", "_route", "_waited", "seconds")

    def __init__(self, route: Route) -> None:
        self._route = route
        self._waited = self._idle = 0.0
        self._received = 0
        self.seconds = route.first_wait  # how long the next message may take

    def count(self, message: Message | None, seconds: float) -> Message:
        """Takes what ``loops.within`` returned. Raises LimitExceeded (408)."""
        if message is not None:
            size = len(message.get("body", b""))
            self._received += size
            self._waited += seconds
            self._idle = 0.0 if size else self._idle + seconds
        settings = self._route.settings
        idle = slow = settings.idle_timeout - self._idle
        if settings.min_rate:
            earned = self._received / settings.min_rate
            slow = (earned if earned > self._route.grace else self._route.grace) - self._waited
        self.seconds = idle if idle < slow else slow
        # A trickle's waits are each too short for the sweeper, but they add up.
        if message is None or (self.seconds < -TICK and message.get("more_body")):
            rule = "idle_timeout" if idle <= slow else "min_rate"
            raise LimitExceeded(past(rule, getattr(settings, rule)))
        return message
