"""The memory that reading a body and parsing it will take, estimated from the scan's counts.

The figures follow CPython's object sizes. benchmarks/cost.py holds them against measured peaks.
"""

from array import array

from limits_middleware.refusal import Refusal, name_of
from limits_middleware.rules.table import CONTAINERS, MEMBERS, STRINGS, VALUES, WIDEST

_VALUE = 28  # its slot in a container, and a number's object
_STRING = 36  # these three come on top of _VALUE
_CONTAINER = 84
_MEMBER = 74
_PART = 1024


def json_cost(size: int, tally: "array[int]", values: int | None = None) -> int:
    # The joined bytes and some of their chunks; the decoded text; the strings cut from it.
    # One wide character widens the whole text.
    return (
        size * (3 + 4 * (tally[WIDEST] or 1)) // 2
        + _VALUE * (tally[VALUES] if values is None else values)
        + _STRING * tally[STRINGS]
        + _CONTAINER * tally[CONTAINERS]
        + _MEMBER * tally[MEMBERS]
    )


def too_costly(budget: int) -> Refusal:
    """The refusal of a body whose values couldn't fit in the budget, even if it had all of that."""
    detail = "The body has too many values for this server's memory. Send less in one request."
    return Refusal(413, detail, "budget", name_of(budget), int(budget), "bytes")


def structure_cost(values: int, strings: int, containers: int, members: int) -> int:
    return _VALUE * values + _STRING * strings + _CONTAINER * containers + _MEMBER * members


def densest_cost(size: int) -> int:
    """For text of which we know nothing: it might be all ``[],[],[]``."""
    return raw_cost(size) + structure_cost(size // 3, 0, size // 3, 0)


def form_cost(size: int, parts: int, file_bytes: int) -> int:
    # A field is joined, copied and decoded. A file goes to disk, and a handler reads it once.
    return 3 * (size - file_bytes) + file_bytes + _PART * parts


def fields_cost(count: int) -> int:
    """For the fields of a form that were not read one by one."""
    return max(count, 0) * (_VALUE + _STRING + _MEMBER)


def raw_cost(size: int) -> int:
    return 2 * size  # the chunks, and their join
