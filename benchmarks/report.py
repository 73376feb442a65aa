"""Results as Markdown tables. With BENCH_WRITE set, each replaces its old self in the manual."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

MIB = 2**20
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Print a table that the manual has no need of."""
    text = "".join(
        f"| {' | '.join(map(str, row))} |\n" for row in (header, ["---"] * len(header), *rows)
    )
    print(f"\n## {title}\n\n{text}", end="", flush=True)
    return text


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In the manual, a table follows a comment with its title."""
    text = show(title, header, rows)
    if os.environ.get("BENCH_WRITE"):
        marker = f"<!-- {title} -->\n"
        before, found, after = PAGE.read_text().partition(marker)
        assert found, f"{PAGE} has no place for {title!r}"
        PAGE.write_text(before + marker + text + re.sub(r"\A(\|.*\n)*", "", after))


def worst_of(rows: Sequence[Sequence[object]], *columns: int) -> list[Sequence[object]]:
    """The rows that are among the three highest in any of these columns."""

    def highest(column: int) -> list[Sequence[object]]:
        return sorted(rows, key=lambda row: float(re.sub("[,×]", "", str(row[column]))))[-3:]

    worst = [row for column in columns for row in highest(column)]
    return [row for row in rows if row in worst]


def mib(size: float) -> str:
    return f"{size / MIB:,.1f}" if abs(size) < 10 * MIB else f"{size / MIB:,.0f}"
