"""Listing memories page by page, with sealed cursors."""

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from pydantic import Field

from demo_app.errors import Problem
from demo_app.operations.base import (
    LIMIT,
    METADATA,
    Arguments,
    Context,
    Metadata,
    Result,
    Text,
    Whole,
    operation,
)
from demo_app.store import facts
from demo_app.store.filters import canonical
from limits_middleware import Rule, limits

_NONCE_BYTES = 12


class ListMemories(Arguments):
    limit: Whole | None = Field(default=None, gt=0)
    filter: Metadata | None = None
    cursor: Text | None = None


@operation(
    ListMemories,
    {"limit": LIMIT, "filter": METADATA, "cursor": Rule(max_bytes=limits.MAX_CURSOR_BYTES)},
)
def list_memories(context: Context, given: ListMemories) -> Result:
    """List memories, oldest first. Pass next_cursor, with the same filter, for the next page."""
    # The key is in the store, so a cursor works on every worker and on no other store.
    cipher, query = AESGCM(context.database.cursor_key), canonical(given.filter or {})
    position = _open(cipher, query, given.cursor) if given.cursor else 0
    count = given.limit or min(
        context.limits["DEFAULT_LIST_LIMIT"], context.limits["MAX_RECALL_LIMIT"]
    )
    memories: list[Result | None] = []
    room = int(context.limits["MAX_PAGE_BYTES"])
    with context.database.read() as db:
        rows = facts.listed(db, position, given.filter, count + 1)
        for at, fact_id, size in rows[:count]:
            if (room := room - size) < 0 and memories:
                break
            memories.append(facts.get(db, fact_id))
            position = at
    more = len(memories) < len(rows)
    return {"memories": memories, "next_cursor": _seal(cipher, query, position) if more else None}


def _seal(cipher: AESGCM, query: bytes, position: int) -> str:
    nonce = os.urandom(_NONCE_BYTES)
    return urlsafe_b64encode(nonce + cipher.encrypt(nonce, position.to_bytes(8), query)).decode()


def _open(cipher: AESGCM, query: bytes, cursor: str) -> int:
    try:
        sealed = urlsafe_b64decode(cursor)
        if urlsafe_b64encode(sealed).decode() == cursor:  # decoding alone forgives stray characters
            return int.from_bytes(
                cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], query)
            )
    except (ValueError, InvalidTag):
        pass
    raise Problem(422, "cursor: it was altered, or is from another filter or store.")
