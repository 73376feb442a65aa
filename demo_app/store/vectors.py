"""Embeddings of facts."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

from demo_app.store.database import Connection

_MISSING = "FROM facts WHERE embed AND seq NOT IN (SELECT fact FROM vectors)"


def adopt(db: Connection, embedder: str) -> None:
    """Two models' vectors can't be compared, so another model starts afresh."""
    if db.execute(
        "UPDATE state SET embedder = :it WHERE embedder IS NOT :it", {"it": embedder}
    ).rowcount:
        db.execute("DELETE FROM vectors")


def put(db: Connection, vectors: Iterable[tuple[str, bytes]]) -> None:
    db.executemany(
        "INSERT OR IGNORE INTO vectors (fact, vector) SELECT seq, ? FROM facts WHERE id = ?",
        ((vector, fact) for fact, vector in vectors),
    )


def missing(db: Connection, after: int, count: int) -> list[tuple[int, str, str]]:
    """The position, id and text of facts that are still to be embedded."""
    query = f"SELECT seq, id, content {_MISSING} AND seq > ? ORDER BY seq LIMIT ?"
    return db.execute(query, (after, count)).fetchall()


def count_missing(db: Connection) -> int:
    return int(db.execute(f"SELECT count(*) {_MISSING}").fetchone()[0])


def since(db: Connection, position: int) -> Iterator[tuple[int, str, bytes]]:
    """The position, fact id and bytes of each vector that was added after ``position``."""
    return db.execute(
        """SELECT vectors.seq, id, vector FROM vectors JOIN facts ON facts.seq = fact
           WHERE vectors.seq > ? ORDER BY vectors.seq""",
        (position,),
    )


def forgotten(db: Connection, positions: Sequence[int]) -> set[int]:
    """Of the rising positions of all the vectors that one has read, those that are gone."""
    [(newest,)] = db.execute("SELECT total(seq) FROM sqlite_sequence WHERE name = 'vectors'")
    known = positions[: bisect_right(positions, newest)]  # This snapshot may be older than those.
    of_known = "FROM vectors INDEXED BY sqlite_autoindex_vectors_1 WHERE seq <= ?"
    last = known[-1:]
    if not known or db.execute(f"SELECT count(*) {of_known}", last).fetchone()[0] == len(known):
        return set()
    return set(known) - {position for (position,) in db.execute(f"SELECT seq {of_known}", last)}
