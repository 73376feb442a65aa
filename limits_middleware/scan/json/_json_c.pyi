"""The compiled twin of python.py, built from ``scan/json/c``."""

from array import array
from typing import TypeAlias, final

from limits_middleware.scan.json.events import Event

# shapes, watched, bytes_cap, chars_cap, json_cap, items_cap, item, other_key, totals, counts,
# and (key, node) pairs sorted by the key's length and then its bytes.
_Ints: TypeAlias = tuple[int, ...]
_Node: TypeAlias = tuple[
    int, bool, int, int, int, int, int, int, _Ints, _Ints, tuple[tuple[bytes, int], ...]
]

BEST_VECTORS: int
"""What this processor has for crossing strings: plain words (0), SSE2, AVX2 or AVX-512 (3)."""

@final
class Program:
    """A table, copied into C. Raises ValueError for an index that is out of range."""

    def __new__(
        cls, nodes: tuple[_Node, ...], maxima: _Ints, key_room: int, vectors: int, /
    ) -> Program: ...
    def spans(self, tally: array[int], node: int, body: bytes, offset: int, /) -> list[int] | None:
        """The twin of the function in whole.py."""

    def cost(self, node: int, body: bytes, tally: array[int] = ..., /) -> int | None:
        """``json_cost``, if ``body`` is one document that a Scanner reads without any event."""

    def lines(
        self,
        tally: array[int],
        peaks: array[int],
        node: int,
        data: bytes,
        start: int,
        max_line: int,
        most_records: int,
        /,
    ) -> tuple[int, int, int, int, int]:
        """Cross the whole lines from ``start`` that pass without any event.

        Returns their bytes, their number, the records and the values among them, and the longest.
        A slot whose peak isn't negative starts again on each line, and its largest is kept there.
        """

def declares_little(headers: list[tuple[bytes, bytes]], size: int, /) -> bool:
    """The twin of the function in scan/headers.py."""

@final
class Scanner:
    """Scans one document from ``node``, and writes its measures into ``tally``."""

    def __new__(cls, program: Program, tally: array[int], node: int, /) -> Scanner: ...
    def feed(self, data: bytes, /) -> Event | None:
        """Scan up to the first event, or (None) to the end of ``data``."""

    def finish(self) -> Event | None:
        """The document ends here."""

    def resume(self) -> Event | None:
        """Go on after OPEN or CLOSE."""

    def jump(self, node: int, /) -> None:
        """Read the member's value that comes next at ``node``."""

    def path(self) -> tuple[bytes | int, ...]:
        """The keys and indexes that lead to the last event's value."""
