"""The JSON scanner in Python: the reference for its twin in ``scan/json/c``.

It accepts what ``json.loads`` accepts, builds no values, and keeps one frame for each
open container. What it reports depends on the bytes alone, never on their chunking:

- A byte that can't stand where it does is malformed before it counts against a cap.
- In a string, a unit (see text.py) is judged once all of it has arrived.
- A number or literal ends at the first byte that is not part of it.
- A value's first byte is checked against max_values, max_count, max_depth, the shape,
  its container's max_items and max_json_bytes, in that order. A unit is checked
  against max_total_bytes, max_bytes, max_chars and max_json_bytes.

The loop here takes whole, plain tokens in one step, and leaves the rest to exact.py.
"""

from array import array

from limits_middleware.rules.table import (
    ARRAY,
    CONTAINERS,
    DEPTH,
    KEY,
    KEY_SHOWN,
    MEMBERS,
    NUMBER,
    OBJECT,
    STRING,
    STRINGS,
    VALUES,
)
from limits_middleware.scan.json.events import CLOSE, MALFORMED, OPEN, OVER, Event
from limits_middleware.scan.json.exact import (
    ARRAY_END,
    CLOSERS,
    COLON,
    COMMA,
    FIRST_ITEM,
    FIRST_KEY,
    IN_KEY,
    IN_STRING,
    IN_WORD,
    NEXT_KEY,
    OBJECT_END,
    QUOTE,
    VALUE,
    WORD,
    ExactSteps,
    Frame,
    Program,
    Stop,
)
from limits_middleware.scan.json.words import STEPS, WHOLE_WORD

_SPACE, _COLON_MARK, _COMMA_MARK, _BACKSLASH = b" :,\\"
_OPENERS = {QUOTE: STRING, ord("["): ARRAY, ord("{"): OBJECT} | dict.fromkeys(STEPS[""], WORD)
_KINDS = [_OPENERS.get(byte, 0) for byte in range(256)]
_MARK_PLAIN = bytes(
    byte >= _SPACE and byte != _BACKSLASH and chr(byte).isascii() for byte in range(256)
)


