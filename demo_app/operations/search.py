"""From a query to ranked facts: by words, and by meaning where there is an embedder."""

from collections import Counter
from itertools import islice

from demo_app.operations.base import Context
from demo_app.operations.language import terms
from demo_app.store import facts
from demo_app.store.database import Connection
from demo_app.store.facts import Among, Hit

_RANK_DAMPING = 60  # the usual constant of reciprocal rank fusion


def search(
    context: Context, db: Connection, query: str, among: Among, count: int
) -> tuple[list[Hit], bool]:
    """The best ``count`` facts, and whether the query had too many words to use them all."""
    words, truncated = terms(
        query,
        context.limits["MAX_QUERY_TERMS"],
        lambda term: facts.has_term(db, term, among.workspace),
    )
    context.cuts("MAX_QUERY_TERMS", truncated)
    if context.meaning is None:
        return facts.search(db, words, among, count), truncated
    # Fuse to a fixed depth, so that the order doesn't change from page to page.
    depth = context.limits["MAX_RECALL_LIMIT"]
    by_words = facts.search(db, words, among, max(count, depth))
    near = facts.hits(db, context.meaning.nearest(db, query), among)
    by_meaning = {hit.id: hit for hit in islice(near, min(max(count, depth), 2**31))}
    scores: Counter[str] = Counter()
    for ranking in (by_meaning, [hit.id for hit in by_words]):
        for rank, fact_id in enumerate(ranking):
            scores[fact_id] += 1 / (_RANK_DAMPING + rank) if rank < depth else 0  # type: ignore[assignment]
    known = by_meaning | {hit.id: hit for hit in by_words}
    return [known[i]._replace(score=score) for i, score in scores.most_common(count)], truncated
