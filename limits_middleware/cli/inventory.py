"""``inventory``: each limit in force, and for an app, what is done to each of its routes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from limits_middleware.apps.layers import layers
from limits_middleware.apps.probes import is_probe
from limits_middleware.apps.routes import Served, served_by
from limits_middleware.cli.common import OK, load_app, print_json, print_table
from limits_middleware.cli.sources import policy_of_app
from limits_middleware.fastapi.routes import protection_of
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import shown_name
from limits_middleware.refusal import format_amount
from limits_middleware.rules.amounts import AUTO, UNLIMITED


def run(options: Namespace) -> int:
    is_app = ":" in options.policy and not Path(options.policy).exists()
    policy = policy_of_app(options.policy) if is_app else Policy.from_toml(options.policy)
    rows = policy.inventory(whole_table=options.all)
    routes = _routes(load_app(options.policy), policy) if is_app else []
    if options.json:
        print_json({"routes": routes, "limits": rows} if is_app else rows)
        return OK
    if routes:
        print_table([name.upper() for name in routes[0]], ([*row.values()] for row in routes))
        print()
    for row in rows:
        row["route"] = row["route"] and shown_name(row["route"])
        off = "auto" if row["overflow"] == "auto" else "none"
        row["value"] = off if row["value"] is None else format_amount(row["value"], row["unit"])
    columns: tuple[str, ...] = ("route", "path", "rule", "value", "overflow", "limit", "source")
    columns += ("pool",) if any(row["pool"] for row in rows) else ()
    print_table(
        [name.upper() for name in columns], ([row[name] for name in columns] for row in rows)
    )
    return OK


def _routes(app: object, policy: Policy) -> list[dict[str, Any]]:
    protection = next(filter(None, map(protection_of, layers(app))), None)
    return [
        _treatment(served, method, policy)
        | {"validation": "bounded" if protection and protection.bounds(served) else "unchanged"}
        for served in served_by(app)
        for method in served.named_methods or [""]
    ]


def _treatment(served: Served, method: str, policy: Policy) -> dict[str, Any]:
    route = policy.compiled.router.find_template(method or "POST", served.path)
    process = policy.compiled.process
    probes = is_probe({"method": method, "path": served.path})
    quotas = [quota for quota in route.quotas if quota.owner or not probes]
    is_by_address = process.client == "address" or (probes and not quotas)
    client = process.client if isinstance(process.client, str) else "your lookup"
    seats = {AUTO: "auto", UNLIMITED: "none"}.get(route.settings.max_concurrent)
    if method == "WS" and seats == "auto":
        seats = "none"
    seats = seats or str(route.settings.max_concurrent)
    max_body = route.settings.max_body
    is_measured = process.max_memory < UNLIMITED and not probes and method != "WS"
    return {
        "route": served.match_for(method),
        "mode": route.settings.mode,
        "max_body": format_amount(max_body, "bytes") if max_body < UNLIMITED else "none",
        "rules": sum(map(len, route.rules.values())),
        "seats": f"{seats}, and a thread" if served.needs_thread and route.is_controlled else seats,
        "memory": "measured" if is_measured else "not held",
        "client": "address" if is_by_address else client,
        "quota": ", ".join(format_amount(q.amount, f"{q.unit}/{q.period}") for q in quotas)
        or "none",
    }
