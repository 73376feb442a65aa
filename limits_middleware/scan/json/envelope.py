"""The JSON-RPC envelope, read ahead of the rules: who is asking, and for what."""

import json
from collections import deque
from dataclasses import dataclass, field
from functools import cache

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import DEPTH, Cap, Node, Table
from limits_middleware.scan.decode.transcode import BomSkipper
from limits_middleware.scan.json.engine import NewScanner, prepare
from limits_middleware.scan.json.events import CLOSE, OPEN, Event
from limits_middleware.scan.verdict import Caller

_MAX_ID_BYTES = 100  # a refusal echoes it
_SEARCH_DEPTH = 10_000  # how deep we follow a body, past max_depth, to find its id

# The nodes of the envelope's table.
_ROOT, _MEMBER, _ID, _METHOD, _PARAMS, _NAME, _ARGUMENTS = range(1, 8)
_KEYS = {_METHOD: "method", _PARAMS: "params", _NAME: "name", _ARGUMENTS: "arguments"}


@dataclass(slots=True)
class Call:
    """One message. It is *settled* once nothing that follows can change its rules."""

    method: str | None = None
    name: str | None = None
    closed: bool = False
    seen: set[int] = field(default_factory=set)


@dataclass(frozen=True, slots=True)
class Mark:
    """Where a call's arguments start, or (with ``repeated``) where it gives a key again."""

    offset: int
    call: Call
    repeated: str | None = None


@cache
def _program(mcp: bool, max_depth: int) -> tuple[Table, NewScanner]:
    table = Table()
    table.caps[DEPTH] = Cap("max_depth", min(max(max_depth + 1, _SEARCH_DEPTH), UNLIMITED))
    table.nodes += [Node(watched=True) for _ in range(_ARGUMENTS)]
    table.nodes[_ROOT].item = _MEMBER
    for message in (_ROOT, _MEMBER):
        table.nodes[message].keys = {b"id": _ID, b"method": _METHOD, b"params": _PARAMS}
    if mcp:
        table.nodes[_PARAMS].keys = {b"name": _NAME, b"arguments": _ARGUMENTS}
    return table, prepare(table)


class Envelope:
    """It applies no caps, so it reads on where the rules stopped, and keeps only short values."""

    def __init__(self, *, mcp: bool, max_depth: int, longest_name: int) -> None:
        table, new_scanner = _program(mcp, int(max_depth))
        self.marks: deque[Mark] = deque()
        self.call = Call()
        self.id: str | int | float | None = None
        self.batch = self.stopped = self._repeats = False
        self._mcp = mcp
        self._scanner = new_scanner(table.new_tally(), _ROOT)
        self._bom = BomSkipper()
        self._room = max(
            len(r"\u0000") * longest_name + 2, _MAX_ID_BYTES
        )  # a name may be all escapes
        self._base = 0
        self._value_at = -1
        self._value = b""

    @property
    def caller(self) -> Caller:
        """A batch has no id to answer with, and a client's own response gets no answer."""
        is_response = self.call.closed and self.call.method is None and not self.stopped
        is_tool_call = self._mcp and self.call.method == "tools/call"
        return Caller(None if self.batch or is_response else self.id, is_tool_call)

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

    def feed(self, data: bytes) -> None:
        if self.stopped:
            return
        data = self._bom.skip(data)
        event: Event | None = self._scanner.feed(data)
        while event is not None:
            kind, offset, node = event
            if kind == OPEN:
                self._open(node, offset, data[offset - self._base])
            elif kind == CLOSE:
                self._close(node, data, offset)
            else:
                self.stopped = True
                return
            event = self._scanner.resume()
        self._collect(data, self._base + len(data))
        self._base += len(data)

    def _open(self, node: int, offset: int, first: int) -> None:
        if node == _ROOT:
            self.batch = first == ord("[")
        elif node == _MEMBER:
            self.call = Call()
        call, position = self.call, offset + len(self._bom.found)
        if node in call.seen and node in _KEYS:
            if not self._repeats:  # the first one decides
                self.marks.append(Mark(position, call, _KEYS[node]))
            self._repeats = True
            return
        call.seen.add(node)
        if node == (_ARGUMENTS if self._mcp else _PARAMS):
            self.marks.append(Mark(position, call))
        elif node in (_ID, _METHOD, _NAME):
            self._value_at, self._value = offset, b""

    def _close(self, node: int, data: bytes, offset: int) -> None:
        if node in (_ROOT, _MEMBER):
            self.call.closed = True
        if self._value_at < 0:
            return
        self._collect(data, offset)
        written, self._value_at = self._value, -1
        short = len(written) <= self._room and written[:1] not in b"[{N"
        short &= written.startswith(b'"') or len(written) <= _MAX_ID_BYTES
        value = json.loads(written.decode("utf-8", "surrogatepass")) if short else None
        if node == _ID:
            usable = type(value) in (str, int, float) and value not in (float("inf"), float("-inf"))
            self.id = value if usable and len(json.dumps(value)) <= _MAX_ID_BYTES else None
        elif node == _METHOD:
            self.call.method = value if isinstance(value, str) else ""
        else:
            self.call.name = value if isinstance(value, str) else ""

    def _collect(self, data: bytes, end: int) -> None:
        if self._value_at >= 0 and len(self._value) <= self._room:
            start = max(self._value_at - self._base, 0)
            self._value += data[start : min(end - self._base, start + self._room + 1)]
