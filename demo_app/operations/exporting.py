"""The whole store as JSON Lines, and the records of that format as an import reads them."""

from base64 import b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

import orjson
from pydantic import AwareDatetime, Base64Str, Field, model_validator

from demo_app.operations.base import NAME, Context, InWorkspace, Metadata, Text, Words
from demo_app.operations.compile import Media
from demo_app.operations.remember import RELATION, Relate, Remember, relate, remember
from demo_app.store import records
from limits_middleware import Rule, limits

VERSION = 1
RECORD_RULES = {
    **remember.rules,
    **relate.rules,
    "metadata": Rule(max_json_bytes=limits.MAX_IMPORT_METADATA_BYTES),
    "from_entity": RELATION,
    "to_entity": RELATION,
    "media.mime": NAME,
    "text": Rule(max_bytes=limits.MAX_FRAGMENT_BYTES),
    "text_b64": Rule(max_decoded_bytes=limits.MAX_FRAGMENT_BYTES),
    "media.bytes_b64": Rule(max_bytes=limits.MAX_MEDIA_BYTES),
}
_CHUNK_BYTES = 2**18

Time = Annotated[AwareDatetime, Field(gt="1970-01-01T00:00Z", lt="9999-01-01T00:00Z")]


class Dated(InWorkspace):
    stored_at: Time | None = None
    expires_at: Time | None = None


class FactRecord(Remember, Dated):
    """It has no ``type``, so that the arguments of ``remember`` are a record too."""


class LinkRecord(Relate):
    type: Literal["link"]
    from_entity: Words | None = None
    to_entity: Words | None = None


class SourceRecord(Dated):
    type: Literal["source"]
    text: Text = ""
    text_b64: Base64Str = ""
    metadata: Metadata | None = None
    media: Media | None = None

    @model_validator(mode="after")
    def _has_one_text(self) -> Self:
        if len(self.model_fields_set & {"text", "text_b64"}) != 1:
            raise ValueError("give either text or text_b64")
        return self

    @property
    def utf8(self) -> bytes:
        return (self.text or self.text_b64).encode()


def export(context: Context) -> Iterator[bytes]:
    """Each chunk is a read of its own, so that a slow client keeps no snapshot open."""
    yield orjson.dumps({"type": "export", "version": VERSION}) + b"\n"
    for read in records.KINDS:
        position = 0
        has_more = True
        while has_more:
            chunk = bytearray()
            has_more = False
            with context.database.read() as db:
                for position, record in read(db, position):  # noqa: B007, B020
                    chunk += _line(record, context.limits["MAX_JSONL_LINE_BYTES"]) + b"\n"
                    has_more = len(chunk) >= _CHUNK_BYTES
                    if has_more:
                        break
            yield bytes(chunk)


def _line(record: dict[str, Any], most_bytes: int) -> bytes:
    """JSON writes a control character in six bytes, which could make a line too long to import."""
    line = orjson.dumps(record)
    if len(line) <= most_bytes or "text" not in record:
        return line
    record["text_b64"] = b64encode(record.pop("text").encode()).decode()
    return orjson.dumps(record)
