"""The README's chart: goodput against offered load, from the runs of the overload benchmark."""

import os
from typing import Any

from benchmarks.overload import CAPPED, HANDLERS, UVLOOP, run
from benchmarks.servers import ROOT

LOADS = (0.8, 1.3, 2, 3, 5)  # times capacity
GUARDS: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {
    "Bare FastAPI": ("none", UVLOOP, {"color": "#b5b5b5", "linewidth": 3}),
    "uvicorn --limit-concurrency 100": ("none", CAPPED, {"color": "#7552bf", "linestyle": "--"}),
    "protect(app)": ("ours", UVLOOP, {"color": "#1a8545"}),
}


def main() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((10, 2.8), layout="constrained")
        panels = figure.subplots(1, len(HANDLERS), sharey=True)
        for axes, (path, title) in zip(panels, HANDLERS.items(), strict=True):
            for name, (guard, server, line) in GUARDS.items():
                shares = [100 * run(guard, server, path, x, False, True).goodput for x in LOADS]
                print(f"{title}, {name}:", *(f"{share:.0f}%" for share in shares), flush=True)
                axes.plot(LOADS, shares, marker="o", markersize=3, label=name, **line)
            axes.set(title=title, xlabel="Offered load, times capacity", ylim=(-3, 110))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("Answered within 1.5 s,\n% of capacity")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        if os.environ.get("BENCH_WRITE"):
            figure.savefig(ROOT / "docs" / "goodput.svg", metadata={"Date": None, "Creator": None})
