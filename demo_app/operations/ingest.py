"""Reading the files that a caller names: regular UTF-8 files under a root, in bounded reads."""

import os
import stat
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from demo_app.errors import Problem
from demo_app.operations.base import Context


def read_files(context: Context, paths: Mapping[str, str], cap: str) -> dict[str, str]:
    """The text of each path, by its pointer. A file over ``cap`` is refused, never cut."""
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
    return {at: _decode(data, at) for at, data in contents.items()}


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
            parent, descriptor = descriptor, os.open(name, flags, dir_fd=descriptor)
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
