"""One JSON document: a scanner's events become refusals and clamps."""

import json
import math
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import Any, TypeAlias

from limits_middleware.refusal import LimitExceeded, pointer_to
from limits_middleware.rules.table import STRING, Cap, Default, Node
from limits_middleware.scan.clamp import cannot_clamp, clamp, read_number
from limits_middleware.scan.decode.transcode import BomSkipper
from limits_middleware.scan.images.watcher import Watcher
from limits_middleware.scan.json.defaults import Defaults
from limits_middleware.scan.json.events import CLOSE, MALFORMED, OPEN, OVER, Event
from limits_middleware.scan.json.exact import QUOTE
from limits_middleware.scan.json.text import Unescaper, lane_in, unescape
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.problems import is_unreadable, not_json, over, wrong_shape
from limits_middleware.scan.steps import EVENTS_PER_STEP, PAUSE, Forward, Step
from limits_middleware.scan.verdict import LONGEST_WRITTEN_LANE, Findings

Path: TypeAlias = tuple[bytes | int, ...]


class Document:
    """``feed`` and ``finish`` forward the bytes that may go on, with clamps applied.

    They raise LimitExceeded. A user of this class may set ``locate``, which turns the scanner's
    path into the one that a refusal gives, and ``is_fixed``, which says of a number that it
    can't be rewritten, so that it is refused where it would be clamped.
    """

    def __init__(
        self, plan: Plan, findings: Findings, tally: "array[int]", root: int, *, bom: bool = True
    ) -> None:
        self.scanner = plan.new_scanner(tally, root)
        self.locate: Callable[[Path], Path] = tuple
        self.is_fixed: Callable[[Any], bool] = lambda number: False
        self._plan = plan
        self._findings = findings
        self._tally = tally
        self._bom = BomSkipper(decided=not bom)
        # The backlog is what has been scanned but not passed on: the chunk, and before it
        # the start of a value that may yet be clamped. Offsets are those of the document.
        self._backlog = b""
        self._backlog_at = self._passed = self._watched_to = 0
        self._out: list[bytes] = []
        self._clampable_at: int | None = None
        self._watcher: _StringWatcher | None = None
        self._defaults = Defaults() if plan.fills_body else None
        self._last_before = self._last = b""
        """The last byte that isn't white space: before this chunk, and up to its end."""

    def feed(self, data: bytes) -> Iterator[Step]:
        if not self._bom.decided:
            data = self._bom.skip(data)
            if self._bom.found:
                yield Forward(self._bom.found)
        if self._defaults is not None:
            self._last_before = self._last
            self._last = data.rstrip()[-1:] or self._last
        event = self.scanner.feed(data)
        if event is None and self._clampable_at is None and self._watcher is None:
            self._passed = self._backlog_at = self._passed + len(data)
            yield Forward(data)
        else:
            yield from self._scan(data, event)

    def finish(self) -> Iterator[Step]:
        rest = self._bom.skip(b"", final=True)
        if rest:
            yield from self.feed(rest)
        event = self.scanner.finish()
        if event is not None:
            yield from self._scan(b"", event)

    def _scan(self, data: bytes, event: Event | None) -> Iterator[Step]:
        self._backlog += data
        end = self._backlog_at + len(self._backlog)
        events = 0
        while event is not None:
            kind, offset, index = event
            if self._watcher is not None:
                # What a string contains comes before this event, but not its closing quote.
                yield from self._watch(
                    self._watcher, offset - 1 if kind == CLOSE else offset, kind == CLOSE
                )
            self._handle(kind, offset, index, end)
            events = events + 1
            if events % EVENTS_PER_STEP == 0:
                yield PAUSE
            event = self.scanner.resume()
        if self._watcher is not None:
            yield from self._watch(self._watcher, end, final=False)
            self._watcher = None if self._watcher.done else self._watcher
        self._pass_on(end if self._clampable_at is None else self._clampable_at)
        self._backlog = self._span(self._passed, end)
        self._backlog_at = self._passed
        out = self._out
        self._out = []
        yield Forward(b"".join(out))

    def _handle(self, kind: int, offset: int, index: int, end: int) -> None:
        nodes = self._plan.json.nodes
        if kind == OPEN:
            self._findings.watched += 1
            if self._findings.watched > (most := self._plan.settings.max_watched_values):
                raise over(Cap("max_watched_values", most))
            first = self._backlog[offset - self._backlog_at]
            if self._defaults is not None and nodes[index].defaults and first == ord("{"):
                self._defaults.open(nodes[index], self.scanner.path())
            elif (media := nodes[index].media) is not None and first == QUOTE:
                pointer = partial(pointer_to, self.locate(self.scanner.path()))
                watcher = Watcher(
                    media, self._plan.json, self._tally, self._findings, pointer, is_text=True
                )
                self._watcher = _FileInString(watcher)
                self._watched_to = offset + 1
            elif nodes[index].names_lane:
                if first == QUOTE:
                    self._watcher = _LaneInString(self._findings)
                    self._watched_to = offset + 1
            elif not nodes[index].may_embed_json:
                self._clampable_at = None if first in b"[{" or media else offset
            elif first == QUOTE:
                self._watcher = _JsonInString(self, index, nodes[index])
                self._watched_to = offset + 1
        elif kind == CLOSE:
            if self._clampable_at is not None:
                self._clamp(nodes[index], self._clampable_at, offset)
            elif (
                self._defaults and nodes[index].defaults and self._span(offset - 1, offset) == b"}"
            ):
                self._put_in(*self._defaults.close(self._findings.lane), offset - 1)
            self._clampable_at = self._watcher = None
        elif kind == MALFORMED:
            raise not_json(offset + len(self._bom.found), cut_short=offset == end)
        elif kind == OVER:
            raise over(self._plan.json.caps[index], self.pointer())
        else:
            raise wrong_shape(self.pointer(), nodes[index].described)

    def _watch(self, watcher: "_StringWatcher", end: int, final: bool) -> Iterable[Step]:
        start = self._watched_to
        self._watched_to = max(end, self._watched_to)
        return watcher.feed(self._span(start, self._watched_to), final=final)

    def _clamp(self, node: Node, start: int, end: int) -> None:
        written = self._span(start, end)
        quoted = written.startswith(b'"')
        text = unescape(written[1:-1]) if quoted else written
        bound = clamp(text, node, self.pointer)
        if self._defaults is not None:
            default = self._defaults.for_value(node, self.scanner.path(), text)
            bound = default if bound is None else bound
        if node.token_role and (number := read_number(text) if bound is None else bound):
            self._findings.note_tokens(node.token_role, self.scanner.path(), float(number))
        if bound is None:
            return
        if self.is_fixed(bound if written == b"null" else read_number(text)):
            raise cannot_clamp(self.pointer(), node, bound)
        self._pass_on(start)
        # Where -1 means no limit, "inf" is a word for the same, and not a number as text.
        quoted = quoted and not (node.clamp_negative and text == "inf")
        self._out.append((b'"%d"' if quoted else b"%d") % bound)
        self._passed = end
        self._findings.note_clamp(self.pointer(), bound)
        self._findings.rewritten = True

    def _put_in(self, path: Path, defaults: list[Default], end: int) -> None:
        """``end`` is the offset of an object's closing brace."""
        at = end - self._backlog_at - 1
        while at >= 0 and self._backlog[at] in b" \t\r\n":
            at -= 1
        is_empty = (self._backlog[at : at + 1] if at >= 0 else self._last_before) == b"{"
        self._pass_on(end)
        for index, default in enumerate(defaults):
            key = default.keys[0]
            place = (*path, default.keys[0])
            node = Node(clamp_max=default.amount)
            pointer = pointer_to(self.locate(place))
            if self.is_fixed(math.nan):
                raise cannot_clamp(pointer, node)
            name = json.dumps(key.decode("utf-8", "surrogatepass")).encode()
            comma = b"" if is_empty and not index else b","
            self._out.append(b"%b%b:%d" % (comma, name, default.amount))
            self._findings.note_clamp(pointer, default.amount)
            self._findings.rewritten = True

    def _pass_on(self, end: int) -> None:
        self._out.append(self._span(self._passed, end))
        self._passed = end

    def _span(self, start: int, end: int) -> bytes:
        return self._backlog[start - self._backlog_at : max(end - self._backlog_at, 0)]

    def pointer(self) -> str:
        """The place of the value that is being read."""
        return pointer_to(self.locate(self.scanner.path()))

    def inner(self, node: int, path: Path) -> "Document":
        """A document for the JSON inside the string at ``path``."""
        inner = Document(self._plan, self._findings, self._tally, node, bom=False)
        inner.locate = lambda rest: path + rest
        inner.is_fixed = lambda number: True  # there is no clean way to rewrite in there
        return inner


