"""Fragments that were left out of a compiled context, kept under a handle."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import orjson

from demo_app.store.database import Connection
from demo_app.store.facts import make_id
from demo_app.store.filters import canonical


@dataclass(frozen=True)
class Source:
    text: str
    metadata: dict[str, Any] = field(default_factory=dict)
    mime: str | None = None
    bytes_b64: str | None = None

    @cached_property
    def handle(self) -> str:
        return make_id(
            "s_", self.text, canonical(self.metadata), self.mime or "", self.bytes_b64 or ""
        )


def put(db: Connection, source: Source) -> None:
    metadata = canonical(source.metadata)
    size = (
        len(f"{source.text}{source.mime or ''}".encode())
        + len(metadata)
        + len(source.bytes_b64 or "")
    )
    db.execute(
        "INSERT INTO sources VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (source.handle, size, source.mime, metadata, source.text, source.bytes_b64),
    )


def get(db: Connection, handle: str, *, with_media: bool) -> Source | None:
    columns = "text, metadata, mime, bytes_b64" if with_media else "text, metadata"
    row = db.execute(f"SELECT {columns} FROM sources WHERE handle = ?", (handle,)).fetchone()
    return None if row is None else Source(row[0], orjson.loads(row[1]), *row[2:])


def delete(db: Connection, handle: str) -> bool:
    return db.execute("DELETE FROM sources WHERE handle = ?", (handle,)).rowcount > 0
