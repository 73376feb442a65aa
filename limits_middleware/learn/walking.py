"""The values of a body, one at a time, without building any of them.

A parse could take a hundred times the body's size, and would keep the interpreter from the event
loop until it ended. So JSON goes through the scanner, and the walk pauses now and then.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from time import sleep
from typing import NamedTuple, TypeAlias, TypeVar
from urllib.parse import unquote_to_bytes

from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import FREE, Cap, Table
from limits_middleware.scan.formats.part_headers import read_boundary, read_part
from limits_middleware.scan.json.engine import prepare
from limits_middleware.scan.json.events import CLOSE, OPEN
from limits_middleware.scan.steps import STEP_BYTES

T = TypeVar("T")

_DEEPEST = 512
_STEPS_BETWEEN_PAUSES, _PAUSE = 500, 0.0002  # The pause, in seconds, hands the interpreter over.
_PAIR = re.compile(rb"(?=[^&])([^=&]*+)(=[^&]*+)?")
_LONGEST_NAME = 200
_BRACKET = ord("[")
_KINDS = {ord('"'): "string", ord("["): "array", ord("{"): "object"}


def _every_value() -> Table:
    """One node, which leads to itself, and stops the scanner at each value."""
    table = Table()
    node = table.nodes[FREE]
    node.watched, node.bytes_cap = True, len(table.caps)
    table.caps.append(Cap("max_bytes", UNLIMITED - 1))
    return table


_TABLE = _every_value()
_new_scanner, _STRING_BYTES = prepare(_TABLE).new_scanner, len(_TABLE.caps) - 1


Steps: TypeAlias = tuple[bytes | int, ...]


class Value(NamedTuple):
    path: Steps
    kind: str
    """It is "string", "array" or "object"; or empty, for a number, a boolean or null."""
    size: int
    """In bytes, or in items."""
    start: int
    end: int


class JsonWalk:
    """It gives each value once that has ended, so those inside it come first. Raises ValueError.

    Of an array's numbers it gives only one that comes first, since they have no size.
    """

    def __init__(self, text: bytes, start: int = 0, end: int | None = None) -> None:
        self._text, self._start, self._end = text, start, len(text) if end is None else end
        self.tally = _TABLE.new_tally()
        """The scanner's own measures of the whole document."""

    def __iter__(self) -> Iterator[Value]:
        scanner, tally = _new_scanner(self.tally, FREE), self.tally
        opened: list[list[int]] = [[0, 0]]  # Each has where it starts, and its items so far.
        for at in _pausing([*range(self._start, self._end, STEP_BYTES), None], 4):
            piece = b"" if at is None else self._text[at : min(at + STEP_BYTES, self._end)]
            event, steps = scanner.feed(piece) if piece else scanner.finish(), 0
            while event is not None:
                kind, offset, _ = event
                if kind > CLOSE or len(opened) > _DEEPEST:
                    raise ValueError("it is not JSON that we can read")
                if kind == OPEN:
                    opened[-1][1] += 1
                    opened.append([self._start + offset, 0])
                    tally[_STRING_BYTES] = 0
                else:
                    start, items = opened.pop()
                    name = _KINDS.get(self._text[start], "")
                    size = tally[_STRING_BYTES] if name == "string" else items
                    if name or opened[-1][1] == 1 or self._text[opened[-1][0]] != _BRACKET:
                        yield Value(scanner.path(), name, size, start, self._start + offset)
                if (steps := steps + 1) % _STEPS_BETWEEN_PAUSES == 0:
                    sleep(_PAUSE)
                event = scanner.resume()


def urlencoded_fields(text: bytes) -> Iterator[tuple[bytes, int]]:
    """Each name, with its value's size. A piece without = may be a token, so it has no name."""
    for pair in _pausing(_PAIR.finditer(text)):
        start, end = (pair.start(2) + 1, pair.end(2)) if pair.start(2) >= 0 else pair.span(1)
        name = text[pair.start() : min(pair.end(1), pair.start() + _LONGEST_NAME)]
        size = max(end - start - 2 * text.count(b"%", start, end), (end - start) // 3)
        yield unquote_to_bytes(name.replace(b"+", b" ")) if pair.start(2) >= 0 else b"", size


def multipart_fields(text: bytes, content_type: bytes) -> Iterator[tuple[bytes, int]]:
    """Raises ValueError."""
    if not (boundary := read_boundary(content_type)):
        raise ValueError("it has no boundary")
    marks = _pausing(re.finditer(re.escape(b"--" + boundary.text), text))
    for mark, next_mark in pairwise(marks):
        end = text.index(b"\r\n\r\n", mark.end(), min(next_mark.start(), mark.end() + STEP_BYTES))
        if (part := read_part(text[mark.end() + 2 : end + 2])) is None:
            raise ValueError("a part has no plain name")
        yield part.name, max(next_mark.start() - end - 6, 0)


def lines_of(text: bytes) -> Iterator[tuple[int, int]]:
    """Where each that isn't blank starts and ends."""
    return (line.span() for line in _pausing(re.finditer(rb"\S[^\r\n]*+", text), 50))


def _pausing(steps: Iterable[T], every: int = _STEPS_BETWEEN_PAUSES) -> Iterator[T]:
    for number, step in enumerate(steps, 1):
        yield step
        if number % every == 0:
            sleep(_PAUSE)
