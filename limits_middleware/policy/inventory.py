"""Every limit in force, as rows for people, pages and documents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from limits_middleware.limits import Limit
from limits_middleware.policy.compiled import DEFAULT_ROUTE, Route
from limits_middleware.refusal import name_of
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.names import LimitTable, source_of
from limits_middleware.rules.rule import CLAMPS, UNITS
from limits_middleware.rules.settings import AMOUNTS, PROCESS_KEYS, ROUTE_KEYS, ProcessSettings

Row: TypeAlias = dict[str, Any]

_JSON = ("max_depth", "max_values", "max_number_chars", "max_string_bytes", "max_container_items")
_FORM = ("max_parts", "max_part_bytes")
_LINES = ("max_line", "max_lines")
_IDLE_UNDER = {"raw": (*_JSON, *_FORM, *_LINES, "max_key_bytes"), "form": (*_JSON, *_LINES)}
_IDLE_UNDER |= {"auto": _LINES, "jsonl": _FORM}
_PAST = {"budget": "wait", "spool_after": "spool", "max_drain": "close"}


def rows(
    routes: Sequence[Route],
    process: ProcessSettings,
    names: LimitTable,
    listed: Iterable[str],
) -> list[Row]:
    """A route lists only the settings that set it apart from the default route, ``*``."""
    *matched, default = routes
    found = [*route_rows(default, names)]
    for key in PROCESS_KEYS:
        if key in AMOUNTS and (amount := getattr(process, key)) != UNLIMITED:
            past = _PAST.get(key, "refuse 503")
            found.append(_row(None, None, key, amount, AMOUNTS[key][0], past, names))
    shared = [{**row, "route": None} for row in found]
    for route in matched:
        found += [row for row in route_rows(route, names) if {**row, "route": None} not in shared]
    used = {row["limit"] for row in found}
    for limit in (names[name] for name in listed if name not in used):
        found.append(_row(None, None, None, limit, limit.unit, limit.overflow, names))
    return found


def route_rows(route: Route, names: LimitTable) -> Iterator[Row]:
    """All that applies to one route."""
    settings = route.settings

    def past(what: str) -> str:
        return "report" if settings.mode == "report" else what

    idle = _IDLE_UNDER.get(settings.format, (*_FORM, *_LINES))
    for key in ROUTE_KEYS:
        if key not in AMOUNTS or key in idle:
            continue
        (unit, status), amount = AMOUNTS[key], getattr(settings, key)
        skips = key == "max_line" and settings.oversized_lines == "skip"
        is_off = amount == UNLIMITED or (key == "min_rate" and not amount)
        if not is_off or (key in route.own and route.name != DEFAULT_ROUTE):
            what = "off" if is_off else past("skip" if skips else f"refuse {status}")
            yield _row(route.name, None, key, None if is_off else amount, unit, what, names)
    for group, bound in route.rules.items():
        prefix = {"fields": "", "query": "?"}.get(group, f"{group.partition('.')[2]}: ")
        for rule in bound:
            for option, amount in rule.options.items():
                unit = UNITS[option]
                what = f"refuse {422 if unit == 'items' else 413}"
                if option in CLAMPS:
                    unit, what = amount.unit if isinstance(amount, Limit) else "", "clamp"
                yield _row(route.name, prefix + rule.text, option, amount, unit, past(what), names)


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
        "value": int(amount) if isinstance(amount, int) else amount,
        "unit": unit,
        "overflow": overflow,
        "source": "policy" if amount is None else source_of(amount, names),
        "reason": amount.reason if isinstance(amount, Limit) else "",
    }
