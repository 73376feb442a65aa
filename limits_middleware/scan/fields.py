"""Named values, measured as they arrive: form fields, files and query parameters."""

import codecs
from collections.abc import Callable
from urllib.parse import unquote_to_bytes

from limits_middleware.rules.table import FREE, Node, Table
from limits_middleware.scan.problems import over
from limits_middleware.scan.verdict import Findings

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


def unquote(data: bytes) -> bytes:
    return unquote_to_bytes(data.replace(b"+", b" "))


class Fields:
    """For each field, call ``name``, then ``add`` for its value, and ``end``.

    They raise LimitExceeded. ``pointer`` turns a name into the place that a refusal gives.
    """

    def __init__(self, table: Table, findings: Findings, pointer: Callable[[bytes], str]) -> None:
        self._table, self._pointer = table, pointer
        self._root = table.nodes[table.roots.get(None, FREE)]
        self._tally = findings.new_tally(table)
        self._decoder = _Utf8Decoder("replace")  # as apps read it: a stray byte is a character
        self._name = b""
        self._bytes = self._chars = 0
        self.node: Node = self._root

    def pointer(self) -> str:
        return self._pointer(self._name)

    def name(self, name: bytes) -> None:
        keys = self._root.keys
        index = keys.get(name) or keys.get(_as_apps_read_it(name), self._root.other_key)
        self._name, self.node = name, self._table.nodes[index]
        self._bytes = self._chars = 0
        self._decoder.reset()
        for slot in self.node.counts:
            self._tally[slot] += 1
            self._check(slot, self._tally[slot])

    def add(self, data: bytes) -> None:
        node, caps = self.node, self._table.caps
        rooms = [(caps[slot].amount - self._tally[slot], slot) for slot in node.totals]
        rooms.append((caps[node.bytes_cap].amount - self._bytes, node.bytes_cap))
        room, tightest = min(rooms, key=lambda pair: pair[0])
        if node.chars_cap:  # only what comes before the byte that crosses another cap
            self._count(data[:room])
        if len(data) > room:
            raise over(caps[tightest], self.pointer())
        self._bytes += len(data)
        for slot in node.totals:
            self._tally[slot] += len(data)

    def end(self) -> None:
        node = self.node
        self._count(b"", final=True)
        for slot, measure in ((node.bytes_cap, self._bytes), (node.chars_cap, self._chars)):
            if slot:
                self._tally[slot] = max(self._tally[slot], measure)

    def _count(self, data: bytes, *, final: bool = False) -> None:
        self._chars += len(self._decoder.decode(data, final))
        self._check(self.node.chars_cap, self._chars)

    def _check(self, slot: int, measure: int) -> None:
        if measure > self._table.caps[slot].amount:
            raise over(self._table.caps[slot], self.pointer())


def _as_apps_read_it(name: bytes) -> bytes:
    """Starlette falls back on Latin-1, and Django strips a part's name."""
    try:
        return name.decode().strip().encode()
    except UnicodeDecodeError:
        return name.decode("latin-1").strip().encode()
