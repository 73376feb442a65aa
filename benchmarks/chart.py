"""The README's chart: goodput against offered load, from the runs of the overload benchmark."""

import os

from benchmarks.overload import CAPPED, HANDLERS, UVLOOP, run
from benchmarks.servers import ROOT

LOADS = (0.8, 1.3, 2, 3, 5)  # times capacity
GUARDS = {  # GUARD, the server, and a colour
    "Bare FastAPI": ("none", UVLOOP, "#9a9a9a"),
    "uvicorn --limit-concurrency 100": ("none", CAPPED, "#8a6fc4"),
    "protect(app)": ("ours", UVLOOP, "#1a8545"),
}


def main() -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((10, 2.8), layout="constrained")
        panels = figure.subplots(1, len(HANDLERS), sharey=True)
        for axes, (path, title) in zip(panels, HANDLERS.items(), strict=True):
            for name, (guard, server, colour) in GUARDS.items():
                shares = [100 * run(guard, server, path, x, False, True).goodput for x in LOADS]
                print(f"{title}, {name}:", *(f"{share:.0f}%" for share in shares), flush=True)
                axes.plot(LOADS, shares, marker="o", markersize=3, color=colour, label=name)
            axes.set(title=title, xlabel="Offered load, times capacity", ylim=(-3, 110))
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].set_ylabel("Answered within 1.5 s, % of capacity")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
        if os.environ.get("BENCH_WRITE"):
            figure.savefig(ROOT / "docs" / "goodput.svg", metadata={"Date": None, "Creator": None})
