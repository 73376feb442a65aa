"""Writing facts and links, and taking them back."""

from collections.abc import Sequence

from pydantic import Field

from demo_app.errors import Problem
from demo_app.operations.base import (
    METADATA,
    NAME,
    Arguments,
    Context,
    Metadata,
    Result,
    Whole,
    Words,
    operation,
)
from demo_app.operations.language import sentences
from demo_app.store import facts, graph, sources, vectors
from demo_app.store.database import Connection
from demo_app.store.graph import Edge
from limits_middleware import Rule, limits

FACT = Rule(max_bytes=limits.MAX_FACT_BYTES)
RELATION = Rule(max_bytes=limits.MAX_RELATION_BYTES)


class Link(Arguments):
    target: Words
    relation: Words


class Remember(Arguments):
    fact: Words
    metadata: Metadata | None = None
    links: list[Link] = Field(default=[], fail_fast=True)
    ttl_seconds: Whole | None = Field(default=None, gt=0)
    embed: bool = True


@operation(
    Remember,
    {
        "fact": FACT,
        "metadata": METADATA,
        "links": Rule(max_items=limits.MAX_LINKS),
        "links[*].target": NAME,
        "links[*].relation": RELATION,
    },
)
def remember(context: Context, given: Remember) -> Result:
    """Store a fact. The same text gives the same id. A long one needs embed = false."""
    check_caps(context, given)
    embedded = context.meaning.embed([given.fact]) if context.meaning and given.embed else []
    with context.database.write() as db:
        fact_id = put(db, given)
        vectors.put(db, [(fact_id, vector) for vector in embedded])
        queue_for_worker(context, db, [fact_id])
    context.new_facts.set()
    return {"id": fact_id}


def check_caps(context: Context, given: Remember) -> None:
    # With or without an embedder, so that any store can be embedded later.
    if given.embed:
        context.require(len(given.fact.encode()), "MAX_EMBEDDABLE_TEXT_BYTES", "/fact")
    context.require(given.ttl_seconds or 0, "MAX_TTL_SECONDS", "/ttl_seconds", rule="max_value")


def put(db: Connection, given: Remember) -> str:
    """Raises Problem before it has changed anything."""
    for index, link in enumerate(given.links):
        _require_node(db, link.target, f"links.{index}.target")
    fact_id = facts.put(db, given.fact, given.metadata, given.ttl_seconds, given.embed)
    for link in given.links:
        graph.add_edge(db, Edge(fact_id, link.target, link.relation))
    return fact_id


def queue_for_worker(context: Context, db: Connection, fact_ids: Sequence[str]) -> None:
    graph.enqueue(db, fact_ids, context.limits["MAX_AUTOGRAPH_QUEUE"])


def _require_node(db: Connection, node: str, place: str) -> None:
    if not graph.exists(db, node):
        raise Problem(404, f"{place}: no fact or entity has this id.")


class Extract(Arguments):
    text: Words
    metadata: Metadata | None = None


@operation(Extract, {"text": FACT, "metadata": METADATA})
def remember_extracted(context: Context, given: Extract) -> Result:
    """Store each sentence or line of a passage as a fact. Those that are too long are counted."""
    cap = context.limits["MAX_EMBEDDABLE_TEXT_BYTES"]
    found = sentences(given.text)
    fitting = [sentence for sentence in found if len(sentence.encode()) <= cap]
    with context.database.write() as db:
        ids = []
        for sentence in dict.fromkeys(fitting):
            ids.append(facts.put(db, sentence, given.metadata, None, embed=True))
            context.database.check_quotas()  # each copies the metadata, so don't wait for the end
        queue_for_worker(context, db, ids)
    context.new_facts.set()
    return {"ids": ids, "skipped_over_cap": len(found) - len(fitting)}


class Relate(Arguments):
    source: Words = Field(alias="from")
    to: Words
    relation: Words


@operation(Relate, {"from": NAME, "to": NAME, "relation": RELATION})
def relate(context: Context, given: Relate) -> Result:
    """Link two facts by id. Recall delivers supports, contradicts, derived_from and related_to."""
    with context.database.write() as db:
        _require_node(db, given.source, "from")
        _require_node(db, given.to, "to")
        return {"edge_id": graph.add_edge(db, Edge(given.source, given.to, given.relation))}


class Forget(Arguments):
    id: Words


@operation(Forget, {"id": NAME})
def forget(context: Context, given: Forget) -> Result:
    """Delete a fact with its edges, or the source behind a retrieval handle."""
    with context.database.write() as db:
        return {"found": facts.delete(db, given.id) or sources.delete(db, given.id)}
