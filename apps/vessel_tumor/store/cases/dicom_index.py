"""The headers of DICOM files, read once: a study has thousands, and every process needs them all."""

import importlib.util
import sqlite3
import threading
import zipfile
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from vessel_tumor.errors import Refusal
from vessel_tumor.store.cases.deleted import DELETED, NOBODY, DeletionMarks
from vessel_tumor.store.cases.listing import Listing, Stamp
from vessel_tumor.store.database import LOCK_WAIT_SECONDS
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.stored_files import StoredFiles

if TYPE_CHECKING:
    from vessel_tumor.imaging.dicom.instances import Instance
    from vessel_tumor.imaging.dicom.series import Contents

HEADERS = "CREATE TABLE IF NOT EXISTS headers (path BLOB PRIMARY KEY, state TEXT, instances BLOB)"


def _without(deleted: DeletionMarks, instances: "list[Instance]") -> "list[Instance]":
    return [one for one in instances if not deleted.has("uid", one.study_uid)]


def _members(path: Path) -> set[str]:
    """Return a zip's members, but for its folders and what only describes the rest."""
    with zipfile.ZipFile(path) as archive:
        names = [PurePosixPath(entry.filename) for entry in archive.infolist() if not entry.is_dir()]
    return {str(name) for name in names if name.name != "DICOMDIR" and not name.name.startswith(".")}


def can_read_dicom() -> bool:
    """Return whether pydicom is installed. A bare training host has no DICOM library."""
    return importlib.util.find_spec("pydicom") is not None


class DicomIndex:
    # A deletion takes its rows by `forget`.
    FILES = (StoredFiles("dicom-headers.sqlite*"),)

    def __init__(self, file: Path | None = None) -> None:
        """Start the index. With a `file`, which is safe to delete, the headers outlive the process."""
        self._file, self._is_checked = file, False
        self._known: dict[Path, tuple[Stamp, list[Instance] | str]] = {}
        self._last: tuple[tuple[Listing, DeletionMarks], Contents] | None = None
        self._lock = threading.Lock()

    def contents(self, listing: Listing, deleted: DeletionMarks = NOBODY) -> "Contents":
        from vessel_tumor.imaging.dicom.records import DicomFile
        from vessel_tumor.imaging.dicom.series import assemble

        with self._lock:
            if self._last and self._last[0] == (listing, deleted):
                return self._last[1]
            new = {path: stamp for path, stamp in listing.items() if self._known.get(path, (None,))[0] != stamp}
            self._learn(new, deleted)
            found = {path: self._known[path][1] for path in sorted(listing)}
            shared = []
            for path, held in found.items() if deleted.digests else ():
                if isinstance(held, list) and len(kept := _without(deleted, held)) < len(held):
                    found[path] = kept
                    shared.append((DicomFile(path), f"A study in it is left out. {DELETED}" if kept else DELETED))
            contents = assemble((path, one) for path, held in found.items() if isinstance(held, list) for one in held)
            contents.skipped.extend((DicomFile(path), held) for path, held in found.items() if isinstance(held, str))
            contents.skipped.extend(shared)
            self._last = (listing, deleted), contents
            return contents

    def holds_dicom(self, path: Path) -> bool:
        """Return whether a file that was already read holds DICOM."""
        return bool(self._known[path][1])

    def holding(self, deleted: DeletionMarks, listing: Listing) -> dict[Path, bool]:
        """Return the files read so far that hold these patients' studies, and whether they hold nothing else."""
        found = {}
        for path, stamp in listing.items() if deleted.digests else ():
            known, held = self._known.get(path, ((), ""))
            if known == stamp and isinstance(held, list):
                members = {one.member for one in held if deleted.has("uid", one.study_uid)}
                if members:
                    found[path] = not any(members) or _members(path) <= members
        return found

    def _connect(self) -> sqlite3.Connection:
        """Open the stored headers. A damaged file is begun again: all of it can be read anew."""
        if self._file and not self._is_checked:
            try:
                with closing(sqlite3.connect(self._file, LOCK_WAIT_SECONDS)) as connection:
                    is_sound = connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
            except sqlite3.DatabaseError:
                is_sound = False
            if not is_sound:
                self._file.unlink(missing_ok=True)
            self._is_checked = True
        connection = sqlite3.connect(self._file or ":memory:", LOCK_WAIT_SECONDS)
        connection.execute(HEADERS)
        return connection

    def forget(self, deleted: DeletionMarks) -> None:
        """Drop what is stored of these patients' studies, from the file's free pages too."""
        if not (self._file and self._file.exists()):
            return
        with closing(self._connect()) as connection:
            query = """
                SELECT DISTINCT headers.path, json_extract(value, '$.study_uid')
                FROM headers, json_each(CAST(instances AS TEXT))"""
            stale = {path for path, study in connection.execute(query) if deleted.has("uid", study or "")}
            with connection:
                connection.executemany("DELETE FROM headers WHERE path = ?", [(path,) for path in stale])
            connection.execute("VACUUM")

    def _learn(self, listing: Listing, deleted: DeletionMarks) -> None:
        from vessel_tumor.imaging.dicom.instances import RECORD_VERSION, Instance, instances_in

        if not listing:
            return
        coder: TypeAdapter[list[Instance]] = TypeAdapter(list[Instance])
        with closing(self._connect()) as connection:
            rows = []
            for path, stamp in listing.items():
                key = bytes(path), repr((RECORD_VERSION, stamp))
                query = "SELECT instances FROM headers WHERE path = ? AND state = ?"
                if stored := connection.execute(query, key).fetchone():
                    self._known[path] = stamp, coder.validate_json(stored[0])
                    continue
                try:
                    instances = instances_in(path)
                except Refusal as refusal:
                    self._known[path] = stamp, str(refusal)
                else:
                    self._known[path] = stamp, instances
                    if len(_without(deleted, instances)) == len(instances):
                        rows.append((*key, coder.dump_json(instances)))
            with unless_disk_is_full(), connection:
                connection.executemany("REPLACE INTO headers VALUES (?, ?, ?)", rows)