class _JsonInString:
    """Checks a string as the JSON inside it: MCP servers parse it where they want a list."""

    _inner: Document | None = None
    done = False

    def __init__(self, outer: Document, index: int, node: Node) -> None:
        self._new_inner = partial(outer.inner, index)
        self._node = node
        self._unescaper = Unescaper()
        self._path = outer.locate(outer.scanner.path())

    def feed(self, written: bytes, *, final: bool) -> Iterator[Step]:
        if self.done:
            return
        data = self._unescaper.feed(written, final=final)
        if self._inner is None and (data := data.lstrip(b" \t\r\n")).startswith((b"[", b"{")):
            self._inner = self._new_inner(self._path)
        try:
            if self._inner is not None:
                for _ in chain(self._inner.feed(data), self._inner.finish() if final else ()):
                    yield PAUSE
                return
        except LimitExceeded as error:
            if not is_unreadable(error.refusal):
                raise
        self.done = bool(data) or final
        if self.done and not self._node.described & STRING:
            raise wrong_shape(pointer_to(self._path), self._node.described)


class _FileInString:
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._unescaper = Unescaper()

    @property
    def done(self) -> bool:
        return self._watcher.done

    def feed(self, written: bytes, *, final: bool) -> Iterable[Step]:
        self._watcher.feed(self._unescaper.feed(written, final=final), final=final)
        return [PAUSE]


class _LaneInString:
    done = False

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._written = b""

    def feed(self, written: bytes, *, final: bool) -> Iterable[Step]:
        self._written += written[:LONGEST_WRITTEN_LANE]
        self.done = len(self._written) >= LONGEST_WRITTEN_LANE
        self._findings.lane = lane_in(b'"%b"' % self._written) if final else ""
        return ()


_StringWatcher: TypeAlias = _JsonInString | _FileInString | _LaneInString
