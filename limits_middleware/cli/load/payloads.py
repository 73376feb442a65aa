"""Bodies as recipes, so that a payload of any size takes a few bytes until it is sent."""

import json
import struct
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from limits_middleware.rules.paths import Path, Wildcard
from limits_middleware.scan.steps import STEP_BYTES

BOUNDARY = b"limits-middleware-load"


@dataclass(frozen=True)
class Repeat:
    part: "Payload"
    times: int


Payload: TypeAlias = "bytes | Repeat | tuple[Payload, ...]"


def size_of(payload: Payload) -> int:
    if isinstance(payload, Repeat):
        return size_of(payload.part) * payload.times
    return len(payload) if isinstance(payload, bytes) else sum(map(size_of, payload))


def stream(payload: Payload) -> Iterator[bytes]:
    if isinstance(payload, bytes):
        yield from filter(None, [payload])
    elif isinstance(payload, tuple):
        for part in payload:
            yield from stream(part)
    elif 0 < (size := size_of(payload.part)) <= STEP_BYTES:
        unit = b"".join(stream(payload.part))
        blocks, rest = divmod(payload.times, STEP_BYTES // size)
        block = unit * (STEP_BYTES // size)
        yield from (block for _ in range(blocks))
        yield from stream(unit * rest)
    else:
        for _ in range(payload.times):
            yield from stream(payload.part)


def text(size: int) -> Payload:
    return Repeat(b"A", size)  # also valid base64


def string(size: int) -> Payload:
    return b'"', text(size), b'"'


def series(item: Payload, count: int, last: "Payload | None" = None) -> Payload:
    """``count`` items with commas between them."""
    return (Repeat((item, b","), count - 1), item if last is None else last) if count else b""


def array(item: Payload, count: int) -> Payload:
    return b"[", series(item, count), b"]"


def at_path(path: Path, value: Payload, count: int = 1, last: "Payload | None" = None) -> Payload:
    """A document with ``count`` values at ``path``: they repeat at its last wildcard, or key."""
    if not path:
        return value
    fork = max(
        (i for i, step in enumerate(path) if isinstance(step, Wildcard)), default=len(path) - 1
    )
    step = path[fork]
    key = (
        b""
        if step is Wildcard.ITEM
        else json.dumps("_" if step is Wildcard.KEY else step).encode() + b":"
    )
    item, final = (
        (key, at_path(path[fork + 1 :], v)) for v in (value, value if last is None else last)
    )
    opener, closer = (b"[", b"]") if step is Wildcard.ITEM else (b"{", b"}")
    return at_path(path[:fork], (opener, series(item, count, final), closer))


def form(
    name: str,
    value: Payload,
    count: int = 1,
    last: "Payload | None" = None,
    *,
    is_file: bool = False,
) -> Payload:
    names = b'name="%b"%b' % (name.encode(), b'; filename="load"' if is_file else b"")
    head = b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n" % (BOUNDARY, names)
    final = (head, value if last is None else last, b"\r\n") if count else b""
    return Repeat((head, value, b"\r\n"), max(count - 1, 0)), final, b"--%b--\r\n" % BOUNDARY


def image(pixels: int, size: int, *, as_text: bool) -> Payload:
    """The start of a PNG of one row, padded to at least ``size`` bytes."""
    header = b"IHDR" + struct.pack(">II5B", min(pixels, 2**32 - 1), 1, 8, 0, 0, 0, 0)
    start = b"\x89PNG\r\n\x1a\n\0\0\0\x0d%b%b\0\0\0\0IDAT\0" % (
        header,
        zlib.crc32(header).to_bytes(4),
    )
    padding = max(size - len(start), 0)
    if as_text:  # URL-safe, so that it can stand in any form
        return urlsafe_b64encode(start), text(-(-padding * 4 // 3))
    return start, Repeat(b"\0", padding)


def gzipped(payload: Payload) -> Payload:
    """One valid gzip member. After a full flush, equal chunks compress to equal blocks."""
    deflate = zlib.compressobj(9, wbits=-zlib.MAX_WBITS)
    blocks: list[Repeat] = []
    previous, checksum = b"", 0
    for chunk in stream(payload):
        checksum = zlib.crc32(chunk, checksum)
        if chunk is previous:
            blocks[-1] = Repeat(blocks[-1].part, blocks[-1].times + 1)
        else:
            blocks.append(Repeat(deflate.compress(chunk) + deflate.flush(zlib.Z_FULL_FLUSH), 1))
        previous = chunk
    trailer = checksum.to_bytes(4, "little") + (size_of(payload) % 2**32).to_bytes(4, "little")
    return b"\x1f\x8b\x08\0\0\0\0\0\0\xff", *blocks, deflate.flush(), trailer
