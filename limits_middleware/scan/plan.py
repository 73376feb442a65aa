"""What the stages are given (a Plan), what they find (Findings), and how they answer (Steps)."""

from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.settings import RouteSettings
from limits_middleware.rules.table import FREE, Cap, Table
from limits_middleware.scan.engine import prepare

STEP = 64 * 1024
"""The most that is scanned before the caller gets a chance to do other work."""

MAX_LISTED = 10_000
"""Clamps and skipped lines that one request lists."""


class Plan:
    """A route's settings and rules, ready to scan with."""

    def __init__(
        self, settings: RouteSettings, table: Table, form: Table, query: Table, part_headers: int
    ) -> None:
        self.settings = settings
        self.table, self.form, self.query = table, form, query
        self.max_part_header_bytes = part_headers
        self.root = table.roots.get(None, FREE)
        self.new_scanner = prepare(table)
        # The largest body that shortcut.py may judge.
        self.shortcut_size = (
            min(int(settings.max_body), STEP) if settings.format in ("auto", "json") else 0
        )
        self.blank_tally = table.new_tally()

    def new_findings(self) -> "Findings":
        return Findings(self.blank_tally[:])


class SkippedLine(NamedTuple):
    """A line that was stepped over. Offsets count the bytes as sent, after decompression."""

    line: int
    offset: int
    length: int
    """Its bytes, with the line end."""
    reason: str


class Findings:
    """What has been learned about one request."""

    __slots__ = (
        "changed", "clamped", "line_values", "parts", "skip_count", "skipped",
        "tally", "used",
    )  # fmt: skip

    def __init__(self, tally: "array[int]", size: int = 0) -> None:
        self.tally = tally  # by the slots of Plan.table
        self.used: dict[Table | str, array[int] | int] = {"max_body": size}  # and the other tables
        self.clamped: dict[str, int] = {}
        self.skipped: list[SkippedLine] = []
        self.skip_count = self.parts = 0
        self.line_values: int | None = None  # of all lines, since the tally has one line's
        self.changed = False  # the body that goes on is not the one that came

    def usage(self, plan: Plan) -> Iterator[tuple[Cap, int]]:
        """Each cap that the request drew on, and the most that it used of it."""
        for source, used in ((plan.table, self.tally), *self.used.items()):
            if isinstance(source, str) and isinstance(used, int):
                pairs = [(Cap(source, getattr(plan.settings, source)), used)]
            elif isinstance(source, Table) and isinstance(used, array):
                pairs = list(zip(source.caps, used, strict=True))
            yield from ((cap, most) for cap, most in pairs if most and cap.amount < UNLIMITED)

    def note_clamp(self, pointer: str, value: int) -> None:
        if len(self.clamped) < MAX_LISTED:
            self.clamped[pointer] = value

    def note_skip(self, line: SkippedLine) -> None:
        self.skip_count += 1
        self.changed = True
        if len(self.skipped) < MAX_LISTED:
            self.skipped.append(line)


@dataclass(frozen=True, slots=True)
class SetAside:
    """Keep these bytes, which can't be judged yet. A stage keeps no bulk of its own."""

    data: bytes


@dataclass(frozen=True, slots=True)
class TakeBack:
    """Give all that was set aside to ``feed``, in order; or drop it, if that is None."""

    feed: "Callable[[bytes], Iterable[Step]] | None"


Step: TypeAlias = bytes | SetAside | TakeBack
"""Bytes are the next part of the body for the app. Empty ones are a chance to do other work."""


class Stage(Protocol):
    """Checks one format. It raises LimitExceeded while its steps are taken."""

    def feed(self, data: bytes) -> Iterable[Step]: ...
    def finish(self) -> Iterable[Step]: ...
