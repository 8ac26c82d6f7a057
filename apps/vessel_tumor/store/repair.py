"""Rebuilding a workspace's damaged databases from the rows that can still be read."""

import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.errors import Conflict, DamagedDatabase
from vessel_tumor.store import database
from vessel_tumor.store.accounts import audit, store
from vessel_tumor.store.cleanup import OpenLock
from vessel_tumor.store.database import ACCOUNTS, AUDIT, INDEX, Database, Formats
from vessel_tumor.store.files import UNFINISHED, replacing

FORMATS = {INDEX: database.FORMATS, ACCOUNTS: store.FORMATS, AUDIT: audit.FORMATS}
# Of SQLite's file header, and where in it the number of pages is.
HEADER_BYTES = 100
PAGE_COUNT = slice(28, 32)


class Repaired(NamedTuple):
    name: str
    # The name of the damaged file's copy. None if nothing was left of it.
    copy: str | None
    # The tables that could not be read to their end.
    incomplete: list[str]


def check_databases(folder: Path) -> None:
    """Raises `DamagedDatabase` unless every database in the folder is sound."""
    for name, formats in FORMATS.items():
        if (folder / name).exists():
            Database(folder / name, formats)


def repair(folder: Path) -> list[Repaired]:
    """Replace each damaged database of a workspace that nobody has open. Sound ones are left alone."""
    presence = OpenLock(folder / "open.lock")
    with presence.alone() as alone:
        if not alone:
            raise Conflict(f"Another program has {folder} open. Stop the server first.")
        return repair_databases(folder)


def repair_databases(folder: Path) -> list[Repaired]:
    """Replace each damaged database in a folder that is the caller's alone."""
    repaired = []
    for name, formats in FORMATS.items():
        try:
            if name == INDEX or (folder / name).exists():
                Database(folder / name, formats)
        except DamagedDatabase:
            repaired.append(_rebuild(folder / name, formats))
    return repaired


def _rebuild(file: Path, formats: Formats) -> Repaired:
    content = file.read_bytes() if file.exists() else b""
    copy = file.with_name(f"{file.name}.damaged-{time.strftime('%Y%m%d-%H%M%S')}") if content else None
    if copy:
        with replacing(copy) as partial:
            partial.touch(0o600)
            partial.write_bytes(content)
    with replacing(file) as partial, tempfile.TemporaryDirectory(dir=file.parent, prefix=UNFINISHED) as passing:
        rebuilt = Database(partial, formats, mode=0o600 if file.name == ACCOUNTS else 0o644)
        # Under a sound header that states no length, SQLite reads whatever pages there are.
        header = bytearray(partial.read_bytes()[:HEADER_BYTES])
        header[PAGE_COUNT] = bytes(4)
        readable = Path(passing, file.name)
        readable.write_bytes(header + content[HEADER_BYTES:])
        with rebuilt.writing() as connection:
            query = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
            tables = [table for (table,) in connection.execute(query)]
            incomplete = [table for table in tables if not _copy_rows(readable, table, connection)]
        if file.name == ACCOUNTS:
            store.Accounts(partial).lock_all()
        # SQLite would play the old file's journal into the new one.
        Path(f"{file}-journal").unlink(missing_ok=True)
    return Repaired(file.name, copy.name if copy else None, incomplete)


def _copy_rows(source: Path, table: str, target: sqlite3.Connection) -> bool:
    """Copy a table's rows from each end up to the damage. Returns whether it met none."""
    for order in ("ASC", "DESC"):
        with suppress(sqlite3.DatabaseError, UnicodeDecodeError), closing(sqlite3.connect(source)) as damaged:
            # A fault in one table's definition then hides no other.
            damaged.execute("PRAGMA writable_schema = ON")
            rows = damaged.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid {order}")
            columns = [column for column, *_ in rows.description]
            marks = ", ".join("?" * len(columns))
            target.executemany(f"REPLACE INTO {table} ({', '.join(columns)}) VALUES ({marks})", rows)
            return order == "ASC"
    return False
