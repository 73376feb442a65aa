"""Counts that the workers of one server share, in a SQLite file, for as long as it runs."""

import os
import sqlite3
import stat
import sys
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from time import monotonic, sleep

import psutil

from limits_middleware.quotas.counts import Change, Count, after, current, digest_of

_VERSION = 1
_SET_UP = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = OFF;
CREATE TABLE IF NOT EXISTS counts (key TEXT PRIMARY KEY, used INTEGER, ends REAL) WITHOUT ROWID;
"""
_PRUNE = """
DELETE FROM counts WHERE ends <= :now OR key IN
  (SELECT key FROM counts WHERE ends > :now ORDER BY used DESC LIMIT -1 OFFSET :most)
"""
_PRUNE_AFTER = 1 / 8  # of the most counts that are kept, newly added by this worker
_RETRY = 0.0005  # seconds; SQLite's own waits grow so long that a busy worker would starve others


class FileCounts:
    """``master`` is the server's first process, and ``name`` tells its middlewares apart."""

    timeout = 2.0  # seconds; a worker that has the lock may be waiting for a processor

    def __init__(self, master: int, name: str, most: int) -> None:
        self._master, self._name, self._most = master, name, int(most)
        self._lock, self._added = threading.Lock(), 0
        self._database: sqlite3.Connection | None = None

    def apply_now(self, changes: Sequence[Change]) -> list[Count] | None:
        if self._database is None or self._is_due() or not self._lock.acquire(blocking=False):
            return None
        try:
            return self._transact(self._database, [changes])[0]
        except sqlite3.Error:
            return None
        finally:
            self._lock.release()

    def apply(self, lists: Sequence[Sequence[Change]]) -> list[list[Count]]:
        deadline = monotonic() + self.timeout
        with self._lock:
            while True:
                try:
                    database = self._database = self._database or self._open()
                    if self._is_due():
                        database.execute(_PRUNE, {"now": monotonic(), "most": self._most})
                        self._added = 0
                    return self._transact(database, lists)
                except sqlite3.OperationalError as error:
                    if "BUSY" not in error.sqlite_errorname or monotonic() > deadline:
                        raise
                    sleep(_RETRY)

    def _is_due(self) -> bool:
        return self._added > self._most * _PRUNE_AFTER

    def _transact(
        self, database: sqlite3.Connection, lists: Sequence[Sequence[Change]]
    ) -> list[list[Count]]:
        answers, execute = [], database.execute
        with database:
            execute("BEGIN IMMEDIATE")
            now = monotonic()
            for changes in lists:
                digests, counts = {}, []
                for change in changes:
                    digest = digests[change.key] = digest_of(change.key)
                    row = execute(
                        "SELECT used, ends FROM counts WHERE key = ?", [digest]
                    ).fetchone()
                    self._added += row is None and change.amount > 0
                    counts.append(current(row, change.quota, now))
                for change, count in after(changes, counts):
                    execute("REPLACE INTO counts VALUES (?, ?, ?)", (digests[change.key], *count))
                answers.append(counts)
        return answers

    def _open(self) -> sqlite3.Connection:
        folder = _private_folder()
        for file in folder.iterdir():  # A server that was killed couldn't remove its own.
            pid = file.name.partition("-")[0]
            if pid.isdigit() and not psutil.pid_exists(int(pid)):
                with suppress(OSError):
                    file.unlink()
        # A process id may be used again, but not with the same time since the machine started.
        started = psutil.Process(self._master).create_time() - psutil.boot_time()
        path = folder / f"{self._master}-{started:.2f}-{self._name}.v{_VERSION}.sqlite"
        database = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            database.executescript(_SET_UP)
        except sqlite3.Error:
            database.close()
            raise
        return database


def _private_folder() -> Path:
    user = "" if sys.platform == "win32" else os.getuid()  # There, each has a temporary folder.
    folder = Path(tempfile.gettempdir(), f"limits-middleware-{user}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if user != "" and (found.st_uid != user or found.st_mode & 0o77 or stat.S_ISLNK(found.st_mode)):
        raise PermissionError(f"{folder} is not private to this user. Remove it, or set TMPDIR")
    return folder
