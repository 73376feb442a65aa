"""The store's file: creating it, bringing it up to this version, and copying it."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from importlib.resources import files
from pathlib import Path

from demo_app.errors import StartupError
from demo_app.store.words import for_the_index

SCHEMA_VERSION = 4
_APPLICATION_ID = int.from_bytes(b"LMem")
_TABLES_OF_VERSION_1 = (
    "state",
    "facts",
    "vectors",
    "entities",
    "edges",
    "autograph_queue",
    "sources",
)


def create_for_its_owner(path: Path) -> None:
    """SQLite gives the files beside it the same permissions."""
    with suppress(OSError):  # it exists, or else SQLite will say what is wrong
        os.close(os.open(path.resolve(), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))


def prepare(db: sqlite3.Connection, path: Path) -> None:
    """Creating and migrating are one transaction each. A file is only read until it proves ours."""
    if _version(db, path) < SCHEMA_VERSION:
        db.create_function("for_the_index", 1, for_the_index, deterministic=True)
        db.execute("BEGIN IMMEDIATE")
        version = _version(db, path)  # another worker may have been first
        if version == 0:
            _run(db, "schema.sql")
            db.execute("INSERT INTO state (cursor_key) VALUES (?)", (os.urandom(32),))
        elif version == 1:
            _migrate_from_version_1(db)
        elif version < SCHEMA_VERSION:
            _run(db, "index_again.sql")
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        db.commit()
    db.execute("PRAGMA journal_mode = WAL").fetchall()


def _version(db: sqlite3.Connection, path: Path) -> int:
    """0 for an empty file."""
    if not db.execute("SELECT 1 FROM sqlite_schema").fetchall():
        return 0
    [(owner,)], [(version,)] = (
        db.execute(f"PRAGMA {p}") for p in ("application_id", "user_version")
    )
    if owner != _APPLICATION_ID or version < 1:
        raise _foreign(path)
    if version > SCHEMA_VERSION:
        raise StartupError(
            f"{path} has schema version {version}, and this release reads up to"
            f" {SCHEMA_VERSION}. Upgrade limits-middleware."
        )
    return int(version)


def _migrate_from_version_1(db: sqlite3.Connection) -> None:
    named = (
        "SELECT type, name FROM sqlite_schema WHERE type IN ('trigger', 'index') AND sql NOTNULL"
    )
    for kind, name in db.execute(named).fetchall():
        db.execute(f'DROP {kind} "{name}"')
    db.execute("DROP TABLE words")
    for table in _TABLES_OF_VERSION_1:
        db.execute(f"ALTER TABLE {table} RENAME TO old_{table}")
    _run(db, "schema.sql")
    _run(db, "from_version_1.sql")
    for table in _TABLES_OF_VERSION_1:
        db.execute(f"DROP TABLE old_{table}")


def _run(db: sqlite3.Connection, script: str) -> None:
    """Statement by statement, since executescript() would commit."""
    statement = ""
    for line in files(__package__).joinpath(script).read_text().splitlines(keepends=True):
        if sqlite3.complete_statement(statement := statement + line):
            db.execute(statement)
            statement = ""


def back_up(path: Path, target: Path) -> None:
    """One moment of a store that may be in use. The file alone lacks what is still in its log."""
    if not path.is_file():
        raise StartupError(f"there is no store at {path}. Name it with --db.")
    if os.path.lexists(target):
        raise StartupError(f"{target} exists, and a backup replaces nothing.")
    try:
        with (
            closing(sqlite3.connect(path)) as db,
            tempfile.TemporaryDirectory(dir=target.parent) as folder,
        ):
            if not _version(db, path):
                raise _foreign(path)
            draft = Path(folder, "draft")
            create_for_its_owner(draft)
            with closing(sqlite3.connect(draft)) as copy:
                db.backup(copy)
            draft.replace(target)
    except sqlite3.Error as error:
        raise cannot_open(path, error) from None
    except OSError as error:
        raise StartupError(f"can't write {target}: {error.strerror}.") from None


def cannot_open(path: Path, error: sqlite3.Error) -> StartupError:
    if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
        return _foreign(path)
    return StartupError(f"can't open {path}: {error}")


def _foreign(path: Path) -> StartupError:
    return StartupError(f"{path} is not a limits-demo database. Choose another file with --db.")
