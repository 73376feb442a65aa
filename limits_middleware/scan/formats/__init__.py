"""The formats that a route can name.

Each is one module here, which defines a Reader and describes itself in ``FORMAT``. The rest
of the library looks at those descriptions, and never at a format's name.
"""

from importlib import import_module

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
