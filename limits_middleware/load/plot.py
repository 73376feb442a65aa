"""The picture of an overload test. It needs the ``plot`` extra."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from limits_middleware.load.judging import Result

_PANELS = {
    "goodput": "Answered in time, a second",
    "probes": "Probes answered in time, %",
    "peak_rss": "Peak memory, MiB",
}
_SCALES = {"goodput": 1, "probes": 100, "peak_rss": 2**-20}


def plot(results: Sequence[Result], file: str) -> None:
    """The file's ending picks its format. It leaves out what was not measured."""
    keys = [key for key in _PANELS if results[0]["stages"][0][key] is not None]
    figure = Figure((4 * len(keys) + 1, 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(keys), squeeze=False)[0], keys, strict=True):
        for result in results:
            offered = [stage["offered"] for stage in result["stages"]]
            values = [(stage[key] or 0) * _SCALES[key] for stage in result["stages"]]
            [line] = axes.plot(
                offered, values, marker="o", label=result["route"].replace("$", r"\$")
            )
            if key == "goodput":
                axes.axhline(result["capacity"], color=line.get_color(), linestyle=":")
        axes.set(title=_PANELS[key], xlabel="Offered, a second")
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    figure.axes[0].legend(title="Dotted: capacity")
    figure.savefig(file)
