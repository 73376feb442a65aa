"""The JSON-RPC envelope, read ahead of the rules: who is asking, and for what."""

import json
import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache

from limits_middleware.refusal import Refusal, past
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import DEPTH, Cap, Node, Table
from limits_middleware.scan.decode.transcode import BomSkipper
from limits_middleware.scan.json.engine import Prepared, prepare
from limits_middleware.scan.json.events import CLOSE, OPEN
from limits_middleware.scan.json.text import unescape
from limits_middleware.scan.problems import malformed
from limits_middleware.scan.steps import EVENTS_PER_STEP, PAUSE, Step
from limits_middleware.scan.verdict import Caller

_MAX_ID_BYTES = 100  # as UTF-8; a refusal echoes it
_MAX_WRITTEN_ID = 2 * _MAX_ID_BYTES  # which leaves room for it to be written with escapes
_SEARCH_DEPTH = 512  # how deep we follow a body, past max_depth, to find its id
_MAX_REPEATS = 100  # of the envelope's keys, after which we stop looking

_PLAIN = r'"([\w./:-]{1,90}+)"'
_PLAIN_CALL = re.compile(rf"{_PLAIN} (?:{_PLAIN})? (?:(\d{{1,18}}+)|{_PLAIN})?", re.ASCII)
"""The method, any name and any id, as written."""
_BRACE = ord("{")

# The nodes of the envelope's table.
_ROOT, _MEMBER, _ID, _METHOD, _PARAMS, _NAME, _ARGUMENTS = range(1, 8)
_LARGE = (_PARAMS, _ARGUMENTS)
_KEYS = {_ID: "id", _METHOD: "method", _PARAMS: "params", _NAME: "name", _ARGUMENTS: "arguments"}


@dataclass(slots=True)
class Call:
    """One message. It is *settled* once nothing that follows can change its rules."""

    method: str | None = None
    name: str | None = None
    closed: bool = False
    seen: set[int] = field(default_factory=set)


@dataclass(slots=True)
class Mark:
    """Where a call's arguments start, or (with ``refusal``) where the envelope is wrong."""

    offset: int
    call: Call
    refusal: Refusal | None = None


_NO_TEXTS = [b""] * (_ARGUMENTS + 1)


@cache
def _program(mcp: bool, max_depth: int) -> tuple[Table, Prepared]:
    table = Table()
    table.caps[DEPTH] = Cap("max_depth", min(max(max_depth + 1, _SEARCH_DEPTH), UNLIMITED))
    table.nodes += [Node(watched=True) for _ in range(_ARGUMENTS)]
    table.nodes[_ROOT].item = _MEMBER
    table.nodes[_MEMBER].keys = {b"method": _METHOD, b"params": _PARAMS}
    table.nodes[_ROOT].keys = {b"id": _ID, **table.nodes[_MEMBER].keys}
    if mcp:
        table.nodes[_PARAMS].keys = {b"name": _NAME, b"arguments": _ARGUMENTS}
    return table, prepare(table)


