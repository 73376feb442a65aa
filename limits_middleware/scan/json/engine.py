"""Chooses the JSON scanner: the compiled one where it was built, else the Python one."""

import os
from array import array
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, NamedTuple, Protocol, TypeAlias

from limits_middleware.rules.table import Table
from limits_middleware.scan import headers
from limits_middleware.scan.json import exact, python, whole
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


class Prepared(NamedTuple):
    """A table, ready to scan with. Only the compiled scanner has ``lines``."""

    new_scanner: NewScanner
    spans: "Callable[[array[int], int, bytes, int], list[int] | None]"
    cost: Callable[..., int | None]
    lines: Callable[..., tuple[int, int, int, int, int]] | None = None


def prepare_python(table: Table) -> Prepared:
    program = exact.Program(table)
    return Prepared(
        partial(python.Scanner, program),
        partial(whole.spans, program),
        partial(whole.cost, program),
    )


def prepare_c(table: Table, *, vectors: int | None = None) -> Prepared:
    nodes = tuple(
        (
            *(node.shapes, node.watched, node.bytes_cap, node.chars_cap, node.json_cap),
            *(node.items_cap, node.item, node.other_key, node.totals, node.counts),
            tuple(sorted(node.keys.items(), key=lambda pair: (len(pair[0]), pair[0]))),
        )
        for node in table.nodes
    )
    vectors = _json_c.BEST_VECTORS if vectors is None else vectors
    program = _json_c.Program(nodes, tuple(table.maxima), table.key_room, vectors)
    return Prepared(partial(_json_c.Scanner, program), program.spans, program.cost, program.lines)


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
prepare: Callable[[Table], Prepared] = prepare_c if ENGINE == "c" else prepare_python
declares_little = _json_c.declares_little if ENGINE == "c" else headers.declares_little
