"""Everything that callers have stored, as the records of an export. The rest follows from them."""

from collections.abc import Callable, Iterator
from typing import Any

import orjson

from demo_app.store.database import Connection
from demo_app.store.ids import whereabouts

Records = Iterator[tuple[int, dict[str, Any]]]
"""Each with its position."""


def of_fact(db: Connection, fact_id: str) -> list[dict[str, Any]]:
    """One fact, and the links to and from it."""
    fact = [record for _, record in _facts(db, 0, fact_id)]
    return fact and fact + [record for _, record in _links(db, 0, fact_id)]


def _facts(db: Connection, after: int, only: str | None = None) -> Records:
    for position, text, metadata, embed, *rest in db.execute(
        f"""SELECT seq, content, metadata, embed, workspace, stored_at, expires_at
           FROM facts WHERE {"id = :only" if only else "seq > :after"} ORDER BY seq""",
        {"after": after, "only": only},
    ):
        record = {"fact": text, "metadata": orjson.loads(metadata), "embed": bool(embed)}
        yield position, record | whereabouts(*rest)


def _links(db: Connection, after: int, only: str | None = None) -> Records:
    """An end that is an entity has its name too, since the worker may not have made it yet."""
    names = ("from", "to", "relation", "from_entity", "to_entity", "workspace")
    which = "(source = :only OR target = :only)" if only else "edges.seq > :after"
    for position, *values in db.execute(
        f"""SELECT edges.seq, source, target, relation, a.name, b.name,
               coalesce(a.workspace, (SELECT workspace FROM facts WHERE facts.id = source))
           FROM edges LEFT JOIN entities a ON a.id = source LEFT JOIN entities b ON b.id = target
           WHERE {which} AND kind = 'link' ORDER BY edges.seq""",
        {"after": after, "only": only},
    ):
        yield position, {"type": "link"} | {n: v for n, v in zip(names, values, strict=True) if v}


def _sources(db: Connection, after: int) -> Records:
    for position, text, metadata, mime, data, *rest in db.execute(
        """SELECT seq, text, metadata, mime, bytes_b64, workspace, stored_at, expires_at
           FROM sources WHERE seq > ? ORDER BY seq""",
        (after,),
    ):
        record = {"type": "source", "text": text, "metadata": orjson.loads(metadata)}
        media = {"media": {"mime": mime, "bytes_b64": data}} if mime else {}
        yield position, record | media | whereabouts(*rest)


KINDS: tuple[Callable[[Connection, int], Records], ...] = (_facts, _links, _sources)
"""In an order that an import can follow."""
