"""For each kind of image, a walk through its structure that finds every size it declares.

A walk yields how many bytes to skip and then to read, and is sent those. It hands ``imagesize``
just the header that has a size: that library takes the first size it meets, and needs all that
comes before it in memory, while Pillow may take a later one, from behind megabytes of EXIF.
"""

import struct
from collections.abc import Callable, Generator
from io import BytesIO
from typing import TypeAlias

import imagesize

Walk: TypeAlias = Generator[tuple[int, int], bytes, None]
Report: TypeAlias = Callable[[int, int], None]

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_CHECKSUM = 4
_JPEG_MARK = 0xFF
_JPEG_SCAN = 0xDA
_JPEG_FIRST_MARKER = 0xC0
_JPEG_FRAMES = {*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xC8, 0xCC}
_JPEG_WITHOUT_LENGTH = {0x00, 0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)}
_GIF_HAS_PALETTE = 0x80
_GIF_PALETTE_BITS = 0x07
_GIF_COMMENT = 0xFE
# a header's size; JPEG and PNG as compressions
_BMP_OLDEST = 12
_BMP_WRAPPING = (4, 5)
_TIFF_SIDES = (256, 257, 322, 323)
_TIFF_NUMBERS = {3: "H", 4: "I", 16: "Q"}
_HEIF_CONTAINERS = {b"meta": 4, b"iprp": 0, b"ipco": 0, b"moov": 0, b"trak": 0}  # and their prefix
_HEIF_TRACK_SIZE_AT = (72, 84)  # after the version and flags, in versions 0 and 1


class Unclear(Exception):
    """Readers would disagree about what follows."""


def _size_of(header: bytes) -> tuple[int, int]:
    width, height = imagesize.get(BytesIO(header), exif_rotation=False)  # a str would be fetched
    if width < 0:
        raise Unclear
    return width, height


def png(report: Report) -> Walk:
    skip = len(_PNG_SIGNATURE)
    while (head := (yield skip, 8))[4:] not in (b"IDAT", b"fdAT", b"IEND"):
        skip = int.from_bytes(head[:4]) + _PNG_CHECKSUM
        if head[4:] == b"IHDR" and skip >= 13 + _PNG_CHECKSUM:
            report(*_size_of(_PNG_SIGNATURE + head + (yield 0, 13)))
            skip -= 13


def jpeg(report: Report) -> Walk:
    skip = 2
    while True:
        [byte] = yield skip, 1
        skip = 0
        if byte != _JPEG_MARK:
            continue
        while byte == _JPEG_MARK:
            [byte] = yield 0, 1
        if byte in _JPEG_WITHOUT_LENGTH:
            continue
        if byte == _JPEG_SCAN or byte < _JPEG_FIRST_MARKER:
            return
        skip = max(int.from_bytes((yield 0, 2)) - 2, 0)
        if byte in _JPEG_FRAMES and skip >= 6:
            report(*_size_of(b"\xff\xd8\xff\xc0\x00\x08" + (yield 0, 6)))
            skip -= 6


def gif(report: Report) -> Walk:
    """Any frame may reach beyond the screen, and then the image grows. So this walks to the end."""

    def palette(flags: int) -> int:
        return 3 << ((flags & _GIF_PALETTE_BITS) + 1) if flags & _GIF_HAS_PALETTE else 0

    head = yield 0, 13
    (width, height) = struct.unpack_from("<HH", head, 6)
    skip = palette(head[10])
    report(width, height)
    while (block := (yield skip, 1)) != b";":
        skip = length = 0
        if block == b",":
            left, top, wide, high, flags = struct.unpack("<4HB", (yield 0, 9))
            width = max(width, left + wide)
            height = max(height, top + high)
            report(width, height)
            [length] = yield palette(flags) + 1, 1
        elif block == b"!":
            label, length = yield 0, 2
            first = yield 0, length + 1 if length else 0
            # Where one of these ends early, Pillow reads on past its end.
            if (not length and label != _GIF_COMMENT) or (
                first.startswith(b"NETSCAPE2.0") and not first[-1]
            ):
                raise Unclear
            length = first[-1] if first else 0
        while length:
            [length] = yield length, 1


def webp(report: Report) -> Walk:
    report(*_size_of((yield 0, 30)))  # libwebp rejects a frame that doesn't fit this canvas


def heif(report: Report) -> Walk:
    """AVIF or HEIC. Its largest item or track counts. Any box may follow the media data."""
    skip = 0
    while True:
        size, kind = struct.unpack(">I4s", (yield skip, 8))
        rest = int.from_bytes((yield 0, 8)) - 16 if size == 1 else size - 8
        if kind in _HEIF_CONTAINERS:
            skip = _HEIF_CONTAINERS[kind]
        elif kind == b"ispe" and rest >= 12:
            report(*struct.unpack(">II", (yield 4, 8)))
            skip = rest - 12
        elif kind == b"tkhd":
            at = _HEIF_TRACK_SIZE_AT[bool((yield 0, 4)[0])]
            report(*struct.unpack(">H2xH2x", (yield at, 8)))  # they are fixed-point numbers
            skip = rest - at - 12
        elif size == 0:  # it runs to the end
            return
        else:
            skip = rest
        if skip < 0:
            raise Unclear


def bmp(report: Report) -> Walk:
    """``imagesize`` misreads the oldest kind of header."""
    head = yield 14, 20
    if head[0] == _BMP_OLDEST:
        report(*struct.unpack_from("<HH", head, 4))
    elif head[16] in _BMP_WRAPPING:
        raise Unclear
    else:
        width, height = struct.unpack_from("<II", head, 4)
        report(width, 2**32 - height if head[11] == 0xFF else height)  # It may be upside down.


def tiff(report: Report) -> Walk:
    """The largest of its pages and tiles counts. ``imagesize`` would read only the first page."""
    head = yield 0, 4
    order = "<" if head[0] == ord("I") else ">"
    is_big = head[2] == ord("+")
    offset, count = (struct.Struct(order + kind) for kind in ("QQ" if is_big else "IH"))
    entry = struct.Struct(order + ("HHQ8s" if is_big else "HHI4s"))
    at = 2 * offset.size
    [page] = offset.unpack((yield offset.size - 4, offset.size))
    while page:
        if page < at:  # We can't go back.
            raise Unclear
        [entries] = count.unpack((yield page - at, count.size))
        sides = dict.fromkeys(_TIFF_SIDES, 0)
        for _ in range(entries):
            tag, kind, values, value = entry.unpack((yield 0, entry.size))
            if tag in sides:
                if values != 1 or kind not in _TIFF_NUMBERS or (kind == 16 and not is_big):
                    raise Unclear
                [side] = struct.unpack_from(order + _TIFF_NUMBERS[kind], value)
                sides[tag] = max(sides[tag], side)
                width, height, tile_width, tile_height = sides.values()
                if width and height:
                    report(width, height)
                    report(tile_width, tile_height)
        at = page + count.size + entries * entry.size + offset.size
        [page] = offset.unpack((yield 0, offset.size))


WALKS = {walk.__name__: walk for walk in (png, jpeg, gif, webp, heif, bmp, tiff)}
