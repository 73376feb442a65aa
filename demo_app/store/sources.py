"""Fragments that were left out of a compiled context, kept under a handle."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import orjson

from demo_app.store.database import Connection
from demo_app.store.filters import canonical
from demo_app.store.ids import DEFAULT_WORKSPACE, make_id, size_of, whereabouts

_PREVIEW_CHARS = 80


@dataclass(frozen=True)
class Source:
    utf8: bytes
    """As a str, one emoji would make all of it four bytes a character."""
    metadata: dict[str, Any] = field(default_factory=dict)
    mime: str | None = None
    bytes_b64: str | None = None
    workspace: str = DEFAULT_WORKSPACE

    @property
    def text(self) -> str:
        return self.utf8.decode()

    @cached_property
    def handle(self) -> str:
        parts = (self.utf8, canonical(self.metadata), self.mime or "", self.bytes_b64 or "")
        return make_id("s_", *parts, workspace=self.workspace)


def put(db: Connection, source: Source, stored_at: float | None, expires_at: float | None) -> None:
    """Stored again, it lives for the longer time, as someone may still count on the first."""
    metadata = canonical(source.metadata)
    media = source.bytes_b64
    size = len(source.utf8) + len((source.mime or "").encode()) + len(metadata) + len(media or "")
    small = (
        source.handle,
        source.workspace,
        stored_at,
        expires_at,
        size + size_of(source.workspace),
    )
    db.execute(
        """INSERT INTO sources VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)
           ON CONFLICT (handle) DO UPDATE SET expires_at = max(expires_at, excluded.expires_at)
           WHERE expires_at NOTNULL""",
        (*small, source.mime, metadata, source.text, media),
    )


def listed(db: Connection, after: int, workspace: str, count: int) -> list[tuple[int, str, int]]:
    """The position and handle of sources in the order that they came, and the size of a summary."""
    return db.execute(
        """SELECT seq, handle, length(metadata) FROM sources
           WHERE workspace = ? AND seq > ? ORDER BY seq LIMIT ?""",
        (workspace, after, count),
    ).fetchall()


def summary(db: Connection, handle: str) -> dict[str, Any]:
    size, mime, metadata, preview, *rest = db.execute(
        """SELECT size, mime, metadata, substr(text, 1, ?), workspace, stored_at, expires_at
           FROM sources WHERE handle = ?""",
        (_PREVIEW_CHARS, handle),
    ).fetchone()
    about = {"handle": handle, "bytes": size, "preview": preview, "mime": mime}
    return about | {"metadata": orjson.loads(metadata), **whereabouts(*rest)}


def get(db: Connection, handle: str, *, with_media: bool) -> Source | None:
    columns = "text, metadata, mime, bytes_b64" if with_media else "text, metadata"
    row = db.execute(f"SELECT {columns} FROM sources WHERE handle = ?", (handle,)).fetchone()
    return None if row is None else Source(row[0].encode(), orjson.loads(row[1]), *row[2:])


def delete(db: Connection, handle: str) -> bool:
    return db.execute("DELETE FROM sources WHERE handle = ?", (handle,)).rowcount > 0
