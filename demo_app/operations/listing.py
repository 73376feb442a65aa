"""Listing memories and sources page by page, with sealed cursors."""

import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from collections.abc import Callable

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from demo_app.errors import Problem
from demo_app.operations.base import (
    LIMIT,
    METADATA,
    Context,
    InWorkspace,
    Metadata,
    Positive,
    Result,
    Text,
    operation,
)
from demo_app.store import facts, sources
from demo_app.store.database import Connection
from demo_app.store.facts import Among
from demo_app.store.filters import canonical
from demo_app.store.ids import DEFAULT_WORKSPACE
from limits_middleware import Rule, limits

_NONCE_BYTES = 12
_RULES = {"limit": LIMIT, "cursor": Rule(max_bytes=limits.MAX_CURSOR_BYTES)}


class Listing(InWorkspace):
    limit: Positive | None = None
    """Left out, it is {DEFAULT_LIST_LIMIT}. It is clamped to {MAX_RECALL_LIMIT}."""
    cursor: Text | None = None
    """The next_cursor of the page before; at most {MAX_CURSOR_BYTES}."""


class ListMemories(Listing):
    filter: Metadata | None = None
    """An exact match on metadata; at most {MAX_METADATA_BYTES} as JSON."""
    newest_first: bool = False
    """Give the same with each cursor."""
    count: bool = False
    """Also say how many there are in all, as total."""


@operation(ListMemories, _RULES | {"filter": METADATA})
def list_memories(context: Context, given: ListMemories) -> Result:
    """List memories, oldest first. Pass next_cursor, with the same filter, for the next page."""
    among = Among(given.where, given.filter)
    query = b"newest first" * given.newest_first + canonical(given.filter or {})

    def listed(db: Connection, after: int, count: int) -> list[tuple[int, str, int]]:
        return facts.listed(db, after, among, count, newest_first=given.newest_first)

    found, cursor = _page(context, given, query, listed, facts.get)
    result: Result = {"memories": found, "next_cursor": cursor}
    if given.count:
        with context.database.read() as db:
            result["total"] = facts.total(db, among)
    return result


@operation(Listing, _RULES)
def list_sources(context: Context, given: Listing) -> Result:
    """List what compiling has stored, oldest first. Pass next_cursor for the next page."""
    found, cursor = _page(
        context,
        given,
        b"sources",
        lambda db, at, n: sources.listed(db, at, given.where, n),
        sources.summary,
    )
    return {"sources": found, "next_cursor": cursor}


def _page(
    context: Context,
    given: Listing,
    query: bytes,
    listed: Callable[[Connection, int, int], list[tuple[int, str, int]]],
    get: Callable[[Connection, str], Result | None],
) -> tuple[list[Result | None], str | None]:
    """A cursor is good only for its ``query`` and workspace."""
    # The key is in the store, so a cursor works on every worker and on no other store.
    cipher = AESGCM(context.database.cursor_key)
    query += b"" if given.where == DEFAULT_WORKSPACE else given.where.encode()
    position = _open(cipher, query, given.cursor) if given.cursor else 0
    count = given.limit or min(
        context.limits["DEFAULT_LIST_LIMIT"], context.limits["MAX_RECALL_LIMIT"]
    )
    found: list[Result | None] = []
    room = int(context.limits["MAX_PAGE_BYTES"])
    with context.database.read() as db:
        rows = listed(db, position, count + 1)
        for at, key, size in rows[:count]:
            if context.cuts("MAX_PAGE_BYTES", (room := room - size) < 0 and found):
                break
            found.append(get(db, key))
            position = at
    return found, _seal(cipher, query, position) if len(found) < len(rows) else None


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
    raise Problem(422, "cursor: it was altered, or is from another filter, workspace or store.")
