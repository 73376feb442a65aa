"""Connections and transactions. Every call blocks, so the web layer makes them from threads."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeAlias

from demo_app.errors import Problem, StartupError
from demo_app.store.filters import has_metadata
from limits_middleware import Limit, LimitExceeded, Refusal

Connection: TypeAlias = sqlite3.Connection

SCHEMA_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"LMem")
_LOCK_WAIT_SECONDS = 30  # for another worker's write
_IDLE_READERS = 4


class State(NamedTuple):
    facts: int
    bytes: int
    autograph_dropped: int
    autograph_cut: int


def read_state(db: Connection) -> State:
    return State(*db.execute(f"SELECT {', '.join(State._fields)} FROM state").fetchone())


class Database:
    def __init__(self, path: Path, limits: Mapping[str, Limit]) -> None:
        self._path, self._limits = path, limits
        self._readers: list[Connection] = []
        self._turn, self._count_lock = threading.Lock(), threading.Lock()
        self._writes = 0
        try:
            with closing(self._connect()) as db:
                _prepare(db, path)
                self.cursor_key: bytes = db.execute("SELECT cursor_key FROM state").fetchone()[0]
            self._writer = self._connect()
        except sqlite3.Error as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
                raise _foreign(path) from None
            raise StartupError(f"can't open {path}: {error}") from None

    @property
    def pending_writes(self) -> int:
        return max(self._writes - 1, 0)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        """One snapshot, in which no fact has expired."""
        with _explained():
            try:
                db = self._readers.pop()
            except IndexError:
                db = self._connect()
            try:
                due = "SELECT 1 FROM facts WHERE expires_at <= ?"
                if db.execute(due, (time.time(),)).fetchall():
                    with self.write(own=True):
                        pass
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
                db.execute("DELETE FROM facts WHERE expires_at <= ?", (time.time(),))
                self._before = read_state(db)
                yield db
                self.check_quotas()
                db.commit()
            finally:
                db.rollback()

    def close(self) -> None:
        with self._turn:
            for db in (*self._readers, self._writer):
                db.close()

    def _connect(self) -> Connection:
        db = sqlite3.connect(
            self._path, _LOCK_WAIT_SECONDS, isolation_level=None, check_same_thread=False
        )
        db.create_function("has_metadata", 2, has_metadata, deterministic=True)
        try:
            db.execute("PRAGMA synchronous = FULL")
        except sqlite3.Error:
            db.close()
            raise
        return db

    @contextmanager
    def _place_in_line(self, own: bool) -> Iterator[None]:
        cap, counted = self._limits["MAX_PENDING_WRITES"], int(not own)
        with self._count_lock:
            if counted and self._writes > cap:  # one of them is running, not waiting
                raise _refusal(cap, 503, "The store is busy")
            self._writes += counted
        try:
            yield
        finally:
            with self._count_lock:
                self._writes -= counted

    def check_quotas(self) -> None:
        """Inside a write. Only growth is refused, so a store over a lowered cap can be emptied."""
        before, after = self._before, read_state(self._writer)
        for name, was, now in (
            ("MAX_STORE_FACTS", before.facts, after.facts),
            ("MAX_STORE_BYTES", before.bytes, after.bytes),
        ):
            if now > max(was, self._limits[name]):
                raise _refusal(self._limits[name], 507, "The store is full")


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


def _prepare(db: Connection, path: Path) -> None:
    """Create the schema in an empty file. Any other file is only read, until it proves ours."""

    def is_empty() -> bool:
        return not db.execute("SELECT 1 FROM sqlite_schema").fetchall()

    if is_empty():
        db.execute("BEGIN IMMEDIATE")
        if is_empty():  # another worker may have been first
            statement = ""
            for line in files(__package__).joinpath("schema.sql").read_text().splitlines(True):
                if sqlite3.complete_statement(statement := statement + line):
                    db.execute(statement)
                    statement = ""
            db.execute("INSERT INTO state (cursor_key) VALUES (?)", (os.urandom(32),))
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        db.commit()
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise _foreign(path)
    if (version := db.execute("PRAGMA user_version").fetchone()[0]) > SCHEMA_VERSION:
        raise StartupError(
            f"{path} has schema version {version}, and this release reads up to"
            f" {SCHEMA_VERSION}. Upgrade limits-middleware."
        )
    db.execute("PRAGMA journal_mode = WAL").fetchall()


def _foreign(path: Path) -> StartupError:
    return StartupError(f"{path} is not a limits-demo database. Choose another file with --db.")
