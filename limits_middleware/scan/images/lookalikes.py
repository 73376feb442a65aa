"""Walks for the kinds whose first bytes text and sound often have too.

We don't measure these kinds. A walk raises Unclear if it finds a real one, and otherwise just ends.
"""

import re
import struct

from limits_middleware.scan.images.kinds import kind_of
from limits_middleware.scan.images.walks import Report, Unclear, Walk

_IPTC_LONG_LENGTH = 0x80
_MOST_ICONS = 255
_ICON_START = 16
_IN_AN_ICON = re.compile(
    rb"\x89PNG|(?:\x0c\0\0\0.{6}|[\x28\x34\x38\x40\x6c\x7c]\0\0\0.{10})[\x01\x04\x08\x10\x18\x20]\0",
    re.DOTALL,
)
_LONGEST_TEXT_HEADER = 512  # bytes
_NUMBER = b"+0123456789_"
_LONGEST_NUMBER = 10


def iptc(report: Report) -> Walk:
    """It can wrap any image. Other content can start like it, but has no second field."""
    length = yield 3, 2
    if length[0] < _IPTC_LONG_LENGTH:
        skip = int.from_bytes(length)
    else:
        skip = int.from_bytes((yield 0, length[0] - _IPTC_LONG_LENGTH))
    if (yield skip, 1) == b"\x1c":
        raise Unclear


def tga(report: Report) -> Walk:
    """It has no signature at all, and the header of one is also a few samples of quiet sound."""
    if _is_a_tga((yield 0, 18)):
        raise Unclear


def _is_a_tga(head: bytes) -> bool:
    return all(struct.unpack_from("<HH", head, 12)) and bool(head[1::2].strip(b"\0\xff"))


def icon(report: Report) -> Walk:
    """A real one lists the places of its images."""
    seen = yield 0, 18
    if kind_of(b"\1" + seen[1:]) == "tga" and _is_a_tga(seen):  # It starts the same way.
        raise Unclear
    count = int.from_bytes(seen[4:6], "little")
    if count > _MOST_ICONS:  # A reader needs the whole list, so most sound is too short.
        yield 16 * count - 13, 1
        raise Unclear
    seen += yield 0, 16 * count - 12
    places = sorted({place for (place,) in struct.iter_unpack("<12xI", seen[6:])})
    start = 0  # of what has been seen
    for place in places:
        gap = place - start - len(seen)
        if gap > 0:
            seen = yield gap, _ICON_START
            start = place
        elif (missing := gap + _ICON_START) > 0:
            seen += yield 0, missing
        if _IN_AN_ICON.match(seen, place - start):
            raise Unclear


def netpbm(report: Report) -> Walk:
    """A real one goes on with two numbers, among white space and comments."""
    digits = 0
    has_width = False
    skip = 2
    while digits <= _LONGEST_NUMBER:
        byte = yield skip, 1
        skip = 0
        if byte == b"#":
            while (yield 0, 1) not in b"\r\n":
                pass
        elif byte.isspace():
            has_width = has_width or digits > 0
            digits = 0
        elif byte not in _NUMBER:
            return
        elif has_width:
            raise Unclear
        else:
            digits += 1


def text_header(report: Report) -> Walk:
    """XBM begins like C, and IM like a table. A real one soon has a line that the others lack."""
    seen = b""
    while len(seen) < _LONGEST_TEXT_HEADER:
        seen += yield 0, 1
        if seen.endswith((b"_bits[]", b"Image size (x*y):")):
            raise Unclear


LOOKALIKES = {"iptc": iptc, "tga": tga, "icon": icon, "netpbm": netpbm, "header": text_header}
