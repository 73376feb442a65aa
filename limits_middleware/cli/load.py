"""The subcommand: check where it is aimed, run, and print the report."""

import asyncio
import ipaddress
import math
import os
import socket
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from shutil import get_terminal_size
from time import perf_counter
from urllib.parse import quote, urlsplit

import psutil

from limits_middleware.cli.common import OK, REFUSED, USAGE, UsageError, print_json, require_extra
from limits_middleware.cli.sources import policy_of_app
from limits_middleware.load import watch
from limits_middleware.load.client import Target
from limits_middleware.load.judging import FAILED, HELD
from limits_middleware.load.neighbour import neighbour_jobs, second_client
from limits_middleware.load.overload import LEAST_SECONDS, Overload
from limits_middleware.load.report import print_report, say
from limits_middleware.load.runner import Job, Run
from limits_middleware.load.samples import read_sample
from limits_middleware.load.scenarios import Planner
from limits_middleware.load.traffic import quota_jobs, rate_jobs
from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import format_amount

_SLACK = 15  # seconds for an overload test's backlog
_NEEDS = {
    "max_probe_ms": "probe",
    "max_rss": "pid",
    "rate": "sample",
    "overload": "sample",
    "plot": "overload",
}


def run(options: Namespace) -> int:
    started = perf_counter()
    has_policy = bool(options.policy or options.app)
    if (options.policy and options.app) or not (has_policy or options.overload):
        raise UsageError("give the server's policy with either --policy FILE or --app module:app.")
    for flag, needed in _NEEDS.items():
        if getattr(options, flag) not in (None, False) and not getattr(options, needed):
            raise UsageError(f"--{flag.replace('_', '-')} needs --{needed}.")
    if options.plot:
        _check_plot(options.plot)
    target = Target(*_address(options.url, allow_remote=options.allow_remote), options.header)
    policy = Policy.from_toml(options.policy) if options.policy else Policy()
    policy = policy_of_app(options.app) if options.app else policy
    samples = [read_sample(policy.compiled, *given) for given in options.sample]
    probe, rss = _meters(options, target)
    planner = Planner(policy, at_cap=options.at_cap, samples=samples)
    end = started + options.duration + options.overload * len(samples) * (LEAST_SECONDS + _SLACK)
    progress = _Progress()
    runner = Run(
        target,
        options.concurrency,
        end,
        progress.show,
        probe=probe,
        rss=rss,
        max_probe_ms=options.max_probe_ms,
        max_rss=options.max_rss,
        keeps_to_time=options.duration > 0,
    )
    jobs = [*_jobs(options, policy, planner, runner)] if has_policy else []
    if options.overload:  # It comes last, since it may leave a backlog.
        overload = Overload(target, options.within, options.probe, rss, progress.tell)
        jobs += overload.jobs(planner.ordinary)
    jobs = [job for job in jobs if options.only in job.name]
    slow = [
        s for s in planner.scenarios if has_policy and s.kind == "slow" and options.only in s.name
    ]
    if not jobs and not slow:
        raise UsageError("this policy, with these options, gives no scenario to run.")
    progress.count = len(jobs)
    say(_announcement(jobs), file=sys.stderr)
    idle_rss = rss and rss()
    idle_probe = probe and (probe() or 0)
    results = asyncio.run(runner.all(jobs, slow))
    print("\r\x1b[K" if sys.stderr.isatty() else "", end="", file=sys.stderr)
    outcomes = {result["outcome"] for result in results}
    optional = {
        "--at-cap": options.at_cap,
        "--neighbour": options.neighbour,
        "--rate": options.rate,
        "--overload": options.overload,
    }
    of_samples = [result["answers"] for result in results if result["kind"] == "sample"]
    ran = any(answer.startswith("2") for answers in of_samples for answer in answers)
    report = {
        "passed": FAILED not in outcomes and HELD in outcomes and (ran or not of_samples),
        "no_sample_ran": bool(of_samples) and not ran,
        "scenarios": results,
        "not_run": len(jobs) + len(slow) - len(results) - len(runner.too_late),
        "out_of_time": [job.name for job in runner.too_late],
        "left_out": [line for line in planner.left_out if has_policy and options.only in line],
        "not_tried": [flag for flag, is_given in optional.items() if not is_given],
        "idle_rss": idle_rss,
        "idle_probe_ms": idle_probe and round(1000 * idle_probe, 1),
        "peak_rss": max((r["peak_rss"] for r in results if r["peak_rss"]), default=None),
        "seconds": round(perf_counter() - started, 1),
    }
    if options.json:
        print_json(report)
    else:
        print_report(report, verbose=options.verbose)
    if options.plot and (staged := [result for result in results if "stages" in result]):
        from limits_middleware.load.plot import plot  # needs an extra

        plot(staged, options.plot)
    return REFUSED if FAILED in outcomes else OK if report["passed"] else USAGE


