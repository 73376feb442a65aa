"""Named values, measured as they arrive: form fields, files and query parameters."""

import codecs
import re
from collections.abc import Callable
from dataclasses import replace
from urllib.parse import unquote_to_bytes

from limits_middleware.rules.table import FREE, Node, Table
from limits_middleware.scan.clamp import cannot_clamp, clamp
from limits_middleware.scan.images.watcher import Watcher
from limits_middleware.scan.problems import over
from limits_middleware.scan.verdict import Findings

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_AN_ITEM = re.compile(rb"([^\[]*+)\[[^\]]*+\]")


def unquote(data: bytes) -> bytes:
    data = data.replace(b"+", b" ")
    return unquote_to_bytes(data) if b"%" in data else data


class Fields:
    """For each field, call ``name``, then ``add`` for its value, and ``end``.

    They raise LimitExceeded. ``pointer`` turns a name into the place that a refusal gives.
    """

    def __init__(self, table: Table, findings: Findings, pointer: Callable[[bytes], str]) -> None:
        self._table = table
        self._findings = findings
        self._pointer = pointer
        self._watcher: Watcher | None = None
        self._root = table.nodes[table.roots.get(None, FREE)]
        self._tally = findings.new_tally(table)
        self._decoder: codecs.IncrementalDecoder | None = None  # a stray byte is a character
        self._name = b""
        self._bytes = self._chars = 0
        self.node: Node = self._root

    def pointer(self) -> str:
        return self._pointer(self._name)

    def name(self, name: bytes, *, chars_are_bytes: bool = False, is_file: bool = False) -> None:
        """``chars_are_bytes`` is for a value in a charset other than UTF-8."""
        nodes = self._table.nodes
        keys = self._root.keys
        other = self._root.other_key
        node = nodes[keys.get(name, other)]
        if (
            name not in keys
            and (item := _AN_ITEM.fullmatch(name))
            and nodes[keys.get(item[1], FREE)].media
        ):
            node = nodes[keys[item[1]]]  # Some clients name a list's files image[0], image[1].
        elif keys and name not in keys and (index := keys.get(_as_some_apps_read_it(name))):
            # It is one field to some apps and another to the rest, so the caps of both apply.
            slots = (node.bytes_cap, nodes[index].bytes_cap)
            node = replace(
                nodes[index], bytes_cap=min(slots, key=lambda s: self._table.caps[s].amount)
            )
        self._name = name
        self.node = node
        self._bytes = self._chars = 0
        self._decoder = _Utf8Decoder("replace") if node.chars_cap and not chars_are_bytes else None
        self._watcher = None
        if node.media is not None:
            self._watcher = Watcher(
                node.media,
                self._table,
                self._tally,
                self._findings,
                self.pointer,
                is_text=not is_file,
            )
        for slot in node.counts:
            self._tally[slot] += 1
            self._check(slot, self._tally[slot])

    def add(self, data: bytes) -> None:
        node = self.node
        caps = self._table.caps
        room = caps[node.bytes_cap].amount - self._bytes
        tightest = node.bytes_cap
        for slot in reversed(node.totals):  # a tie goes to the first total
            left = caps[slot].amount - self._tally[slot]
            if left <= room:
                room = left
                tightest = slot
        if node.chars_cap:  # only what comes before the byte that crosses another cap
            self._count(data[:room])
        if self._watcher is not None:
            self._watcher.feed(data[:room])
        if len(data) > room:
            raise over(caps[tightest], self.pointer())
        self._bytes += len(data)
        for slot in node.totals:
            self._tally[slot] += len(data)

    def end(self) -> None:
        node = self.node
        if self._watcher is not None and self._bytes:  # a browser sends an unused input as empty
            self._watcher.feed(b"", final=True)
        if node.chars_cap:
            self._count(b"", final=True)
            self._tally[node.chars_cap] = max(self._tally[node.chars_cap], self._chars)
        if node.bytes_cap:
            self._tally[node.bytes_cap] = max(self._tally[node.bytes_cap], self._bytes)

    def _count(self, data: bytes, *, final: bool = False) -> None:
        self._chars += len(self._decoder.decode(data, final) if self._decoder else data)
        self._check(self.node.chars_cap, self._chars)

    def _check(self, slot: int, measure: int) -> None:
        if measure > self._table.caps[slot].amount:
            raise over(self._table.caps[slot], self.pointer())


def _as_some_apps_read_it(name: bytes) -> bytes:
    """Starlette falls back on Latin-1, and Litestar reads ``%22`` as a quote.

    Django strips a part's name and unwraps it twice, and in some charsets it drops a BOM.
    """
    try:
        text = name.decode()
    except UnicodeDecodeError:
        text = name.decode("latin-1")
    text = text.replace("\\", "").replace("\ufeff", "").replace("%22", '"')
    return text.strip(" \t\"'<>").strip().encode()


class FormFields(Fields):
    """A form isn't rewritten, so a number is refused where JSON would have it clamped."""

    _text = b""

    def add(self, data: bytes) -> None:
        super().add(data)
        if self.node.watched and not self.node.media:  # max_number_chars bounds it
            self._text += data

    def end(self) -> None:
        super().end()
        text = self._text.decode("utf-8", "replace")
        self._text = b""
        if text and (bound := clamp(text, self.node, self.pointer)) is not None:
            raise cannot_clamp(self.pointer(), self.node, bound)
