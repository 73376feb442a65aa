"""How much of each cap admitted requests used, gathered so that it can be counted in batches.

A histogram takes a microsecond or more for each observation, and a request has about ten.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import ceil
from operator import ge

from limits_middleware.refusal import name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import Cap

NEAR = 0.8  # of a cap
BUCKETS = (0.1, 0.25, 0.5, 0.8, 0.95, 1)


def label_of(cap: Cap) -> str:
    return name_of(cap.amount) or cap.rule


class Usage:
    """The tallies of one route's requests, for one list of caps."""

    def __init__(self, caps: Sequence[Cap]) -> None:
        self.caps = caps
        self._near = [max(ceil(NEAR * cap.amount), 1) for cap in caps]
        self._rows = array("q")

    def add(self, tally: Sequence[int]) -> bool:
        """Returns whether it came near any cap."""
        self._rows.extend(tally)
        return any(map(ge, tally, self._near))

    def add_one(self, used: int) -> bool:
        """The same, for a list of one cap."""
        self._rows.append(used)
        return used >= self._near[0]

    @property
    def requests(self) -> int:
        return len(self._rows) // len(self.caps)

    def near(self, tally: Sequence[int]) -> Iterator[tuple[Cap, float]]:
        for cap, used, near in zip(self.caps, tally, self._near, strict=True):
            if used >= near:
                yield cap, used / max(cap.amount, 1)

    def histograms(self) -> Iterator[tuple[Cap, list[int], float]]:
        """For each cap that was drawn on: the count in each bucket and past them, and the sum."""
        for slot, cap in enumerate(self.caps):
            if cap.amount < UNLIMITED and any(column := self._rows[slot :: len(self.caps)]):
                used = sorted(column)
                whole = max(cap.amount, 1)
                edges = [
                    bisect_right(used, edge, key=lambda n: n / whole) for edge in (0, *BUCKETS)
                ]
                counts = [
                    end - start for start, end in zip(edges, [*edges[1:], len(used)], strict=True)
                ]
                yield cap, counts, sum(used) / whole
