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
from limits_middleware.refusal import LimitExceeded, name_of
from limits_middleware.scan.headers import BodyHeaders
from limits_middleware.scan.inspector import Inspector, inspect_all
from limits_middleware.scan.plan import STEP
from limits_middleware.scan.urlencoded import check_query


def run(options: Namespace) -> int:
    route, query = find_route(Policy.from_toml(options.policy)._router, options.request)
    findings = route.plan.new_findings()
    try:
        with (
            nullcontext(sys.stdin.buffer)
            if options.file == "-"
            else open(options.file or os.devnull, "rb") as file
        ):
            length = (b"content-length", b"%d" % os.fstat(file.fileno()).st_size)
            inspector = Inspector(route.plan, findings, BodyHeaders.read([*options.header, length]))
            try:
                check_query(route.plan, findings, query)
            except LimitExceeded as error:
                inspector.refuse(error.refusal)
            deque(inspect_all(inspector, iter(partial(file.read, STEP), b"")), maxlen=0)
    except OSError as error:
        raise UsageError(f"can't read {options.file}: {error.strerror}.") from None
    refusal = inspector.refusal
    report = {
        "route": route.name,
        "format": route.settings.format,
        "mode": route.settings.mode,
        "verdict": "refused" if refusal else "admitted",
        "refusal": refusal.to_problem() if refusal else None,
        "cost": None if refusal else inspector.cost,
        "clamped": findings.clamped,
        "skipped_lines": [skipped.line for skipped in findings.skipped],
        "usage": [
            {
                "path": cap.where or None,
                "rule": cap.rule,
                "limit": name_of(cap.amount),
                "used": used,
                "max": cap.amount,
            }
            for cap, used in findings.usage(route.plan)
        ],
    }
    (print_json if options.json else _print)(report)
    return REFUSED if refusal else OK


def _print(report: dict[str, Any]) -> None:
    route = (
        "none matched, so the defaults apply"
        if report["route"] == DEFAULT_ROUTE
        else report["route"]
    )
    print(f"Route:    {route} (format {report['format']}, mode {report['mode']})")
    if problem := report["refusal"]:
        print(f"Verdict:  refused, {problem['status']} {problem['rule']}: {problem['detail']}")
    else:
        print(f"Verdict:  admitted, at a cost of {report['cost']:,} bytes")
    for pointer, value in report["clamped"].items():
        print(f"Clamped:  {pointer!a} to {value}")
    if report["skipped_lines"]:
        print(f"Skipped:  lines {', '.join(map(str, report['skipped_lines']))}")
    if report["usage"]:
        print("\nUsed before the refusal:" if problem else "")
        print_table(
            ("PATH", "RULE", "USED", "OF", "SHARE", "LIMIT"),
            (
                (
                    u["path"],
                    u["rule"],
                    f"{u['used']:,}",
                    f"{u['max']:,}",
                    f"{u['used'] / max(u['max'], 1):.0%}",
                    u["limit"],
                )
                for u in report["usage"]
            ),
        )
