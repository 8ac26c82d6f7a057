"""Who saw, changed or promoted what. Entries name accounts, cases and versions, and are never removed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.store.database import Database, now

FORMATS = {
    1: (
        "CREATE TABLE entries (id INTEGER PRIMARY KEY, at TEXT, who TEXT, action TEXT, subject TEXT, detail TEXT, "
        "outcome TEXT, address TEXT)",
        "CREATE INDEX entries_of_subject ON entries (subject)",
    ),
}
DONE, BEGUN, REFUSED, FAILED = "done", "begun", "refused", "failed"
LONGEST_FIELD = 250


class AuditEntry(NamedTuple):
    id: int
    at: str
    who: str
    action: str
    # A case id, a model or an account.
    subject: str
    detail: str
    outcome: str
    address: str


def _clip(text: str) -> str:
    return text[:LONGEST_FIELD].encode(errors="replace").decode()


class AuditTrail:
    """The audit entries, in a database of their own, so that looking at a scan never waits for a save."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _database(self) -> Database:
        return Database(self._path, FORMATS)

    def record(
        self, who: str, action: str, subject: str = "", detail: str = "", outcome: str = DONE, address: str = ""
    ) -> int:
        with self._database.writing() as connection:
            values = (now("milliseconds"), *map(_clip, (who, action, subject, detail, outcome, address)))
            return connection.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid or 0

    def settle(self, entry: int, subject: str, detail: str, outcome: str) -> None:
        """Give a begun entry its outcome. One that stays begun was cut off, and may have taken effect."""
        statement = "UPDATE entries SET subject = ?, detail = ?, outcome = ? WHERE id = ?"
        self._database.write(statement, _clip(subject), _clip(detail), outcome, entry)

    @contextmanager
    def change(self, who: str, action: str, subject: str, detail: str) -> Iterator[None]:
        entry = self.record(who, action, subject, detail, BEGUN)
        yield
        self.settle(entry, subject, detail, DONE)

    def latest(self, limit: int, who: str = "", subject: str = "", since: str = "") -> list[AuditEntry]:
        """Return the last entries that match, oldest first."""
        query = """
            SELECT * FROM entries WHERE ? COLLATE NOCASE IN ('', who) AND ? IN ('', subject) AND at >= ?
            ORDER BY id DESC LIMIT ?"""
        rows = self._database.read(query, _clip(who), _clip(subject), _clip(since), limit)
        return [AuditEntry(*row) for row in reversed(rows)]
