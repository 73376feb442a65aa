"""``learn``: a policy as TOML, from the sizes that ``record=`` has written."""

import sys
from argparse import Namespace
from pathlib import Path
from textwrap import fill

from limits_middleware.cli.common import OK
from limits_middleware.cli.sources import read_sizes
from limits_middleware.learn.learning import ENOUGH, Learned, learn
from limits_middleware.policy.writing import quoted, to_toml

_MOST_LISTED = 20


def run(options: Namespace) -> int:
    routes = read_sizes(Path(options.folder))
    learned = learn(routes)
    samples = sum(route.whole.samples for route in routes.values())
    busy = len(routes) - len(learned.too_few)
    summary = f"Learned from {samples:,} requests: {busy} of {len(routes)} routes had enough."
    if not busy:
        summary = f"Too little traffic to learn from: a route needs {ENOUGH} requests."
    for line in (summary, *_remarks(learned)):
        print(fill(quoted(line)[1:-1], 100, initial_indent="# ", subsequent_indent="#   "))
    print(f"\n{to_toml(learned.routes, learned.settings, comments=learned.comments)}", end="")
    print(summary, file=sys.stderr)
    return OK


def _remarks(learned: Learned) -> list[str]:
    remarks = []
    if learned.outliers:
        remarks.append("Outliers, each from a single client, that set no cap:")
        remarks += [f"- {outlier}" for outlier in dict.fromkeys(learned.outliers)]
    if learned.too_few:
        busiest = sorted(learned.too_few.items(), key=lambda entry: -entry[1])
        listed = ", ".join(f"{name} ({samples})" for name, samples in busiest[:_MOST_LISTED])
        more = f", and {len(busiest) - _MOST_LISTED} more" if busiest[_MOST_LISTED:] else ""
        remarks.append(f"Too little traffic for caps of their own: {listed}{more}.")
    return remarks
