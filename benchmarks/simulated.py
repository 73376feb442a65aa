"""Both controllers on many generated services, in virtual time. See simulator/."""

import argparse
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any, NamedTuple

from benchmarks.report import table
from benchmarks.simulator import healthy, memory, overload

SEEDS = "100-111"  # The controllers were tuned on seeds below 100.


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
    Kind("Simulated goodput", overload.OVERLOADED, overload.goodput, "{:.0%}", 0.8, True),
    Kind("Simulated answers kept", healthy.HEALTHY, healthy.answers_kept, "{:.1%}", 0.99, True),
    Kind("Simulated longest hold", memory.HARMLESS, memory.longest_hold, "{:.2f} s", 1, False),
    Kind("Simulated peak memory", memory.HUNGRY, memory.peak, "{:.0%}", 1.15, False),
]


def _row(kind: Kind, name: str, figures: dict[int, float]) -> list[object]:
    worst = (min if kind.is_more_better else max)(figures, key=figures.__getitem__)
    return [
        name.replace("_", " "),
        f"{sum(map(kind.passes, figures.values()))} of {len(figures)}",
        kind.shown.format(median(figures.values())),
        f"{kind.shown.format(figures[worst])} (seed {worst})",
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
    with ProcessPoolExecutor(initializer=logger.setLevel, initargs=(level,)) as processes:
        for kind in KINDS:
            runs = {
                family.__name__: {
                    seed: processes.submit(kind.judge, family, seed) for seed in seeds
                }
                for family in kind.families
                if family.__name__ in options.families or not options.families
            }
            rows = [
                _row(kind, name, {seed: run.result() for seed, run in by_seed.items()})
                for name, by_seed in runs.items()
            ]
            bound = f"{'At least' if kind.is_more_better else 'At most'} {kind.shown}"
            if rows:
                header = ["Family", bound.format(kind.bound), "Median", "Worst"]
                table(kind.title, header, rows)
