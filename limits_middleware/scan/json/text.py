"""The inside of a JSON string, measured in bulk by helpers that run at C speed.

A *unit* is one character as written: a UTF-8 sequence or an escape.
"""

import re
from json.decoder import scanstring  # type: ignore[attr-defined]

from limits_middleware.scan.verdict import LONGEST_WRITTEN_LANE, lane_named

_NEEDS_ESCAPE = bytes(range(32)) + b'"\\'
_NEEDS_LONG_ESCAPE = bytes(set(range(32)) - set(b"\b\f\n\r\t"))
_BACKSLASH = ord("\\")
_LONG_ESCAPE = len(r"\u0000")
# The bytes that start a UTF-8 sequence of two, three and four bytes.
_TWO_LEADS = range(0xC2, 0xE0)
_THREE_LEADS = range(0xE0, 0xF0)
_ASTRAL_LEADS = range(0xF0, 0xF5)
_LENGTHS = (
    dict.fromkeys(_TWO_LEADS, 2) | dict.fromkeys(_THREE_LEADS, 3) | dict.fromkeys(_ASTRAL_LEADS, 4)
)

_HIGH_SURROGATE = re.compile(rb"\\u[dD][89abAB]..")
LOW_SURROGATE = re.compile(rb"\\u[dD][c-fC-F]..")


def mask(data: bytes) -> bytes:
    """A copy in which every quote ends or starts a string and every backslash an escape."""
    if b"\\" not in data:
        return data
    return data.replace(b"\\\\", b"\\_").replace(b'\\"', b"\\_")


def unit_end(masked: bytes, start: int) -> int:
    """Where the unit at ``start`` should end, judging by how it begins."""
    lead = masked[start]
    if lead == _BACKSLASH:
        return start + (_LONG_ESCAPE if masked[start + 1 : start + 2] == b"u" else 2)
    return start + _LENGTHS.get(lead, 1)


def whole_units(masked: bytes, start: int, end: int) -> int:
    """Move ``end`` back, if it falls inside a unit."""
    for at in range(max(start, end - _LONG_ESCAPE + 1), end):
        if unit_end(masked, at) > end:
            return at
    return end


def unescape(units: bytes) -> str:
    """Raises ValueError for what a JSON string can't contain."""
    text: str = scanstring(units.decode("utf-8", "surrogatepass") + '"', 0)[0]
    return text


class Unescaper:
    """Turns the inside of a valid string into UTF-8, wherever its pieces are cut."""

    _cut = b""

    def feed(self, written: bytes, *, final: bool = False) -> bytes:
        written = self._cut + written
        if _BACKSLASH not in written:
            self._cut = b""
            return written
        masked = mask(written)
        end = whole_units(masked, 0, len(written))
        if not final and ends_in_high_surrogate(masked, 0, end):
            end -= _LONG_ESCAPE  # its other half may follow
        self._cut = written[end:]
        # A piece may start inside a character, and those bytes need no unescaping.
        start = min(written.index(_BACKSLASH), end)
        return written[:start] + unescape(written[start:end]).encode("utf-8", "surrogatepass")


def ends_in_high_surrogate(masked: bytes, start: int, end: int) -> bool:
    last = end - _LONG_ESCAPE
    return last >= start and _HIGH_SURROGATE.match(masked, last) is not None


def escape_overhead(encoded: bytes) -> int:
    """The bytes that minimal escaping adds."""
    escaped = len(encoded) - len(encoded.translate(None, _NEEDS_ESCAPE))
    if not escaped:
        return 0
    return escaped + 4 * (len(encoded) - len(encoded.translate(None, _NEEDS_LONG_ESCAPE)))


def width(text: str, encoded: bytes) -> int:
    """The bytes that Python needs for each character of ``text``; 0 for ASCII."""
    if text.isascii():
        return 0
    try:
        text.encode("latin-1")
    except UnicodeEncodeError:
        return 4 if any(lead in encoded for lead in _ASTRAL_LEADS) else 2
    return 1


def join_pair(halves: bytes) -> bytes:
    """Two surrogates of three bytes each, as the character that they stand for."""
    text = halves.decode("utf-8", "surrogatepass")
    return text.encode("utf-16", "surrogatepass").decode("utf-16").encode()


def lane_in(written: bytes) -> str:
    """The lane that a JSON value names."""
    is_short = len(written) <= LONGEST_WRITTEN_LANE
    return lane_named(unescape(written[1:-1])) if is_short and written.startswith(b'"') else ""
