"""Reading the files that a caller names: regular UTF-8 files under a root, in bounded reads."""

import codecs
import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from demo_app.errors import Problem
from demo_app.operations.base import Context, Result
from limits_middleware import Refusal

_READ_SIZE = 2**20


def read_files(context: Context, paths: Mapping[str, str], cap: str) -> dict[str, bytes]:
    """The UTF-8 of each path, by its pointer. A file over ``cap`` is refused, never cut."""
    with ExitStack() as stack:
        files = {at: stack.enter_context(_open(context, path, at)) for at, path in paths.items()}
        _check_sizes(
            context, {at: os.fstat(file.fileno()).st_size for at, file in files.items()}, cap
        )
        contents: dict[str, bytes] = {}
        for at, file in files.items():
            contents[at] = file.read(context.limits[cap] + 1)
            # Again by what was read, since a file can grow.
            _check_sizes(context, {at: len(data) for at, data in contents.items()}, cap)
    return {at: _decode(contents.pop(at), at).encode() for at in paths}


class Lines(NamedTuple):
    text: str
    end: int
    has_more: bool
    skipped: list[Result]


def read_lines(context: Context, path: str, offset: int) -> Lines:
    """One batch of whole lines. A line that is too long, or not text, is stepped over."""
    table = context.limits
    room = min(table["MAX_BATCH_BYTES"], table["MAX_TRANSCRIPT_BYTES"])
    cap = min(table["MAX_JSONL_LINE_BYTES"], room)
    lines = []
    skipped = list[Result]()
    with _open(context, path, "/path") as file:
        _go_to(file, offset)
        size = 0
        has_more = True
        for _ in range(table["MAX_BATCH_EVENTS"]):
            line = rest = file.readline(cap + len(b"\r\n"))
            while rest and not rest.endswith(b"\n"):
                rest = file.readline(_READ_SIZE)
            is_too_long = len(line.removesuffix(b"\n").removesuffix(b"\r")) > cap
            if not line or (not rest and not is_too_long and _is_unfinished(line)):
                has_more = False
                break
            if not is_too_long and size and size + len(line) > room:
                break
            try:
                if is_too_long:
                    raise Problem(413, Refusal.over(cap, subject="The line").detail)
                lines.append(_decode(line, "/path"))
                size += len(line)
            except Problem as problem:
                reason = problem.detail if is_too_long else "The line is not UTF-8 text."
                skipped.append({"offset": offset, "bytes": file.tell() - offset, "reason": reason})
            offset = file.tell()
        has_more = has_more and offset < os.fstat(file.fileno()).st_size
    return Lines("".join(lines), offset, has_more, skipped)


def _go_to(file: BinaryIO, offset: int) -> None:
    if b"\0" in file.read(4):
        raise Problem(422, "path: the file is not UTF-8 text.")
    if offset > (size := os.fstat(file.fileno()).st_size):
        raise Problem(422, f"offset: the file has only {size} bytes.")
    file.seek(offset)


def _is_unfinished(last_line: bytes) -> bool:
    """A record that an agent is still writing is left for the next call."""
    try:
        text = last_line.removeprefix(codecs.BOM_UTF8)
        return text.startswith(b'{"') and b"\r{" not in text and orjson.loads(text) is None
    except orjson.JSONDecodeError:
        return True


def _check_sizes(context: Context, sizes: Mapping[str, int], cap: str) -> None:
    total = 0
    for at, size in sizes.items():
        total += size
        context.require(total, "MAX_TOTAL_INGEST_BYTES", at, rule="max_total_bytes")
    for at, size in sizes.items():
        context.require(size, cap, at, subject=f"The file at {_place(at)}")


def _open(context: Context, path: str, at: str) -> BinaryIO:
    if not context.ingest_roots:
        raise Problem(422, f"{_place(at)}: paths are off. Start the service with --ingest-root.")
    for root in context.ingest_roots:
        with suppress(OSError, ValueError, RuntimeError):
            return _open_under(root, (root / path).resolve(strict=True).relative_to(root))
    # One answer, so that it doesn't tell what exists outside the roots.
    raise Problem(404, f"{_place(at)}: there is no such file under the ingest roots.")


def _open_under(root: Path, relative: Path) -> BinaryIO:
    """Step down without following links: one may have appeared since the path was resolved."""
    descriptor = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in relative.parts:
            # Without O_NONBLOCK, opening a FIFO waits for a writer.
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
            parent = descriptor
            descriptor = os.open(name, flags, dir_fd=descriptor)
            os.close(parent)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise FileNotFoundError
    except BaseException:
        os.close(descriptor)
        raise
    return open(descriptor, "rb")


def _decode(data: bytes, at: str) -> str:
    with suppress(UnicodeDecodeError):
        if b"\0" not in data:  # UTF-16 without a BOM would otherwise pass
            return data.decode("utf-8-sig")
    raise Problem(422, f"{_place(at)}: the file is not UTF-8 text.")


def _place(pointer: str) -> str:
    return pointer[1:].replace("/", ".")
