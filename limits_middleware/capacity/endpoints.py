"""What is learned about each of an app's own routes.

One route of a policy may cover many of the app's, and each of those is judged by itself.
"""

from collections import Counter
from collections.abc import Callable

from limits_middleware.capacity.growth import CHEAP, Growths
from limits_middleware.capacity.pacer import Pacer
from limits_middleware.capacity.pool import Pool
from limits_middleware.capacity.seats import AutoSeats

OTHERS = "*"
_MOST_GUESSED, _MOST_SIBLINGS = 1000, 64


class Endpoint:
    def __init__(self, name: str, seats: AutoSeats) -> None:
        self.name, self.seats = name, seats
        self.requests = 0
        """Those that have arrived and not ended."""
        self.measure_at = 0.0
        """When the next request is due to be measured in full."""
        self.is_established = True
        """A guessed name is kept only once it has had a success, so a scan leaves nothing."""
        self.growths = Growths()
        self.allowance: Pool | None = None

    @property
    def is_cheap(self) -> bool:
        """Whether it has had a success, and its requests take next to no memory."""
        growths = [*self.growths.by_class.values()]
        return self.is_established and not any(
            one.each >= CHEAP or (one.running and not one.proven) for one in growths
        )


class Endpoints:
    """Clients choose the guessed names, so past a bound these share an endpoint."""

    def __init__(self, pacer: Pacer, clock: Callable[[], float]) -> None:
        self._pacer, self._clock = pacer, clock
        self.by_name: dict[str, Endpoint] = {}
        self._guessed_below, self._guessed = Counter[str](), 0

    def named(self, name: str) -> Endpoint:
        if (endpoint := self.by_name.get(name)) is None:
            endpoint = self.by_name[name] = Endpoint(name, AutoSeats(self._pacer, self._clock()))
        return endpoint

    def guessed(self, name: str) -> Endpoint:
        if name not in self.by_name and self._guessed_below[_parent(name)] >= _MOST_SIBLINGS:
            name = f"{_parent(name)}/{{other}}"  # A client chose its parent, so it counts too.
        if name in self.by_name:
            return self.by_name[name]
        if not name or self._guessed >= _MOST_GUESSED:
            return self.named(OTHERS)
        self._guessed_below[_parent(name)] += 1
        self._guessed += 1
        endpoint = self.named(name)
        endpoint.is_established = False
        return endpoint

    def forget(self, endpoint: Endpoint) -> None:
        if self.by_name.pop(endpoint.name, None) is not None:
            parent, self._guessed = _parent(endpoint.name), self._guessed - 1
            self._guessed_below[parent] -= 1
            if not self._guessed_below[parent]:
                del self._guessed_below[parent]


def _parent(name: str) -> str:
    return name.rpartition("/")[0]
