"""The Python scanner's state and exact steps: for tokens split, escaped or near a cap."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import (
    ARRAY,
    CONTAINERS,
    DEPTH,
    KEY,
    NUMBER,
    OBJECT,
    STRING,
    WIDEST,
    Table,
)
from limits_middleware.scan.json import text
from limits_middleware.scan.json.events import CLOSE, MALFORMED, OVER, SHAPE
from limits_middleware.scan.json.words import COMPLETE, NUMERIC, STEPS

# What comes next.
VALUE, FIRST_ITEM, NEXT_KEY, FIRST_KEY, COLON, COMMA, IN_STRING, IN_KEY, IN_WORD = range(9)

WORD = 8  # beside the shapes; no rule forbids a word

QUOTE, ARRAY_END, OBJECT_END, _NULL_START = b'"]}n'
CLOSERS = {ARRAY: ARRAY_END, OBJECT: OBJECT_END}

_MARK_SPACE = bytes(byte in b" \t\r\n" for byte in range(256))


class Program:
    """A table, prepared for scanning."""

    def __init__(self, table: Table) -> None:
        self.nodes = table.nodes
        self.maxima = table.maxima
        self.key_room = table.key_room
        self.blank_tally = table.new_tally()
        self.plain_key = min(self.key_room, self.maxima[KEY])
        # For each node, the kinds of value that need nothing done where they start or end,
        self.quiet = [
            0 if node.watched or node.json_cap or node.counts or node.totals else node.shapes | WORD
            for node in self.nodes
        ]
        # and the longest plain string that is one of those.
        self.plain_string = [
            min(self.maxima[node.bytes_cap], self.maxima[node.chars_cap]) if quiet & STRING else -1
            for node, quiet in zip(self.nodes, self.quiet, strict=True)
        ]


@dataclass(slots=True)
class Frame:
    node: int
    closer: int  # the byte that ends it; 0 for the frame around the root
    room: int
    count: int
    key: bytes


class Stop(Exception):
    """Its arguments are the event's kind, index in the chunk, index, and path length."""


class _Meter(NamedTuple):
    """An open value with max_json_bytes. Offsets count compact JSON."""

    stop: int  # where its cap, or a tighter one around it, runs out
    slot: int  # of that cap
    depth: int  # of the value with that cap
    start: int


_NO_METER = _Meter(UNLIMITED, 0, 0, 0)
_AROUND_THE_ROOT = Frame(0, 0, UNLIMITED, 0, b"")  # never changed, so all scanners share it