class Scanner(ExactSteps):
    __slots__ = ("_at", "_depth", "_final", "_last", "_state")

    def __init__(self, program: Program, tally: "array[int]", node: int) -> None:
        ExactSteps.__init__(self, program, tally, node)
        self._state = VALUE
        self._at = 0
        self._depth = 0
        self._final = False
        self._last: Event | None = None

    def feed(self, data: bytes) -> Event | None:
        """Scan up to the first event, or (None) to the end of ``data``."""
        if self._carry:
            self._base -= len(self._carry)
            data = self._carry + data
            self._carry = b""
        self._data = data
        self._plain = data.translate(_MARK_PLAIN)
        return self.resume()

    def finish(self) -> Event | None:
        """The document ends here."""
        if self._state == COMMA and len(self._frames) == 1:
            return self._last
        self._final = True
        return self.feed(b" " if self._state == IN_WORD else b"")  # a word ends at another byte

    def resume(self) -> Event | None:
        """Go on after OPEN or CLOSE."""
        if self._last is not None:
            return self._last
        try:
            self._run()
            if self._final and (self._state != COMMA or len(self._frames) > 1):
                raise Stop(MALFORMED, 0 if self._data == b" " else len(self._data), 0, 0)
        except Stop as pause:
            kind, at, index, self._depth = pause.args
            event = kind, self._base + at, index
            if kind > CLOSE:
                self._last = event
            return event
        # Let the chunk go: the next one may be long in coming.
        self._base = self._base + len(self._data)
        self._at = 0
        self._data = self._plain = b""
        self._masked = self._spaces = None
        return None

    def jump(self, node: int) -> None:
        """Read the member's value that comes next at ``node``."""
        if self._state == VALUE:
            self._node = node

    def path(self) -> tuple[bytes | int, ...]:
        """The keys and indexes that lead to the last event's value."""
        frames = self._frames[1 : self._depth + 1]
        return tuple(f.key[:KEY_SHOWN] if f.closer == OBJECT_END else f.count - 1 for f in frames)

    def _run(self) -> None:
        # One long loop, because a call for each token would double the time. Its parts come
        # in the order of a member (key, value, what follows), so that one pass takes all three.
        program = self._program
        tally = self._tally
        frames = self._frames
        data = self._data
        nodes = program.nodes
        maxima = program.maxima
        quiet = program.quiet
        at = self._at
        end = len(data)
        frame = frames[-1]
        state = self._state
        index = self._node
        find = data.find
        plain = self._plain
        values = tally[VALUES]
        max_values = maxima[VALUES]
        longest_key = tally[KEY]
        strings = members = containers = 0
        edge = self._edge()
        # Before ``simple``, bytes are plain and within max_json_bytes, and another follows.
        simple = unplain = -1
        try:
            while at < end:
                byte = data[at]
                if at > simple:
                    if at > unplain:
                        found = plain.find(0, at)
                        unplain = found if found >= 0 else end
                    simple = min(unplain, edge - 1, end - 1)
                if state >= IN_STRING:
                    self._node = index
                    read = self._read_word if state == IN_WORD else self._read_string
                    at, done = read(at, state)
                    if done and state == IN_KEY:
                        frame.key = self._key
                        state = COLON
                        node = nodes[frame.node]
                        index = node.keys.get(self._key, node.other_key)
                    elif done:
                        state = COMMA
                        self._close(index, at)
                    edge = self._edge()
                    simple = -1
                    continue
                if byte == QUOTE and NEXT_KEY <= state <= FIRST_KEY:
                    members += 1
                    frame.count += 1
                    node = nodes[frame.node]
                    if frame.count > frame.room:
                        raise Stop(OVER, at, node.items_cap, len(frames) - 2)
                    after = find(QUOTE, at + 1, simple) if simple > at else -1
                    size = after - at - 1
                    if after < 0 or size > program.plain_key or data[after + 1] != _COLON_MARK:
                        if at >= edge:
                            raise self._over_json(at)
                        self._key = b""
                        self._bytes = 0
                        self._after_high = False
                        at = at + 1
                        state = IN_KEY
                        continue
                    if size > longest_key:
                        longest_key = size
                    frame.key = key = data[at + 1 : after]
                    at = after + 2
                    state = VALUE
                    index = node.keys.get(key, node.other_key)
                    if at == end:
                        break
                    byte = data[at]
                if state <= FIRST_ITEM and (kind := _KINDS[byte]):
                    node = nodes[index]
                    values += 1
                    if frame.closer == ARRAY_END:
                        frame.count += 1
                    if values > max_values:
                        raise Stop(OVER, at, VALUES, len(frames) - 1)
                    ordinary = quiet[index] & kind and at < simple and frame.count <= frame.room
                    if kind == STRING:
                        strings += 1
                        after = find(QUOTE, at + 1, simple) if ordinary else -1
                        if after > 0 and (size := after - at - 1) <= program.plain_string[index]:
                            if node.bytes_cap and size > tally[node.bytes_cap]:
                                tally[node.bytes_cap] = size
                            if node.chars_cap and size > tally[node.chars_cap]:
                                tally[node.chars_cap] = size
                            at = after + 1
                            state = COMMA
                    elif kind == WORD:
                        if ordinary and (word := WHOLE_WORD.match(data, at, simple + 1)):
                            after = word.end()
                            size = after - at if word.lastindex else 0
                            if size <= maxima[NUMBER]:
                                if size > tally[NUMBER]:
                                    tally[NUMBER] = size
                                at = after
                                state = COMMA
                    elif ordinary and (depth := len(frames)) <= maxima[DEPTH]:
                        containers += 1
                        if depth > tally[DEPTH]:
                            tally[DEPTH] = depth
                        frames.append(
                            frame := Frame(index, CLOSERS[kind], maxima[node.items_cap], 0, b"")
                        )
                        at = at + 1
                        state = FIRST_ITEM if kind == ARRAY else FIRST_KEY
                        index = node.item
                        continue
                    if state != COMMA:
                        depth = len(frames) - 1
                        start = at
                        opened = index
                        state = self._open(index, kind, at, edge)
                        at = at + (kind != WORD)
                        frame = frames[-1]
                        index = node.item if kind == ARRAY else index
                        if node.json_cap:
                            edge = self._edge()
                            simple = -1
                        if node.watched:
                            raise Stop(OPEN, start, opened, depth)
                        continue
                    byte = data[at]
                if byte == _COMMA_MARK and state == COMMA and frame.closer:
                    if at >= edge:
                        raise self._over_json(at)
                    at += 1
                    if frame.closer == OBJECT_END:
                        state = NEXT_KEY
                    else:
                        state = VALUE
                        index = nodes[frame.node].item
                elif byte <= _SPACE:
                    lone = byte == _SPACE and at + 1 < end and data[at + 1] > _SPACE
                    spaces = 1 if lone else self._skip(at) - at
                    self._dropped += spaces
                    at = at + spaces
                    edge = edge + spaces
                elif byte == frame.closer and state in (COMMA, FIRST_ITEM, FIRST_KEY):
                    if at >= edge:
                        raise self._over_json(at)
                    index = frame.node
                    cap = nodes[frame.node].items_cap
                    if cap and frame.count > tally[cap]:
                        tally[cap] = frame.count
                    frames.pop()
                    at = at + 1
                    state = COMMA
                    frame = frames[-1]
                    if not quiet[index]:
                        self._close(index, at)
                        edge = self._edge()
                elif byte == _COLON_MARK and state == COLON:
                    if at >= edge:
                        raise self._over_json(at)
                    at = at + 1
                    state = VALUE
                else:
                    raise Stop(MALFORMED, at, 0, 0)
        finally:
            self._at = at
            self._state = state
            self._node = index
            tally[VALUES] = values
            tally[STRINGS] += strings
            tally[MEMBERS] += members
            tally[CONTAINERS] += containers
            if longest_key > tally[KEY]:
                tally[KEY] = longest_key
