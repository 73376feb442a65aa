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

_PNG_SIGNATURE, _PNG_CHECKSUM = b"\x89PNG\r\n\x1a\n", 4
_JPEG_MARK, _JPEG_SCAN, _JPEG_FIRST_MARKER = 0xFF, 0xDA, 0xC0
_JPEG_FRAMES = {*range(0xC0, 0xD0), 0xDE} - {0xC4, 0xC8, 0xCC}
_JPEG_WITHOUT_LENGTH = {0x00, 0xC8, *range(0xD0, 0xDA), *range(0xF0, 0xFE)}
_GIF_HAS_PALETTE, _GIF_PALETTE_BITS, _GIF_COMMENT = 0x80, 0x07, 0xFE
_IPTC_LONG_LENGTH = 0x80
_AVIF_CONTAINERS = {b"meta": 4, b"iprp": 0, b"ipco": 0, b"moov": 0, b"trak": 0}  # and their prefix
_AVIF_TRACK_SIZE_AT = (72, 84)  # after the version and flags, in versions 0 and 1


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
        [byte], skip = (yield skip, 1), 0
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
    (width, height), skip = struct.unpack_from("<HH", head, 6), palette(head[10])
    report(width, height)
    while (block := (yield skip, 1)) != b";":
        skip = length = 0
        if block == b",":
            left, top, wide, high, flags = struct.unpack("<4HB", (yield 0, 9))
            report(width := max(width, left + wide), height := max(height, top + high))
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


def avif(report: Report) -> Walk:
    """The largest of its items and tracks counts. Any box may follow the media data."""
    skip = 0
    while True:
        size, kind = struct.unpack(">I4s", (yield skip, 8))
        rest = int.from_bytes((yield 0, 8)) - 16 if size == 1 else size - 8
        if kind in _AVIF_CONTAINERS:
            skip = _AVIF_CONTAINERS[kind]
        elif kind == b"ispe" and rest >= 12:
            report(*struct.unpack(">II", (yield 4, 8)))
            skip = rest - 12
        elif kind == b"tkhd":
            at = _AVIF_TRACK_SIZE_AT[bool((yield 0, 4)[0])]
            report(*struct.unpack(">H2xH2x", (yield at, 8)))  # they are fixed-point numbers
            skip = rest - at - 12
        elif size == 0:  # it runs to the end
            return
        else:
            skip = rest
        if skip < 0:
            raise Unclear


def iptc(report: Report) -> Walk:
    """It can wrap any image. Other content can start like it, but has no second field."""
    length = yield 3, 2
    if length[0] < _IPTC_LONG_LENGTH:
        skip = int.from_bytes(length)
    else:
        skip = int.from_bytes((yield 0, length[0] - _IPTC_LONG_LENGTH))
    if (yield skip, 1) == b"\x1c":
        raise Unclear


WALKS = {"png": png, "jpeg": jpeg, "gif": gif, "webp": webp, "avif": avif, "iptc": iptc}
