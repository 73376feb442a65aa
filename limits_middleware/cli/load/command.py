"""The subcommand: check where it is aimed, run, and print the report."""

import asyncio
import ipaddress
import socket
import sys
from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, urlsplit

from limits_middleware.cli.common import (
    OK,
    REFUSED,
    UsageError,
    print_json,
    print_table,
    require_extra,
)
from limits_middleware.cli.load.scenarios import Planner, Scenario
from limits_middleware.policy.policy import Policy


def run(options: Namespace) -> int:
    require_extra("load", "h11", "psutil")
    import psutil

    from limits_middleware.cli.load import client, runner, watch

    host, port, prefix, tls = _address(options.url, allow_remote=options.allow_remote)
    target, policy = (
        client.Target(host, port, prefix, tls, options.header),
        Policy.from_toml(options.policy),
    )
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        raise UsageError(
            f"no server answers at {target.authority}: {error.strerror or error}."
        ) from None
    probe = (
        partial(watch.probe, target, "/" + quote(options.probe.lstrip("/"), "/?=&%"))
        if options.probe
        else None
    )
    if probe is not None and probe() is None:
        raise UsageError(f"the probe, GET {options.probe}, fails even without load.")
    try:
        rss = None if options.pid is None else watch.rss_meter(options.pid)
    except (psutil.Error, ValueError):
        raise UsageError(f"there is no process {options.pid} to watch.") from None
    planner = Planner(policy, at_cap=options.at_cap)
    scenarios = [scenario for scenario in planner.scenarios if options.only in scenario.name]
    if not scenarios:
        raise UsageError("this policy, with these options, gives no scenario to run.")
    idle_rss, progress = rss and rss(), partial(_progress, sum(s.kind != "slow" for s in scenarios))
    results = asyncio.run(
        runner.Run(target, options.concurrency, options.duration, probe, rss, progress).all(
            scenarios
        )
    )
    print("\r\x1b[K" if sys.stderr.isatty() else "", end="", file=sys.stderr)
    report = {
        "passed": not any(result["failure"] for result in results),
        "scenarios": results,
        "not_run": len(scenarios) - len(results),
        "left_out": planner.left_out,
        "idle_rss": idle_rss,
        "peak_rss": max((r["peak_rss"] for r in results if r["peak_rss"]), default=None),
    }
    (print_json if options.json else _print)(report)
    return OK if report["passed"] else REFUSED


def _address(url: str, *, allow_remote: bool) -> tuple[str, int, str, bool]:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, tls = parts.hostname, parts.scheme == "https"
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


def _progress(total: int, done: int, scenario: Scenario) -> None:
    line = f"[{done + 1}/{total}] {scenario.name}"
    if sys.stderr.isatty():
        print(f"\r\x1b[K{line[:78]}", end="", file=sys.stderr, flush=True)
    elif done % 10 == 0:
        print(line, file=sys.stderr, flush=True)


def _print(report: dict[str, Any]) -> None:
    results = report["scenarios"]
    header = ("SCENARIO", "EXPECTED", "ACTUAL", "SIZE", "SENT declared/chunked", "MS p50/p95/p99")
    print_table((*header, "PROBE MS p50/max", "RSS", ""), map(_row, results))
    for line in report["left_out"]:
        print(f"Left out: {line}")
    if report["not_run"]:
        print(f"The server stopped answering, so {report['not_run']} scenarios were not run.")
    if report["peak_rss"]:
        print(f"RSS: {_size(report['idle_rss'])} before, {_size(report['peak_rss'])} at the peak.")
    requests = sum(sum(result["answers"].values()) for result in results)
    failed = sum(bool(result["failure"]) for result in results)
    verdict = f"{failed} FAILED" if failed else "all held"
    print(f"{len(results)} scenarios, {requests:,} requests: {verdict}.")


def _row(result: dict[str, Any]) -> Sequence[object]:
    def milliseconds(key: str, *names: str) -> str:
        return "/".join(f"{result[key][name]:.0f}" for name in names) if result[key] else ""

    probe_failures = f" ({result['probe_failures']} failed)" if result["probe_failures"] else ""
    return (
        result["scenario"],
        result["expected"],
        ", ".join(f"{answer} x{times}" for answer, times in result["answers"].items()),
        _size(result["size"]),
        "/".join(map(_size, result["bytes_sent"].values())),
        milliseconds("latency_ms", "p50", "p95", "p99"),
        milliseconds("probe_ms", "p50", "max") + probe_failures,
        result["peak_rss"] and _size(result["peak_rss"]),
        result["failure"] and f"FAILED: {result['failure']}",
    )


def _size(size: float) -> str:
    if size >= 2**20:
        return f"{size / 2**20:.0f} MiB"
    return f"{size / 2**10:.0f} KiB" if size >= 2**10 else f"{size} B"
