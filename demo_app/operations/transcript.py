"""Compiling a conversation, which is first cut into segments that fit the fragment caps."""

from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import Self

from pydantic import model_validator

from demo_app.operations.base import Context, Result, Text, Whole, Words, operation
from demo_app.operations.fitting import COMPILE_RULES, Compile, fill
from demo_app.operations.ingest import read_files, read_lines
from demo_app.operations.turns import turns
from demo_app.store.sources import Source
from limits_middleware import Rule, limits

_SHORT_TURN = 200  # bytes; "yes" means something new each time
_SKIPS_IN_BRIEF = 3


class CompileTranscript(Compile):
    transcript: Text | None = None
    """At most {MAX_TRANSCRIPT_BYTES}."""
    path: Words | None = None
    """In place of transcript: up to {MAX_NAME_BYTES} that name a file under an ingest root."""
    offset: Whole | None = None
    """Read a file of any size in batches: 0 at first, and then each next_offset."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.transcript is None) == (self.path is None):
            raise ValueError("give either transcript or path")
        if self.offset is not None and self.path is None:
            raise ValueError("offset is for a path")
        return self


@operation(
    CompileTranscript,
    COMPILE_RULES
    | {
        "transcript": Rule(max_bytes=limits.MAX_TRANSCRIPT_BYTES, cost=limits.TRANSCRIPT_COST),
        "path": Rule(max_bytes=limits.MAX_NAME_BYTES, cost=limits.TRANSCRIPT_COST),
    },
    "adds",
    max_body=limits.MAX_COMPILE_BODY_BYTES,
)
def compile_transcript(context: Context, given: CompileTranscript) -> Result:
    """As compile_context, for a coding agent's JSON Lines, or User: and Assistant: turns.
    The last turn is taken first. Give offset for a file over {MAX_TRANSCRIPT_BYTES}."""
    text, result = _read(context, given)
    segments = _segments(context, text.removeprefix("\ufeff").replace("\r\n", "\n"))
    del text
    context.require(len(segments), "MAX_FRAGMENTS", "/path" if given.path else "/transcript")
    pieces = [Source(segment, workspace=given.where) for segment in segments]
    last = len(pieces) - 1
    repeatable = {last} | {i for i, part in enumerate(segments) if len(part) <= _SHORT_TURN}
    priorities = [index == last for index in range(len(pieces))]
    if not given.brief:
        result["segments"] = [{"index": i, "bytes": len(part)} for i, part in enumerate(segments)]
    return {"context": fill(context, given, pieces, priorities, repeatable), **result}


def _read(context: Context, given: CompileTranscript) -> tuple[str, Result]:
    if given.path is None:
        return given.transcript or "", {}
    if given.offset is None:
        [data] = read_files(context, {"/path": given.path}, "MAX_TRANSCRIPT_BYTES").values()
        return data.decode(), {}
    batch = read_lines(context, given.path, given.offset)
    listed = _SKIPS_IN_BRIEF if given.brief else context.limits["MAX_IMPORT_SKIPS"]
    return batch.text, {
        "next_offset": batch.end if batch.has_more else None,
        "end_offset": batch.end,
        "skipped": batch.skipped[:listed],
        "skipped_count": len(batch.skipped),
    }


def _segments(context: Context, text: str) -> list[bytes]:
    cap = context.limits["MAX_FRAGMENT_BYTES"]
    most = context.limits["MAX_FRAGMENTS"]
    # One buffer and its ends, since a million tiny turns would be costly as objects.
    said = bytearray()
    ends = array("Q", [0])
    for part in (part for turn in turns(text) for part in _cut(turn.encode(), cap)):
        said += part + b"\n"
        ends.append(len(said))
    if len(ends) - 1 > most:
        # Any two neighbours end up larger than this together, so there can't be too many.
        size = min(2 * len(said) // max(most - 2, 1) + 1, cap)
        merged = array("Q", [0])
        for start, end in pairwise(ends[:-1]):
            if end - 1 - merged[-1] > size and start > merged[-1]:
                merged.append(start)
        ends = merged + ends[-2:]  # the last turn stays by itself
    return [bytes(said[start : end - 1]) for start, end in pairwise(ends)]


def _cut(turn: bytes, cap: int) -> Iterator[bytes]:
    start = 0
    while start < len(turn):
        end = start + max(cap, 4)
        while end < len(turn) and turn[end] & 0xC0 == 0x80:  # inside a character
            end -= 1
        yield turn[start:end]
        start = end
