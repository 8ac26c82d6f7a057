"""The workspace's index, and checked access to it. SQLite's write lock also orders changes to the files it indexes."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from vessel_tumor.errors import DamagedDatabase, Refusal
from vessel_tumor.store.files import replacing

INDEX, ACCOUNTS, AUDIT = "index.sqlite", "accounts.sqlite", "audit.sqlite"
Formats = Mapping[int, tuple[str, ...]]

# By number: what each format changes in the one before. The first makes the tables.
FORMATS: Formats = {
    5: (
        "CREATE TABLE case_ids (key TEXT PRIMARY KEY, id TEXT NOT NULL)",
        "CREATE TABLE case_info (case_id TEXT PRIMARY KEY, info TEXT NOT NULL)",
        "CREATE TABLE uploads (path TEXT PRIMARY KEY, sha256 TEXT NOT NULL)",
        "CREATE TABLE deleted (digest TEXT PRIMARY KEY, at REAL NOT NULL, settled INTEGER NOT NULL)",
        "CREATE TABLE label_info (case_id TEXT, tag TEXT, info TEXT NOT NULL, PRIMARY KEY (case_id, tag))",
        "CREATE INDEX labels_of_tag ON label_info (tag)",
        "CREATE TABLE label_history (id INTEGER PRIMARY KEY, case_id TEXT, tag TEXT, file TEXT, saved_at TEXT, "
        "info TEXT)",
        "CREATE INDEX history_of_case ON label_history (case_id, tag)",
        "CREATE TABLE moves (folder TEXT NOT NULL, move TEXT NOT NULL)",
        "CREATE TABLE refused (file TEXT PRIMARY KEY, case_id TEXT, tag TEXT, at TEXT, reason TEXT)",
        "CREATE TABLE drafts (case_id TEXT, digest TEXT, PRIMARY KEY (case_id, digest))",
        "CREATE TABLE reservations (case_id TEXT PRIMARY KEY, annotator TEXT NOT NULL, until REAL NOT NULL)",
        "CREATE TABLE skips (annotator TEXT, case_id TEXT, at REAL NOT NULL, PRIMARY KEY (annotator, case_id))",
        "CREATE TABLE assessments (case_id TEXT PRIMARY KEY, stamp TEXT, features BLOB, version TEXT, "
        "uncertainty REAL, compared TEXT, disagreement REAL, trained_on INTEGER)",
        "CREATE TABLE holdouts (task TEXT, scan TEXT, role TEXT NOT NULL, start INTEGER, stop INTEGER, "
        "PRIMARY KEY (task, scan))",
        "CREATE TABLE served (id INTEGER PRIMARY KEY, task TEXT, version TEXT, since TEXT, "
        "undone INTEGER NOT NULL DEFAULT 0)",
        "CREATE TABLE runs (task TEXT PRIMARY KEY, updated REAL, state TEXT NOT NULL)",
        "CREATE TABLE learned (task TEXT PRIMARY KEY, labels TEXT NOT NULL)",
        "CREATE TABLE series_choices (study TEXT, sequence TEXT, series TEXT NOT NULL, PRIMARY KEY (study, sequence))",
        "CREATE TABLE segs (uid TEXT PRIMARY KEY, refusal TEXT)",
        "CREATE TABLE segs_read (study TEXT PRIMARY KEY, state TEXT NOT NULL)",
        "CREATE TABLE archive_series (id INTEGER PRIMARY KEY AUTOINCREMENT, uid TEXT UNIQUE, study TEXT, "
        "modality TEXT, instances INTEGER, number INTEGER, description TEXT, sequence TEXT, unused TEXT)",
        "CREATE INDEX series_of_study ON archive_series (study)",
    ),
    6: ("CREATE TABLE case_tasks (case_id TEXT PRIMARY KEY, task TEXT NOT NULL)",),
}
LOCK_WAIT_SECONDS = 60
# A workspace with any of these has had an index.
SIGNS_OF_USE = ("history/*", AUDIT)
# What SQLite reports of a damaged file. A table that is gone is a plain error, and text that is not UTF-8 has no code.
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


def now(precision: str = "seconds") -> str:
    return datetime.now(UTC).isoformat(timespec=precision)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def _apply(connection: sqlite3.Connection, formats: Formats, found: int) -> None:
    for number in (number for number in formats if number > found):
        for statement in formats[number]:
            connection.execute(statement)
        connection.execute(f"PRAGMA user_version = {number}")


def _columns(connection: sqlite3.Connection) -> set[tuple[str, str]]:
    query = "SELECT entry.name, field.name FROM sqlite_schema AS entry, pragma_table_info(entry.name) AS field"
    return {*connection.execute(query)}


def _expected_columns(formats: Formats, found: int) -> set[tuple[str, str]]:
    with closing(sqlite3.connect(":memory:")) as connection:
        _apply(connection, {number: formats[number] for number in formats if number <= found}, 0)
        return _columns(connection)


def _suggests_damage(error: Exception) -> bool:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in DAMAGE_CODES


class Database:
    """An SQLite file, which is checked in full when it is opened. Damage raises `DamagedDatabase`, then or later."""

    def __init__(self, path: Path, formats: Formats = FORMATS, mode: int = 0o644) -> None:
        self._path, self._formats = path, formats
        if not path.exists():
            self._create(mode)
        if self._checked_format() < max(formats):
            with self.writing() as connection:
                # Another process may have upgraded it meanwhile.
                (found,) = connection.execute("PRAGMA user_version").fetchone()
                _apply(connection, formats, found)

    def _create(self, mode: int) -> None:
        """Create the database. The file appears with its tables or not at all, so one without them has been emptied."""
        path = self._path
        with FileLock(path.with_name("creation.lock")):
            if path.exists():
                return
            if path.name == INDEX and any(any(path.parent.glob(sign)) for sign in SIGNS_OF_USE):
                raise self._damaged("is missing")
            with replacing(path) as partial:
                partial.touch(mode)
                with closing(sqlite3.connect(partial, isolation_level=None)) as connection:
                    connection.execute("BEGIN")
                    _apply(connection, self._formats, 0)
                    connection.commit()

    def _checked_format(self) -> int:
        """Read the whole file, and return the number of its format."""
        if not self._path.exists():
            raise self._damaged("is missing")
        try:
            with self._connect() as connection:
                connection.execute("BEGIN")
                (verdict,) = connection.execute("PRAGMA integrity_check(1)").fetchone()
                (found,) = connection.execute("PRAGMA user_version").fetchone()
                columns = _columns(connection)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            if _suggests_damage(error):
                raise self._damaged("is damaged") from None
            raise
        if found > max(self._formats):
            raise Refusal(f"This workspace has format {found}, from a newer vessel-tumor. Upgrade to open it.")
        if not columns:
            raise self._damaged("is damaged: it has been emptied")
        if verdict != "ok" or found not in self._formats or not _expected_columns(self._formats, found) <= columns:
            raise self._damaged("is damaged")
        return int(found)

    def _damaged(self, how: str) -> DamagedDatabase:
        damage = DamagedDatabase(self._path.name, how)
        damage.add_note(f"The workspace is {self._path.parent}.")
        return damage

    def _connect(self) -> closing[sqlite3.Connection]:
        # This mode makes no empty file in place of one that has gone.
        address = f"{self._path.absolute().as_uri()}?mode=rw"
        return closing(sqlite3.connect(address, timeout=LOCK_WAIT_SECONDS, isolation_level=None, uri=True))

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connect() as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            if _suggests_damage(error) or not self._path.exists():
                self._checked_format()
            raise

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """Open a transaction. One writer at a time, across threads and processes. An error undoes the transaction."""
        with self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def read(self, query: str, *values: object) -> list[Any]:
        with self._connected() as connection:
            return connection.execute(query, values).fetchall()

    def write(self, statement: str, *values: object) -> None:
        with self.writing() as connection:
            connection.execute(statement, values)
