"""What a JSON scanner reports. scan/json/c/scanner.h repeats these numbers."""

from typing import TypeAlias

Event: TypeAlias = tuple[int, int, int]
"""A kind, a byte offset in the document, and an index whose meaning the kind gives."""

# After these two, ``resume()`` goes on.
OPEN = 1  # a watched value starts at the offset; the index is its node
CLOSE = 2  # it ends just before the offset

# After these, the scanner is done.
OVER = 3  # a cap was crossed; the index is its slot
SHAPE = 4  # the rules don't describe this kind of value; the index is its node
MALFORMED = 5
