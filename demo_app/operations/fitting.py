"""Fitting pieces into a token budget. What doesn't fit is stored, to be read back by its handle."""

import time
from collections.abc import Container, Mapping, Sequence

from demo_app.operations.base import QUERY, Context, InWorkspace, Positive, Result, Whole, Words
from demo_app.operations.language import terms
from demo_app.store import sources
from demo_app.store.sources import Source
from limits_middleware import Rule, limits

COMPILE_RULES = {"query": QUERY, "token_budget": Rule(clamp_max=limits.MAX_TOKEN_BUDGET)}
_SEPARATOR = "\n\n"
_CHARS_PER_TOKEN = 4  # an estimate that needs no tokenizer
_PREVIEW_CHARS = 60


class Compile(InWorkspace):
    query: Words
    """What the context is for; at most {MAX_QUERY_CHARS}."""
    token_budget: Whole
    """A token is taken as four characters. It is clamped to {MAX_TOKEN_BUDGET}."""
    ttl_seconds: Positive | None = None
    """How long to keep what is stored; at most {MAX_TTL_SECONDS}. Left out, it is kept for good."""
    brief: bool = False
    """Keep the whole reply near token_budget: what was left out is listed under index_handle."""


def fill(
    context: Context,
    given: Compile,
    pieces: Sequence[Source],
    priorities: Sequence[float],
    repeatable: Container[int] = (),
) -> Result:
    """Deterministic: drop duplicates, rank, take what fits, and keep the order of the input.

    A piece whose index is ``repeatable`` is never taken for a duplicate.
    """
    expires_at = context.expiry(given.ttl_seconds)
    words, truncated = terms(given.query, context.limits["MAX_QUERY_TERMS"])
    tokens = [-(-(len(_shown(piece)) + len(_SEPARATOR)) // _CHARS_PER_TOKEN) for piece in pieces]
    first: dict[tuple[bytes, str | None], int] = {}
    originals = [
        i if i in repeatable else first.setdefault((p.utf8, p.bytes_b64), i)
        for i, p in enumerate(pieces)
    ]
    priority = dict.fromkeys(originals, float("-inf"))
    for original, value in zip(originals, priorities, strict=True):
        priority[original] = max(priority[original], value)

    def rank(index: int) -> tuple[float, int]:
        text = pieces[index].text.lower()
        return -priority[index], -sum(word in text for word in words)

    room = given.token_budget
    included = set()
    for index in sorted(priority, key=rank):
        if tokens[index] <= room:
            room -= tokens[index]
            included.add(index)
    stored = {i: pieces[i] for i in priority if i not in included or pieces[i].mime}
    contents = [_table_of_contents(stored, given.where)] if given.brief and stored else []
    if stored:
        with context.database.write() as db:
            for piece in (*stored.values(), *contents):
                sources.put(db, piece, time.time(), expires_at)
    used = given.token_budget - room
    result = {
        "content": _SEPARATOR.join(_shown(pieces[index]) for index in sorted(included)),
        "insights": {
            "tokens_in": sum(tokens),
            "tokens_out": used,
            "tokens_saved": sum(tokens) - used,
        },
        "query_truncated": truncated,
    }
    if given.brief:
        handle = contents[0].handle if contents else None
        return result | {"left_out": len(priority) - len(included), "index_handle": handle}
    decisions: list[Result] = []
    for index, original in enumerate(originals):
        action = "included" if index in included else "stored" if index == original else "duplicate"
        decisions.append({"index": index, "action": action, "tokens": tokens[index]})
        if index != original:
            decisions[-1]["of"] = original
        elif index in stored:
            decisions[-1]["handle"] = pieces[index].handle
    handles = dict.fromkeys(piece.handle for piece in stored.values())
    return result | {"decisions": decisions, "retrieval_handles": [*handles]}


def _shown(piece: Source) -> str:
    return (
        f"{piece.text}\n[{piece.mime} at {piece.handle}]".lstrip("\n") if piece.mime else piece.text
    )


def _table_of_contents(stored: Mapping[int, Source], workspace: str) -> Source:
    lines = (
        f"{index} {piece.handle} {' '.join(_shown(piece)[:_PREVIEW_CHARS].split())}"
        for index, piece in stored.items()
    )
    return Source("\n".join(lines).encode(), workspace=workspace)
