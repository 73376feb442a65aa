"""The usage log: time, operation, outcome and counts. Never text, paths or addresses."""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson


class UsageLog:
    """JSON Lines, shared by all workers. Once trimmed, its first line counts what was dropped."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        self._unwritten = 0

    def record(self, operation: str, outcome: int, result: Mapping[str, Any]) -> None:
        counts = {key: len(value) for key, value in result.items() if isinstance(value, list)}
        entry = {"time": round(time.time()), "operation": operation, "outcome": outcome}
        line = orjson.dumps(entry | {"counts": counts}) + b"\n"
        try:
            with self._locked() as file:
                if file.seek(0, os.SEEK_END) + len(line) > self._max_bytes:
                    self._trim(file, line)
                else:
                    file.write(line)
        except OSError:  # the call itself has succeeded
            self._unwritten += 1

    def dropped(self) -> int:
        with suppress(OSError), self._locked() as file:
            return self._unwritten + _dropped_before(file.readline())
        return self._unwritten

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o644), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _trim(self, file: BinaryIO, newest: bytes) -> None:
        file.seek(0)
        lines = [*file, newest]
        dropped = _dropped_before(lines[0])
        entries = lines[bool(dropped) :]
        kept: list[bytes] = []
        room = self._max_bytes // 2  # so that it isn't trimmed again at once
        while entries and (room := room - len(entries[-1])) >= 0:
            kept.append(entries.pop())
        file.seek(0)
        file.writelines([b'{"dropped":%d}\n' % (dropped + len(entries)), *reversed(kept)])
        file.truncate()


def _dropped_before(first_line: bytes) -> int:
    with suppress(ValueError, AttributeError):
        return int(orjson.loads(first_line).get("dropped", 0))
    return 0
