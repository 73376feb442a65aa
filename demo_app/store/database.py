"""Connections and transactions. Every call blocks, so the web layer makes them from threads."""

import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

from demo_app.errors import Problem
from demo_app.store import file
from demo_app.store.filters import has_metadata
from limits_middleware import Limit, LimitExceeded, Refusal

Connection: TypeAlias = sqlite3.Connection

_LOCK_WAIT_SECONDS = 30  # for another worker's write
_IDLE_READERS = 4
_EXPIRED = [f"FROM {table} WHERE expires_at <= :now" for table in ("facts", "sources")]


class State(NamedTuple):
    facts: int
    bytes: int
    sources: int
    source_bytes: int
    autograph_dropped: int
    autograph_cut: int


def read_state(db: Connection) -> State:
    return State(*db.execute(f"SELECT {', '.join(State._fields)} FROM state").fetchone())


class Database:
    def __init__(self, path: Path, limits: Mapping[str, Limit]) -> None:
        self._path = path
        self._limits = limits
        self._readers: list[Connection] = []
        self._turn = threading.Lock()
        self._count_lock = threading.Lock()
        self._writes = 0
        self.written_at = 0.0
        """When a caller of this process last wrote, by the monotonic clock."""
        file.create_for_its_owner(path)
        try:
            with closing(self._connect()) as db:
                file.prepare(db, path)
                self.cursor_key: bytes = db.execute("SELECT cursor_key FROM state").fetchone()[0]
            self._writer = self._connect()
        except sqlite3.Error as error:
            raise file.cannot_open(path, error) from None

    @property
    def pending_writes(self) -> int:
        return max(self._writes - 1, 0)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot, in which nothing has expired."""
        with _explained():
            try:
                db = self._readers.pop()
            except IndexError:
                db = self._connect()
            try:
                due = " UNION ALL ".join(f"SELECT 1 {expired}" for expired in _EXPIRED)
                is_due = db.execute(f"{due} LIMIT 1", {"now": time.time()}).fetchall()
                if is_due and not self._try_to_expire():
                    # The disk is full. This deletion stays in memory, and is rolled back.
                    for statement in ("PRAGMA cache_spill = OFF", "BEGIN IMMEDIATE"):
                        db.execute(statement)
                    _expire(db)
                else:
                    db.execute("BEGIN")
                yield db
            finally:
                db.rollback()
                if len(self._readers) < _IDLE_READERS:
                    self._readers.append(db)
                else:
                    db.close()

    @contextmanager
    def write(self, *, own: bool = False) -> Iterator[Connection]:
        """All or nothing, on disk before it returns. The service's ``own`` writes always wait."""
        with self._place_in_line(own), self._turn, _explained():
            db = self._writer
            db.execute("BEGIN IMMEDIATE")
            try:
                _expire(db)
                self._before = read_state(db)
                yield db
                self.check_quotas()
                db.commit()
            finally:
                db.rollback()

    def _try_to_expire(self) -> bool:
        with suppress(Problem):
            with self.write(own=True):
                pass
            return True
        return False

    def close(self) -> None:
        with self._turn:
            for db in (*self._readers, self._writer):
                db.close()

    def _connect(self) -> Connection:
        db = sqlite3.connect(
            self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        db.create_function("has_metadata", 2, has_metadata, deterministic=True)
        try:
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA temp_store = MEMORY")  # Reading must not need the disk.
        except sqlite3.Error:
            db.close()
            raise
        return db

    @contextmanager
    def _place_in_line(self, own: bool) -> Iterator[None]:
        cap = self._limits["MAX_PENDING_WRITES"]
        counted = int(not own)
        with self._count_lock:
            if counted and self._writes > cap:  # one of them is running, not waiting
                raise _refusal(cap, 503, "The store is busy")
            self._writes += counted
        try:
            yield
        finally:
            with self._count_lock:
                self._writes -= counted
                self.written_at = self.written_at if own else time.monotonic()

    def check_quotas(self) -> None:
        """Inside a write. Only growth is refused, so a store over a lowered cap can be emptied."""
        before = self._before
        after = read_state(self._writer)
        for name, was, now in (
            ("MAX_STORE_FACTS", before.facts, after.facts),
            ("MAX_STORE_BYTES", before.bytes, after.bytes),
        ):
            if now > max(was, self._limits[name]):
                raise _refusal(self._limits[name], 507, "The store is full")


def _expire(db: Connection) -> None:
    for expired in _EXPIRED:
        db.execute(f"DELETE {expired}", {"now": time.time()})


def _refusal(cap: Limit, status: int, cause: str) -> LimitExceeded:
    detail = f"{cause} ({cap.name}). {cap.hint}"
    return LimitExceeded(replace(Refusal.over(cap, status=status), detail=detail))


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        code = error.sqlite_errorcode & 0xFF
        if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_READONLY):
            raise Problem(
                507, f"The store's disk is full or failing ({error}). Nothing was changed."
            ) from None
        if code in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_CANTOPEN):
            raise Problem(503, f"The store is unavailable ({error}). Try again shortly.") from None
        raise
