"""The formats that a route can name.

Each is one module here, which defines a Reader and describes itself in ``FORMAT``. The rest
of the library looks at those descriptions, and never at a format's name.
"""

from importlib import import_module

from limits_middleware.rules.errors import PolicyError
from limits_middleware.scan.formats.either import either, or_else
from limits_middleware.scan.plan import Format

FORMATS: dict[str, Format] = {
    name: import_module(f"{__name__}.{name}").FORMAT
    for name in (
        "auto",
        "json",  # of the formats that apply a group of rules, the first is the one it implies
        "jsonl",
        "form",
        "multipart",
        "urlencoded",
        "raw",
        "mcp",
        "jsonrpc",
    )
}


def formats_for(rule_group: str) -> list[str]:
    return [name for name, format in FORMATS.items() if format.rule_group == rule_group]


def format_named(names: str | tuple[str, ...]) -> Format:
    """Raises PolicyError for a list whose members can't be told apart by a request's label."""
    if isinstance(names, str):
        return FORMATS[names]
    if "auto" in names and "json" in names:
        strict = [name for name in names if name != "auto"]
        return or_else(format_named(strict[0] if len(strict) == 1 else (*strict,)), FORMATS["auto"])
    forms = [FORMATS[name] for name in names if FORMATS[name].flat]
    others = [FORMATS[name] for name in names if not FORMATS[name].flat]
    if len(others) > 1 or not all(other.plain_json and other.strict for other in others):
        raise PolicyError(f"a list takes 'json' with kinds of form or 'auto', not {list(names)}.")
    form = forms[0] if len(forms) == 1 else FORMATS["form"]
    return either(others[0], form) if others else form
