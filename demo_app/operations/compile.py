"""Compiling fragments into a context that fits a token budget, and reading back what didn't."""

import binascii
from collections.abc import Sequence
from typing import Self

from pydantic import Field, field_validator, model_validator

from demo_app.errors import Problem
from demo_app.operations.base import (
    METADATA,
    NAME,
    QUERY,
    Arguments,
    Context,
    Metadata,
    Result,
    Text,
    Whole,
    Words,
    operation,
)
from demo_app.operations.ingest import read_files
from demo_app.operations.language import terms
from demo_app.store import facts, sources
from demo_app.store.sources import Source
from limits_middleware import Rule, limits

COMPILE_RULES = {"query": QUERY, "token_budget": Rule(clamp_max=limits.MAX_TOKEN_BUDGET)}
_SEPARATOR = "\n\n"
_CHARS_PER_TOKEN = 4  # an estimate that needs no tokenizer


class Media(Arguments):
    mime: Words
    bytes_b64: Text

    @field_validator("bytes_b64")
    @classmethod
    def _is_base64(cls, text: str) -> str:
        try:  # the base64 command wraps its lines
            binascii.a2b_base64(text.replace("\n", "").replace("\r", ""), strict_mode=True)
        except ValueError:
            raise ValueError("it is not base64") from None
        return text


class Fragment(Arguments):
    content: Text | None = None
    path: Words | None = None
    media: Media | None = None
    metadata: Metadata | None = None
    priority: float = Field(default=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.content is None) == (self.path is None) and not (self.media and self.path is None):
            raise ValueError("give either content or path")
        return self


class Compile(Arguments):
    query: Words
    token_budget: Whole = Field(ge=0)


class CompileContext(Compile):
    fragments: list[Fragment] = Field(fail_fast=True)


@operation(
    CompileContext,
    COMPILE_RULES
    | {
        "fragments": Rule(max_items=limits.MAX_FRAGMENTS),
        "fragments[*].content": Rule(max_bytes=limits.MAX_FRAGMENT_BYTES),
        "fragments[*].path": Rule(
            max_bytes=limits.MAX_NAME_BYTES, max_count=limits.MAX_INGEST_FILES
        ),
        "fragments[*].metadata": METADATA,
        "fragments[*].media.mime": NAME,
        "fragments[*].media.bytes_b64": Rule(
            max_bytes=limits.MAX_MEDIA_BYTES,
            max_total_bytes=limits.MAX_TOTAL_MEDIA_BYTES,
            max_pixels=limits.MAX_MEDIA_PIXELS,
            only_images=False,  # media may be any bytes
        ),
    },
    max_body=limits.MAX_COMPILE_BODY_BYTES,
)
def compile_context(context: Context, given: CompileContext) -> Result:
    """Fit fragments into a token budget. What is left out, and all media, gets a handle."""
    pointers = [f"/fragments/{index}/path" for index in range(len(given.fragments))]
    paths = {at: f.path for at, f in zip(pointers, given.fragments, strict=True) if f.path}
    texts = read_files(context, paths, "MAX_INGEST_FILE_BYTES")
    pieces = []
    for at, fragment in zip(pointers, given.fragments, strict=True):
        media = (fragment.media.mime, fragment.media.bytes_b64) if fragment.media else ()
        pieces.append(
            Source(texts.get(at, fragment.content or ""), fragment.metadata or {}, *media)
        )
    return fill(context, given, pieces, [fragment.priority for fragment in given.fragments])


def fill(
    context: Context, given: Compile, pieces: Sequence[Source], priorities: Sequence[float]
) -> Result:
    """Deterministic: drop duplicates, rank, take what fits, and keep the order of the input."""
    words, truncated = terms(given.query, context.limits["MAX_QUERY_TERMS"])
    shown = [_shown(piece) for piece in pieces]
    tokens = [-(-(len(text) + len(_SEPARATOR)) // _CHARS_PER_TOKEN) for text in shown]
    first: dict[tuple[str, str | None], int] = {}
    originals = [first.setdefault((p.text, p.bytes_b64), i) for i, p in enumerate(pieces)]
    priority = dict.fromkeys(first.values(), float("-inf"))
    for original, value in zip(originals, priorities, strict=True):
        priority[original] = max(priority[original], value)

    def rank(index: int) -> tuple[float, int]:
        text = pieces[index].text.lower()
        return -priority[index], -sum(word in text for word in words)

    room, included = given.token_budget, set()
    for index in sorted(priority, key=rank):
        if tokens[index] <= room:
            room -= tokens[index]
            included.add(index)
    stored = {i: pieces[i] for i in priority if i not in included or pieces[i].mime}
    if stored:
        with context.database.write() as db:
            for piece in stored.values():
                sources.put(db, piece)
    decisions: list[Result] = []
    for index, original in enumerate(originals):
        action = "included" if index in included else "stored" if index == original else "duplicate"
        decisions.append({"index": index, "action": action, "tokens": tokens[index]})
        if index != original:
            decisions[-1]["of"] = original
        elif index in stored:
            decisions[-1]["handle"] = pieces[index].handle
    used = given.token_budget - room
    return {
        "content": _SEPARATOR.join(shown[index] for index in sorted(included)),
        "decisions": decisions,
        "retrieval_handles": [piece.handle for piece in stored.values()],
        "insights": {
            "tokens_in": sum(tokens),
            "tokens_out": used,
            "tokens_saved": sum(tokens) - used,
        },
        "query_truncated": truncated,
    }


def _shown(piece: Source) -> str:
    return (
        f"{piece.text}\n[{piece.mime} at {piece.handle}]".lstrip("\n") if piece.mime else piece.text
    )


class Retrieve(Arguments):
    handle: Words
    offset: Whole = Field(default=0, ge=0)


@operation(Retrieve, {"handle": NAME})
def retrieve_source(context: Context, given: Retrieve) -> Result:
    """Read a stored fragment or a fact, a chunk at a time. Media comes with the first chunk."""
    with context.database.read() as db:
        source = sources.get(db, given.handle, with_media=not given.offset)
        if source is None and (fact := facts.get(db, given.handle)):
            source = Source(fact["content"], fact["metadata"])
    if source is None:
        raise Problem(404, "handle: no source or fact has it.")
    if given.offset > len(source.text):
        raise Problem(422, f"offset: the text has only {len(source.text)} chars.")
    end = given.offset + context.limits["MAX_SOURCE_CHUNK_CHARS"]
    media = {"media": {"mime": source.mime, "bytes_b64": source.bytes_b64}} if source.mime else {}
    return {
        "text": source.text[given.offset : end],
        "total_chars": len(source.text),
        "next_offset": end if end < len(source.text) else None,
        "metadata": source.metadata,
        **media,
    }
