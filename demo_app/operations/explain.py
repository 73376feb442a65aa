"""Reading the graph: why something was decided, and what is known of an entity."""

from demo_app.operations.base import (
    HOPS,
    NAME,
    QUERY,
    Context,
    InWorkspace,
    Result,
    Whole,
    Words,
    operation,
)
from demo_app.operations.language import bare_name
from demo_app.operations.search import search
from demo_app.operations.walk import walk
from demo_app.store import facts, graph
from demo_app.store.database import Connection
from demo_app.store.facts import Among

_MENTIONS_READ = 1000  # a fact that is caught up late is tied after newer ones


class Why(InWorkspace):
    decision: Words
    """Words to look for, or a fact's id; at most {MAX_QUERY_CHARS}."""
    max_hops: Whole | None = None
    """How far to walk. Left out, it is {DEFAULT_WHY_HOPS}. It is clamped to {MAX_WHY_HOPS}."""


@operation(Why, {"decision": QUERY, "max_hops": HOPS})
def why(context: Context, given: Why) -> Result:
    """Walk the graph outwards from the fact that best matches a decision, or has it as its id."""
    hops = context.limits["DEFAULT_WHY_HOPS"] if given.max_hops is None else given.max_hops
    with context.database.read() as db:
        seeds = [given.decision]
        cut = False
        if not graph.exists(db, given.decision, given.workspace):
            found, cut = search(context, db, given.decision, Among(given.where), 1)
            seeds = [hit.id for hit in found]
        walked = walk(context, db, seeds, hops)
        nodes: dict[str, Result] = {}
        room = int(context.limits["MAX_PAGE_BYTES"])
        for node, (hop, _) in walked.nodes.items():
            content = graph.label(db, node) or ""
            room = room - len(content.encode())
            if room < 0 and nodes:
                break
            nodes[node] = {"id": node, "content": content, "hop": hop}
    return {
        "nodes": list(nodes.values()),
        "edges": [e.to_json() for e in walked.edges if e.source in nodes and e.target in nodes],
        "truncated": context.cuts("MAX_PAGE_BYTES", len(nodes) < len(walked.nodes))
        or walked.truncated,
        "query_truncated": cut,
    }


class Entity(InWorkspace):
    name: Words
    """A capitalised name that facts use, in any case; at most {MAX_NAME_BYTES}."""


@operation(Entity, {"name": NAME})
def entity(context: Context, given: Entity) -> Result:
    """What is said of a person or thing, with up to {MAX_ENTITY_FACTS} facts that name it."""
    with context.database.read() as db:
        node = graph.entity_id(given.name, given.where)
        if not graph.exists(db, node, None):
            node = graph.entity_id(bare_name(given.name), given.where)
        mentions, mentions_cut = _mentions(context, db, node)
        outward, outward_cut = _relations(context, db, node, "source")
        inward, inward_cut = _relations(context, db, node, "target")
        return {
            "found": graph.exists(db, node, None),
            "relations": outward,
            "relations_in": inward,
            "relations_truncated": outward_cut,
            "relations_in_truncated": inward_cut,
            "facts": mentions,
            "facts_truncated": mentions_cut,
        }


def _mentions(context: Context, db: Connection, node: str) -> tuple[list[Result | None], bool]:
    most = context.limits["MAX_ENTITY_FACTS"]
    room = int(context.limits["DEFAULT_BODY_BUDGET_CHARS"])
    rows = graph.mentions(db, node, most + 1, max(most + 1, _MENTIONS_READ))
    found = []
    for fact_id, chars in rows[:most]:
        if chars <= room:
            room -= chars
            found.append(facts.get(db, fact_id))
    context.cuts("MAX_ENTITY_FACTS", len(rows) > most)
    context.cuts("DEFAULT_BODY_BUDGET_CHARS", len(found) < len(rows[:most]))
    return found, len(found) < len(rows)


def _relations(
    context: Context, db: Connection, node: str, end: graph.Direction
) -> tuple[list[Result], bool]:
    max_rows = context.limits["MAX_ENTITY_SCAN_EDGES"]
    max_found = context.limits["MAX_ENTITY_RELATIONS"]
    found: dict[tuple[str, str], None] = {}
    cut = False
    for read, pair in enumerate(graph.typed_edges(db, node, end, max_rows + 1)):
        cut = read == max_rows or (len(found) == max_found and pair not in found)
        if cut:
            context.cuts("MAX_ENTITY_SCAN_EDGES" if read == max_rows else "MAX_ENTITY_RELATIONS")
            break
        found[pair] = None
    side = "to" if end == "source" else "from"
    return [{"relation": relation, side: graph.label(db, other)} for relation, other in found], cut
