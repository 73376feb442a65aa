"""What the subcommands share: exit codes, tables, and loading an app."""

import json
import os
import sys
from collections.abc import Iterable, Sequence
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from limits_middleware.rules.errors import UsageError as UsageError

OK = 0
REFUSED = 1
USAGE = 2


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [list(header), *(["" if cell is None else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip()
        )


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2))


def require_extra(extra: str, *modules: str) -> None:
    if any(find_spec(module) is None for module in modules):
        raise UsageError(f"this needs an extra. In a checkout: pip install '.[{extra}]'")


def load_app(target: str) -> Any:
    module, _, attribute = target.partition(":")
    if not module or not attribute:
        raise UsageError(f"name the app like main:app, not {target!r}.")
    sys.path.insert(0, os.getcwd())
    try:
        return reduce(getattr, attribute.split("."), import_module(module.removesuffix(".py")))
    except Exception as error:  # importing runs the app's own code
        raise UsageError(f"can't load {target}: {type(error).__name__}: {error}") from None
