"""What an inspection learns while it runs (Findings), and what it ends in (a Verdict)."""

import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, TypeAlias

from limits_middleware.refusal import Refusal
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import Cap, Table
from limits_middleware.scan.decode.transcode import AS_UTF8, SentAs

_MAX_LISTED = 10_000  # clamps, and skipped lines
_ENTRY_BYTES = 300
_PIXEL_BYTES = 4
_TOKEN_BYTES = 4
_MOST_TOKENS = 2**40

Tallies: TypeAlias = Sequence[tuple[Sequence[Cap], Sequence[int]]]
"""Caps, beside how much of each was used."""

_LANE = re.compile(r"[\w./:@+-]{1,100}", re.ASCII)
LONGEST_WRITTEN_LANE = 602  # bytes, in quotes and all in escapes


def lane_named(name: str | None) -> str:
    """A client chose the name, and it goes into the log and the metrics."""
    return name if name and _LANE.fullmatch(name) else ""


class SkippedLine(NamedTuple):
    """A line that was stepped over. Offsets count the bytes as sent, after decompression."""

    line: int
    offset: int
    length: int
    """Its bytes, with the line end."""
    reason: str


class Caller(NamedTuple):
    """Whom to reply to, in an RPC format."""

    id: str | int | float | None = None
    is_tool_call: bool = False
    wants_no_reply: bool = False
    """It sent a notification, or a response of its own."""


class Tokens(NamedTuple):
    """What the values under the ``tokens`` option came to."""

    of_text: int = 0
    numbers: Mapping[tuple[object, ...], int] = MappingProxyType({})
    """The largest for each role, and for each item of a list."""

    def all(self, role: str) -> list[int]:
        return [number for key, number in self.numbers.items() if key[0] == role]

    def most(self, role: str) -> int:
        return max([0, *self.all(role)])


class Verdict(NamedTuple):
    """All that the rest of the lifecycle needs to know about a request."""

    cost: int = 0
    size: int = 0
    """The body's bytes on the wire, or inflated if that is more."""
    tallies: Tallies = ()
    refusal: Refusal | None = None
    caller: Caller | None = None
    clamped: Mapping[str, int] = MappingProxyType({})
    skipped: Sequence[SkippedLine] = ()
    skip_count: int = 0
    query: bytes | None = None
    """The query string for the app, if a clamp changed it."""
    rewritten: bool = False
    """Whether the bytes that were forwarded differ from those that came."""
    sent_as: SentAs = AS_UTF8
    tokens: Tokens | None = None
    lane: str = ""
    """The MCP tool or the model that it asks for, if that has an ordinary name."""

    def tally_of(self, table: Table) -> Sequence[int] | None:
        for caps, tally in self.tallies:
            if caps is table.caps:
                return tally
        return None

    def usage(self, max_body: int) -> Iterator[tuple[Cap, int]]:
        """Each cap that the request drew on, and the most that it used of it."""
        for caps, tally in (*self.tallies, ([Cap("max_body", max_body)], [self.size])):
            for cap, used in zip(caps, tally, strict=True):
                if used and cap.amount < UNLIMITED:
                    yield cap, used


class Findings:
    """The notes that the readers of one request share."""

    def __init__(self) -> None:
        self.tallies: list[tuple[Sequence[Cap], Sequence[int]]] = []
        self._priced: list[tuple[Table, array[int]]] = []
        self.clamped: dict[str, int] = {}
        self.skipped: list[SkippedLine] = []
        self.skip_count = self.listed = self.watched = self.pixels = 0
        self.image_steps = 0
        self.rewritten = False
        self.sent_as = AS_UTF8
        self.query: bytes | None = None
        self.lane = ""
        self._numbers: dict[tuple[object, ...], int] = {}

    @property
    def memory(self) -> int:
        """What the lists take, counted by the hundred entries, so that a few cost nothing."""
        return self.listed // 100 * 100 * _ENTRY_BYTES

    def new_tally(self, table: Table) -> "array[int]":
        tally = table.new_tally()
        self.tallies.append((table.caps, tally))
        if table.costs or table.token_roles:
            self._priced.append((table, tally))
        return tally

    def added_cost(self) -> int:
        """What the images' pixels, and the rules' ``cost`` options, come to."""
        return _PIXEL_BYTES * self.pixels + sum(
            table.added_cost(tally) for table, tally in self._priced
        )

    def tokens(self) -> Tokens | None:
        """A text counts a token for four bytes. In a list of tokens, each item counts one."""
        texts = [
            max(tally[table.text_slots[0]] // _TOKEN_BYTES, tally[table.text_slots[1]])
            for table, tally in self._priced
            if table.token_roles
        ]
        return Tokens(max(texts), self._numbers) if texts else None

    def note_tokens(self, role: str, path: Sequence[bytes | int], number: float) -> None:
        key = role, *(step for step in path if isinstance(step, int))
        self.listed += key not in self._numbers
        self._numbers[key] = max(int(min(max(number, 0), _MOST_TOKENS)), self._numbers.get(key, 0))

    def note_use(self, cap: Cap, used: int) -> None:
        self.tallies.append(([cap], [used]))

    def note_clamp(self, pointer: str, value: int) -> None:
        if len(self.clamped) < _MAX_LISTED:
            self.listed += pointer not in self.clamped
            self.clamped[pointer] = value

    def note_skip(self, line: SkippedLine) -> None:
        self.skip_count += 1
        self.rewritten = True
        if len(self.skipped) < _MAX_LISTED:
            self.listed += 1
            self.skipped.append(line)
