"""The README's chart: goodput against offered load, from the runs of the overload benchmark."""

import os
from typing import Any

from benchmarks.overload import GUARDS, LOADS, PATIENCE, SERVICES, run
from benchmarks.servers import ROOT

SHOWN_LOADS = (0.8, *LOADS)
LINES: list[dict[str, Any]] = [
    {"color": "#b5b5b5", "linewidth": 3},
    {"color": "#7552bf", "linestyle": "--"},
    {"color": "#1a8545"},
]


def main() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((10, 2.8), layout="constrained")
        panels = figure.subplots(1, len(SERVICES), sharey=True)
        for axes, (title, paths) in zip(panels, SERVICES.items(), strict=True):
            for (name, guard), line in zip(GUARDS.items(), LINES, strict=True):
                shares = [100 * run(guard, paths, load).goodput for load in SHOWN_LOADS]
                print(f"{title}, {name}:", *(f"{share:.0f}%" for share in shares), flush=True)
                axes.plot(SHOWN_LOADS, shares, marker="o", markersize=3, label=name, **line)
            axes.set(title=title, xlabel="Offered load, times capacity", ylim=(-3, 110))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel(f"Answered within {PATIENCE} s,\n% of capacity")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        if os.environ.get("BENCH_WRITE"):
            figure.savefig(ROOT / "docs" / "goodput.svg", metadata={"Date": None, "Creator": None})
