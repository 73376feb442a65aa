"""Compiling a conversation, which is first cut into segments that fit the fragment caps."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Self

import orjson
from pydantic import model_validator

from demo_app.operations.base import NAME, Context, Result, Text, Words, operation
from demo_app.operations.compile import COMPILE_RULES, Compile, fill
from demo_app.operations.ingest import read_files
from demo_app.store.sources import Source
from limits_middleware import Rule, limits

_TURN_START = re.compile(r"^(?=(?:user|assistant|system|tool):)", re.IGNORECASE | re.MULTILINE)


class CompileTranscript(Compile):
    transcript: Text | None = None
    path: Words | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.transcript is None) == (self.path is None):
            raise ValueError("give either transcript or path")
        return self


@operation(
    CompileTranscript,
    COMPILE_RULES | {"transcript": Rule(max_bytes=limits.MAX_TRANSCRIPT_BYTES), "path": NAME},
    max_body=limits.MAX_COMPILE_BODY_BYTES,
)
def compile_transcript(context: Context, given: CompileTranscript) -> Result:
    """As compile_context, for JSON Lines of role and content, or User: and Assistant: turns."""
    text = given.transcript or ""
    if given.path is not None:
        text = read_files(context, {"/path": given.path}, "MAX_TRANSCRIPT_BYTES")["/path"]
    segments = _segments(context, text.removeprefix("\ufeff").replace("\r\n", "\n"))
    context.require(len(segments), "MAX_FRAGMENTS", "/path" if given.path else "/transcript")
    pieces = [Source(segment.decode()) for segment in segments]
    return {
        "context": fill(context, given, pieces, [0] * len(pieces)),
        "segments": [{"index": index, "bytes": len(part)} for index, part in enumerate(segments)],
    }


def _segments(context: Context, text: str) -> list[bytes]:
    cap, most = context.limits["MAX_FRAGMENT_BYTES"], context.limits["MAX_FRAGMENTS"]
    parts = [part for turn in _turns(text) for part in _cut(turn.encode(), cap)]
    if len(parts) <= most:
        return parts
    # Any two neighbours end up larger than this together, so there can't be too many.
    size = min(2 * sum(len(part) + 1 for part in parts) // max(most - 1, 1) + 1, cap)
    merged = [bytearray(parts[0])]
    for part in parts[1:]:
        if len(merged[-1]) + 1 + len(part) <= size:
            merged[-1] += b"\n" + part
        else:
            merged.append(bytearray(part))
    return [bytes(segment) for segment in merged]


def _turns(text: str) -> Iterator[str]:
    is_json_lines = text.lstrip().startswith("{")
    turns = map(_json_turn, text.split("\n")) if is_json_lines else _TURN_START.split(text)
    return (turn.strip() for turn in turns if turn and not turn.isspace())


def _json_turn(line: str) -> str:
    """A line that is anything more than a role and its text is kept as it is."""
    with suppress(orjson.JSONDecodeError):
        match orjson.loads(line):
            case {"role": str(role), "content": str(content), **rest} if not rest:
                return f"{role.capitalize()}: {content}"
    return line


def _cut(turn: bytes, cap: int) -> Iterator[bytes]:
    start = 0
    while start < len(turn):
        end = start + max(cap, 4)
        while end < len(turn) and turn[end] & 0xC0 == 0x80:  # inside a character
            end -= 1
        yield turn[start:end]
        start = end
