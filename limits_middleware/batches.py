"""JSON Lines in bounded batches, for apps: from a file, or from a request's stream."""

import codecs
import json
import os
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from anyio.lowlevel import checkpoint

from limits_middleware.limits import Limit
from limits_middleware.refusal import Refusal
from limits_middleware.rules.names import LimitTable
from limits_middleware.scan.decode.transcode import AS_UTF8, SentAs
from limits_middleware.scan.problems import unreadable_encoding
from limits_middleware.scan.verdict import SkippedLine

_CR_ALONE = "These lines end with CR alone. Save them with LF or CRLF."
_READ_SIZE = 256 * 1024
_STEP_BYTES = 4096
_LINE_SLACK = len(codecs.BOM_UTF8) + 1  # a BOM and a CR don't count towards a line's cap


@dataclass(slots=True)
class Batch:
    """Records, with the lines among them that were stepped over."""

    next_offset: int
    """The byte to resume from, once this batch is dealt with."""
    events: list[Any] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    """Each event's line number, counted from where reading began."""
    offsets: list[int] = field(default_factory=list)
    """The byte where each event's line starts."""
    skipped: list[SkippedLine] = field(default_factory=list)


def read_batches(
    source: str | os.PathLike[str] | BinaryIO,
    offset: int = 0,
    *,
    growing: bool = False,
    limits: Mapping[str, Limit] | None = None,
) -> Iterator[Batch]:
    """Read a JSON Lines file from ``offset``, under the caps in ``limits`` (``policy.limits``).

    A last line without its newline is read if it is a whole record, and otherwise left for
    the next call. With ``growing`` it is always left, since ``12`` may yet become ``123``.
    """
    if isinstance(source, str | os.PathLike):
        with open(source, "rb") as file:
            yield from read_batches(file, offset, growing=growing, limits=limits)
        return
    reader = _Reader(offset, limits)
    if offset or source.seekable():
        source.seek(offset)
    while chunk := source.read(_READ_SIZE):
        yield from reader.feed(chunk)
    yield from reader.finish(take_whole=not growing, report_rest=False)


async def aread_batches(
    chunks: AsyncIterable[bytes],
    offset: int = 0,
    *,
    limits: Mapping[str, Limit] | None = None,
    dropped: Iterable[SkippedLine] = (),
    sent_as: SentAs = AS_UTF8,
) -> AsyncIterator[Batch]:
    """Read JSON Lines from a stream, such as ``request.stream()``, that starts at ``offset``.

    Give ``scope["limits"].skipped_lines`` as ``dropped``: they are then reported in their
    places, and line numbers and offsets are those of the body that the client sent. For UTF-16
    and UTF-32, that takes ``scope["limits"].sent_as`` too.
    """
    reader = _Reader(offset, limits, sent_as)
    reader.dropped = {line.line: line for line in dropped}
    async for chunk in chunks:
        for start in range(0, len(chunk), _STEP_BYTES):
            for batch in reader.feed(chunk[start : start + _STEP_BYTES]):
                yield batch
            await checkpoint()  # blank lines fill no batch, so the caller would never get to wait
    for batch in reader.finish(take_whole=True, report_rest=True):
        yield batch


class _Reader:
    def __init__(
        self, offset: int, limits: Mapping[str, Limit] | None, sent_as: SentAs = AS_UTF8
    ) -> None:
        table = LimitTable({}) if limits is None else limits
        self._max_bytes = table["MAX_BATCH_BYTES"]
        self._max_events = table["MAX_BATCH_EVENTS"]
        # A line that no batch could hold is too long as well.
        self._max_line = min(table["MAX_JSONL_LINE_BYTES"], self._max_bytes)
        self._batch = Batch(offset)
        self._batch_bytes = 0
        self._reported = offset
        self._number = 1
        self._length = 0
        self._sent_as = sent_as
        self._sent = sent_as.bom
        """The line's bytes, as they were sent."""
        self._line = bytearray()
        self.dropped: dict[int, SkippedLine] = {}

    def feed(self, chunk: bytes) -> Iterator[Batch]:
        at = 0
        while at < len(chunk):
            if self._number in self.dropped:
                yield from self._add_dropped()
            end = chunk.find(b"\n", at) + 1 or len(chunk)
            self._line += chunk[
                at : min(end, at + self._max_line + _LINE_SLACK + 2 - len(self._line))
            ]
            self._length += end - at
            self._sent += self._sent_as.size(chunk[at:end])
            at = end
            if chunk.endswith(b"\n", 0, end):
                yield from self._add(*self._parse())

    def finish(self, *, take_whole: bool, report_rest: bool) -> Iterator[Batch]:
        if self._length:
            size, event, problem = self._parse()
            is_whole = (size and problem is None) or problem == _CR_ALONE
            if report_rest or (take_whole and is_whole):
                yield from self._add(size, event, problem)
        yield from self._add_dropped()
        if self._batch.next_offset > self._reported:
            yield self._batch

    def _add_dropped(self) -> Iterator[Batch]:
        while line := self.dropped.pop(self._number, None):
            self._sent = line.length
            yield from self._add(0, None, line.reason)

    def _parse(self) -> tuple[int, Any, str | None]:
        """The record's size (0 for a blank line) and value, or what is wrong with it."""
        line = self._line
        if not self._batch.next_offset and _is_wide(line):
            raise unreadable_encoding("These JSON Lines are UTF-16 or UTF-32. Save them as UTF-8.")
        start = len(codecs.BOM_UTF8) if line.startswith(codecs.BOM_UTF8) else 0
        end = len(line) - line.endswith(b"\n")
        end -= line.endswith(b"\r", start, end)
        if end - start > self._max_line or self._length > len(line):
            return 0, None, Refusal.over(self._max_line, subject="The line").detail
        del line[end:], line[:start]
        if not line or line.isspace():
            return 0, None, None
        try:
            return len(line), json.loads(line.decode("utf-8", "surrogatepass")), None
        except UnicodeDecodeError as error:
            return 0, None, f"The line is not UTF-8, from its byte {error.start}."
        except json.JSONDecodeError as error:
            if "\r" in error.doc[: error.pos] and error.msg == "Extra data":
                return 0, None, _CR_ALONE
            return 0, None, f"The line is not valid JSON: {error.msg}, at column {error.colno}."
        except (ValueError, RecursionError):
            return 0, None, "The line is nested too deeply, or has a number with too many digits."

    def _add(self, size: int, event: Any, problem: str | None) -> Iterator[Batch]:
        if self._batch_bytes + size > self._max_bytes:
            yield self._close()
        batch = self._batch
        if problem is not None:
            batch.skipped.append(SkippedLine(self._number, batch.next_offset, self._sent, problem))
        elif size:
            batch.events.append(event)
            batch.lines.append(self._number)
            batch.offsets.append(batch.next_offset)
        batch.next_offset += self._sent
        self._sent = 0
        self._batch_bytes += size
        self._number = self._number + 1
        self._length = 0
        self._line = bytearray()
        if max(len(batch.events), len(batch.skipped)) >= self._max_events:
            yield self._close()

    def _close(self) -> Batch:
        batch = self._batch
        self._reported = self._batch.next_offset
        self._batch = Batch(batch.next_offset)
        self._batch_bytes = 0
        return batch


def _is_wide(first_line: bytearray) -> bool:
    """Offsets into such a file would split its characters. A damaged first line is not one."""
    start = first_line[:64]
    mostly_ascii = len(start) // 4 < start.count(0) < len(start) - 1
    return start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or mostly_ascii
