"""MCP and JSON-RPC: each call's arguments are checked under the rules of its tool or method.

The envelope reads ahead. The document follows it up to the start of a call's arguments,
and waits there until the call's name is known, since keys come in any order. What
arrives meanwhile is set aside, and checked once the rules have been chosen.
"""

from collections.abc import Iterator

from limits_middleware.rules.table import FREE
from limits_middleware.scan.document import Document, Path
from limits_middleware.scan.envelope import Call, Envelope
from limits_middleware.scan.plan import Findings, Plan, SetAside, Step, TakeBack
from limits_middleware.scan.problems import malformed

_ENVELOPE_STEP = 8192  # a batch of tiny members costs far more per byte than a document


class Rpc:
    def __init__(self, plan: Plan, findings: Findings, mirrored: tuple[str, ...]) -> None:
        self._roots = plan.table.roots
        self._mcp = plan.settings.format == "mcp"
        longest = max((len(name.encode()) for name in self._roots if name), default=0)
        self.envelope = Envelope(
            mcp=self._mcp, max_depth=plan.settings.max_depth, longest_name=longest
        )
        self._document = Document(plan, findings, FREE)
        self._document.locate, self._document.mirrored = self._from_arguments, mirrored
        self._checked = 0
        self._waiting = self._out_of_time = False

    def feed(self, data: bytes) -> Iterator[Step]:
        yield from self.read_ahead(data)
        if self._waiting and self._can_choose(self.envelope.marks[0].call):
            self._waiting = False
            yield TakeBack(self._check)
        if self._waiting:
            yield SetAside(data)
        else:
            yield from self._check(data)

    def read_ahead(self, data: bytes) -> Iterator[Step]:
        step = _ENVELOPE_STEP if self.envelope.batch or not self._checked else len(data) or 1
        for start in range(0, len(data), step):
            self.envelope.feed(data[start : start + step])
            yield b""

    def catch_up(self) -> Iterator[Step]:
        """No name will come in time: check what waits under the route's settings alone."""
        self._out_of_time = True
        yield from self.feed(b"")

    def finish(self) -> Iterator[Step]:
        yield from self.catch_up()
        yield self._document.end()

    def _check(self, data: bytes) -> Iterator[Step]:
        marks, base, at = self.envelope.marks, self._checked, 0
        while marks and (cut := marks[0].offset - base) < len(data):
            yield self._document.check(data[at:cut])
            self._checked, at, mark = base + cut, cut, marks[0]
            if mark.repeated:
                detail = f'The message has more than one "{mark.repeated}".'
                raise malformed(detail, mark.offset)
            if not self._can_choose(mark.call):
                self._waiting = True
                yield SetAside(data[at:])
                return
            self._document.scanner.jump(self._root_for(marks.popleft().call))
        self._checked = base + len(data)
        yield self._document.check(data[at:])

    def _can_choose(self, call: Call) -> bool:
        return self._out_of_time or self.envelope.settled(call)

    def _root_for(self, call: Call) -> int:
        if self._mcp and call.method != "tools/call":
            return FREE
        return self._roots.get(call.name if self._mcp else call.method, self._roots[None])

    def _from_arguments(self, path: Path) -> Path:
        prefix = (b"params", b"arguments") if self._mcp else (b"params",)
        inside = path[self.envelope.batch :]
        return inside[len(prefix) :] if inside[: len(prefix)] == prefix else path
