"""The sizes of one thing, in a few numbers: a histogram, and the clients that sent the largest."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

_CLIENTS_KEPT = 3
_ENOUGH_TO_JUDGE = 20  # samples
_APART = 4  # an outlier is this many times the largest of the rest


@dataclass(slots=True)
class Measure:
    """Each request is one sample: the largest that it had."""

    bins: dict[int, list[int]] = field(default_factory=dict)
    """The count and the largest size, for each power of two."""
    clients: dict[int, int] = field(default_factory=dict)
    """The largest size of each of the top few. A client is a 16-bit hash, which names nobody."""

    @property
    def samples(self) -> int:
        return sum(count for count, _ in self.bins.values())

    @property
    def largest(self) -> int:
        return self.bins[max(self.bins)][1] if self.bins else 0

    def add(self, size: int, client: int) -> None:
        self._count(1, size)
        self._credit(client, size)

    def absorb(self, other: "Measure") -> Self:
        for count, size in other.bins.values():
            self._count(count, size)
        for client, size in other.clients.items():
            self._credit(client, size)
        return self

    def samples_above(self, size: int) -> int:
        return sum(count for count, largest in self.bins.values() if largest > size)

    def usual(self) -> int:
        """The largest size, leaving out what only one client sent and is far above the rest."""
        samples = self.samples
        if samples < _ENOUGH_TO_JUDGE:
            return self.largest
        _, *others = sorted(self.clients.values(), reverse=True)
        of_others = others[0] if others else 0
        # What a client sends much of the time is its normal traffic. If it is the only client,
        # nothing tells its outliers from its rare needs, except that they are very few.
        few = samples // 3 if others else max(samples // 1000, 1)
        is_far_ahead = len(others) > 1 and self.largest > _APART * max(of_others, 1)
        if is_far_ahead and self.samples_above(of_others) <= samples // 20:
            return of_others
        for below, above in pairwise(sorted(size for _, size in self.bins.values())):
            is_a_gap = below >= of_others and above > 2 * _APART * max(below, 1)
            if is_a_gap and self.samples_above(below) <= few:
                return below
        return self.largest

    def _count(self, count: int, size: int) -> None:
        entry = self.bins.setdefault(size.bit_length(), [0, 0])
        entry[:] = entry[0] + count, max(entry[1], size)

    def _credit(self, client: int, size: int) -> None:
        clients = self.clients
        if size > clients.get(client, -1):
            clients[client] = size
            if len(clients) > _CLIENTS_KEPT:
                del clients[min(clients, key=clients.__getitem__)]

    def to_json(self) -> dict[str, Any]:
        return {"bins": [*self.bins.values()], "clients": [*self.clients.items()]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        measure = cls()
        for count, size in saved["bins"]:
            measure._count(int(count), int(size))
        for client, size in saved["clients"]:
            measure._credit(int(client), int(size))
        if not measure.bins or not measure.clients:
            raise ValueError("a measure is empty")
        return measure
