"""Facts, and finding them by their words."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import orjson

from demo_app.store.database import Connection
from demo_app.store.filters import canonical
from demo_app.store.ids import DEFAULT_WORKSPACE, make_id, size_of, whereabouts
from demo_app.store.words import for_the_index

_NOT_DEFAULT = "elsewhere"
_filtering = threading.Lock()


class Hit(NamedTuple):
    """A fact, without its text."""

    id: str
    score: float
    chars: int
    size: int


class Fact(NamedTuple):
    text: str
    workspace: str
    metadata: dict[str, Any] | None = None
    embed: bool = True
    expires_at: float | None = None
    stored_at: float | None = None


class Among(NamedTuple):
    """Which facts a caller means."""

    workspace: str
    metadata: dict[str, Any] | None = None


def put(db: Connection, fact: Fact) -> tuple[str, bool]:
    """Its id, and whether it is new.

    Remembering again renews the time to live, and replaces the metadata if some is given.
    """
    text = fact.text
    workspace = fact.workspace
    indexed = for_the_index(fact.text)
    fact_id = make_id("f_", text, workspace=workspace)
    stored = canonical(fact.metadata or {})
    size = len(text.encode()) + len(stored) + size_of(workspace)
    labels = "" if workspace == DEFAULT_WORKSPACE else f"{_NOT_DEFAULT} {_label(workspace)}"
    small = (fact_id, workspace, fact.embed, fact.stored_at, fact.expires_at, len(text), size)
    if db.execute(
        "INSERT INTO facts VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (*small, stored, labels, text, None if indexed == text else indexed),
    ).rowcount:
        return fact_id, True
    renew = "UPDATE facts SET embed = max(embed, ?), expires_at = ? WHERE id = ?"
    db.execute(renew, (fact.embed, fact.expires_at, fact_id))
    if fact.metadata is not None:
        db.execute("UPDATE facts SET metadata = ?, size = ? WHERE id = ?", (stored, size, fact_id))
    return fact_id, False


def _label(workspace: str) -> str:
    return make_id("w", workspace) + "0"  # a word that ends in a digit has no stem


def delete(db: Connection, fact_id: str) -> bool:
    return db.execute("DELETE FROM facts WHERE id = ?", (fact_id,)).rowcount > 0


def get(db: Connection, fact_id: str) -> dict[str, Any] | None:
    query = "SELECT content, metadata, workspace, stored_at, expires_at FROM facts WHERE id = ?"
    row = db.execute(query, (fact_id,)).fetchone()
    if row is None:
        return None
    return {
        "id": fact_id,
        "content": row[0],
        "metadata": orjson.loads(row[1]),
        **whereabouts(*row[2:]),
    }


def _matching(terms: Sequence[str], workspace: str) -> str:
    """Each term is quoted, so none is FTS syntax. The index itself tells the workspaces apart."""
    quoted = " OR ".join('"{}"'.format(for_the_index(term).replace('"', '""')) for term in terms)
    if workspace == DEFAULT_WORKSPACE:
        return f"({quoted}) NOT labels : {_NOT_DEFAULT}"
    return f"(text : ({quoted})) AND labels : {_label(workspace)}"


def has_term(db: Connection, term: str, workspace: str) -> bool:
    query = "SELECT 1 FROM words WHERE words MATCH ? LIMIT 1"
    return db.execute(query, (_matching([term], workspace),)).fetchone() is not None


def search(db: Connection, terms: Sequence[str], among: Among, count: int) -> list[Hit]:
    """The best facts that have any of the words."""
    if not terms:
        return []
    filtered = "AND (SELECT has_metadata(metadata, :wanted) FROM facts WHERE seq = words.rowid)"
    rows = _fetch(
        db,
        among,
        f"""SELECT id, score, chars, size FROM (
                SELECT rowid AS seq, -bm25(words, 1, 0) AS score FROM words
                WHERE words MATCH :match {filtered if among.metadata else ""}
                ORDER BY score DESC, seq LIMIT :count
            ) JOIN facts USING (seq) ORDER BY score DESC, seq""",
        {
            "match": _matching(terms, among.workspace),
            "wanted": canonical(among.metadata),
            "count": count,
        },
    )
    return [Hit(*row) for row in rows]


def hits(db: Connection, scored: Iterable[tuple[str, float]], among: Among) -> Iterator[Hit]:
    """Those of the ids that are such facts."""
    query = (
        "SELECT chars, size FROM facts WHERE id = ? AND workspace = ? AND has_metadata(metadata, ?)"
    )
    members = canonical(among.metadata or {})
    for fact_id, score in scored:
        row = db.execute(query, (fact_id, among.workspace, members)).fetchone()
        if row:
            yield Hit(fact_id, score, *row)


def listed(
    db: Connection, after: int, among: Among, count: int, *, newest_first: bool = False
) -> list[tuple[int, str, int]]:
    """The position, id and size of facts in the order that they came. ``after`` is 0 at first."""
    beyond = "seq < ?" if newest_first and after else "seq > ?"
    order = "DESC" if newest_first else ""
    return _fetch(
        db,
        among,
        f"""SELECT seq, id, size FROM facts WHERE workspace = ? AND {beyond}
            AND has_metadata(metadata, ?) ORDER BY seq {order} LIMIT ?""",
        (among.workspace, after, canonical(among.metadata or {}), count),
    )


def total(db: Connection, among: Among) -> int:
    filtered = "AND has_metadata(metadata, :wanted)" if among.metadata else ""
    query = f"SELECT count(*) FROM facts WHERE workspace = :workspace {filtered}"
    values = {"workspace": among.workspace, "wanted": canonical(among.metadata)}
    return int(_fetch(db, among, query, values)[0][0])


def _fetch(db: Connection, among: Among, query: str, values: Any) -> list[Any]:
    """A filter runs Python for each row. Threads that did so at once would fight over the GIL."""
    with _filtering if among.metadata else nullcontext():
        return db.execute(query, values).fetchall()
