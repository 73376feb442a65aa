"""Chooses the JSON scanner: the compiled one where it was built, else the Python one."""

import os
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol, TypeAlias

from limits_middleware.rules.table import Table
from limits_middleware.scan import headers
from limits_middleware.scan.json import exact, python
from limits_middleware.scan.json.events import Event

with suppress(ImportError):  # it is built only where there is a compiler
    from limits_middleware.scan.json import _json_c


class Scanner(Protocol):
    def feed(self, data: bytes, /) -> Event | None: ...
    def finish(self) -> Event | None: ...
    def resume(self) -> Event | None: ...
    def jump(self, node: int, /) -> None: ...
    def path(self) -> tuple[bytes | int, ...]: ...


NewScanner: TypeAlias = "Callable[[array[int], int], Scanner]"
"""Makes a scanner from a tally and the node to start at."""


def prepare_python(table: Table) -> NewScanner:
    return partial(python.Scanner, exact.Program(table))


def prepare_c(table: Table, *, vectors: bool = True) -> NewScanner:
    return partial(_json_c.Scanner, _c_program(table, vectors))


def prepare_whole(table: Table) -> "Callable[[array[int], int, bytes], bool] | None":
    """A single C call for a whole document, where no watched value could interrupt it."""
    usable = ENGINE == "c" and not any(node.watched for node in table.nodes)
    return _c_program(table, vectors=True).passes_whole if usable else None


def _c_program(table: Table, vectors: bool) -> "_json_c.Program":
    nodes = tuple(
        (
            *(node.shapes, node.watched, node.bytes_cap, node.chars_cap, node.json_cap),
            *(node.items_cap, node.item, node.other_key, node.totals, node.counts),
            tuple(sorted(node.keys.items(), key=lambda pair: (len(pair[0]), pair[0]))),
        )
        for node in table.nodes
    )
    return _json_c.Program(nodes, tuple(table.maxima), table.key_room, vectors)


def _choose() -> Literal["c", "python"]:
    wanted = os.environ.get("LIMITS_ENGINE", "").strip().lower()
    if wanted not in ("", "c", "python"):
        raise ImportError(f"LIMITS_ENGINE must be 'c' or 'python', not {wanted!r}.")
    is_built = "_json_c" in globals()
    if wanted == "c" and not is_built:
        message = "LIMITS_ENGINE=c, but the compiled scanner is missing."
        raise ImportError(f"{message} Reinstall with a C compiler at hand.")
    return "c" if is_built and wanted != "python" else "python"


ENGINE = _choose()
prepare: Callable[[Table], NewScanner] = prepare_c if ENGINE == "c" else prepare_python
declares_little = _json_c.declares_little if ENGINE == "c" else headers.declares_little
