"""The usage log: time, operation, outcome and counts. Never text, paths or addresses."""

import fcntl
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import orjson

_VERSION = 2
_DAYS_SHOWN = 7

Days = dict[str, dict[str, Any]]
"""Sums by date, in UTC."""


class UsageLog:
    """JSON Lines, shared by all workers.

    When it is full, each earlier day is summed into a line, and the older of today's entries are
    dropped. The first line then counts those, and has their sum.
    """

    def __init__(self, path: Path, max_bytes: int, max_days: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._max_days = max_days
        self._unwritten = 0

    def record(self, operation: str, outcome: int, result: Mapping[str, Any]) -> None:
        counts = {key: len(value) for key, value in result.items() if isinstance(value, list)}
        entry = {"time": round(time.time()), "operation": operation, "outcome": outcome}
        line = _line(entry | {"counts": counts})
        try:
            with self._locked() as file:
                if file.seek(0, os.SEEK_END) + len(line) > self._max_bytes:
                    self._trim(file, line)
                else:
                    file.write(line)
        except OSError:  # the call itself has succeeded
            self._unwritten += 1

    def report(self) -> dict[str, Any]:
        """The count of entries that were dropped, and the sums of the last few days."""
        lines = []
        with suppress(OSError), self._locked() as file:
            lines = file.readlines()
        dropped, days, entries = _read(lines)
        for entry in entries:
            _add(days, entry)
        shown = [day for date, day in sorted(days.items()) if date > _date_before(_DAYS_SHOWN)]
        return {"usage_log_dropped": self._unwritten + dropped, "usage": shown}

    @contextmanager
    def _locked(self) -> Iterator[BinaryIO]:
        with open(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def _trim(self, file: BinaryIO, newest: bytes) -> None:
        file.seek(0)
        dropped, days, entries = _read([*file, newest])
        today = _date_before(0)
        kept = []
        room = self._max_bytes // 2  # so that it isn't trimmed again at once
        for entry in reversed(entries):
            is_of_today = _date(entry["time"]) >= today
            if is_of_today and (room := room - len(line := _line(entry))) >= 0:
                kept.append(line)
            else:
                dropped += is_of_today
                _add(days, entry)
        first = _line({"version": _VERSION, "dropped": dropped, **days.pop(today, {})})
        sums = [
            _line(day) for d, day in sorted(days.items()) if d > _date_before(self._max_days + 1)
        ]
        while sums and sum(map(len, (first, *sums))) > self._max_bytes // 2:
            del sums[0]
        file.seek(0)
        file.writelines([first, *sums, *reversed(kept)])
        file.truncate()


def _read(lines: list[bytes]) -> tuple[int, Days, list[dict[str, Any]]]:
    """The count of dropped entries, the sums and the entries. A damaged line is passed over."""
    dropped = 0
    days = {}
    entries = []
    for line in lines:
        with suppress(orjson.JSONDecodeError):
            record = orjson.loads(line)
            match record:
                case {"time": int(at), "operation": str(), "outcome": int()} if 0 <= at < 2**35:
                    entries.append(record)
                case {"day": str(date), "calls": int(), "failed": int(), "operations": dict()}:
                    days[date] = {
                        key: record[key] for key in ("day", "calls", "failed", "operations")
                    }
            match record:
                case {"dropped": int(count)}:
                    dropped += count
    return dropped, days, entries


def _add(days: Days, entry: Mapping[str, Any]) -> None:
    date = _date(entry["time"])
    day = days.setdefault(date, {"day": date, "calls": 0, "failed": 0, "operations": {}})
    day["calls"] += 1
    day["failed"] += entry["outcome"] != 200
    day["operations"][entry["operation"]] = day["operations"].get(entry["operation"], 0) + 1


def _line(record: Mapping[str, Any]) -> bytes:
    return orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)


def _date_before(days: int) -> str:
    return _date(time.time() - days * 86_400)


def _date(seconds: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(seconds))
