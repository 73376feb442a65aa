"""The tokens of a call to a model: estimated from its request, and read from its answer."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from limits_middleware.quotas.usage import (
    ERRORS,
    ONLY_COUNTED,
    ROLES,
    final_total,
    read_and_written,
)
from limits_middleware.refusal import LimitExceeded
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.options import ROUTE_SETTINGS, RouteSettings
from limits_middleware.rules.paths import parse_path
from limits_middleware.rules.rule import BoundRule, Rule
from limits_middleware.rules.table import Table
from limits_middleware.scan.formats import json
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection
from limits_middleware.scan.json.document import Document
from limits_middleware.scan.plan import Plan, Reader
from limits_middleware.scan.steps import PAUSE, Step
from limits_middleware.scan.verdict import Findings, Tokens

_EVENTS = BodyHeaders(types=(b"text/event-stream",))

_LINES = (b"application/x-ndjson", b"application/jsonl")
_LINE_END = re.compile(rb"[\r\n]")
_DATA = b"data:"
_MAX_NUMBER_CHARS = 1000
_MAX_DEPTH = 1000


def estimate(request: Tokens, expected_output: int) -> int:
    """``expected_output`` is for a request that names no limit to its output."""
    outputs = [number for number in request.all("output") if number > 0]
    return request.of_text + (sum(outputs) or expected_output) * max(request.most("times"), 1)


class Meter:
    """Reads an answer, which may be compressed, and keeps none of it.

    After each ``add``, call ``step`` until it returns False.
    """

    _answer: Inspection | None = None
    _steps: Iterator[Step] = iter(())
    _is_stream = _is_socket = _has_failed = False
    _reported = 0
    """On a WebSocket: the tokens of the answers that have ended."""

    def __init__(self, request: Tokens) -> None:
        self.text = request.of_text

    def begin(self, headers: BodyHeaders, *, failed: bool = False) -> None:
        is_events = headers.media_type in (_EVENTS.media_type, *_LINES)
        self._answer = Inspection(_plan(is_events), headers._replace(length=0))
        self._is_stream = is_events or failed
        self._has_failed = failed

    def add(self, data: bytes) -> None:
        if self._answer is not None:
            self._steps = self._answer.feed(data)

    def add_message(self, text: str) -> None:
        """A WebSocket's messages are read as a stream's events are."""
        self._finish()
        if self._answer is None:
            self._is_socket = True
            self.begin(_EVENTS)
        self.add(b"%b%b\n" % (_DATA, _LINE_END.sub(b" ", text.encode("utf-8", "surrogatepass"))))

    def step(self) -> bool:
        if next(self._steps, None) is not None:
            return True
        if self._is_socket and (total := final_total(self._found())):
            self._reported = self._reported + total
            self._answer = None
            self.text = 0
        return False

    @property
    def is_up_to_date(self) -> bool:
        """Whether a WebSocket's latest answer has ended, and said what it used."""
        return self._is_socket and self._answer is None

    def hand_over(self) -> tuple[int, Inspection | None]:
        """What is under way on a WebSocket, for ``take_over`` by its next message's meter."""
        self._finish()
        under_way = (self.text, self._answer)
        self.text = 0
        self._answer = None
        self._is_socket = True
        return under_way

    def take_over(self, text: int, answer: Inspection | None) -> None:
        self.text = self.text + text
        self._answer = answer
        self._is_socket = self._is_stream = True

    def end(self, *, failed: bool) -> None:
        """The app has returned, raised, or been cancelled. With no answer, it has read the text."""
        self._is_stream |= self._answer is None or failed
        self._has_failed |= failed

    def used(self) -> int | None:
        """What the answer says that it used; else an estimate; None if nothing can be said."""
        self._finish()  # The client may have left while a piece was being sent.
        found = self._found()
        total = final_total(found)
        if total:
            return self._reported + total
        if found.all(ONLY_COUNTED):
            return 0
        read, written = read_and_written(found)
        written = written or found.of_text
        if not (read or written):
            if self._has_failed or self._says_error():
                return self._reported
            if not self._is_stream:
                return None  # Such as a batch, whose work is done later.
        return self._reported + (read or self.text) + written

    def _says_error(self) -> bool:
        caps = self._answer.verdict().usage(UNLIMITED) if self._answer else ()
        return any(cap.rule == "max_count" for cap, _ in caps)

    def _finish(self) -> None:
        while self.step():
            pass

    def _found(self) -> Tokens:
        return (self._answer and self._answer.verdict().tokens) or Tokens()


@cache
def _plan(of_events: bool) -> Plan:
    given: dict[str, Any] = {
        key: option.off if option.unit else option.default for key, option in ROUTE_SETTINGS.items()
    }
    settings = replace(
        RouteSettings(**given), max_number_chars=_MAX_NUMBER_CHARS, max_depth=_MAX_DEPTH
    )
    table = Table(settings)
    rule = Rule(any_shape=True)
    rules = [BoundRule(path, parse_path(path), {}, rule, role) for path, role in ROLES.items()]
    # These are counted against a cap that is never reached, which shows that they are there.
    counted = {"max_count": UNLIMITED - 1}
    rules += [BoundRule(path, parse_path(path), counted, rule) for path in ERRORS]
    table.add_rules(None, rules)
    format = replace(json.FORMAT, reader=_Events) if of_events else json.FORMAT
    return Plan(settings, format, table, Table(), None, UNLIMITED)


class _Events(Reader):
    """Server-sent events or JSON Lines. It scans the data of each as JSON, and skips what isn't."""

    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        self._plan = plan
        self._findings = findings
        self._tally = findings.new_tally(plan.json)
        self._prefix = b"" if headers.media_type in _LINES else _DATA
        self._start: bytes | None = b""
        """The first bytes of the line, until they have told whether it is data."""
        self._document: Document | None = None

    def feed(self, data: bytes) -> Iterator[Step]:
        for index, line in enumerate(_LINE_END.split(data)):
            if index:
                self._start = b""
                self._document = None
            missing = 0
            if self._start is not None and line:
                missing = len(self._prefix) - len(self._start)
                self._start += line[:missing]
                if self._start == self._prefix:
                    plan = self._plan
                    self._document = Document(
                        plan, self._findings, self._tally, plan.root, bom=False
                    )
                    self._start = None
            if self._document is not None and (piece := line[missing:]):
                try:
                    yield from (PAUSE for _ in self._document.feed(piece))
                except LimitExceeded:
                    self._document = None
