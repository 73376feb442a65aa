"""``jsonl``: each line is a document under the route's rules."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import replace

from limits_middleware.refusal import LimitExceeded, Refusal, past
from limits_middleware.rules.options import TOTALS
from limits_middleware.rules.table import VALUES, Cap
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.decode.transcode import BomSkipper
from limits_middleware.scan.formats.json import FAMILIES
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.json.document import Document
from limits_middleware.scan.plan import Format, Plan, Reader
from limits_middleware.scan.steps import DISCARD, REPLAY, Forward, Park, Step
from limits_middleware.scan.verdict import Findings, SkippedLine

_EMPTY_LINES = re.compile(rb"(?:\r?\n)++")


def _on_line(refusal: Refusal, line: int, offset: int) -> Refusal:
    """Place a document's refusal in the body, given where its line starts."""
    if refusal.offset is None:
        detail = f"Line {line}: {refusal.detail.replace('The body', 'the record', 1)}"
        return replace(refusal, line=line, detail=detail)
    detail = f"Line {line} is not valid JSON, from its byte {refusal.offset}."
    detail += " Send one UTF-8 document on each line, ended by LF or CRLF."
    return replace(refusal, line=line, detail=detail, offset=offset + refusal.offset)


class Lines(Reader):
    def __init__(self, plan: Plan, findings: Findings, headers: BodyHeaders) -> None:
        self._plan = plan
        self._findings = findings
        self._tally = findings.new_tally(plan.json)
        self._max_line = plan.settings.max_line
        self._skips = plan.settings.oversized_lines == "skip"
        # These caps start again on each line; ``_peaks`` has their largest measure.
        slots = [slot for slot, cap in enumerate(plan.json.caps) if cap.rule in TOTALS]
        self._restarting = (VALUES, *slots)
        self._peaks = array("q", [-1]) * len(self._tally)
        for slot in self._restarting:
            self._peaks[slot] = 0
        self._line = 1
        self._records = 0
        self._longest = 0
        self._values = 0
        self._offset = 0  # of the line
        self._sent_from = self._sent_to = 0  # the line's offsets, in the encoding that was sent
        self._skipped_bytes = 0
        self._return = b""  # a CR that may be the start of a line end
        self._start_line()

    def _start_line(self) -> None:
        self._bom = BomSkipper()  # on any line, since files get joined
        self._length = self._scanned = 0
        self._document: Document | None = None
        self._lead = 0
        self._parked = False

    def feed(self, data: bytes) -> Iterator[Step]:
        data = self._return + data
        self._return = b""
        at = 0
        while (end := data.find(b"\n", at)) >= 0:
            is_at_a_start = not (self._length or self._bom.start or self._bom.decided)
            if is_at_a_start and (size := self._cross_lines(data, at)):
                crossed = data[at : at + size]
                at = at + size
                self._offset += size
                self._sent_from = self._count_sent(crossed)
                yield Forward(crossed)
                continue
            stop = end - 1 if data.endswith(b"\r", at, end) else end
            yield from self._take(data[at:stop], data[stop : end + 1])
            at = end + 1
        if data.endswith(b"\r"):
            data = data[:-1]
            self._return = b"\r"
        yield from self._take(data[at:], None)

    def _cross_lines(self, data: bytes, at: int) -> int:
        """Take the whole lines that need nothing done, all at once. Returns their bytes."""
        cross = self._plan.lines
        if cross is None:
            gap = _EMPTY_LINES.match(data, at)
            self._line += gap[0].count(b"\n") if gap else 0
            return gap.end() - at if gap else 0
        room = self._plan.settings.max_lines - self._records
        size, lines, records, values, longest = cross(
            self._tally, self._peaks, self._plan.root, data, at, self._max_line, room
        )
        self._line += lines
        self._records += records
        self._values += values
        self._longest = max(self._longest, longest)
        return size

    def finish(self) -> Iterator[Step]:
        yield from self._take(b"", self._return)
        for slot in self._restarting:
            self._tally[slot] = self._peaks[slot]
        self._findings.note_use(Cap("max_line", self._max_line), self._longest)
        self._findings.note_use(Cap("max_lines", self._plan.settings.max_lines), self._records)

    def cost(self, size: int) -> int:
        return json_cost(max(size - self._skipped_bytes, 0), self._tally, self._values)

    def cost_of_values(self) -> int:
        """An app parses one line at a time, so this is the share of the line that has most."""
        most = max(self._peaks[VALUES], self._tally[VALUES])
        return json_cost(0, self._tally, self._values) * most // max(self._values, 1)

    def _take(self, data: bytes, line_end: bytes | None) -> Iterator[Step]:
        """The next part of a line, and its end if that has come."""
        self._count_sent(data + (line_end or b""))
        data = self._bom.skip(data, final=line_end is not None)
        room = self._max_line - self._length
        self._length += len(data)
        if len(data) > room:
            if not self._skips:
                yield from self.replay(data[:room])
                raise LimitExceeded(self._too_long())
            if self._parked:
                self._parked = False
                yield DISCARD
        elif self._skips and line_end is None:
            # Nothing in a line counts until it is known to stay.
            self._parked = self._parked or bool(data)
            yield Park(data)
        else:
            if self._parked:
                yield REPLAY
            yield from self.replay(data)
        if line_end is not None:
            yield from self._end_line(line_end)

    def replay(self, data: bytes) -> Iterator[Step]:
        bom = self._bom.found if data and not self._scanned else b""
        self._scanned += len(data)
        space = b""
        if self._document is None:
            text = data.lstrip(b" \t\r")
            space = data[: len(data) - len(text)]
            data = text
            self._lead += len(space)
            if not data:
                yield Forward(bom + space)
                return
            self._start_record()
        assert self._document is not None
        if bom or space:
            yield Forward(bom + space)
        try:
            yield from self._document.feed(data)
        except LimitExceeded as error:
            raise self._placed(error) from None

    def _start_record(self) -> None:
        self._records += 1
        if self._records > self._plan.settings.max_lines:
            refusal = past("max_lines", self._plan.settings.max_lines)
            raise LimitExceeded(replace(refusal, line=self._line))
        self._document = Document(
            self._plan, self._findings, self._tally, self._plan.root, bom=False
        )

    def _end_line(self, line_end: bytes) -> Iterator[Step]:
        size = len(self._bom.found) + self._length + len(line_end)
        if self._length > self._max_line:
            reason = self._too_long().detail
            length = self._sent_to - self._sent_from
            self._findings.note_skip(SkippedLine(self._line, self._sent_from, length, reason))
            self._skipped_bytes += size
            line_end = b""
        elif self._document is not None:
            try:
                yield from self._document.finish()
            except LimitExceeded as error:
                raise self._placed(error) from None
            tally = self._tally
            self._values += tally[VALUES]
            self._longest = max(self._longest, self._length)
            for slot in self._restarting:
                self._peaks[slot] = max(self._peaks[slot], tally[slot])
                tally[slot] = 0
        elif not self._length:
            line_end = self._bom.found + line_end
        self._line += 1
        self._offset += size
        self._sent_from = self._sent_to
        self._findings.watched = 0
        self._start_line()
        yield Forward(line_end)

    def _count_sent(self, data: bytes) -> int:
        sent_as = self._findings.sent_as
        self._sent_to = (self._sent_to or sent_as.bom) + sent_as.size(data)
        return self._sent_to

    def _too_long(self) -> Refusal:
        refusal = past("max_line", self._max_line, subject=f"Line {self._line}")
        return replace(refusal, line=self._line)

    def _placed(self, error: LimitExceeded) -> LimitExceeded:
        refusal = error.refusal
        if refusal.offset is not None:
            refusal = replace(refusal, offset=refusal.offset + self._lead + len(self._bom.found))
        return LimitExceeded(_on_line(refusal, self._line, self._offset))


FORMAT = Format(Lines, FAMILIES | {"lines"}, "fields", media_type=b"application/x-ndjson")
