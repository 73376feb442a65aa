"""The report for a terminal: each route with what needs attention, and then a summary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from shutil import get_terminal_size
from textwrap import fill
from typing import Any

from limits_middleware.load.judging import FAILED, HELD, INCONCLUSIVE, Result
from limits_middleware.refusal import format_amount

_ORDER = (FAILED, INCONCLUSIVE, HELD)
_MOST_REASONS = 4


def say(text: str, indent: int = 0, file: Any = None) -> None:
    width = max(min(get_terminal_size().columns, 120), 30)
    lead = " " * indent
    print(
        fill(text, width, initial_indent=lead, subsequent_indent=lead + "    "),
        file=file,
        flush=True,
    )


def print_report(report: dict[str, Any], *, verbose: bool) -> None:
    routes: dict[str, list[Result]] = {}
    for result in sorted(report["scenarios"], key=lambda result: _ORDER.index(result["outcome"])):
        routes.setdefault(result["route"], []).append(result)
    for route, results in routes.items():
        say(f"{route}: {_counts(results)}")
        for result in results:
            if verbose or result["outcome"] != HELD or result["note"]:
                _print_scenario(result, verbose=verbose)
    for line in report["left_out"] if verbose else ():
        say(f"Left out: {line}")
    print()
    for line in _summary(report, verbose=verbose):
        say(line)


def _print_scenario(result: Result, *, verbose: bool) -> None:
    name = result["scenario"].removeprefix(f"{result['route']}: ")
    answers = ", ".join(f"{answer} x{times:,}" for answer, times in result["answers"].items())
    verdict = f"FAILED: {result['failure']}" if result["failure"] else result["outcome"]
    details = [result["note"], answers and f"answers: {answers}"]
    if result["outcome"] == FAILED and result["failure"] == "got through":
        details.insert(0, f"expected our {result['expected']}")
    say(f"{verdict}: {name} ({'; '.join(filter(None, details)) or 'not sent'})", 2)
    if verbose and result["latency_ms"]:
        sent = result["bytes_sent"]
        latency = result["latency_ms"]
        probe = result["probe_ms"]
        figures = [
            size(result["size"]),
            f"sent {size(sent['declared'])}, or chunked {size(sent['chunked'])}",
            f"p50 {latency['p50']:,.0f} ms, p99 {latency['p99']:,.0f} ms",
            probe and f"probe {probe['max']:,.0f} ms",
            result["peak_rss"] and f"RSS {size(result['peak_rss'])}",
        ]
        say("; ".join(filter(None, figures)), 6)


def _counts(results: Sequence[Result]) -> str:
    counts = Counter(result["outcome"] for result in results)
    return ", ".join(f"{counts[o]} {o.upper() if o == FAILED else o}" for o in _ORDER if counts[o])


def _summary(report: dict[str, Any], *, verbose: bool) -> Iterator[str]:
    results = report["scenarios"]
    for key, label in (("failure", "FAILED"), ("advice", "inconclusive")):
        reasons = Counter(result[key] for result in results if result[key]).most_common()
        yield from (f"{count} {label}: {why}." for why, count in reasons[:_MOST_REASONS])
        others = sum(count for _, count in reasons[_MOST_REASONS:])
        if others:
            yield f"{others} {label} for other reasons; --json has them."
    if report["no_sample_ran"]:
        yield "Inconclusive: no sample reached a handler, so the refusals may not be the guard's."
    if report["not_run"]:
        yield f"The server stopped answering, so {report['not_run']} scenarios were not run."
    if report["out_of_time"]:
        count = format_amount(len(report["out_of_time"]), "scenarios")
        yield f"{count} didn't fit in --duration. Raise it, or give 0 to run each once."
    if report["left_out"] and not verbose:
        yield f"{len(report['left_out'])} left out; --verbose lists them."
    if report["not_tried"]:
        yield f"Not tried: {', '.join(report['not_tried'])}."
    probes = [result["probe_ms"]["max"] for result in results if result["probe_ms"]]
    if probes:
        failures = sum(result["probe_failures"] for result in results)
        yield (
            f"The probe: {report['idle_probe_ms']:,.0f} ms before, {max(probes):,.0f} ms at worst,"
            f" {format_amount(failures, 'failures')}."
        )
    if report["peak_rss"]:
        yield f"RSS: {size(report['idle_rss'])} before, {size(report['peak_rss'])} at the peak."
    requests = sum(sum(result["answers"].values()) for result in results)
    outcomes = {result["outcome"] for result in results}
    is_all = outcomes == {HELD} and not report["out_of_time"]
    verdict = "all held" if is_all else _counts(results) or "none was run"
    verdict += ". This says nothing about the guard" if outcomes == {INCONCLUSIVE} else ""
    counts = f"{format_amount(len(results), 'scenarios')}, {format_amount(requests, 'requests')}"
    yield f"{counts}, {report['seconds']:.0f} s: {verdict}."


def size(amount: float) -> str:
    if amount >= 2**20:
        return f"{amount / 2**20:,.0f} MiB"
    return f"{amount / 2**10:.0f} KiB" if amount >= 2**10 else f"{amount} B"
