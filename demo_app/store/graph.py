"""Edges, entities, and the queue of facts that wait to be tied to them."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import orjson

from demo_app.store.database import Connection
from demo_app.store.facts import make_id

Direction = Literal["source", "target"]
"""Which end of an edge the node is."""


class Edge(NamedTuple):
    source: str
    target: str
    relation: str

    def to_json(self) -> dict[str, str]:
        return {"from": self.source, "to": self.target, "relation": self.relation}


def entity_id(name: str) -> str:
    return make_id("n_", " ".join(name.casefold().split()))


def label(db: Connection, node: str) -> str | None:
    """A fact's text or an entity's name."""
    query = """SELECT content FROM facts WHERE id = :node
               UNION ALL SELECT name FROM entities WHERE id = :node"""
    row = db.execute(query, {"node": node}).fetchone()
    return None if row is None else str(row[0])


def exists(db: Connection, node: str) -> bool:
    query = "SELECT 1 FROM facts WHERE id = :node UNION ALL SELECT 1 FROM entities WHERE id = :node"
    return db.execute(query, {"node": node}).fetchone() is not None


def add_edge(db: Connection, edge: Edge, kind: str = "link", origin: str | None = None) -> str:
    edge_id = make_id("e_", *edge, origin or "")
    size = sum(len(part.encode()) for part in edge)
    db.execute(
        "INSERT INTO edges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (edge_id, kind, edge.source, edge.target, origin, size, edge.relation),
    )
    return edge_id


def edges_at(db: Connection, node: str, count: int) -> list[Edge]:
    """At most ``count`` rows are read, straight from the indexes, however many there are."""
    query = """SELECT source, target, relation FROM edges WHERE source = :node AND kind = :kind
               UNION ALL
               SELECT source, target, relation FROM edges
               WHERE target = :node AND kind = :kind AND source != :node LIMIT :count"""
    edges: list[Edge] = []
    for kind in ("link", "typed", "mention"):  # what says most comes first
        rows = db.execute(query, {"node": node, "kind": kind, "count": count - len(edges)})
        edges += [Edge(*row) for row in rows]
    return edges


def typed_edges(db: Connection, node: str, end: Direction, count: int) -> Iterator[tuple[str, str]]:
    """The relation and the other end of each, as often as facts have said it."""
    other = "target" if end == "source" else "source"
    query = f"SELECT relation, {other} FROM edges WHERE {end} = ? AND kind = 'typed' LIMIT ?"
    return db.execute(query, (node, count))


def links_among(db: Connection, nodes: Sequence[str], count: int) -> list[Edge]:
    rows = db.execute(
        """SELECT source, target, relation FROM edges
           WHERE kind = 'link' AND source IN (SELECT value FROM json_each(:nodes))
             AND +target IN (SELECT value FROM json_each(:nodes)) LIMIT :count""",
        {"nodes": orjson.dumps(nodes).decode(), "count": count},
    )
    return [Edge(*row) for row in rows]


def enqueue(db: Connection, facts: Iterable[str], room: int) -> None:
    """Queue facts for enrichment. Those that find the queue full are counted instead."""
    waiting, dropped = set(queued(db)), 0
    for fact in facts:
        if fact in waiting:
            continue
        if len(waiting) < room:
            waiting.add(fact)
            db.execute("INSERT INTO autograph_queue (fact) VALUES (?)", (fact,))
        else:
            dropped += 1
    if dropped:
        db.execute("UPDATE state SET autograph_dropped = autograph_dropped + ?", (dropped,))


def queued(db: Connection) -> list[str]:
    return [row[0] for row in db.execute("SELECT fact FROM autograph_queue ORDER BY seq")]


def dequeue(db: Connection, fact: str, *, dropped: bool = False, cut: bool = False) -> bool:
    """False if it has been forgotten, or another worker has dealt with it."""
    if not db.execute("DELETE FROM autograph_queue WHERE fact = ?", (fact,)).rowcount:
        return False
    if dropped or cut:
        db.execute(
            """UPDATE state SET autograph_dropped = autograph_dropped + ?,
                                autograph_cut = autograph_cut + ?""",
            (dropped, cut),
        )
    return True


def tie(
    db: Connection, fact: str, names: Iterable[str], statements: Iterable[tuple[str, str, str]]
) -> None:
    for name in names:
        db.execute(
            "INSERT INTO entities VALUES (?, ?) ON CONFLICT DO NOTHING", (entity_id(name), name)
        )
        add_edge(db, Edge(fact, entity_id(name), "mentions"), "mention", fact)
    for subject, verb, target in statements:
        add_edge(db, Edge(entity_id(subject), entity_id(target), verb), "typed", fact)
