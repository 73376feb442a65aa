"""A breadth-first walk of the graph, which reads a bounded number of rows."""

from collections import deque
from dataclasses import dataclass, field

from demo_app.operations.base import Context
from demo_app.store import graph
from demo_app.store.database import Connection
from demo_app.store.graph import Edge


@dataclass
class Walk:
    nodes: dict[str, tuple[int, str]]  # each one's distance, and the seed that it was reached from
    edges: dict[Edge, None] = field(default_factory=dict)
    cut_by: set[str] = field(default_factory=set)  # the caps that kept something out

    @property
    def truncated(self) -> bool:
        return bool(self.cut_by)


def walk(context: Context, db: Connection, seeds: list[str], hops: int) -> Walk:
    found = _walk(context, db, seeds, hops)
    for name in found.cut_by:
        context.cuts(name)
    return found


def _walk(context: Context, db: Connection, seeds: list[str], hops: int) -> Walk:
    max_degree, max_nodes, max_edges = (
        context.limits[name] for name in ("MAX_WHY_NODE_DEGREE", "MAX_WHY_NODES", "MAX_WHY_EDGES")
    )
    found = Walk({seed: (0, seed) for seed in seeds})
    queue = deque(seeds)
    while queue:
        hop, seed = found.nodes[node := queue.popleft()]
        if hop >= hops:
            break
        edges = graph.edges_at(db, node, max_degree + 1)
        if len(edges) > max_degree:
            found.cut_by.add("MAX_WHY_NODE_DEGREE")
        for edge in edges[:max_degree]:
            other = edge.target if edge.source == node else edge.source
            if edge in found.edges:
                continue
            if len(found.edges) >= max_edges:
                found.cut_by.add("MAX_WHY_EDGES")
                return found
            if other not in found.nodes:
                if len(found.nodes) >= max_nodes:
                    found.cut_by.add("MAX_WHY_NODES")
                    continue
                found.nodes[other] = hop + 1, seed
                queue.append(other)
            found.edges[edge] = None
    return found
