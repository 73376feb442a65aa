"""The JSON scanner in Python: the reference for its twin in ``scan/c``.

It accepts what ``json.loads`` accepts, builds no values, and keeps one frame for each
open container. What it reports depends on the bytes alone, never on their chunking:

- A byte that can't stand where it does is malformed before it counts against a cap.
- In a string, a unit (see json_text) is judged once all of it has arrived.
- A number or literal ends at the first byte that is not part of it.
- A value's first byte is checked against max_values, max_count, max_depth, the shape,
  its container's max_items and max_json_bytes, in that order. A unit is checked
  against max_total_bytes, max_bytes, max_chars and max_json_bytes.

``_run`` takes whole, plain tokens in one step. Anything else (split by a chunk's end,
escaped, or near a cap) goes to ``_read_string`` or ``_read_word``, which are exact.
"""

from array import array
from dataclasses import dataclass

from limits_middleware.rules import table as slots
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import ARRAY, KEY_SHOWN, OBJECT, STRING, Table
from limits_middleware.scan import json_text as text
from limits_middleware.scan.events import CLOSE, MALFORMED, OPEN, OVER, SHAPE, Event
from limits_middleware.scan.json_words import COMPLETE, NUMERIC, STEPS, WHOLE_WORD

# What comes next.
_VALUE, _FIRST_ITEM, _KEY, _FIRST_KEY, _COLON, _COMMA, _IN_STRING, _IN_KEY, _IN_WORD = range(9)

_WORD = 8  # beside the shapes; no rule forbids a word
_KINDS = [{34: STRING, 91: ARRAY, 123: OBJECT}.get(b, _WORD * (b in STEPS[""])) for b in range(256)]
_MARK_UNPLAIN = bytes(32 <= byte < 128 and byte != 92 for byte in range(256))
_MARK_SPACE = bytes(byte in b" \t\r\n" for byte in range(256))


class Program:
    """A table, prepared for scanning."""

    def __init__(self, table: Table) -> None:
        self.nodes, self.maxima, self.key_room = table.nodes, table.maxima, table.key_room
        # Nodes with nothing to do where a value starts or ends.
        self.quiet = [
            not (node.watched or node.json_cap or node.counts or node.totals) for node in self.nodes
        ]


@dataclass(slots=True)
class _Frame:
    node: int
    closer: int  # the byte that ends it; 0 for the frame around the root
    room: int
    count: int = 0
    key: bytes = b""


class _Pause(Exception):
    """Its arguments are the event's kind, index in the chunk, index, and path length."""


