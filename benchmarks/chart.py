"""The README's chart: memory, overload and fairness, beside the other ways to protect FastAPI."""

import asyncio
import os
import resource

from benchmarks.busy_app import SEATS, SLOW
from benchmarks.clients import busy_app
from benchmarks.memory import BUDGET, member
from benchmarks.overload import load
from benchmarks.report import MIB, table
from benchmarks.servers import ROOT
from benchmarks.traffic import compiling, guarded, measure
from limits_middleware.load.payloads import string

CAPACITY = SEATS / SLOW
GUARDS: dict[str, tuple[str, list[str], str]] = {  # GUARD, uvicorn's flags, and a colour
    "No guard": ("none", [], "#9a9a9a"),
    "FastAPI's body cap": ("fastapi", [], "#d98b2b"),
    "uvicorn's connection cap": ("none", ["--limit-concurrency", str(SEATS + 1)], "#8a6fc4"),
    "limits_middleware": ("ours", [], "#1a8545"),
}
PANELS = {
    "RSS growth, MiB": "Memory\n32 legal requests of 60 MiB: MiB taken",
    "Capacity in time, %": "Overload\nat 5× load: % of capacity in time",
    "Polite client served, %": "Fairness\nmeanwhile: % of a polite client served",
}


def figures(guard: str, flags: list[str]) -> list[float]:
    with guarded(guard, "build", *flags, budget=BUDGET, max_wait=300) as server:
        burst = measure(server, compiling(member(b"media", string(4 * MIB)), 15), 32)
    assert burst.status == "200"
    with busy_app(guard, *flags) as server:
        goodput, lost, _ = asyncio.run(load(server, "thread", 5 * CAPACITY, keep=False))
    return [burst.growth / MIB, 100 * goodput / CAPACITY, 100 * (1 - lost)]


def draw(results: dict[str, list[float]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((10, 2.1), layout="constrained")
        columns = zip(*results.values(), strict=True)
        for axes, title, values in zip(
            figure.subplots(1, 3, sharey=True), PANELS.values(), columns, strict=True
        ):
            bars = axes.barh([*results], values, color=[colour for *_, colour in GUARDS.values()])
            axes.bar_label(bars, [f"{value:,.0f}" for value in values], padding=3)
            axes.set_title(title, loc="left", fontsize=9)
            axes.set(xticks=[], xlim=(0, 1.2 * max(values)), ylim=(len(values) - 0.4, -0.6))
            axes.tick_params(left=False)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(ROOT / "docs" / "comparison.svg", metadata={"Date": None, "Creator": None})


def main() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 8000), hard))
    results = {name: figures(guard, flags) for name, (guard, flags, _) in GUARDS.items()}
    rows = ([name, *(f"{value:,.0f}" for value in values)] for name, values in results.items())
    table("The chart", ["Guard", *PANELS], rows)
    if os.environ.get("BENCH_WRITE"):
        draw(results)