def _announcement(jobs: list[Job]) -> str:
    counted = sum(job.writes for job in jobs if job.writes < math.inf)
    timed = sum(job.writes == math.inf for job in jobs)
    if not (counted or timed):
        return "It will send no real writes, unless the guard lets an oversized one through."
    line = f"It will send up to {counted:,.0f} real writes, which the app may store."
    if timed:
        line += (
            f" In {format_amount(timed, 'scenarios')} of load, it also sends all that time allows."
        )
    return f"{line} An oversized one that gets through is a write too."


def _check_plot(file: str) -> None:
    require_extra("plot", "matplotlib")
    if Path(file).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise UsageError("--plot: name a file that ends in .png, .svg or .pdf.")
    if Path(file).is_dir() or not os.access(Path(file).parent, os.W_OK):
        raise UsageError(f"--plot: can't write {file}.")


def _jobs(options: Namespace, policy: Policy, planner: Planner, runner: Run) -> Iterator[Job]:
    """Those that leave the server out of breath, or a client out of quota, come last."""
    target = runner.target
    process = policy.compiled.process
    ordinary = planner.ordinary
    yield from (runner.job_for(s) for s in planner.scenarios if s.kind != "slow")
    another = partial(second_client, target, process, options.polite_header)
    if options.neighbour:
        jobs = [*neighbour_jobs(target, another(), process, ordinary)]
        if not jobs:
            raise UsageError("--neighbour needs a route that holds a body. Give one with --sample.")
        yield from jobs
    if options.rate:
        yield from rate_jobs(
            target, ordinary, options.rate, options.within, len(planner.scenarios) or 1
        )
    yield from quota_jobs(
        lambda: another() or target,
        ordinary,
        options.concurrency,
        made_up=options.at_cap,
        end=runner.end if runner.keeps_to_time else math.inf,
    )


Meter = Callable[[], float | None] | None


def _meters(options: Namespace, target: Target) -> tuple[Meter, Meter]:
    """The probe's and the RSS's. Raises UsageError unless the server and both are there."""
    try:
        socket.create_connection((target.host, target.port), timeout=5).close()
    except OSError as error:
        raise UsageError(
            f"no server answers at {target.authority}: {error.strerror or error}."
        ) from None
    probe = None
    if options.probe:
        probe = partial(watch.probe, target, options.probe)
        if probe() is None:
            raise UsageError(f"the probe, GET {options.probe}, fails even without load.")
    try:
        return probe, None if options.pid is None else watch.rss_meter(options.pid)
    except (psutil.Error, ValueError):
        raise UsageError(f"there is no process {options.pid} to watch.") from None


def _address(url: str, *, allow_remote: bool) -> tuple[str, int, str, bool]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host = parts.hostname
        tls = parts.scheme == "https"
        port = parts.port or (443 if tls else 80)
        if not host or not host.encode("idna") or parts.scheme not in ("http", "https"):
            raise ValueError
    except ValueError:
        raise UsageError(f"write the URL like http://127.0.0.1:8000, not {url!r}.") from None
    if not allow_remote and not _is_loopback(host):
        raise UsageError(
            f"{host} is not loopback. If it is yours to load-test, add --allow-remote."
        )
    return host, port, quote(parts.path.rstrip("/"), "/%"), tls


def _is_loopback(host: str) -> bool:
    """By its spelling alone: what a name resolves to can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class _Progress:
    def __init__(self) -> None:
        self.count = 0
        self._told = ""

    def show(self, done: int, job: Job) -> None:
        if sys.stderr.isatty():
            self.tell(f"[{done + 1}/{self.count}] {job.name}")

    def tell(self, line: str) -> None:
        """On a terminal it replaces the line before. Elsewhere, a countdown is left out."""
        if sys.stderr.isatty():
            cut = line[: get_terminal_size().columns - 1]
            print(f"\r\x1b[K{cut}", end="", file=sys.stderr, flush=True)
        elif (start := line.rpartition(", ")[0]) != self._told:
            self._told = start
            print(start, file=sys.stderr)