class Scanner:
    def __init__(self, program: Program, tally: "array[int]", node: int) -> None:
        self._program, self._tally, self._node = program, tally, node
        self._state = _VALUE
        self._frames = [_Frame(0, 0, UNLIMITED)]
        self._data = self._plain = self._carry = self._key = b""
        self._masked: bytes | None = None
        self._spaces: bytes | None = None
        self._base = self._at = self._depth = 0
        self._final = self._after_high = False
        self._last: Event | None = None
        self._word = ""
        self._bytes = self._chars = 0
        # max_json_bytes. ``_dropped`` is what compact JSON would leave out so far. Each open
        # value with that cap has a meter: the compact offset where it or an outer one runs
        # out, that one's slot and depth, and its own start.
        self._dropped = 0
        self._meters = [(UNLIMITED, 0, 0, 0)]

    def feed(self, data: bytes) -> Event | None:
        """Scan up to the first event, or (None) to the end of ``data``."""
        self._base += len(self._data) - len(self._carry)
        self._data, self._carry, self._at = self._carry + data, b"", 0
        self._plain = self._data.translate(_MARK_UNPLAIN) + b"\0"
        self._masked = self._spaces = None
        return self.resume()

    def finish(self) -> Event | None:
        """The document ends here."""
        self._final = True
        return self.feed(b" " if self._state == _IN_WORD else b"")

    def resume(self) -> Event | None:
        """Go on after OPEN or CLOSE."""
        if self._last is not None:
            return self._last
        try:
            self._run()
            if self._final and (self._state != _COMMA or len(self._frames) > 1):
                raise _Pause(MALFORMED, 0 if self._data == b" " else len(self._data), 0, 0)
        except _Pause as pause:
            kind, at, index, self._depth = pause.args
            event = kind, self._base + at, index
            if kind > CLOSE:
                self._last = event
            return event
        return None

    def jump(self, node: int) -> None:
        """Read the member's value that comes next at ``node``."""
        if self._state == _VALUE:
            self._node = node

    def path(self) -> tuple[bytes | int, ...]:
        """The keys and indexes that lead to the last event's value."""
        frames = self._frames[1 : self._depth + 1]
        return tuple(f.key[:KEY_SHOWN] if f.closer == 125 else f.count - 1 for f in frames)

    def _run(self) -> None:
        # One long loop, because a call for each token would double the time.
        program, tally, frames, data = self._program, self._tally, self._frames, self._data
        nodes, maxima, quiet = program.nodes, program.maxima, program.quiet
        at, end, frame, state, index = self._at, len(data), frames[-1], self._state, self._node
        find, find_unplain, unplain, edge = data.find, self._plain.find, -1, self._edge()
        values, max_values = tally[slots.VALUES], maxima[slots.VALUES]
        strings = members = 0
        try:
            while at < end:
                if state >= _IN_STRING:
                    self._node = index
                    read = self._read_word if state == _IN_WORD else self._read_string
                    at, done = read(at, state)
                    if done and state == _IN_KEY:
                        frame.key, state, node = self._key, _COLON, nodes[frame.node]
                        index = node.keys.get(self._key, node.other_key)
                    elif done:
                        state = _COMMA
                        self._close(index, at)
                    edge = self._edge()
                    continue
                byte = data[at]
                if byte <= 32:
                    after = (
                        at + 1 if byte == 32 and data[at + 1 : at + 2] > b" " else self._skip(at)
                    )
                    self._dropped += after - at
                    edge += after - at
                    at = after
                elif byte == 44 and state == _COMMA and frame.closer:
                    if at >= edge:
                        raise self._over_json(at)
                    at += 1
                    if frame.closer == 125:
                        state = _KEY
                    else:
                        state, index = _VALUE, nodes[frame.node].item
                elif state <= _FIRST_ITEM and (kind := _KINDS[byte]):
                    node = nodes[index]
                    values += 1
                    if frame.closer == 93:
                        frame.count += 1
                    if values > max_values:
                        raise _Pause(OVER, at, slots.VALUES, len(frames) - 1)
                    if kind == STRING:
                        strings += 1
                        if unplain <= at:
                            unplain = find_unplain(0, at)
                        after = find(b'"', at + 1, unplain)
                        if 0 < after < edge and quiet[index] and frame.count <= frame.room:
                            size, cap, chars_cap = after - at - 1, node.bytes_cap, node.chars_cap
                            if (
                                size <= maxima[cap]
                                and size <= maxima[chars_cap]
                                and node.shapes & kind
                            ):
                                if cap and size > tally[cap]:
                                    tally[cap] = size
                                if chars_cap and size > tally[chars_cap]:
                                    tally[chars_cap] = size
                                at, state = after + 1, _COMMA
                                continue
                    elif kind == _WORD and quiet[index] and frame.count <= frame.room:
                        word = WHOLE_WORD.match(data, at)
                        if word and (after := word.end()) <= edge:
                            size = after - at if word.lastindex else 0
                            if size <= maxima[slots.NUMBER]:
                                if size > tally[slots.NUMBER]:
                                    tally[slots.NUMBER] = size
                                at, state = after, _COMMA
                                continue
                    depth, start = len(frames) - 1, at
                    state = self._open(index, kind, at, edge)
                    at += kind != _WORD
                    frame = frames[-1]
                    if node.json_cap:
                        edge = self._edge()
                    opened, index = index, node.item if kind == ARRAY else index
                    if node.watched:
                        raise _Pause(OPEN, start, opened, depth)
                elif byte == 34 and _KEY <= state <= _FIRST_KEY:
                    members += 1
                    frame.count += 1
                    node = nodes[frame.node]
                    if frame.count > frame.room:
                        raise _Pause(OVER, at, node.items_cap, len(frames) - 2)
                    if at >= edge:
                        raise self._over_json(at)
                    at += 1
                    if unplain < at:
                        unplain = find_unplain(0, at)
                    after = find(b'"', at, unplain)
                    size = after - at
                    whole = 0 <= after < edge - 1 and after < end - 1 and data[after + 1] == 58
                    if whole and size <= maxima[slots.KEY] and size <= program.key_room:
                        if size > tally[slots.KEY]:
                            tally[slots.KEY] = size
                        frame.key = key = data[at:after]
                        at, state, index = after + 2, _VALUE, node.keys.get(key, node.other_key)
                    else:
                        state, self._key, self._bytes, self._after_high = _IN_KEY, b"", 0, False
                elif byte == 58 and state == _COLON:
                    if at >= edge:
                        raise self._over_json(at)
                    at, state = at + 1, _VALUE
                elif byte == frame.closer and state in (_COMMA, _FIRST_ITEM, _FIRST_KEY):
                    if at >= edge:
                        raise self._over_json(at)
                    index, cap = frame.node, nodes[frame.node].items_cap
                    if cap and frame.count > tally[cap]:
                        tally[cap] = frame.count
                    frames.pop()
                    at, state, frame = at + 1, _COMMA, frames[-1]
                    if not quiet[index]:
                        self._close(index, at)
                        edge = self._edge()
                else:
                    raise _Pause(MALFORMED, at, 0, 0)
        finally:
            self._at, self._state, self._node, tally[slots.VALUES] = at, state, index, values
            tally[slots.STRINGS] += strings
            tally[slots.MEMBERS] += members

    def _skip(self, at: int) -> int:
        if self._spaces is None:
            self._spaces = self._data.translate(_MARK_SPACE) + b"\0"
        after = self._spaces.find(0, at)
        if after == at:
            raise _Pause(MALFORMED, at, 0, 0)
        return after

    def _open(self, index: int, kind: int, at: int, edge: int) -> int:
        """Check a value's first byte, and return the state to read the rest in."""
        nodes, maxima, tally = self._program.nodes, self._program.maxima, self._tally
        node, frame, depth = nodes[index], self._frames[-1], len(self._frames) - 1
        if node.counts and self._data[at] != 110:  # null
            for slot in node.counts:
                tally[slot] += 1
                if tally[slot] > maxima[slot]:
                    raise _Pause(OVER, at, slot, depth)
        container = kind & (ARRAY | OBJECT)
        if container and depth >= maxima[slots.DEPTH]:
            raise _Pause(OVER, at, slots.DEPTH, depth)
        if kind != _WORD and not node.shapes & kind:
            raise _Pause(SHAPE, at, index, depth)
        if frame.count > frame.room:
            raise _Pause(OVER, at, nodes[frame.node].items_cap, depth - 1)
        if node.json_cap:
            start, outer = self._base + at - self._dropped, self._meters[-1]
            own = start + maxima[node.json_cap], node.json_cap, depth
            self._meters.append((*(own if own[0] <= outer[0] else outer[:3]), start))
            edge = self._edge()
        if at >= edge:
            raise self._over_json(at)
        if container:
            tally[slots.CONTAINERS] += 1
            if depth >= tally[slots.DEPTH]:
                tally[slots.DEPTH] = depth + 1
            self._frames.append(_Frame(index, self._data[at] + 2, maxima[node.items_cap]))
            return _FIRST_ITEM if kind == ARRAY else _FIRST_KEY
        self._word, self._bytes, self._chars, self._after_high = "", 0, 0, False
        return _IN_STRING if kind == STRING else _IN_WORD

    def _close(self, index: int, at: int) -> None:
        node = self._program.nodes[index]
        if node.json_cap:
            self._peak(node.json_cap, self._base + at - self._dropped - self._meters.pop()[3])
        if node.watched:
            raise _Pause(CLOSE, at, index, len(self._frames) - 1)

    def _edge(self) -> int:
        """The index in this chunk of the first byte that a max_json_bytes has no room for."""
        return self._meters[-1][0] + self._dropped - self._base

    def _over_json(self, at: int) -> _Pause:
        return _Pause(OVER, at, *self._meters[-1][1:3])

    def _peak(self, slot: int, measure: int) -> None:
        if slot and measure > self._tally[slot]:
            self._tally[slot] = measure

    def _read_word(self, start: int, state: int) -> tuple[int, bool]:
        edge, data = self._edge(), self._data
        for at in range(start, len(data)):
            word = STEPS[self._word].get(data[at])
            if word is None:
                if self._word not in COMPLETE:
                    raise _Pause(MALFORMED, at, 0, 0)
                if self._word in NUMERIC:
                    self._peak(slots.NUMBER, self._chars)
                return at, True
            self._word, self._chars = word, self._chars + 1
            if word in NUMERIC and self._chars > self._program.maxima[slots.NUMBER]:
                raise _Pause(OVER, at, slots.NUMBER, len(self._frames) - 1)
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
                after, span = text.unit_end(masked, at), 0
                if after > len(masked):
                    self._carry = self._data[at:]
                    return len(masked), False
            if (problem := self._take(masked, at, after, state)) is None:
                at = after
            elif span:
                span //= 16
            else:
                raise problem
        if quote < 0:
            return at, False
        if at >= self._edge():
            raise self._over_json(at)
        if state == _IN_KEY:
            self._peak(slots.KEY, self._bytes)
        else:
            self._peak(self._program.nodes[self._node].bytes_cap, self._bytes)
            self._peak(self._program.nodes[self._node].chars_cap, self._chars)
        return at + 1, True

    def _take(self, masked: bytes, at: int, after: int, state: int) -> _Pause | None:
        """Count these units, or count nothing and say what is wrong with them."""
        tally, maxima, depth = self._tally, self._program.maxima, len(self._frames) - 1
        size = chars = compact = after - at
        encoded, width, joined = None, 0, False
        if self._plain.find(0, at, after) >= 0:
            try:
                decoded = text.unescape(self._data[at:after])
            except ValueError:
                return _Pause(MALFORMED, at, 0, 0)
            encoded = decoded.encode("utf-8", "surrogatepass")
            joined = self._after_high and text.LOW_SURROGATE.match(masked, at) is not None
            size, chars = len(encoded) - 2 * joined, len(decoded) - joined
            width = 4 if joined else text.width(decoded, encoded)
            compact = size + (text.escape_overhead(encoded) if size != after - at else 0)
        node = self._program.nodes[self._node]
        if state == _IN_KEY:
            if self._bytes + size > maxima[slots.KEY]:
                return _Pause(OVER, at, slots.KEY, depth - 1)
        else:
            for slot in node.totals:
                if tally[slot] + size > maxima[slot]:
                    return _Pause(OVER, at, slot, depth)
            if self._bytes + size > maxima[node.bytes_cap]:
                return _Pause(OVER, at, node.bytes_cap, depth)
            if self._chars + chars > maxima[node.chars_cap]:
                return _Pause(OVER, at, node.chars_cap, depth)
        if at + compact > self._edge():
            return self._over_json(at)
        if state == _IN_KEY:
            self._keep_key(self._data[at:after] if encoded is None else encoded, joined)
        else:
            for slot in node.totals:
                tally[slot] += size
        self._bytes += size
        self._chars += chars
        self._dropped += after - at - compact
        self._after_high = after - at >= 6 and bool(text.HIGH_SURROGATE.match(masked, after - 6))
        self._peak(slots.WIDEST, width)
        return None

    def _keep_key(self, more: bytes, joined: bool) -> None:
        key, room = self._key, self._program.key_room
        if len(key) < room:
            if joined:
                key, more = key[:-3], text.join_pair(key[-3:] + more[:3]) + more[3:]
            self._key = (key + more)[:room]
