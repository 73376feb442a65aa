"""A document that is all here, in one call. c/whole.h is the compiled twin."""

from array import array

from limits_middleware.rules.table import FREE
from limits_middleware.scan.cost import json_cost
from limits_middleware.scan.json import exact, python
from limits_middleware.scan.json.events import CLOSE, OPEN

MOST_SPANS = 64


def cost(
    program: exact.Program, node: int, body: bytes, tally: "array[int] | None" = None, /
) -> int | None:
    """None means that the document doesn't pass, or has a watched value. A tally must be blank."""
    tally = program.blank_tally[:] if tally is None else tally
    scanner = python.Scanner(program, tally, node)
    return None if scanner.feed(body) or scanner.finish() else json_cost(len(body), tally)


def spans(
    program: exact.Program, tally: "array[int]", node: int, body: bytes, offset: int, /
) -> list[int] | None:
    """The node, start and end of each watched value, in one list and in the order that they open.

    ``node`` is for the value that starts at ``offset``. None means that the document doesn't pass,
    or has more than a few such values.
    """
    scanner = python.Scanner(program, tally, FREE if offset else node)
    if offset:
        if scanner.feed(body[:offset]) is not None:
            return None
        scanner.jump(node)
    found: list[int] = []
    still_open: list[int] = []
    for is_last in (False, True):
        event = scanner.finish() if is_last else scanner.feed(body[offset:])
        while event is not None:
            kind, at, index = event
            if kind > CLOSE or (kind == OPEN and len(found) == 3 * MOST_SPANS):
                return None
            if kind == OPEN:
                still_open.append(len(found) + 2)
                found += (index, at, 0)
            else:
                found[still_open.pop()] = at
            event = scanner.resume()
    return found
