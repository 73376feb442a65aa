"""Writing facts and links, and taking them back."""

import time
from collections.abc import Sequence

import orjson
from pydantic import Field

from demo_app.errors import Problem
from demo_app.operations.base import (
    METADATA,
    NAME,
    Arguments,
    Context,
    InWorkspace,
    Metadata,
    Positive,
    Result,
    Words,
    operation,
)
from demo_app.operations.language import sentences
from demo_app.store import enrichment, facts, graph, records, sources, vectors
from demo_app.store.database import Connection
from demo_app.store.facts import Fact
from demo_app.store.graph import Edge
from limits_middleware import Rule, limits

FACT = Rule(max_bytes=limits.MAX_FACT_BYTES)
RELATION = Rule(max_bytes=limits.MAX_RELATION_BYTES)


class Link(Arguments):
    target: Words
    """The id of a fact in the same workspace; at most {MAX_NAME_BYTES}."""
    relation: Words
    """Such as supports or contradicts; at most {MAX_RELATION_BYTES}."""


class Remember(InWorkspace):
    fact: Words
    """At most {MAX_EMBEDDABLE_TEXT_BYTES}, or {MAX_FACT_BYTES} with embed = false."""
    metadata: Metadata | None = None
    """Keys to filter by; at most {MAX_METADATA_BYTES} as JSON."""
    links: list[Link] = Field(default=[], fail_fast=True)
    """From this fact to others; at most {MAX_LINKS}."""
    ttl_seconds: Positive | None = None
    """Forget it after this long; at most {MAX_TTL_SECONDS}. Left out, it is kept for good."""
    embed: bool = True
    """False lets a long fact in, to be found by its words alone."""


@operation(
    Remember,
    {
        "fact": FACT,
        "metadata": METADATA,
        "links": Rule(max_items=limits.MAX_LINKS),
        "links[*].target": NAME,
        "links[*].relation": RELATION,
    },
    "adds",
)
def remember(context: Context, given: Remember) -> Result:
    """Store a fact of up to {MAX_EMBEDDABLE_TEXT_BYTES}, or {MAX_FACT_BYTES} with embed = false.
    The same text keeps its id, and gets the new metadata and time to live."""
    fact = as_fact(context, given)
    embedded = context.meaning.embed([given.fact]) if context.meaning and given.embed else []
    with context.database.write() as db:
        fact_id, is_new = put(db, fact, given.links)
        vectors.put(db, [(fact_id, vector) for vector in embedded])
        queue_for_worker(context, db, [fact_id])
    context.new_facts.set()
    return {"id": fact_id, "new": is_new}


def as_fact(context: Context, given: Remember) -> Fact:
    # With or without an embedder, so that any store can be embedded later.
    if given.embed:
        context.require(len(given.fact.encode()), "MAX_EMBEDDABLE_TEXT_BYTES", "/fact")
    expires_at = context.expiry(given.ttl_seconds)
    return Fact(given.fact, given.where, given.metadata, given.embed, expires_at, time.time())


def put(db: Connection, fact: Fact, links: Sequence[Link]) -> tuple[str, bool]:
    """Raises Problem before it has changed anything."""
    for index, link in enumerate(links):
        require_node(db, link.target, fact.workspace, f"links.{index}.target")
    fact_id, is_new = facts.put(db, fact)
    for link in links:
        graph.add_edge(db, Edge(fact_id, link.target, link.relation))
    return fact_id, is_new


def queue_for_worker(context: Context, db: Connection, fact_ids: Sequence[str]) -> None:
    enrichment.enqueue(db, fact_ids, context.limits["MAX_AUTOGRAPH_QUEUE"])


def require_node(db: Connection, node: str, workspace: str | None, place: str) -> None:
    if not graph.exists(db, node, workspace):
        elsewhere = " in this workspace" if graph.exists(db, node, None) else ""
        raise Problem(404, f"{place}: no fact or entity has this id{elsewhere}.")


class Extract(InWorkspace):
    text: Words
    """A passage of at most {MAX_FACT_BYTES}."""
    metadata: Metadata | None = None
    """For each of its facts; at most {MAX_METADATA_BYTES} as JSON."""


@operation(Extract, {"text": FACT, "metadata": METADATA}, "adds")
def remember_extracted(context: Context, given: Extract) -> Result:
    """Store each sentence or line of a passage as a fact.
    Those over {MAX_EMBEDDABLE_TEXT_BYTES} are only counted."""
    cap = context.limits["MAX_EMBEDDABLE_TEXT_BYTES"]
    found = sentences(given.text)
    fitting = [sentence for sentence in found if len(sentence.encode()) <= cap]
    with context.database.write() as db:
        ids = []
        for sentence in dict.fromkeys(fitting):
            fact = Fact(sentence, given.where, given.metadata, stored_at=time.time())
            ids.append(facts.put(db, fact)[0])
            context.database.check_quotas()  # each copies the metadata, so don't wait for the end
        queue_for_worker(context, db, ids)
    context.new_facts.set()
    return {"ids": ids, "skipped_over_cap": len(found) - len(fitting)}


class Relate(InWorkspace):
    source: Words = Field(alias="from")
    """A fact's id; at most {MAX_NAME_BYTES}."""
    to: Words
    """The id of a fact in the same workspace; at most {MAX_NAME_BYTES}."""
    relation: Words
    """A label of at most {MAX_RELATION_BYTES}."""


@operation(Relate, {"from": NAME, "to": NAME, "relation": RELATION}, "adds")
def relate(context: Context, given: Relate) -> Result:
    """Link two facts by id. Recall delivers supports, contradicts, derived_from and related_to."""
    with context.database.write() as db:
        require_node(db, given.source, given.workspace, "from")
        require_node(db, given.to, graph.workspace_of(db, given.source), "to")
        return {"edge_id": graph.add_edge(db, Edge(given.source, given.to, given.relation))}


class Forget(InWorkspace):
    id: Words
    """A fact's id, an edge's id or a retrieval handle; at most {MAX_NAME_BYTES}."""
    copy_wanted: bool = Field(default=False, alias="copy")
    """For a fact: also give it and its links as JSON Lines, which an import brings back."""


@operation(Forget, {"id": NAME}, "deletes")
def forget(context: Context, given: Forget) -> Result:
    """Delete a fact with its edges, one edge, or the source behind a retrieval handle."""
    with context.database.write() as db:
        is_there = given.workspace in (None, graph.workspace_of(db, given.id))
        deleters = (facts.delete, sources.delete, graph.delete_edge)
        kept = records.of_fact(db, given.id) if given.copy_wanted and is_there else []
        # It is text, since a reader of JSON may round a large number in the metadata.
        copy = {"copy": b"\n".join(map(orjson.dumps, kept)).decode()} if kept else {}
        return {"found": is_there and any(delete(db, given.id) for delete in deleters)} | copy
