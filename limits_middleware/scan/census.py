"""The cost of text that no reader understands, from a count of its punctuation.

A Socket.IO frame, or JSON Lines, costs as much to parse as the JSON in it. Binary data has
brackets and commas too, but there they are mostly followed by a byte that no text has, and
then they aren't counted. A client can't hide behind that: such a byte also ends the parse.
"""

from limits_middleware.scan.cost import raw_cost, structure_cost

# The marks that bytes become. All others are dropped.
_MARKS = {
    b"[": b"[{",
    b",": b",\n",
    b":": b":",
    b'"': b'"',
    b"2": bytes(range(0xC4, 0xF0)),  # starts a character for which Python needs two bytes
    b"4": bytes(range(0xF0, 0xF5)),  # or four
    b"x": bytes([*range(0x09), *range(0x0E, 0x20), 0xC0, 0xC1, *range(0xF5, 0x100)]),  # not text
}
_TO_MARKS = bytes.maketrans(
    b"".join(_MARKS.values()), b"".join(m * len(b) for m, b in _MARKS.items())
)
_UNMARKED = bytes(set(range(256)).difference(*_MARKS.values()))
_BYTES_PER_NON_TEXT = 16  # binary data has one in about six


class Census:
    def __init__(self) -> None:
        self._counts = dict.fromkeys((b"[", b",", b":", b'"', b"x"), 0)
        self._width = 1
        self._size = 0
        self._last = b""

    def feed(self, text: bytes) -> None:
        marks = text.translate(_TO_MARKS, _UNMARKED)
        self._size += len(text)
        self._width = max(self._width, 4 if b"4" in marks else 2 if b"2" in marks else 1)
        marks = marks.translate(None, b"24")
        for mark in self._counts:
            self._counts[mark] += marks.count(mark)
        if b"x" in marks:
            for mark in (b"[", b",", b":", b'"'):
                self._counts[mark] -= (self._last + marks).count(mark + b"x")
        self._last = marks[-1:] or self._last

    def cost(self) -> int:
        """What a parse should take, on top of the bytes themselves."""
        brackets, commas, colons, quotes, non_text = self._counts.values()
        text_size = max(self._size - _BYTES_PER_NON_TEXT * non_text, 0)
        widened = raw_cost(text_size) * (self._width - 1)
        return widened + structure_cost(commas + brackets, quotes // 2, brackets, colons)
