"""The workspace's index. SQLite's write lock also orders changes to the files that it indexes."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Refusal

# What each format changes in the one before.
FORMAT_1 = (
    "CREATE TABLE case_ids (key TEXT PRIMARY KEY, id TEXT NOT NULL)",
    "CREATE TABLE case_info (case_id TEXT PRIMARY KEY, info TEXT NOT NULL)",
    "CREATE TABLE uploads (path TEXT PRIMARY KEY, sha256 TEXT NOT NULL)",
    "CREATE TABLE label_info (case_id TEXT, tag TEXT, info TEXT NOT NULL, PRIMARY KEY (case_id, tag))",
    "CREATE TABLE label_history (id INTEGER PRIMARY KEY, case_id TEXT, tag TEXT, file TEXT, saved_at TEXT, info TEXT)",
    "CREATE TABLE holdouts (task TEXT, scan TEXT, role TEXT NOT NULL, start INTEGER, stop INTEGER, "
    "PRIMARY KEY (task, scan))",
    "CREATE TABLE served (id INTEGER PRIMARY KEY, task TEXT, version TEXT, since TEXT, "
    "undone INTEGER NOT NULL DEFAULT 0)",
    "CREATE TABLE runs (task TEXT PRIMARY KEY, updated REAL, state TEXT NOT NULL)",
    "CREATE TABLE uncertainty (case_id TEXT PRIMARY KEY, stamp TEXT, version TEXT, value REAL)",
    "CREATE TABLE handouts (case_id TEXT PRIMARY KEY, at REAL NOT NULL)",
    "CREATE INDEX history_of_case ON label_history (case_id, tag)",
)
FORMAT_2 = (
    "CREATE TABLE series_choices (study TEXT, sequence TEXT, series TEXT NOT NULL, PRIMARY KEY (study, sequence))",
    "CREATE TABLE drafts (case_id TEXT, digest TEXT, PRIMARY KEY (case_id, digest))",
    "CREATE TABLE segs (uid TEXT PRIMARY KEY, refusal TEXT)",
    "CREATE TABLE segs_read (study TEXT PRIMARY KEY, state TEXT NOT NULL)",
    "CREATE TABLE archive_series (id INTEGER PRIMARY KEY AUTOINCREMENT, uid TEXT UNIQUE, study TEXT, modality TEXT, "
    "instances INTEGER, number INTEGER, description TEXT, sequence TEXT, unused TEXT)",
    "CREATE INDEX series_of_study ON archive_series (study)",
)
FORMAT_3 = (
    "CREATE TABLE reservations (case_id TEXT PRIMARY KEY, annotator TEXT NOT NULL, until REAL NOT NULL)",
    "INSERT INTO reservations SELECT case_id, '', at + 3600 FROM handouts",
    "DROP TABLE handouts",
    "CREATE TABLE skips (annotator TEXT, case_id TEXT, at REAL NOT NULL, PRIMARY KEY (annotator, case_id))",
    # Its scores were on another scale.
    "DROP TABLE uncertainty",
    "CREATE TABLE assessments (case_id TEXT PRIMARY KEY, stamp TEXT, features BLOB, version TEXT, uncertainty REAL, "
    "compared TEXT, disagreement REAL, trained_on INTEGER)",
    "CREATE TABLE refused (file TEXT PRIMARY KEY, case_id TEXT, tag TEXT, at TEXT, reason TEXT)",
    "CREATE TABLE learned (task TEXT PRIMARY KEY, labels TEXT NOT NULL)",
    "CREATE INDEX labels_of_tag ON label_info (tag)",
)
FORMAT_4 = ("CREATE TABLE deleted (digest TEXT PRIMARY KEY, at REAL NOT NULL, settled INTEGER NOT NULL)",)
FORMAT_5 = ("CREATE TABLE moves (folder TEXT NOT NULL, move TEXT NOT NULL)",)
FORMATS = (FORMAT_1, FORMAT_2, FORMAT_3, FORMAT_4, FORMAT_5)
LOCK_WAIT_SECONDS = 60


def now(precision: str = "seconds") -> str:
    return datetime.now(UTC).isoformat(timespec=precision)


class Database:
    def __init__(self, path: Path, formats: Sequence[Sequence[str]] = FORMATS, mode: int = 0o644) -> None:
        self._path = path
        # Never opened if it exists: closing any descriptor of a database drops this process's locks on it.
        with suppress(FileExistsError):
            path.touch(mode, exist_ok=False)
        with self.writing() as connection:
            (found,) = connection.execute("PRAGMA user_version").fetchone()
            if found > len(formats):
                raise Refusal(f"This workspace has format {found}, from a newer vessel-tumor. Upgrade to open it.")
            for statements in formats[found:]:
                for statement in statements:
                    connection.execute(statement)
                connection.execute(f"PRAGMA user_version = {len(formats)}")

    def _connect(self) -> closing[sqlite3.Connection]:
        return closing(sqlite3.connect(self._path, timeout=LOCK_WAIT_SECONDS, isolation_level=None))

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One writer at a time, across threads and processes. An error undoes the transaction."""
        with self._connect() as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
            connection.commit()

    def read(self, query: str, *values: object) -> list[Any]:
        with self._connect() as connection:
            return connection.execute(query, values).fetchall()

    def write(self, statement: str, *values: object) -> None:
        with self.writing() as connection:
            connection.execute(statement, values)
