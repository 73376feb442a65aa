"""Finding memories, and delivering them within the caller's budgets."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import orjson

from demo_app.errors import Problem
from demo_app.operations.base import (
    HOPS,
    LIMIT,
    METADATA,
    QUERY,
    Context,
    InWorkspace,
    Metadata,
    Positive,
    Result,
    Whole,
    Words,
    operation,
)
from demo_app.operations.search import search
from demo_app.operations.walk import walk
from demo_app.store import facts, graph
from demo_app.store.database import Connection
from demo_app.store.facts import Among, Hit

# Each budget's default, and the most that it may be.
BUDGETS = {
    "body_budget": ("DEFAULT_BODY_BUDGET_CHARS", "MAX_BODY_BUDGET_CHARS"),
    "relation_budget": ("DEFAULT_RELATION_BUDGET_CHARS", "MAX_RELATION_BUDGET_CHARS"),
    "relation_edge_cap": ("DEFAULT_RELATION_EDGE_CAP", "MAX_RELATION_EDGE_CAP"),
}
_KNOWN_RELATIONS = {"supports", "contradicts", "derived_from", "related_to"}
_FADE_PER_HOP = 0.5
_RULES = {"query": QUERY, "limit": LIMIT, "filter": METADATA}


class Recall(InWorkspace):
    query: Words
    """Words to look for, in any script; at most {MAX_QUERY_CHARS}."""
    limit: Positive | None = None
    """Left out, it is {DEFAULT_RECALL_LIMIT}. It is clamped to {MAX_RECALL_LIMIT}."""
    offset: Whole = 0
    """The next_offset of the page before."""
    filter: Metadata | None = None
    """An exact match on metadata; at most {MAX_METADATA_BYTES} as JSON."""
    body_budget: Positive | None = None
    """For the memories' text: {DEFAULT_BODY_BUDGET_CHARS}, or up to {MAX_BODY_BUDGET_CHARS}."""
    relation_budget: Positive | None = None
    """For their links: {DEFAULT_RELATION_BUDGET_CHARS}, or up to {MAX_RELATION_BUDGET_CHARS}."""
    relation_edge_cap: Positive | None = None
    """The most links to deliver: {DEFAULT_RELATION_EDGE_CAP}, or up to {MAX_RELATION_EDGE_CAP}."""

    @property
    def among(self) -> Among:
        return Among(self.where, self.filter)


class RecallFused(Recall):
    hops: Whole | None = None
    """How far to walk. Left out, it is {DEFAULT_WHY_HOPS}. It is clamped to {MAX_WHY_HOPS}."""


@operation(Recall, _RULES)
def recall(context: Context, given: Recall) -> Result:
    """Find the memories that best match a query. Read those under omitted with retrieve_source."""
    with context.database.read() as db:
        found, cut = search(context, db, given.query, given.among, _needed(context, given))
        return _deliver(context, db, given, found) | {"query_truncated": cut}


@operation(RecallFused, _RULES | {"hops": HOPS})
def recall_fused(context: Context, given: RecallFused) -> Result:
    """As recall, and also the memories that the graph connects to the best matches."""
    seed_count = min(context.limits["DEFAULT_RECALL_LIMIT"], context.limits["MAX_WHY_NODES"])
    hops = context.limits["DEFAULT_WHY_HOPS"] if given.hops is None else given.hops
    with context.database.read() as db:
        needed = max(_needed(context, given), seed_count)
        found, cut = search(context, db, given.query, given.among, needed)
        seeds = {hit.id: hit.score for hit in found[:seed_count]}
        walked = walk(context, db, list(seeds), hops)
        faded = (
            (node, seeds[seed] * _FADE_PER_HOP**hop) for node, (hop, seed) in walked.nodes.items()
        )
        fused = _best_of([*found, *facts.hits(db, faded, given.among)])
        flags = {"query_truncated": cut, "truncated": walked.truncated}
        return _deliver(context, db, given, fused) | flags


def _best_of(hits: Iterable[Hit]) -> list[Hit]:
    best: dict[str, Hit] = {}
    for hit in sorted(hits, key=lambda hit: -hit.score):
        best.setdefault(hit.id, hit)
    return list(best.values())


def _limit(context: Context, given: Recall) -> int:
    return given.limit or min(
        context.limits["DEFAULT_RECALL_LIMIT"], context.limits["MAX_RECALL_LIMIT"]
    )


def _needed(context: Context, given: Recall) -> int:
    """One more than the page, to know whether another follows."""
    return min(given.offset + _limit(context, given) + 1, 2**62)


def _budget(context: Context, given: Recall, name: str) -> int:
    default, most = BUDGETS[name]
    amount: int = getattr(given, name) or context.limits[default]
    context.require(amount, most, f"/{name}", status=422, rule="max_value")
    return amount


def _deliver(context: Context, db: Connection, given: Recall, ranked: Sequence[Hit]) -> Result:
    chars = _budget(context, given, "body_budget")
    size = 0
    memories: list[dict[str, Any]] = []
    omitted: list[str] = []
    for hit in islice(ranked, min(given.offset, len(ranked)), None):
        full = (
            bool(memories)
            and hit.chars <= chars
            and size + hit.size > context.limits["MAX_PAGE_BYTES"]
        )
        if context.cuts("MAX_PAGE_BYTES", full) or len(memories) + len(omitted) == _limit(
            context, given
        ):
            break
        if hit.chars > chars:
            omitted.append(hit.id)
        else:
            chars = chars - hit.chars
            size = size + hit.size
            memories.append({"score": float(f"{hit.score:.4g}"), **(facts.get(db, hit.id) or {})})
    end = given.offset + len(memories) + len(omitted)
    more = end < len(ranked)
    context.cuts("DEFAULT_BODY_BUDGET_CHARS", omitted and given.body_budget is None)
    omissions = ["body_budget"] * bool(omitted) + ["item_limit"] * more
    return {
        "memories": memories,
        "omitted": omitted,
        "next_offset": end if more else None,
        "relation_delivery": _relations(context, db, given, [m["id"] for m in memories], omissions),
    }


def _relations(
    context: Context, db: Connection, given: Recall, ids: list[str], omissions: list[str]
) -> Result:
    """All links among the memories, or none: a part could hide the one that contradicts."""

    def frame(status: str, edges: Iterable[graph.Edge] = ()) -> Result:
        listed = [edge.to_json() for edge in edges]
        return {
            "scope": "provided_items",
            "status": status,
            "edges": listed,
            "selection_omissions": omissions,
        }

    def size(delivery: Result) -> int:
        return len(orjson.dumps({"relation_delivery": delivery}).decode())

    budget = _budget(context, given, "relation_budget")
    cap = _budget(context, given, "relation_edge_cap")
    edges = graph.links_among(db, ids, cap + 1)
    if len(edges) > cap:
        context.cuts("DEFAULT_RELATION_EDGE_CAP", given.relation_edge_cap is None)
        delivery = frame("omitted_edge_cap")
    elif any(edge.relation not in _KNOWN_RELATIONS for edge in edges):
        delivery = frame("omitted_unknown_type")
    else:
        delivery = frame("complete", edges)
        if edges and size(delivery) > budget:
            context.cuts("DEFAULT_RELATION_BUDGET_CHARS", given.relation_budget is None)
            delivery = frame("omitted_budget")
    if size(delivery) > budget:
        raise Problem(422, f"relation_budget: even the empty frame takes {size(delivery)} chars.")
    return delivery
