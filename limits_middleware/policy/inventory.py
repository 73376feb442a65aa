"""Every limit in force, as rows for people, pages and documents."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

from limits_middleware.limits import Limit
from limits_middleware.policy.compiled import CompiledPolicy, Route
from limits_middleware.policy.switches import switches
from limits_middleware.refusal import name_of
from limits_middleware.rules.amounts import AUTO, UNLIMITED
from limits_middleware.rules.names import LimitTable
from limits_middleware.rules.options import (
    OF_NUMBERS,
    OPTIONS,
    PROCESS_SETTINGS,
    ROUTE_SETTINGS,
    TOTALS,
)

Row: TypeAlias = dict[str, Any]


def rows(policy: CompiledPolicy, listed: Iterable[str]) -> list[Row]:
    """A route lists only the settings that set it apart from the default route, ``*``."""
    names = policy.limits
    found = [*route_rows(policy.default, names)]
    for key, option in PROCESS_SETTINGS.items():
        if option.unit and (amount := getattr(policy.process, key)) != option.off:
            found.append(_row(None, None, key, amount, option.unit, _overflow(key), names))
            if amount == option.default:  # it is no named limit, so it doesn't know its source
                found[-1]["source"] = "default"
    shared = [{**row, "route": None} for row in found]
    for route in policy.routes:
        for row in route_rows(route, names):
            # A route's own quota is an allowance apart, even if it is as large as the policy's.
            if {**row, "route": None} not in shared or (
                row["rule"] == "quota" and "quota" in route.own
            ):
                found.append(row)
    for row in found:
        if row["rule"] in switches():
            row["source"] = "environment"
    used = {row["limit"] for row in found}
    for limit in (names[name] for name in listed if name not in used):
        found.append(_row(None, None, None, limit, limit.unit, limit.overflow, names))
    return found


def route_rows(route: Route, names: LimitTable) -> Iterator[Row]:
    """All that applies to one route."""
    for key, option in ROUTE_SETTINGS.items():
        if not option.unit or option.family not in ("", *route.plan.format.families):
            continue
        amount = getattr(route.settings, key)
        if amount == AUTO:
            row = _row(route.name, None, key, None, option.unit, "auto", names)
            yield row | {"source": "default"}
        elif amount != option.off:
            yield _row(route.name, None, key, amount, option.unit, _overflow(key, route), names)
        elif key in route.own:
            yield _row(route.name, None, key, None, option.unit, "off", names)
    for quota in route.quotas:
        unit = f"{quota.unit}/{quota.period}"
        yield _row(route.name, None, "quota", quota.amount, unit, _overflow("quota", route), names)
    if route.settings.weight != 1:
        yield _row(route.name, None, "weight", route.settings.weight, "", "wait", names)
    if "quota" in route.own and not route.quotas:
        yield _row(route.name, None, "quota", None, "", "off", names)
    for group, bound in route.rules.items():
        prefix = {"fields": "", "query": "?"}.get(group, f"{group.partition('.')[2]}: ")
        for rule in bound:
            other = rule.given.same_as
            if other is not None:
                yield _row(
                    route.name, prefix + rule.text, "same_as", None, "", f"as {other}", names
                )
            for key, amount in rule.options.items():
                unit = getattr(amount, "unit", "") if key in OF_NUMBERS else OPTIONS[key].unit
                row = _row(
                    route.name, prefix + rule.text, key, amount, unit, _overflow(key, route), names
                )
                yield row | {"pool": rule.given.pool if key in TOTALS else None}


def _overflow(key: str, route: Route | None = None) -> str:
    if route is not None and not route.enforced:
        return "report"
    if route is not None and key == "max_line" and route.settings.oversized_lines == "skip":
        return "skip"
    return OPTIONS[key].overflow or f"refuse {OPTIONS[key].status}"


def _row(
    route: str | None,
    path: str | None,
    rule: str | None,
    amount: float | None,
    unit: str,
    overflow: str,
    names: LimitTable,
) -> Row:
    return {
        "route": route,
        "path": path,
        "rule": rule,
        "limit": None if amount is None else name_of(amount),
        "value": None if amount is None or amount == UNLIMITED else amount + 0,  # not a Limit
        "unit": unit,
        "overflow": overflow,
        "source": "policy" if amount is None else names.source_of(amount),
        "pool": None,
        "reason": amount.reason if isinstance(amount, Limit) else "",
    }
