"""The facts that wait to be tied to their entities: a short queue, and a backlog behind it."""

from collections.abc import Iterable

from demo_app.store.database import Connection, read_state


def enqueue(db: Connection, facts: Iterable[str], room: int) -> None:
    """Those that find the queue full are dropped into the backlog."""
    waiting = set(queued(db))
    dropped = []
    for fact in facts:
        if fact in waiting:
            continue
        if len(waiting) < room:
            waiting.add(fact)
            db.execute("INSERT INTO autograph_queue (fact) VALUES (?)", (fact,))
        else:
            dropped.append(fact)
    _put_off(db, dropped)


def drop(db: Connection, facts: Iterable[str]) -> None:
    query = "DELETE FROM autograph_queue WHERE fact = ?"
    _put_off(db, [fact for fact in facts if db.execute(query, (fact,)).rowcount])


def _put_off(db: Connection, facts: list[str]) -> None:
    if facts:
        db.executemany("INSERT OR IGNORE INTO autograph_backlog (fact) VALUES (?)", zip(facts))
        db.execute("UPDATE state SET autograph_dropped = autograph_dropped + ?", (len(facts),))


def queued(db: Connection) -> list[str]:
    return [row[0] for row in db.execute("SELECT fact FROM autograph_queue ORDER BY seq")]


def behind(db: Connection, count: int) -> list[str]:
    query = "SELECT fact FROM autograph_backlog ORDER BY seq LIMIT ?"
    return [row[0] for row in db.execute(query, (count,))]


def count_behind(db: Connection) -> int:
    return int(db.execute("SELECT count(*) FROM autograph_backlog").fetchone()[0])


def take(db: Connection, fact: str, *, cut: bool) -> bool:
    """False if it has been forgotten, or another worker has dealt with it."""
    tables = ("autograph_queue", "autograph_backlog")
    found = sum(db.execute(f"DELETE FROM {t} WHERE fact = ?", (fact,)).rowcount for t in tables)
    if found and cut:
        db.execute("UPDATE state SET autograph_cut = autograph_cut + 1")
    return bool(found)


def give_way(db: Connection, most_bytes: int) -> None:
    """Undo enrichments until the store fits, or has none. They are made again if room comes."""
    query = "SELECT origin FROM edges WHERE origin NOTNULL LIMIT 1"
    while read_state(db).bytes > most_bytes and (fact := db.execute(query).fetchone()):
        db.execute("DELETE FROM edges WHERE origin = ?", fact)
        _put_off(db, [*fact])
