"""Edges and entities. An edge never leaves its workspace."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import orjson

from demo_app.store.database import Connection
from demo_app.store.ids import make_id

Direction = Literal["source", "target"]
"""Which end of an edge the node is."""


class Edge(NamedTuple):
    source: str
    target: str
    relation: str

    def to_json(self) -> dict[str, str]:
        return {"from": self.source, "to": self.target, "relation": self.relation}


def entity_id(name: str, workspace: str) -> str:
    return make_id("n_", " ".join(name.casefold().split()), workspace=workspace)


def add_entity(db: Connection, name: str, workspace: str) -> str:
    """Give it an edge in the same transaction: it is removed with its last one."""
    node = entity_id(name, workspace)
    db.execute(
        "INSERT INTO entities VALUES (?, ?, ?) ON CONFLICT DO NOTHING", (node, workspace, name)
    )
    return node


def label(db: Connection, node: str) -> str | None:
    """A fact's text or an entity's name."""
    query = """SELECT content FROM facts WHERE id = :node
               UNION ALL SELECT name FROM entities WHERE id = :node"""
    row = db.execute(query, {"node": node}).fetchone()
    return None if row is None else str(row[0])


def workspace_of(db: Connection, anything: str) -> str | None:
    """For the id of a fact, an entity, a source or an edge. None if nothing has it."""
    row = db.execute(
        """SELECT workspace FROM facts WHERE id = :id
           UNION ALL SELECT workspace FROM entities WHERE id = :id
           UNION ALL SELECT workspace FROM sources WHERE handle = :id""",
        {"id": anything},
    ).fetchone()
    if row is None and (
        edge := db.execute("SELECT source FROM edges WHERE id = ?", (anything,)).fetchone()
    ):
        return workspace_of(db, edge[0])
    return None if row is None else str(row[0])


def exists(db: Connection, node: str, workspace: str | None) -> bool:
    """Whether it is a fact or an entity there. With no workspace, it may be in any."""
    found = workspace_of(db, node) if node.startswith(("f_", "n_")) else None
    return found is not None and workspace in (None, found)


def add_edge(db: Connection, edge: Edge, kind: str = "link", origin: str | None = None) -> str:
    edge_id = make_id("e_", *edge, origin or "")
    size = sum(len(part.encode()) for part in edge)
    db.execute(
        "INSERT INTO edges VALUES (NULL, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
        (edge_id, kind, edge.source, edge.target, origin, size, edge.relation),
    )
    return edge_id


def delete_edge(db: Connection, edge_id: str) -> bool:
    return db.execute("DELETE FROM edges WHERE id = ?", (edge_id,)).rowcount > 0


def mentions(db: Connection, node: str, count: int, among: int) -> list[tuple[str, int]]:
    """The id and size in characters of the newest facts ``among`` those tied to an entity last."""
    return db.execute(
        """SELECT id, chars FROM (
               SELECT source FROM edges WHERE target = ? AND kind = 'mention'
               ORDER BY seq DESC LIMIT ?
           ) CROSS JOIN facts ON id = source ORDER BY seq DESC LIMIT ?""",
        (node, among, count),
    ).fetchall()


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


def tie(
    db: Connection, fact: str, names: Iterable[str], statements: Iterable[tuple[str, str, str]]
) -> None:
    workspace = workspace_of(db, fact) or ""
    for name in names:
        add_edge(db, Edge(fact, add_entity(db, name, workspace), "mentions"), "mention", fact)
    for subject, verb, target in statements:
        ends = (entity_id(name, workspace) for name in (subject, target))
        add_edge(db, Edge(next(ends), next(ends), verb), "typed", fact)
