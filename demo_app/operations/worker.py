"""The background worker: it ties new facts to their entities, and embeds what lacks a vector."""

import logging
import threading
import time

from demo_app.errors import Problem
from demo_app.operations.base import Context
from demo_app.operations.language import names_and_statements
from demo_app.store import enrichment, graph, vectors
from demo_app.store.database import read_state
from limits_middleware import LimitExceeded

logger = logging.getLogger("demo_app")

_POLL_SECONDS = 1  # for what other processes queued, or left behind
_EMBED_AT_ONCE = 16
_CATCH_UP_AT_ONCE = 64
_IDLE_SECONDS = 0.5


class Worker(threading.Thread):
    def __init__(self, context: Context) -> None:
        super().__init__(name="autograph", daemon=True)
        self._context = context
        self._stopping = False
        self._embedded_to = 0
        self._logged_at = 0.0
        with context.database.read() as db:
            self._dropped = read_state(db).autograph_dropped

    def stop(self) -> None:
        self._stopping = True
        self._context.new_facts.set()
        self.join()

    def run(self) -> None:
        while not self._stopping:
            self._context.new_facts.clear()
            try:
                busy = self._enrich_some() | self._embed_some()
            except Problem as problem:  # the work stays queued
                logger.error("background work failed: %s", problem.detail)
                busy = False
            if not busy and not self._stopping:
                self._context.new_facts.wait(_POLL_SECONDS)

    def _enrich_some(self) -> bool:
        """The queue comes first. The backlog is for when no caller is writing."""
        database = self._context.database
        with database.read() as db:
            self._log_drops(read_state(db).autograph_dropped)
            waiting = enrichment.queued(db)
            if not waiting and time.monotonic() - database.written_at > _IDLE_SECONDS:
                waiting = enrichment.behind(db, _CATCH_UP_AT_ONCE)
            found = {fact: self._read(graph.label(db, fact) or "") for fact in waiting}
        if not found:
            return False
        try:
            with database.write(own=True) as db:
                for fact, (names, statements, cut) in found.items():
                    if enrichment.take(db, fact, cut=cut):
                        graph.tie(db, fact, names, statements)
        except LimitExceeded:  # the store is full, until something is forgotten
            with database.write(own=True) as db:
                enrichment.drop(db, found)
            return False
        return True

    def _log_drops(self, dropped: int) -> None:
        if dropped > self._dropped and time.monotonic() - self._logged_at > _POLL_SECONDS:
            count = dropped - self._dropped
            self._dropped = dropped
            self._logged_at = time.monotonic()
            logger.warning("%d enrichments were dropped; they will be caught up when idle", count)

    def _read(self, text: str) -> tuple[list[str], list[tuple[str, str, str]], bool]:
        """The edges of one fact, within the caps on a caller's links; and whether that cut any."""
        limits = self._context.limits
        cut = False
        found: dict[str | tuple[str, str, str], None] = {}
        for item in names_and_statements(text):
            parts = [item] if isinstance(item, str) else item
            if item not in found and len(found) == limits["MAX_LINKS"]:
                cut = True
                break
            if max(len(part.encode()) for part in parts) > limits["MAX_RELATION_BYTES"]:
                cut = True
            else:
                found[item] = None
        names = [item for item in found if isinstance(item, str)]
        return names, [item for item in found if not isinstance(item, str)], cut

    def _embed_some(self) -> bool:
        meaning = self._context.meaning
        database = self._context.database
        if meaning is None:
            return False
        with database.read() as db:
            meaning.drop_forgotten(db)
            rows = vectors.missing(db, self._embedded_to, _EMBED_AT_ONCE)
        if rows:
            positions, ids, texts = zip(*rows, strict=True)
            embedded = meaning.embed(texts)
            with database.write(own=True) as db:
                vectors.put(db, zip(ids, embedded, strict=True))
            self._embedded_to = positions[-1]
        return bool(rows)
