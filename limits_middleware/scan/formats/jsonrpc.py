"""``jsonrpc``: each call's params are checked under the rules of its method.

The envelope reads ahead. The document follows it up to the start of a call's arguments,
and waits there until the call's name is known, since keys come in any order. What
arrives meanwhile is parked, and checked once the rules have been chosen.
"""

from collections.abc import Iterator
from functools import partial

from limits_middleware.refusal import LimitExceeded
from limits_middleware.rules.table import FREE
from limits_middleware.scan.clamp import read_number
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.formats.json import FAMILIES
from limits_middleware.scan.glance import glance_at_json
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.json.document import Document, Path
from limits_middleware.scan.json.envelope import Call, Envelope, plain_call
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.steps import REPLAY, Park, Step
from limits_middleware.scan.verdict import Caller, Findings, Verdict, lane_named


class Rpc(Reader):
    """With ``mcp``, the rules are those of the tool that a ``tools/call`` names."""

    def __init__(
        self, plan: Plan, findings: Findings, headers: BodyHeaders, *, mcp: bool = False
    ) -> None:
        self._roots = plan.json.roots
        self._mcp = mcp
        self._findings = findings
        longest = max((len(name.encode()) for name in self._roots if name), default=0)
        self._envelope = Envelope(
            mcp=mcp,
            max_depth=plan.settings.max_depth,
            max_batch=plan.settings.max_batch,
            longest_name=longest,
        )
        self._tally = findings.new_tally(plan.json)
        self._document = Document(plan, findings, self._tally, FREE)
        self._document.locate = self._from_arguments
        # The server rejects a call whose argument no longer matches the header that repeats it.
        mirrored = {float(n) for n in map(read_number, headers.mirrored) if n is not None}
        self._document.is_fixed = lambda number: float(number) in mirrored
        self._checked = 0
        self._waiting = self._out_of_time = False

    @property
    def caller(self) -> Caller:
        return self._envelope.caller

    @property
    def seeks_caller(self) -> bool:
        return self._envelope.searching

    def feed(self, data: bytes) -> Iterator[Step]:
        yield from self.seek_caller(data)
        if self._waiting and self._can_choose(self._envelope.marks[0].call):
            self._waiting = False
            yield REPLAY
        yield from [Park(data)] if self._waiting else self.replay(data)

    def seek_caller(self, data: bytes) -> Iterator[Step]:
        return self._envelope.feed(data)

    def cut_off(self) -> Iterator[Step]:
        self._out_of_time = True  # no name will come, so the route's settings alone apply
        yield from self.feed(b"")

    def finish(self) -> Iterator[Step]:
        yield from self.cut_off()
        yield from self._document.finish()
        if not self._envelope.batch:
            self._findings.lane = _lane_of(self.caller, self._envelope.call.name)

    def cost(self, size: int) -> int:
        return json_cost(size, self._tally)

    def cost_of_values(self) -> int:
        return json_cost(0, self._tally)

    def replay(self, data: bytes) -> Iterator[Step]:
        marks = self._envelope.marks
        base = self._checked
        at = 0
        while marks and (cut := marks[0].offset - base) < len(data):
            yield from self._document.feed(data[at:cut])
            self._checked = base + cut
            at = cut
            mark = marks[0]
            if mark.refusal is not None:
                raise LimitExceeded(mark.refusal)
            if not self._can_choose(mark.call):
                self._waiting = True
                yield Park(data[at:])
                return
            self._document.scanner.jump(self._root_for(marks.popleft().call))
        self._checked = base + len(data)
        yield from self._document.feed(data[at:])

    def _can_choose(self, call: Call) -> bool:
        return self._out_of_time or self._envelope.settled(call)

    def _root_for(self, call: Call) -> int:
        return _root_for(self._roots, call.method, call.name, self._mcp)

    def _from_arguments(self, path: Path) -> Path:
        prefix = (b"params", b"arguments") if self._mcp else (b"params",)
        inside = path[1:] if self._envelope.batch else path
        return inside[len(prefix) :] if inside[: len(prefix)] == prefix else path


def _root_for(roots: dict[str | None, int], method: str | None, name: str | None, mcp: bool) -> int:
    if mcp and method != "tools/call":
        return FREE
    return roots.get(name if mcp else method, roots[None])


def glance_at_call(mcp: bool, plan: Plan, body: bytes) -> Verdict | None:
    call = plain_call(body, mcp)
    if call is None:
        return None
    caller, method, name, offset = call
    root = _root_for(plan.json.roots, method, name, mcp) if offset else FREE
    return glance_at_json(plan, body, root, offset, caller, _lane_of(caller, name))


def _lane_of(caller: Caller, tool: str | None) -> str:
    return lane_named(tool) if caller.is_tool_call else ""


FORMAT = Format(
    Rpc, FAMILIES | {"rpc"}, "methods", dialect="jsonrpc", glance=partial(glance_at_call, False)
)
