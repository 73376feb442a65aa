"""Counts in a SQLite file, which outlasts a restart and is shared by a server's workers."""

import os
import sqlite3
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from limits_middleware.quotas.counts import KEPT_WHEN_FULL, Change, Count, after, current, digest_of

_APPLICATION = 0x4C4D5154  # "LMQT"
_VERSION = 1
_CREATE = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS counts (
  key TEXT PRIMARY KEY, used INTEGER NOT NULL, ends REAL NOT NULL, share REAL NOT NULL,
  opened REAL NOT NULL
) WITHOUT ROWID;
PRAGMA application_id = {_APPLICATION};
PRAGMA user_version = {_VERSION};
COMMIT;
"""
_KIND = """
SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master)
FROM pragma_application_id, pragma_user_version
"""
_WRITE = """
INSERT INTO counts VALUES (?, ?, ?, ?, ?)
ON CONFLICT (key) DO UPDATE SET used = excluded.used, ends = excluded.ends, share = excluded.share
"""
# Those that have used most stay, and then the oldest. So a crowd erases only itself.
_CUT = (
    "DELETE FROM counts WHERE key IN (SELECT key FROM counts ORDER BY share, opened DESC LIMIT ?)"
)
_RETRY = 0.0005  # seconds; SQLite's own waits grow so long that a busy worker would starve others


class FileCounts:
    timeout = 2.0  # seconds; a worker that has the lock may be waiting for a processor

    def __init__(self, path: Path, most: int) -> None:
        self._path = path
        self._most = int(most)
        self._lock = threading.Lock()
        self._database: sqlite3.Connection | None = None
        self._room = 0
        """How many counts this worker may add before it sweeps the table."""

    def apply_now(self, changes: Sequence[Change]) -> list[Count] | None:
        if self._room <= 0 or not self._lock.acquire(blocking=False):
            return None
        try:
            return None if self._database is None else self._transact(self._database, [changes])[0]
        except sqlite3.Error:
            return None
        finally:
            self._lock.release()

    def apply(
        self, lists: Sequence[Sequence[Change]], caller: str, number: int
    ) -> list[list[Count]]:
        """A transaction that fails has changed nothing, so the call's number isn't needed."""
        deadline = time.monotonic() + self.timeout
        with self._lock:
            while True:
                try:
                    database = self._database = self._database or self._open()
                    if self._room <= 0:
                        self._sweep(database)
                    return self._transact(database, lists)
                except sqlite3.Error as error:
                    is_busy = "BUSY" in getattr(error, "sqlite_errorname", "")
                    if not is_busy or time.monotonic() > deadline:
                        self._close()  # By the next try, someone may have replaced the file.
                        raise type(error)(f"{self._path}: {error}") from None
                time.sleep(_RETRY)

    def _transact(
        self, database: sqlite3.Connection, lists: Sequence[Sequence[Change]]
    ) -> list[list[Count]]:
        answers = []
        with database:
            database.execute("BEGIN IMMEDIATE")
            now = time.time()
            for changes in lists:
                counts = []
                for change in changes:
                    select = "SELECT used, ends FROM counts WHERE key = ?"
                    row = database.execute(select, [digest_of(change.key)]).fetchone()
                    self._room -= row is None and change.amount > 0
                    counts.append(current(row, change.quota, now))
                for key, stored in after(changes, counts):
                    database.execute(_WRITE, (digest_of(key), *stored, now))
                answers.append(counts)
        return answers

    def _sweep(self, database: sqlite3.Connection) -> None:
        database.execute("DELETE FROM counts WHERE ends <= ? OR used = 0", [time.time()])
        kept = int(self._most * KEPT_WHEN_FULL)
        [rows] = database.execute("SELECT count(*) FROM counts").fetchone()
        if rows > kept:
            database.execute(_CUT, [rows - kept])
        self._room = self._most - kept

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._path.exists():  # To close a file that is in use would drop SQLite's locks.
            os.close(os.open(self._path, os.O_CREAT | os.O_WRONLY, 0o600))
        database = sqlite3.connect(
            self._path, timeout=0, isolation_level=None, check_same_thread=False
        )
        try:
            _set_up(database)
        except sqlite3.Error:
            database.close()
            raise
        return database

    def _close(self) -> None:
        if self._database is not None:
            self._database.close()
        self._database = None


def _set_up(database: sqlite3.Connection) -> None:
    application, version, tables = database.execute(_KIND).fetchone()
    if tables and application != _APPLICATION:
        raise sqlite3.DatabaseError("it is some other program's database")
    if version > _VERSION:
        raise sqlite3.DatabaseError("it was written by a newer limits-middleware")
    # With these, a power cut can lose the latest changes, but can't damage the file.
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    if not tables:
        database.executescript(_CREATE)
