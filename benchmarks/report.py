"""Results as Markdown tables, each beside its target."""

from collections.abc import Iterable, Sequence

MIB = 2**20


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def against(figure: str, met: bool) -> str:
    return figure if met else f"{figure} (missed)"


def mib(size: float) -> str:
    return f"{size / MIB:,.1f}" if abs(size) < 10 * MIB else f"{size / MIB:,.0f}"
