"""Importing JSON Lines of ``remember`` arguments, batch by batch."""

from collections.abc import Sequence
from typing import Any

from demo_app.errors import Problem
from demo_app.operations.base import Context, Result
from demo_app.operations.remember import Remember, check_caps, put, queue_for_worker, remember
from limits_middleware import Batch, LimitExceeded


class Import:
    """If ``store`` raises, everything before ``next_offset`` has been dealt with."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._skipped: list[tuple[int, str]] = []
        self._imported = self._skipped_count = self._next_offset = 0

    def result(self) -> Result:
        return {
            "imported": self._imported,
            "skipped": [{"line": line, "reason": reason} for line, reason in self._skipped],
            "skipped_count": self._skipped_count,
            "next_offset": self._next_offset,
        }

    def store(self, batch: Batch) -> None:
        skipped = {line.line: line.reason for line in batch.skipped}
        records = []
        for line, offset, event in zip(batch.lines, batch.offsets, batch.events, strict=True):
            try:
                records.append((line, offset, self._parse(event)))
            except (Problem, LimitExceeded) as error:
                skipped[line] = str(error)
        try:
            self._write(records, skipped)
        except LimitExceeded as error:
            if error.refusal.status != 507:
                raise
            for record in records:  # take what still fits, and stop at the first that doesn't
                self._advance(record[1], {n: skipped.pop(n) for n in [*skipped] if n < record[0]})
                self._write([record], skipped)
        self._advance(batch.next_offset, skipped)

    def _parse(self, event: Any) -> Remember:
        given = remember.parse(event)
        check_caps(self._context, given)
        return given

    def _write(self, records: Sequence[tuple[int, int, Remember]], skipped: dict[int, str]) -> None:
        ids, failed = [], {}
        with self._context.database.write() as db:
            for line, _, given in records:
                try:
                    ids.append(put(db, given))
                except Problem as problem:
                    failed[line] = problem.detail
            queue_for_worker(self._context, db, ids)
        self._context.new_facts.set()
        self._imported += len(ids)
        skipped |= failed

    def _advance(self, offset: int, skipped: dict[int, str]) -> None:
        room = self._context.limits["MAX_IMPORT_SKIPS"] - len(self._skipped)
        self._skipped += sorted(skipped.items())[:room]
        self._skipped_count += len(skipped)
        self._next_offset = offset
