"""One JSON document: a scanner's events become refusals and clamps."""

from array import array
from collections.abc import Callable
from typing import TypeAlias

from limits_middleware.refusal import LimitExceeded, pointer_to
from limits_middleware.rules.table import STRING, Node
from limits_middleware.scan.clamp import cannot_clamp, clamp, read_number
from limits_middleware.scan.decode.transcode import BomSkipper
from limits_middleware.scan.json.events import CLOSE, MALFORMED, OPEN, OVER, Event
from limits_middleware.scan.json.text import Unescaper, unescape
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.problems import is_unreadable, not_json, over, wrong_shape
from limits_middleware.scan.verdict import Findings

Path: TypeAlias = tuple[bytes | int, ...]


class Document:
    """``check`` and ``end`` return the bytes that may go on, with clamps applied.

    They raise LimitExceeded. A user of this class may set ``locate``, which turns the scanner's
    path into the one that a refusal gives, and ``is_fixed``, which says of a number that it
    can't be rewritten, so that it is refused where it would be clamped.
    """

    def __init__(
        self, plan: Plan, findings: Findings, tally: "array[int]", root: int, *, bom: bool = True
    ) -> None:
        self.scanner = plan.new_scanner(tally, root)
        self.locate: Callable[[Path], Path] = tuple
        self.is_fixed: Callable[[object], bool] = lambda number: False
        self._plan, self._findings, self._tally = plan, findings, tally
        self._bom = BomSkipper(decided=not bom)
        # The backlog is what has been scanned but not passed on: the chunk, and before it
        # the start of a value that may yet be clamped. Offsets are those of the document.
        self._backlog = b""
        self._backlog_at = self._passed = self._watched_to = 0
        self._out: list[bytes] = []
        self._clampable_at: int | None = None
        self._watcher: _JsonInString | None = None

    def check(self, data: bytes) -> bytes:
        if not self._bom.decided:
            data = self._bom.skip(data)
            return self._bom.found + self.check(data) if self._bom.decided else b""
        event = self.scanner.feed(data)
        if event is None and self._clampable_at is None and self._watcher is None:
            self._passed = self._backlog_at = self._passed + len(data)
            return data
        return self._scan(data, event)

    def end(self) -> bytes:
        if rest := self._bom.skip(b"", final=True):
            self._scan(rest, self.scanner.feed(rest))
        return self._scan(b"", self.scanner.finish())

    def _scan(self, data: bytes, event: Event | None) -> bytes:
        self._backlog += data
        end = self._backlog_at + len(self._backlog)
        while event is not None:
            self._handle(*event, end)
            event = self.scanner.resume()
        self._watch_up_to(end)
        self._pass_on(end if self._clampable_at is None else self._clampable_at)
        self._backlog, self._backlog_at = self._span(self._passed, end), self._passed
        out, self._out = self._out, []
        return b"".join(out)

    def _handle(self, kind: int, offset: int, index: int, end: int) -> None:
        nodes = self._plan.json.nodes
        # What a string contains comes before this event, and its closing quote is no part of it.
        self._watch_up_to(offset - 1 if kind == CLOSE else offset)
        if kind == OPEN:
            first = self._span(offset, offset + 1)
            if not nodes[index].may_embed_json:
                self._clampable_at = None if first in b"[{" else offset
            elif first == b'"':
                inner = Document(self._plan, self._findings, self._tally, index, bom=False)
                self._watcher = _JsonInString(inner, nodes[index], self._path())
                self._watched_to = offset + 1
        elif kind == CLOSE:
            if self._watcher is not None:
                self._watcher.feed(b"", final=True)
            elif self._clampable_at is not None:
                self._clamp(nodes[index], self._clampable_at, offset)
            self._clampable_at = self._watcher = None
        elif kind == MALFORMED:
            raise not_json(offset + len(self._bom.found), cut_short=offset == end)
        elif kind == OVER:
            raise over(self._plan.json.caps[index], self._pointer())
        else:
            raise wrong_shape(self._pointer(), nodes[index].described)

    def _watch_up_to(self, end: int) -> None:
        if self._watcher is not None and end > self._watched_to:
            self._watcher.feed(self._span(self._watched_to, end))
            self._watched_to = end

    def _clamp(self, node: Node, start: int, end: int) -> None:
        written = self._span(start, end)
        quoted = written.startswith(b'"')
        text = unescape(written[1:-1]) if quoted else written
        if (bound := clamp(text, node, self._pointer)) is None:
            return
        if self.is_fixed(read_number(text)):
            raise cannot_clamp(self._pointer(), node, bound)
        self._pass_on(start)
        self._out.append((b'"%d"' if quoted else b"%d") % bound)
        self._passed = end
        self._findings.note_clamp(self._pointer(), bound)
        self._findings.rewritten = True

    def _pass_on(self, end: int) -> None:
        self._out.append(self._span(self._passed, end))
        self._passed = end

    def _span(self, start: int, end: int) -> bytes:
        return self._backlog[start - self._backlog_at : max(end - self._backlog_at, 0)]

    def _path(self) -> Path:
        return self.locate(self.scanner.path())

    def _pointer(self) -> str:
        return pointer_to(self._path())


class _JsonInString:
    """Checks a string as the JSON inside it: MCP servers parse it where they want a list."""

    def __init__(self, inner: Document, node: Node, path: Path) -> None:
        inner.locate = lambda rest: path + rest
        inner.is_fixed = lambda number: True  # there is no clean way to rewrite in here
        self._inner: Document | None = inner
        self._node, self._path = node, path
        self._unescaper, self._opened = Unescaper(), False

    def feed(self, written: bytes, *, final: bool = False) -> None:
        if self._inner is None:
            return
        data = self._unescaper.feed(written, final=final)
        if not self._opened:
            data = data.lstrip(b" \t\r\n")
            self._opened = data.startswith((b"[", b"{"))
        try:
            if self._opened:
                self._inner.check(data)
                if final:
                    self._inner.end()
                return
        except LimitExceeded as error:
            if not is_unreadable(error.refusal):
                raise
        if data or final:  # it is only text
            self._inner = None
            if not self._node.described & STRING:
                raise wrong_shape(pointer_to(self._path), self._node.described)
