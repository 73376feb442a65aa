"""The values of a body, one at a time, without building any of them.

A parse could take a hundred times the body's size, and would keep the interpreter from the event
loop until it ended. So JSON goes through the scanner, and the walk pauses now and then.
"""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from time import sleep
from typing import NamedTuple, TypeAlias, TypeVar

from limits_middleware.policy.policy import Policy
from limits_middleware.refusal import LimitExceeded
from limits_middleware.rules.amounts import UNLIMITED
from limits_middleware.rules.table import FREE, Cap, Table
from limits_middleware.scan.fields import FormFields
from limits_middleware.scan.formats import form
from limits_middleware.scan.headers import URLENCODED, BodyHeaders
from limits_middleware.scan.json.engine import prepare
from limits_middleware.scan.json.events import CLOSE, OPEN
from limits_middleware.scan.plan import Plan
from limits_middleware.scan.steps import STEP_BYTES
from limits_middleware.scan.verdict import Findings

T = TypeVar("T")

_DEEPEST = 512
# The pause, in seconds, hands the interpreter over.
_STEPS_BETWEEN_PAUSES = 500
_PAUSE = 0.0002
_BRACKET = ord("[")
_KINDS = {ord('"'): "string", ord("["): "array", ord("{"): "object"}


def _every_value() -> Table:
    """One node, which leads to itself, and stops the scanner at each value."""
    table = Table()
    node = table.nodes[FREE]
    node.watched = True
    node.bytes_cap = len(table.caps)
    table.caps.append(Cap("max_bytes", UNLIMITED - 1))
    return table


_TABLE = _every_value()
_new_scanner = prepare(_TABLE).new_scanner
_STRING_BYTES = len(_TABLE.caps) - 1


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
        self._text = text
        self._start = start
        self._end = len(text) if end is None else end
        self.tally = _TABLE.new_tally()
        """The scanner's own measures of the whole document."""

    def __iter__(self) -> Iterator[Value]:
        scanner = _new_scanner(self.tally, FREE)
        tally = self.tally
        opened: list[list[int]] = [[0, 0]]  # Each has where it starts, and its items so far.
        for at in _pausing([*range(self._start, self._end, STEP_BYTES), None], 4):
            piece = b"" if at is None else self._text[at : min(at + STEP_BYTES, self._end)]
            event = scanner.feed(piece) if piece else scanner.finish()
            steps = 0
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
                steps = steps + 1
                if steps % _STEPS_BETWEEN_PAUSES == 0:
                    sleep(_PAUSE)
                event = scanner.resume()


class _Sizes(FormFields):
    """In place of measuring each field against rules, it notes the field's name and size."""

    def __init__(self) -> None:
        self.found: list[tuple[bytes, int]] = []

    def name(self, name: bytes, **_: bool) -> None:
        self._name = name
        self._bytes = 0

    def add(self, data: bytes) -> None:
        self._bytes += len(data)

    def end(self) -> None:
        # What looks like a name with no value may be a token, which must not be recorded.
        self.found.append((self._name if self._bytes else b"", self._bytes))


def form_fields(text: bytes, content_type: bytes = URLENCODED) -> Iterator[tuple[bytes, int]]:
    """Each name, with its value's size. Raises ValueError."""
    reader = form.reader(_form_plan(), Findings(), BodyHeaders(types=(content_type,)))
    sizes = reader.fields = _Sizes()
    pieces = (reader.feed(text[at : at + STEP_BYTES]) for at in range(0, len(text), STEP_BYTES))
    try:
        for _ in _pausing(chain(chain.from_iterable(pieces), reader.finish())):
            yield from sizes.found
            sizes.found.clear()
    except LimitExceeded as error:
        raise ValueError(error.refusal.detail) from None
    yield from sizes.found


@cache
def _form_plan() -> Plan:
    return Policy(format="form", max_parts=None, max_key_bytes=None).compiled.default.plan


def lines_of(text: bytes) -> Iterator[tuple[int, int]]:
    """Where each that isn't blank starts and ends."""
    return (line.span() for line in _pausing(re.finditer(rb"\S[^\r\n]*+", text), 50))


def _pausing(steps: Iterable[T], every: int = _STEPS_BETWEEN_PAUSES) -> Iterator[T]:
    for number, step in enumerate(steps, 1):
        yield step
        if number % every == 0:
            sleep(_PAUSE)
