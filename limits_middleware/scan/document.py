"""One JSON document: a scanner's events become refusals and clamps."""

import codecs
from collections.abc import Callable, Iterator

from limits_middleware.refusal import LimitExceeded, pointer_to
from limits_middleware.rules.table import STRING, Node
from limits_middleware.scan import json_text
from limits_middleware.scan.clamp import NotANumber, bound_for, cannot_clamp, read_number
from limits_middleware.scan.events import CLOSE, MALFORMED, OPEN, OVER, Event
from limits_middleware.scan.plan import Findings, Plan, Step
from limits_middleware.scan.problems import not_json, wrong_shape

Path = tuple[bytes | int, ...]


class BomSkipper:
    """Takes a UTF-8 BOM off the front of a stream, however it is split."""

    __slots__ = ("found", "held")

    def __init__(self) -> None:
        self.held: bytes | None = b""  # None once it is known how the stream starts
        self.found = b""

    def skip(self, data: bytes, *, final: bool = False) -> bytes:
        if self.held is None:
            return data
        data, self.held = self.held + data, None
        if data.startswith(codecs.BOM_UTF8):
            self.found = codecs.BOM_UTF8
            return data[len(self.found) :]
        if codecs.BOM_UTF8.startswith(data) and not final:
            self.held = data
            return b""
        return data


class Document:
    """``check`` returns the bytes that may go on: those given, with clamps applied."""

    def __init__(self, plan: Plan, findings: Findings, root: int, *, bom: bool = True) -> None:
        self.scanner = plan.new_scanner(findings.tally, root)
        self.locate: Callable[[Path], Path] = tuple
        self.mirrored: tuple[str, ...] = ()  # values that a header repeats, so they must stay
        self._plan, self._findings = plan, findings
        self._bom = BomSkipper()
        if not bom:
            self._bom.held = None
        # The window is what has been scanned but not passed on: the chunk, and before it
        # the start of a value that may yet be clamped.
        self._window = b""
        self._window_at = self._passed = 0
        self._out: list[bytes] = []
        self._clampable = -1
        self._holder: _StringHoldingJson | None = None

    def feed(self, data: bytes) -> Iterator[Step]:
        yield self.check(data)

    def finish(self) -> Iterator[Step]:
        yield self.end()

    def check(self, data: bytes) -> bytes:
        if self._bom.held is None:
            event = self.scanner.feed(data)
            if event is None and self._clampable < 0 and self._holder is None:
                self._passed = self._window_at = self._passed + len(data)
                return data
            return self._scan(data, event)
        data = self._bom.skip(data)
        return self._bom.found + self.check(data) if self._bom.held is None else b""

    def end(self) -> bytes:
        if rest := self._bom.skip(b"", final=True):
            self._scan(rest, self.scanner.feed(rest))
        return self._scan(b"", self.scanner.finish())

    def _scan(self, data: bytes, event: Event | None) -> bytes:
        self._window += data
        end = self._window_at + len(self._window)
        while event is not None:
            self._handle(*event, end)
            event = self.scanner.resume()
        if self._holder is not None:
            self._holder.feed(self._span(self._holder.read_to, end))
        self._pass_on(end if self._clampable < 0 else self._clampable)
        self._window, self._window_at = self._span(self._passed, end), self._passed
        out, self._out = self._out, []
        return b"".join(out)

    def _handle(self, kind: int, offset: int, index: int, end: int) -> None:
        nodes, holder = self._plan.table.nodes, self._holder
        if holder is not None:  # what the string holds comes before this event
            holder.feed(self._span(holder.read_to, max(offset - (kind == CLOSE), holder.read_to)))
        if kind == OPEN:
            first = self._span(offset, offset + 1)
            if not nodes[index].may_hold_json:
                self._clampable = -1 if first in b"[{" else offset
            elif first == b'"':
                self._holder = _StringHoldingJson(self._plan, self._findings, index, self._path())
                self._holder.read_to = offset + 1
        elif kind == CLOSE:
            start, self._clampable, self._holder = self._clampable, -1, None
            if holder is not None:
                holder.finish()
            elif start >= 0:
                self._clamp(nodes[index], start, offset)
        elif kind == MALFORMED:
            raise not_json(offset + len(self._bom.found), cut_short=offset == end)
        elif kind == OVER:
            raise LimitExceeded(self._plan.table.caps[index].refusal(pointer_to(self._path())))
        else:
            raise wrong_shape(pointer_to(self._path()), nodes[index].described)

    def _clamp(self, node: Node, start: int, end: int) -> None:
        written = self._span(start, end)
        quoted = written.startswith(b'"')
        text = json_text.unescape(written[1:-1]) if quoted else written
        try:
            bound = bound_for(text, node)
        except NotANumber:
            raise cannot_clamp(pointer_to(self._path()), node) from None
        if bound is None:
            return
        pointer = pointer_to(self._path())
        if any(value == "*" or read_number(value) == read_number(text) for value in self.mirrored):
            raise cannot_clamp(pointer, node, bound)
        self._pass_on(start)
        self._out.append((b'"%d"' if quoted else b"%d") % bound)
        self._passed = end
        self._findings.note_clamp(pointer, bound)
        self._findings.changed = True

    def _pass_on(self, end: int) -> None:
        self._out.append(self._span(self._passed, end))
        self._passed = end

    def _span(self, start: int, end: int) -> bytes:
        return self._window[start - self._window_at : max(end - self._window_at, 0)]

    def _path(self) -> Path:
        return self.locate(self.scanner.path())


class _StringHoldingJson:
    """Checks a string as the JSON that it holds: MCP servers parse it where they want a list."""

    def __init__(self, plan: Plan, findings: Findings, node: int, path: Path) -> None:
        self.read_to = 0
        self._node, self._path = plan.table.nodes[node], path
        self._inner: Document | None = Document(plan, findings, node, bom=False)
        self._inner.locate = lambda inner: path + inner
        self._inner.mirrored = ("*",)  # there is no clean way to rewrite in here
        self._opened = False
        self._cut = b""

    def feed(self, written: bytes, *, final: bool = False) -> None:
        self.read_to += len(written)
        if self._inner is None:
            return
        written = self._cut + written
        masked = json_text.mask(written)
        end = json_text.whole_units(masked, 0, len(written))
        if not final and end >= 6 and json_text.HIGH_SURROGATE.match(masked, end - 6):
            end -= 6  # its other half may follow
        self._cut = written[end:]
        data = json_text.unescape(written[:end]).encode("utf-8", "surrogatepass")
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
            if error.refusal.rule != "malformed":
                raise
        if data or final:
            self._is_only_text()

    def finish(self) -> None:
        self.feed(b"", final=True)

    def _is_only_text(self) -> None:
        self._inner = None
        if not self._node.described & STRING:
            raise wrong_shape(pointer_to(self._path), self._node.described)
