"""The load tool's scenarios against one service behind each guard, and the README's chart."""

from collections.abc import Mapping
from dataclasses import dataclass

import httpx

from benchmarks.apps import COMPILE
from benchmarks.report import MIB, against, mib, table
from benchmarks.servers import ROOT
from benchmarks.traffic import Measured, guarded, measure
from limits_middleware import Policy
from limits_middleware.cli.load.payloads import size_of
from limits_middleware.cli.load.scenarios import Planner, Scenario

GUARDS = {
    "none": "No guard",
    "fastapi": "FastAPI's cap",
    "litestar": "Litestar's cap",
    "ours": "Ours",
}
COLOURS = {"none": "#b5b5b5", "fastapi": "#d98b2b", "litestar": "#8a6fc4", "ours": "#1a8545"}
CHART = ROOT / "docs" / "comparison.svg"


@dataclass(frozen=True)
class Result:
    measured: Measured
    read: int

    def __str__(self) -> str:
        [outcome] = self.measured.outcomes
        figures = (mib(self.measured.growth), mib(self.read), f"{outcome.response_bytes:,}")
        return " / ".join(
            (str(outcome.status or outcome.error), *figures, f"{1000 * self.measured.probe:,.0f}")
        )


def run(guard: str, scenario: Scenario) -> Result:
    """Chunked, since any of them can refuse a declared length without reading."""
    with guarded(guard, "build_counting") as server:
        measured = measure(server, scenario, chunked=True)
        return Result(measured, int(httpx.get(f"{server.url}/health").headers["x-read"]))


def main() -> None:
    results = {}
    for scenario in Planner(Policy([COMPILE])).scenarios:
        if scenario.kind == "oversized":
            name = f"{scenario.name.partition(': ')[2]} ({mib(size_of(scenario.body))} MiB)"
            results[name] = {guard: run(guard, scenario) for guard in GUARDS}
    table(
        "Status / RSS growth, MiB / read before verdict, MiB / response, bytes / worst probe, ms",
        ["Payload", *GUARDS.values()],
        ([f"`{name}`", *map(str, by_guard.values())] for name, by_guard in results.items()),
    )
    far_past = {name: by_guard for name, by_guard in results.items() if "huge" in name}
    rows = []
    for name, by_guard in far_past.items():
        ours = by_guard["ours"].measured
        shares = (
            by_guard[guard].measured.growth / max(ours.growth, MIB / 10)
            for guard in ("fastapi", "litestar")
        )
        probe = against(f"{1000 * ours.probe:.0f} ms", ours.probe < 0.1)
        rows.append(
            [f"`{name}`", *(against(f"1/{share:,.0f}", share >= 20) for share in shares), probe]
        )
    header = ["Payload", "Of FastAPI's", "Of Litestar's", "Our worst probe"]
    table("Our RSS growth far past a field's cap (targets: 1/20, 100 ms)", header, rows)
    draw(far_past)


def draw(results: Mapping[str, Mapping[str, Result]]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}):
        figure = Figure((9, 1.6 * len(results) + 0.3), layout="constrained")
        grid = figure.subplots(len(results), 2, squeeze=False)
        for row, (name, by_guard) in zip(grid, results.items(), strict=True):
            measured = [by_guard[guard].measured for guard in GUARDS]
            what = "One 70 MiB string" if "string" in name else "70 MiB of [],[],…"
            panels = {
                "memory growth, MiB": [m.growth / MIB for m in measured],
                "others wait, ms": [1000 * m.probe for m in measured],
            }
            for axes, (unit, values) in zip(row, panels.items(), strict=True):
                bars = axes.barh(list(GUARDS.values()), values, color=list(COLOURS.values()))
                axes.bar_label(
                    bars, [f"{value:,.0f}" if value >= 1 else "< 1" for value in values], padding=3
                )
                axes.set_title(f"{what} in a field: {unit}", loc="left", fontsize=10)
                axes.set(xticks=[], xlim=(0, 1.15 * max(values)))
                axes.invert_yaxis()
                axes.spines[["top", "right", "bottom"]].set_visible(False)
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})
