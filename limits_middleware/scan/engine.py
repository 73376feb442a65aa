"""Chooses the JSON scanner: the compiled one where it was built, else the Python one."""

import os
from array import array
from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Literal, Protocol, TypeAlias

from limits_middleware.rules.table import Table
from limits_middleware.scan import json_exact, json_python
from limits_middleware.scan.events import Event


class Scanner(Protocol):
    def feed(self, data: bytes, /) -> Event | None: ...
    def finish(self) -> Event | None: ...
    def resume(self) -> Event | None: ...
    def jump(self, node: int, /) -> None: ...
    def path(self) -> tuple[bytes | int, ...]: ...


NewScanner: TypeAlias = "Callable[[array[int], int], Scanner]"
"""Makes a scanner from a tally and the node to start at."""


def prepare_python(table: Table) -> NewScanner:
    return partial(json_python.Scanner, json_exact.Program(table))


def prepare_c(table: Table, *, vectors: bool = True) -> NewScanner:
    from limits_middleware.scan import _json_c

    nodes = tuple(
        (
            *(node.shapes, node.watched, node.bytes_cap, node.chars_cap, node.json_cap),
            *(node.items_cap, node.item, node.other_key, node.totals, node.counts),
            tuple(sorted(node.keys.items(), key=lambda pair: (len(pair[0]), pair[0]))),
        )
        for node in table.nodes
    )
    program = _json_c.Program(nodes, tuple(table.maxima), table.key_room, vectors)
    return partial(_json_c.Scanner, program)


def _choose() -> Literal["c", "python"]:
    wanted = os.environ.get("LIMITS_ENGINE", "").strip().lower()
    if wanted not in ("", "c", "python"):
        raise ImportError(f"LIMITS_ENGINE must be 'c' or 'python', not {wanted!r}.")
    if wanted == "python":
        return "python"
    try:
        import_module("limits_middleware.scan._json_c")
    except ImportError as error:
        if wanted == "c":
            message = "LIMITS_ENGINE=c, but the compiled scanner is missing."
            raise ImportError(f"{message} Reinstall with a C compiler at hand.") from error
        return "python"
    return "c"


ENGINE = _choose()
prepare: Callable[[Table], NewScanner] = prepare_c if ENGINE == "c" else prepare_python
