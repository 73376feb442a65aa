"""``check``: the verdict on one request, and how much of each cap it used."""

import os
import sys
from argparse import Namespace
from collections import deque
from contextlib import nullcontext
from functools import partial
from typing import Any

from limits_middleware.cli.common import OK, REFUSED, UsageError, print_json, print_table
from limits_middleware.policy.check import find_route
from limits_middleware.policy.compiled import DEFAULT_ROUTE
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import shown_name
from limits_middleware.refusal import name_of
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspection import Inspection, inspect_whole
from limits_middleware.scan.steps import STEP_BYTES


def run(options: Namespace) -> int:
    compiled = Policy.from_toml(options.policy).compiled
    route, query = find_route(compiled.router, options.request)
    try:
        with (
            nullcontext(sys.stdin.buffer)
            if options.file == "-"
            else open(options.file or os.devnull, "rb") as file
        ):
            length = (b"content-length", b"%d" % os.fstat(file.fileno()).st_size)
            headers = BodyHeaders.read([*options.header, length])
            inspection = Inspection(route.plan, headers, query, budget=compiled.process.budget)
            deque(inspect_whole(inspection, iter(partial(file.read, STEP_BYTES), b"")), maxlen=0)
    except OSError as error:
        raise UsageError(f"can't read {options.file}: {error.strerror}.") from None
    verdict = inspection.verdict()
    refusal = verdict.refusal
    report = {
        "route": route.name,
        "format": route.settings.format,
        "mode": route.settings.mode,
        "verdict": "refused" if refusal else "admitted",
        "refusal": refusal.to_problem() if refusal else None,
        "cost": None if refusal else verdict.cost,
        "clamped": dict(verdict.clamped),
        "skipped_lines": [skipped.line for skipped in verdict.skipped],
        "usage": [
            {
                "path": cap.where or None,
                "rule": cap.rule,
                "limit": name_of(cap.amount),
                "used": used,
                "max": cap.amount,
            }
            for cap, used in verdict.usage(route.settings.max_body)
        ],
    }
    (print_json if options.json else _print)(report)
    return REFUSED if refusal else OK


def _print(report: dict[str, Any]) -> None:
    is_default = report["route"] == DEFAULT_ROUTE
    route = "none matched, so the defaults apply" if is_default else shown_name(report["route"])
    print(f"Route:    {route} (format {report['format']}, mode {report['mode']})")
    problem = report["refusal"]
    if problem:
        print(f"Verdict:  refused, {problem['status']} {problem['rule']}: {problem['detail']}")
    else:
        print(f"Verdict:  admitted, at a cost of {report['cost']:,} bytes")
    for pointer, value in report["clamped"].items():
        print(f"Clamped:  {pointer!a} to {value}")
    if report["skipped_lines"]:
        print(f"Skipped:  lines {', '.join(map(str, report['skipped_lines']))}")
    if report["usage"]:
        print("\nUsed before the refusal:" if problem else "")
        print_table(("PATH", "RULE", "USED", "OF", "SHARE", "LIMIT"), map(_row, report["usage"]))


def _row(usage: dict[str, Any]) -> tuple[str, ...]:
    used = usage["used"]
    most = usage["max"]
    share = f"{used / max(most, 1):.0%}"
    return usage["path"], usage["rule"], f"{used:,}", f"{most:,}", share, usage["limit"]
