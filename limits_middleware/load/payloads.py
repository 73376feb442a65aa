"""Bodies as recipes, so that a payload of any size takes a few bytes until it is sent."""

import json
import struct
import zlib
from base64 import urlsafe_b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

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


def at_path(
    path: Path, value: Payload, count: int = 1, last: "Payload | None" = None, around: Any = None
) -> Payload:
    """A document with ``count`` values at ``path``: they repeat at its last wildcard, or key.

    Everything else in it is as in ``around``.
    """
    if not path:
        return value
    step = path[0]
    rest = path[1:]
    inner = value_at(around, (step,))
    if step is Wildcard.ITEM:
        key = b""
        opener = b"["
        closer = b"]"
    else:
        members = around if isinstance(around, dict) and step is not Wildcard.KEY else {}
        others = (b"%b:%b," % (written(k), written(v)) for k, v in members.items() if k != step)
        key = written("_" if step is Wildcard.KEY else step) + b":"
        opener = b"{" + b"".join(others)
        closer = b"}"
    if rest and (not isinstance(step, Wildcard) or any(isinstance(s, Wildcard) for s in rest)):
        return opener, key, at_path(rest, value, count, last, inner), closer
    item, final = (
        (key, at_path(rest, v, around=inner)) for v in (value, value if last is None else last)
    )
    return opener, series(item, count, final), closer


def value_at(document: Any, path: Path) -> Any:
    """The first that matches, or None."""
    for step in path:
        if step is Wildcard.ITEM:
            document = document[0] if isinstance(document, list) and document else None
        elif isinstance(document, dict):
            document = (
                next(iter(document.values()), None) if step is Wildcard.KEY else document.get(step)
            )
        else:
            return None
    return document


def written(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def form(name: str, value: Payload, count: int, last: Payload, *, is_file: bool) -> Payload:
    final = part(name, last, is_file=is_file) if count else b""
    return (
        Repeat(part(name, value, is_file=is_file), max(count - 1, 0)),
        final,
        b"--%b--\r\n" % BOUNDARY,
    )


def part(name: str, value: Payload, *, is_file: bool) -> Payload:
    names = b'name="%b"%b' % (name.encode(), b'; filename="load"' if is_file else b"")
    return b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n" % (BOUNDARY, names), value, b"\r\n"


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
    previous = b""
    checksum = 0
    for chunk in stream(payload):
        checksum = zlib.crc32(chunk, checksum)
        if chunk is previous:
            blocks[-1] = Repeat(blocks[-1].part, blocks[-1].times + 1)
        else:
            blocks.append(Repeat(deflate.compress(chunk) + deflate.flush(zlib.Z_FULL_FLUSH), 1))
        previous = chunk
    trailer = checksum.to_bytes(4, "little") + (size_of(payload) % 2**32).to_bytes(4, "little")
    return b"\x1f\x8b\x08\0\0\0\0\0\0\xff", *blocks, deflate.flush(), trailer