class Envelope:
    """It applies no caps, so it reads on where the rules stopped, and keeps only short values."""

    def __init__(self, *, mcp: bool, max_depth: int, max_batch: int, longest_name: int) -> None:
        table, prepared = _program(mcp, int(max_depth))
        self.marks: deque[Mark] = deque()
        self.call = Call()
        self.id: str | int | float | None = None
        self.batch = self.stopped = False
        self._mcp = mcp
        self._arguments = _ARGUMENTS if mcp else _PARAMS
        self._max_batch = max_batch
        self._calls = 0
        self._repeats = 0
        self._scanner = prepared.new_scanner(table.new_tally(), _ROOT)
        self._bom = BomSkipper()
        self._room = max(
            len(r"\u0000") * longest_name + 2, _MAX_WRITTEN_ID
        )  # a name may be all escapes
        self._base = 0
        self._value_at = -1
        self._value = b""

    @property
    def caller(self) -> Caller:
        """A batch has no id to answer with, and a client's own response gets no answer."""
        is_response = self.call.closed and self.call.method is None and not self.stopped
        is_tool_call = self._mcp and self.call.method == "tools/call"
        is_notification = self.call.closed and _ID not in self.call.seen and bool(self.call.method)
        answered = _ID in self.call.seen and is_response
        silent = not self.batch and not self.stopped and (is_notification or answered)
        return Caller(None if self.batch or is_response else self.id, is_tool_call, silent)

    @property
    def searching(self) -> bool:
        """Whether more input could still change how a refusal is addressed."""
        known = self.id is not None and self.call.method is not None
        return not (known or self.batch or self.stopped or self.call.closed)

    def settled(self, call: Call) -> bool:
        if call.closed or self.stopped:
            return True
        named = call.name is not None or call.method != "tools/call" or not self._mcp
        return call.method is not None and named

    def feed(self, data: bytes) -> Iterator[Step]:
        if self.stopped:
            return
        data = self._bom.skip(data)
        event = self._scanner.feed(data)
        events = 0
        while event is not None:
            kind, offset, node = event
            if kind == OPEN:
                self._open(node, offset, data)
            elif kind == CLOSE:
                self._close(node, offset, data)
            if self.stopped or kind > CLOSE:
                self.stopped = True
                return
            events = events + 1
            if events % EVENTS_PER_STEP == 0:
                yield PAUSE
            event = self._scanner.resume()
        self._collect(data, self._base + len(data))
        self._base += len(data)
        yield PAUSE

    def _open(self, node: int, offset: int, data: bytes) -> None:
        position = offset + len(self._bom.found)
        if node == _MEMBER:
            self.call = Call()
            self._calls += 1
            if self._calls > self._max_batch:
                refusal = past("max_batch", self._max_batch, subject="The batch")
                self.marks.append(Mark(position, self.call, refusal))
                self.stopped = True
        elif node == _ROOT:
            self.batch = data.startswith(b"[", offset - self._base)
        elif node in self.call.seen and self._is_refused_again(node, position):
            return
        elif node == self._arguments:
            self.marks.append(Mark(position, self.call))
        elif node in (_ID, _METHOD, _NAME):
            self._value_at = offset
            self._value = b""
        self.call.seen.add(node)

    def _is_refused_again(self, node: int, position: int) -> bool:
        """Parsers differ on which of two keys counts. Only the id may repeat, and not endlessly."""
        self._repeats += 1
        self.stopped = self._repeats > _MAX_REPEATS
        refused = node != _ID or self.stopped
        if refused:
            error = malformed(f'The message has more than one "{_KEYS[node]}".', position)
            self.marks.append(Mark(position, self.call, error.refusal))
        return refused

    def _close(self, node: int, offset: int, data: bytes) -> None:
        if self._value_at < 0:
            self.call.closed = self.call.closed or node in (_ROOT, _MEMBER)
            return
        self._collect(data, offset)
        written = self._value
        self._value_at = -1
        if node == _ID:
            self.id = _usable_id(written)
            return
        is_name = written.startswith(b'"') and len(written) <= self._room
        name = unescape(written[1:-1]) if is_name else ""
        if node == _METHOD:
            self.call.method = name
        else:
            self.call.name = name

    def _collect(self, data: bytes, end: int) -> None:
        if self._value_at >= 0 and len(self._value) <= self._room:
            start = max(self._value_at - self._base, 0)
            self._value += data[start : min(end - self._base, start + self._room + 1)]


def plain_call(body: bytes, mcp: bool) -> tuple[Caller, str, str | None, int] | None:
    """For a glance: the caller, the method, the tool's name, and where the arguments start (or 0).

    None unless ``body`` is one call with each of those at most once, plainly written.
    """
    table, prepared = _program(mcp, 0)
    if body[0] != _BRACE or not (spans := prepared.spans(table.new_tally(), _ROOT, body, 0)):
        return None
    texts = _NO_TEXTS[:]
    offset = 0
    arguments = _ARGUMENTS if mcp else _PARAMS
    for at in range(3, len(spans), 3):  # the first is the root
        if texts[node := spans[at]]:
            return None
        texts[node] = b"-" if node in _LARGE else body[spans[at + 1] : spans[at + 2]]
        if node == arguments:
            offset = spans[at + 1]
    written = b" ".join((texts[_METHOD], texts[_NAME], texts[_ID]))
    found = _PLAIN_CALL.fullmatch(written.decode("latin-1"))
    if not found:
        return None
    method, name, number, text = found.groups()
    id = int(number) if number else text
    caller = Caller._make((id, mcp and method == "tools/call", id is None))
    return caller, method, name, offset


def _usable_id(written: bytes) -> str | int | float | None:
    if len(written) > _MAX_WRITTEN_ID or written.startswith((b"[", b"{")):
        return None
    value = json.loads(written.decode("utf-8", "surrogatepass"))
    usable = type(value) in (str, int) or (type(value) is float and math.isfinite(value))
    echoed = json.dumps(value, ensure_ascii=False).encode("utf-8", "backslashreplace")
    return value if usable and len(echoed) <= _MAX_ID_BYTES else None
