"""Facts, and finding them by their words."""

import hashlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import orjson

from demo_app.store.database import Connection
from demo_app.store.filters import canonical


class Hit(NamedTuple):
    """A fact, without its text."""

    id: str
    score: float
    chars: int
    size: int


def make_id(prefix: str, *parts: str | bytes) -> str:
    """The same parts give the same id."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return prefix + digest.hexdigest()[:24]


def put(
    db: Connection, text: str, metadata: dict[str, Any] | None, ttl_seconds: int | None, embed: bool
) -> str:
    """Remembering again renews the time to live, and replaces the metadata if some is given."""
    fact_id, stored = make_id("f_", text), canonical(metadata or {})
    expires_at = None if ttl_seconds is None else time.time() + ttl_seconds
    size = len(text.encode()) + len(stored)
    added = db.execute(
        "INSERT INTO facts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (fact_id, embed, expires_at, len(text), size, stored, text),
    )
    if added.rowcount:
        db.execute("INSERT INTO words (rowid, content) VALUES (?, ?)", (added.lastrowid, text))
        return fact_id
    renew = "UPDATE facts SET embed = max(embed, ?), expires_at = ? WHERE id = ?"
    db.execute(renew, (embed, expires_at, fact_id))
    if metadata is not None:
        db.execute("UPDATE facts SET metadata = ?, size = ? WHERE id = ?", (stored, size, fact_id))
    return fact_id


def delete(db: Connection, fact_id: str) -> bool:
    return db.execute("DELETE FROM facts WHERE id = ?", (fact_id,)).rowcount > 0


def get(db: Connection, fact_id: str) -> dict[str, Any] | None:
    row = db.execute("SELECT content, metadata FROM facts WHERE id = ?", (fact_id,)).fetchone()
    return row and {"id": fact_id, "content": row[0], "metadata": orjson.loads(row[1])}


def search(
    db: Connection, terms: Sequence[str], wanted: dict[str, Any] | None, count: int
) -> list[Hit]:
    """The best facts that have any of the words. Each is quoted, so none is FTS syntax."""
    if not terms:
        return []
    match = " OR ".join('"{}"'.format(term.replace('"', '""')) for term in terms)
    filtered = "AND (SELECT has_metadata(metadata, :wanted) FROM facts WHERE seq = words.rowid)"
    rows = db.execute(
        f"""SELECT id, score, chars, size FROM (
                SELECT rowid AS seq, -bm25(words) AS score FROM words
                WHERE words MATCH :match {filtered if wanted else ""}
                ORDER BY score DESC, seq LIMIT :count
            ) JOIN facts USING (seq) ORDER BY score DESC, seq""",
        {"match": match, "wanted": canonical(wanted), "count": count},
    )
    return [Hit(*row) for row in rows]


def hits(
    db: Connection, scored: Iterable[tuple[str, float]], wanted: dict[str, Any] | None
) -> Iterator[Hit]:
    """Those of the ids that are facts and pass the filter."""
    query = "SELECT chars, size FROM facts WHERE id = ? AND has_metadata(metadata, ?)"
    members = canonical(wanted or {})
    for fact_id, score in scored:
        if row := db.execute(query, (fact_id, members)).fetchone():
            yield Hit(fact_id, score, *row)


def listed(
    db: Connection, after: int, wanted: dict[str, Any] | None, count: int
) -> list[tuple[int, str, int]]:
    """The position, id and size of facts in the order that they came."""
    return db.execute(
        """SELECT seq, id, size FROM facts WHERE seq > ? AND has_metadata(metadata, ?)
           ORDER BY seq LIMIT ?""",
        (after, canonical(wanted or {}), count),
    ).fetchall()