class ExactSteps:
    __slots__ = (
        "_after_high", "_base", "_bytes", "_carry", "_chars", "_data", "_dropped", "_frames",
        "_key", "_masked", "_meters", "_node", "_plain", "_program", "_spaces", "_tally", "_word",
    )  # fmt: skip

    def __init__(self, program: Program, tally: "array[int]", node: int) -> None:
        self._program = program
        self._tally = tally
        self._node = node
        self._frames = [_AROUND_THE_ROOT]
        # The chunk, its offset in the document, and views of it: ``_plain`` is 0 at each byte
        # that is a control, a backslash or not ASCII.
        self._data = self._plain = b""
        self._base = 0
        self._masked: bytes | None = None
        self._spaces: bytes | None = None
        # The token that is being read.
        self._word = ""
        self._key = b""
        self._carry = b""
        self._bytes = self._chars = 0
        self._after_high = False
        self._dropped = 0  # what compact JSON would leave out so far
        self._meters = [_NO_METER]

    def _skip(self, at: int) -> int:
        if self._spaces is None:
            self._spaces = self._data.translate(_MARK_SPACE) + b"\0"
        after = self._spaces.find(0, at)
        if after == at:
            raise Stop(MALFORMED, at, 0, 0)
        return after

    def _open(self, index: int, kind: int, at: int, edge: int) -> int:
        """Check a value's first byte, and return the state to read the rest in."""
        nodes = self._program.nodes
        maxima = self._program.maxima
        tally = self._tally
        node = nodes[index]
        frame = self._frames[-1]
        depth = len(self._frames) - 1
        if node.counts and self._data[at] != _NULL_START:
            for slot in node.counts:
                tally[slot] += 1
                if tally[slot] > maxima[slot]:
                    raise Stop(OVER, at, slot, depth)
        container = kind & (ARRAY | OBJECT)
        if container and depth >= maxima[DEPTH]:
            raise Stop(OVER, at, DEPTH, depth)
        if kind != WORD and not node.shapes & kind:
            raise Stop(SHAPE, at, index, depth)
        if frame.count > frame.room:
            raise Stop(OVER, at, nodes[frame.node].items_cap, depth - 1)
        if node.json_cap:
            start = self._base + at - self._dropped
            outer = self._meters[-1]
            own = _Meter(start + maxima[node.json_cap], node.json_cap, depth, start)
            self._meters.append(own if own.stop <= outer.stop else outer._replace(start=start))
            edge = self._edge()
        if at >= edge:
            raise self._over_json(at)
        if container:
            tally[CONTAINERS] += 1
            if depth >= tally[DEPTH]:
                tally[DEPTH] = depth + 1
            self._frames.append(Frame(index, CLOSERS[kind], maxima[node.items_cap], 0, b""))
            return FIRST_ITEM if kind == ARRAY else FIRST_KEY
        self._word = ""
        self._bytes = 0
        self._chars = 0
        self._after_high = False
        return IN_STRING if kind == STRING else IN_WORD

    def _close(self, index: int, at: int) -> None:
        node = self._program.nodes[index]
        if node.json_cap:
            self._peak(node.json_cap, self._base + at - self._dropped - self._meters.pop().start)
        if node.watched:
            raise Stop(CLOSE, at, index, len(self._frames) - 1)

    def _edge(self) -> int:
        """The index in this chunk of the first byte that a max_json_bytes has no room for."""
        return self._meters[-1].stop + self._dropped - self._base

    def _over_json(self, at: int) -> Stop:
        return Stop(OVER, at, self._meters[-1].slot, self._meters[-1].depth)

    def _peak(self, slot: int, measure: int) -> None:
        if slot and measure > self._tally[slot]:
            self._tally[slot] = measure

    def _read_word(self, start: int, state: int) -> tuple[int, bool]:
        edge = self._edge()
        data = self._data
        for at in range(start, len(data)):
            word = STEPS[self._word].get(data[at])
            if word is None:
                if self._word not in COMPLETE:
                    raise Stop(MALFORMED, at, 0, 0)
                if self._word in NUMERIC:
                    self._peak(NUMBER, self._chars)
                return at, True
            self._word = word
            self._chars += 1
            if word in NUMERIC and self._chars > self._program.maxima[NUMBER]:
                raise Stop(OVER, at, NUMBER, len(self._frames) - 1)
            if at >= edge:
                raise self._over_json(at)
        return len(data), False

    def _read_string(self, at: int, state: int) -> tuple[int, bool]:
        masked = self._masked = self._masked or text.mask(self._data)
        quote = masked.find(b'"', at)
        stop = len(masked) if quote < 0 else quote
        span = stop - at
        while at < stop:
            # Take as much at once as is fine, narrowing down on the unit that isn't.
            after = text.whole_units(masked, at, min(at + span, stop))
            if after == at:
                after = text.unit_end(masked, at)
                span = 0
                if after > len(masked):
                    self._carry = self._data[at:]
                    return len(masked), False
            problem = self._take(masked, at, after, state)
            if problem is None:
                at = after
            elif span:
                span //= 16
            else:
                raise problem
        if quote < 0:
            return at, False
        if at >= self._edge():
            raise self._over_json(at)
        if state == IN_KEY:
            self._peak(KEY, self._bytes)
        else:
            self._peak(self._program.nodes[self._node].bytes_cap, self._bytes)
            self._peak(self._program.nodes[self._node].chars_cap, self._chars)
        return at + 1, True

    def _take(self, masked: bytes, at: int, after: int, state: int) -> Stop | None:
        """Count these units, or count nothing and say what is wrong with them."""
        tally = self._tally
        maxima = self._program.maxima
        depth = len(self._frames) - 1
        size = chars = compact = after - at
        encoded = None
        width = 0
        joined = False
        if self._plain.find(0, at, after) >= 0:
            try:
                decoded = text.unescape(self._data[at:after])
            except ValueError:
                return Stop(MALFORMED, at, 0, 0)
            encoded = decoded.encode("utf-8", "surrogatepass")
            joined = self._after_high and text.LOW_SURROGATE.match(masked, at) is not None
            size = len(encoded) - 2 * joined
            chars = len(decoded) - joined
            width = 4 if joined else text.width(decoded, encoded)
            compact = size + (text.escape_overhead(encoded) if size != after - at else 0)
        node = self._program.nodes[self._node]
        if state == IN_KEY:
            if self._bytes + size > maxima[KEY]:
                return Stop(OVER, at, KEY, depth - 1)
        else:
            for slot in node.totals:
                if tally[slot] + size > maxima[slot]:
                    return Stop(OVER, at, slot, depth)
            if self._bytes + size > maxima[node.bytes_cap]:
                return Stop(OVER, at, node.bytes_cap, depth)
            if self._chars + chars > maxima[node.chars_cap]:
                return Stop(OVER, at, node.chars_cap, depth)
        if at + compact > self._edge():
            return self._over_json(at)
        if state == IN_KEY:
            self._keep_key(self._data[at:after] if encoded is None else encoded, joined)
        else:
            for slot in node.totals:
                tally[slot] += size
        self._bytes += size
        self._chars += chars
        self._dropped += after - at - compact
        self._after_high = text.ends_in_high_surrogate(masked, at, after)
        self._peak(WIDEST, width)
        return None

    def _keep_key(self, more: bytes, joined: bool) -> None:
        key = self._key
        room = self._program.key_room
        if len(key) < room:
            if joined:
                key, more = key[:-3], text.join_pair(key[-3:] + more[:3]) + more[3:]
            self._key = (key + more)[:room]
