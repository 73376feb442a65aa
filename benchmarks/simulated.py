"""Both controllers on many generated services, in virtual time. See simulator/."""

import argparse
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from benchmarks.report import show, table
from benchmarks.simulator import healthy, memory, overload

SEEDS = "100-111"  # The controllers were tuned on seeds below 100.
HEADER = ["Services", "Aim", "Runs that meet it", "Worst family's median", "Worst run"]


class Kind(NamedTuple):
    title: str
    families: Sequence[Callable[..., Any]]
    judge: Callable[..., float]
    shown: str
    """The format of a figure."""
    bound: float
    is_more_better: bool

    def passes(self, figure: float) -> bool:
        return figure >= self.bound if self.is_more_better else figure <= self.bound


KINDS = [
    Kind("Overloaded: goodput", overload.OVERLOADED, overload.goodput, "{:.0%}", 0.8, True),
    Kind("Healthy: answers kept", healthy.HEALTHY, healthy.answers_kept, "{:.1%}", 0.99, True),
    Kind(
        "Fits in memory: longest hold", memory.HARMLESS, memory.longest_hold, "{:.2f} s", 1, False
    ),
    Kind("Doesn't fit: peak memory", memory.HUNGRY, memory.peak, "{:.0%}", 1.15, False),
]


def _row(kind: Kind, name: str, families: dict[str, dict[int, float]]) -> list[object]:
    """``families`` has the figure of each seed."""
    worst_of = min if kind.is_more_better else max
    runs = [
        (figure, family, seed)
        for family, figures in families.items()
        for seed, figure in figures.items()
    ]
    worst, family, seed = worst_of(runs)
    bound = f"{'at least' if kind.is_more_better else 'at most'} {kind.shown.format(kind.bound)}"
    return [
        name,
        bound,
        f"{sum(kind.passes(figure) for figure, _, _ in runs)} of {len(runs)}",
        kind.shown.format(worst_of(median(figures.values()) for figures in families.values())),
        f"{kind.shown.format(worst)} ({family}, seed {seed})",
    ]


def main(*, from_the_command_line: bool = False) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.simulator")
    parser.add_argument("families", nargs="*", help="such as shared_pool; the default is all")
    parser.add_argument("--seeds", default=SEEDS, help="a range, or one to replay with its log")
    options = parser.parse_args(None if from_the_command_line else [])
    first, _, last = options.seeds.partition("-")
    seeds = range(int(first), int(last or first) + 1)
    level = logging.ERROR if last else logging.WARNING
    logger = logging.getLogger("limits_middleware")
    summary = []
    with ProcessPoolExecutor(initializer=logger.setLevel, initargs=(level,)) as processes:
        for kind in KINDS:
            runs = {
                family.__name__: {
                    seed: processes.submit(kind.judge, family, seed) for seed in seeds
                }
                for family in kind.families
                if family.__name__ in options.families or not options.families
            }
            families = {
                name: {seed: run.result() for seed, run in by_seed.items()}
                for name, by_seed in runs.items()
            }
            if families:
                rows = [_row(kind, name, {name: families[name]}) for name in families]
                show(kind.title, HEADER, rows)
                summary.append(_row(kind, kind.title, families))
    if not options.families:
        table("Generated services", HEADER, summary)
