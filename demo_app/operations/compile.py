"""Compiling fragments into a context that fits a token budget, and reading back what didn't."""

import binascii
from typing import Self

from pydantic import Field, field_validator, model_validator

from demo_app.errors import Problem
from demo_app.operations.base import (
    METADATA,
    NAME,
    Arguments,
    Context,
    InWorkspace,
    Metadata,
    Result,
    Text,
    Whole,
    Words,
    operation,
)
from demo_app.operations.fitting import COMPILE_RULES, Compile, fill
from demo_app.operations.ingest import read_files
from demo_app.store import facts, graph, sources
from demo_app.store.sources import Source
from limits_middleware import Rule, limits

MEDIA_BYTES = Rule(
    max_bytes=limits.MAX_MEDIA_BYTES,
    max_total_bytes=limits.MAX_TOTAL_MEDIA_BYTES,
    max_pixels=limits.MAX_MEDIA_PIXELS,
    only_images=False,  # media may be any bytes
)


class Media(Arguments):
    mime: Words
    """Such as image/png; at most {MAX_NAME_BYTES}."""
    bytes_b64: Text
    """At most {MAX_MEDIA_BYTES} and {MAX_MEDIA_PIXELS}; {MAX_TOTAL_MEDIA_BYTES} in one call."""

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
    """At most {MAX_FRAGMENT_BYTES}."""
    path: Words | None = None
    """In place of content: up to {MAX_NAME_BYTES} that name a file of at most
    {MAX_INGEST_FILE_BYTES} under an ingest root. One call may name {MAX_INGEST_FILES}."""
    media: Media | None = None
    """It is stored under a handle, which the context names."""
    metadata: Metadata | None = None
    """At most {MAX_METADATA_BYTES} as JSON."""
    priority: float = Field(default=0, allow_inf_nan=False)
    """Higher ones are taken first."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.content is None) == (self.path is None) and not (self.media and self.path is None):
            raise ValueError("give either content or path")
        return self


class CompileContext(Compile):
    fragments: list[Fragment] = Field(fail_fast=True)
    """At most {MAX_FRAGMENTS}."""


@operation(
    CompileContext,
    COMPILE_RULES
    | {
        "fragments": Rule(max_items=limits.MAX_FRAGMENTS),
        "fragments[*].content": Rule(max_bytes=limits.MAX_FRAGMENT_BYTES),
        "fragments[*].path": Rule(
            max_bytes=limits.MAX_NAME_BYTES,
            max_count=limits.MAX_INGEST_FILES,
            cost=limits.INGEST_FILE_COST,  # a few bytes of request bring in a whole file
        ),
        "fragments[*].metadata": METADATA,
        "fragments[*].media.mime": NAME,
        "fragments[*].media.bytes_b64": MEDIA_BYTES,
    },
    "adds",
    max_body=limits.MAX_COMPILE_BODY_BYTES,
)
def compile_context(context: Context, given: CompileContext) -> Result:
    """Fit fragments into a token budget. What is left out, and all media, gets a handle."""
    pointers = [f"/fragments/{index}/path" for index in range(len(given.fragments))]
    paths = {at: f.path for at, f in zip(pointers, given.fragments, strict=True) if f.path}
    texts = read_files(context, paths, "MAX_INGEST_FILE_BYTES")
    pieces = []
    for at, fragment in zip(pointers, given.fragments, strict=True):
        utf8 = texts.get(at) or (fragment.content or "").encode()
        pieces.append(as_source(utf8, fragment.metadata, fragment.media, given.where))
    return fill(context, given, pieces, [fragment.priority for fragment in given.fragments])


def as_source(utf8: bytes, metadata: Result | None, media: Media | None, workspace: str) -> Source:
    mime, data = (media.mime, media.bytes_b64) if media else (None, None)
    return Source(utf8, metadata or {}, mime, data, workspace)


class Retrieve(InWorkspace):
    handle: Words
    """A retrieval handle, or a fact's id; at most {MAX_NAME_BYTES}."""
    offset: Whole = 0
    """The next_offset of the chunk before."""


@operation(Retrieve, {"handle": NAME})
def retrieve_source(context: Context, given: Retrieve) -> Result:
    """Read a stored fragment or a fact, {MAX_SOURCE_CHUNK_CHARS} at a time. Media comes first."""
    with context.database.read() as db:
        source = sources.get(db, given.handle, with_media=not given.offset)
        if source is None and (fact := facts.get(db, given.handle)):
            source = Source(fact["content"].encode(), fact["metadata"])
        is_there = given.workspace in (None, graph.workspace_of(db, given.handle))
    if source is None or not is_there:
        raise Problem(404, "handle: no source or fact has it.")
    text = source.text
    if given.offset > len(text):
        raise Problem(422, f"offset: the text has only {len(text)} chars.")
    end = given.offset + context.limits["MAX_SOURCE_CHUNK_CHARS"]
    media = {"media": {"mime": source.mime, "bytes_b64": source.bytes_b64}} if source.mime else {}
    return {
        "text": text[given.offset : end],
        "total_chars": len(text),
        "next_offset": end if context.cuts("MAX_SOURCE_CHUNK_CHARS", end < len(text)) else None,
        "metadata": source.metadata,
        **media,
    }
