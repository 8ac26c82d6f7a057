"""What is remembered of deleted patients, so that they stay out: digests of their ids, files and studies."""

import hashlib
import sqlite3
import time
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from vessel_tumor.errors import Conflict
from vessel_tumor.imaging.names import fold_name
from vessel_tumor.store.database import Database

# A `file` is a scan or label of the patient's, by its path under the studies; a `stray` only lies with those.
# DICOM files go by their study instead: exports reuse names such as IM0001.
# A `stem` names a label file, a `uid` a DICOM study or series, and a `cache` a folder of drafts or results.
Kind = Literal["case", "stem", "file", "stray", "uid", "voxels", "cache"]
HOW_TO_READMIT = "`vessel-tumor delete --readmit` lets the patient, or another of that name, in again."
DELETED = f"It belongs to a patient who was deleted. {HOW_TO_READMIT}"


def mark(kind: Kind, text: str) -> str:
    # Two folders may differ by letter case alone.
    exact = unicodedata.normalize("NFC", text) if kind in ("file", "stray") else fold_name(text)
    return hashlib.sha256(f"{kind} {exact}".encode(errors="replace")).hexdigest()[:32]


@dataclass(frozen=True)
class DeletionMarks:
    digests: frozenset[str] = frozenset()

    def has(self, kind: Kind, text: str) -> bool:
        return bool(self.digests) and mark(kind, text) in self.digests

    def files_among(self, paths: Iterable[Path], root: Path, kinds: tuple[Kind, ...] = ("file", "stray")) -> set[Path]:
        inside = (path for path in paths if path.is_relative_to(root)) if self.digests else ()
        return {path for path in inside if any(self.has(kind, path.relative_to(root).as_posix()) for kind in kinds)}


NOBODY = DeletionMarks()


def is_deleted(connection: sqlite3.Connection, case_id: str) -> bool:
    return bool(connection.execute("SELECT 1 FROM deleted WHERE digest = ?", (mark("case", case_id),)).fetchone())


def require_not_deleted(connection: sqlite3.Connection, case_id: str) -> None:
    """Refuse a deleted case. Call it in the storing transaction: a request may be older than the deletion."""
    if is_deleted(connection, case_id):
        raise Conflict(f"The patient of {case_id} was deleted. {HOW_TO_READMIT}")


class Deletions:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._all: tuple[object, DeletionMarks] = None, NOBODY

    def marks(self) -> DeletionMarks:
        # Every listing asks, and a DICOM patient has thousands.
        state, (known, marks) = self._database.read("SELECT count(*), max(at) FROM deleted"), self._all
        if state != known:
            self._all = state, (marks := self._marks(""))
        return marks

    def has(self, kind: Kind, text: str) -> bool:
        return bool(self._database.read("SELECT 1 FROM deleted WHERE digest = ?", mark(kind, text)))

    def of_case(self, case_id: str) -> DeletionMarks:
        """Returns the marks of all that was deleted along with a case."""
        return self._marks("WHERE at IN (SELECT at FROM deleted WHERE digest = ?)", mark("case", case_id))

    def unsettled(self, before: float) -> DeletionMarks:
        return self._marks("WHERE NOT settled AND at < ?", before)

    def settle(self, before: float) -> None:
        self._database.write("UPDATE deleted SET settled = 1 WHERE at < ?", before)

    def record(self, connection: sqlite3.Connection, digests: Iterable[str]) -> None:
        at = time.time()
        connection.executemany("REPLACE INTO deleted VALUES (?, ?, 0)", [(digest, at) for digest in digests])

    def lift(self, marks: DeletionMarks) -> None:
        with self._database.writing() as connection:
            connection.executemany("DELETE FROM deleted WHERE digest = ?", [(digest,) for digest in marks.digests])

    def _marks(self, condition: str, *values: object) -> DeletionMarks:
        rows = self._database.read(f"SELECT digest FROM deleted {condition}", *values)
        return DeletionMarks(frozenset(digest for (digest,) in rows))
