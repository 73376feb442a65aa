"""``inventory``: each limit in force."""

from argparse import Namespace

from limits_middleware.cli.common import OK, print_json, print_table
from limits_middleware.policy.policy import Policy
from limits_middleware.policy.route import shown_name
from limits_middleware.refusal import format_amount


def run(options: Namespace) -> int:
    rows = Policy.from_toml(options.policy).inventory(whole_table=options.all)
    if options.json:
        print_json(rows)
        return OK
    for row in rows:
        row["route"] = row["route"] and shown_name(row["route"])
        row["value"] = "none" if row["value"] is None else format_amount(row["value"], row["unit"])
    columns: tuple[str, ...] = ("route", "path", "rule", "value", "overflow", "limit", "source")
    columns += ("pool",) if any(row["pool"] for row in rows) else ()
    print_table(
        [name.upper() for name in columns], ([row[name] for name in columns] for row in rows)
    )
    return OK
