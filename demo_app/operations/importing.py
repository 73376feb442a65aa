"""Importing JSON Lines, batch by batch: arguments of ``remember``, or the records of an export."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

from demo_app.errors import Problem
from demo_app.operations.base import Context, Result, parse
from demo_app.operations.compile import as_source
from demo_app.operations.exporting import VERSION, Dated, FactRecord, LinkRecord, SourceRecord
from demo_app.operations.remember import as_fact, put, queue_for_worker, require_node
from demo_app.store import enrichment, graph, sources
from demo_app.store.database import Connection, read_state
from demo_app.store.filters import canonical, least_size
from limits_middleware import Batch, LimitExceeded


class _Record(NamedTuple):
    line: int
    offset: int
    counted_as: str
    write: Callable[[Connection], Any]
    """It raises Problem before it has changed anything. For a fact, it returns what put() does."""


class Import:
    """If ``store`` raises, everything before ``next_offset`` has been dealt with."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._skipped: list[tuple[int, str]] = []
        self._counts = Counter[str]()
        self._skipped_count = self._next_offset = 0

    def result(self) -> Result:
        return {
            **{name: self._counts[name] for name in ("imported", "links", "sources")},
            "skipped": [{"line": line, "reason": reason} for line, reason in self._skipped],
            "skipped_count": self._skipped_count,
            "next_offset": self._next_offset,
        }

    def store(self, batch: Batch) -> None:
        skipped = {line.line: line.reason for line in batch.skipped}
        records = []
        for line, offset, event in zip(batch.lines, batch.offsets, batch.events, strict=True):
            if isinstance(event, dict) and event.get("type") == "export":
                if event.get("version") != VERSION:
                    raise Problem(
                        422, f"Line {line}: this release reads exports of version {VERSION}."
                    )
                continue
            try:
                records.append(_Record(line, offset, *self._parse(event)))
            except (Problem, LimitExceeded) as error:
                skipped[line] = str(error)
        try:
            self._write(records, skipped)
        except LimitExceeded as error:
            if error.refusal.status != 507:
                raise
            for record in records:  # take what still fits, and stop at the first that doesn't
                self._advance(
                    record.offset, {n: skipped.pop(n) for n in [*skipped] if n < record.line}
                )
                self._write([record], skipped)
        self._advance(batch.next_offset, skipped)

    def _parse(self, event: Any) -> tuple[str, Callable[[Connection], Any]]:
        match event:
            case {"type": "link"}:
                return "links", partial(_put_link, parse(LinkRecord, event))
            case {"type": "source"}:
                kept = parse(SourceRecord, event)
                self._check_metadata(kept.metadata)
                source = as_source(kept.utf8, kept.metadata, kept.media, kept.where)
                return "sources", partial(sources.put, source=source, **self._times(kept, None))
        given = parse(FactRecord, event)
        self._check_metadata(given.metadata)
        fact = as_fact(self._context, given)
        times: dict[str, Any] = self._times(given, fact.expires_at)
        return "imported", partial(put, fact=fact._replace(**times), links=given.links)

    def _check_metadata(self, metadata: Result | None) -> None:
        """Here, and not by a rule, since an export may write it longer than it was sent."""
        if len(canonical(metadata)) > self._context.limits["MAX_METADATA_BYTES"]:
            self._context.require(least_size(metadata), "MAX_METADATA_BYTES", "/metadata")

    def _times(self, given: Dated, expires_at: float | None) -> dict[str, Any]:
        def seconds(moment: datetime | None) -> float | None:
            return moment.timestamp() if moment else None

        now = time.time()
        expires_at = seconds(given.expires_at) or expires_at
        if expires_at is not None and expires_at <= now:  # it would take a live one with it
            raise Problem(422, "expires_at: it has expired.")
        self._context.expiry(None if expires_at is None else int(expires_at - now))
        is_dated = "stored_at" in given.model_fields_set
        return {
            "stored_at": seconds(given.stored_at) if is_dated else now,
            "expires_at": expires_at,
        }

    def _write(self, records: Sequence[_Record], skipped: dict[int, str]) -> None:
        ids = []
        counts = Counter[str]()
        failed = {}
        with self._context.database.write() as db:
            most = max(self._context.limits["MAX_STORE_BYTES"], read_state(db).bytes)
            for record in records:
                try:
                    written = record.write(db)
                except Problem as problem:
                    failed[record.line] = problem.detail
                else:
                    counts[record.counted_as] += 1
                    ids += [written[0]] if record.counted_as == "imported" else []
            enrichment.give_way(db, most)  # What callers stored goes before what is derived.
            queue_for_worker(self._context, db, ids)
        self._context.new_facts.set()
        self._counts += counts
        skipped |= failed

    def _advance(self, offset: int, skipped: dict[int, str]) -> None:
        room = self._context.limits["MAX_IMPORT_SKIPS"] - len(self._skipped)
        self._context.cuts(
            "MAX_IMPORT_SKIPS",
            0 <= self._context.limits["MAX_IMPORT_SKIPS"] - self._skipped_count < len(skipped),
        )
        self._skipped += sorted(skipped.items())[:room]
        self._skipped_count += len(skipped)
        self._next_offset = offset


def _put_link(link: LinkRecord, db: Connection) -> None:
    ends = {"from": (link.source, link.from_entity), "to": (link.to, link.to_entity)}
    for place, (node, name) in ends.items():
        if name is None or node != graph.entity_id(name, link.where):
            require_node(db, node, link.where, place)
    for node, name in ends.values():
        if name is not None and node == graph.entity_id(name, link.where):
            graph.add_entity(db, name, link.where)
    graph.add_edge(db, graph.Edge(link.source, link.to, link.relation))
