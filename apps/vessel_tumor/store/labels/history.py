"""Every label that a person saved or that was replaced. Its file is named by its content."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vessel_tumor.imaging.formats import split_name
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.database import Database, now
from vessel_tumor.store.files import UNFINISHED, sha256
from vessel_tumor.store.labels.file_transactions import FileTransaction
from vessel_tumor.store.labels.record import Info


class LabelHistory:
    def __init__(self, folder: Path, database: Database) -> None:
        self._folder, self._database = folder, database

    @contextmanager
    def passing_file(self) -> Iterator[Path]:
        self._folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder, prefix=UNFINISHED) as scratch:
            yield Path(scratch) / "label.nii.gz"

    def keep(
        self, change: FileTransaction, case: Case, tag: str, path: Path, info: str = "{}", *, always: bool = False
    ) -> None:
        if not path.exists():
            return
        name = f"{sha256(path)}{split_name(path.name)[1]}"
        if not (self._folder / name).exists():
            change.put(path, self._folder / name)
        query = "SELECT 1 FROM label_history WHERE case_id = ? AND tag = ? AND file = ?"
        if always or not change.connection.execute(query, (case.id, tag, name)).fetchone():
            change.connection.execute(
                "INSERT INTO label_history VALUES (NULL, ?, ?, ?, ?, ?)", (case.id, tag, name, now(), info)
            )

    def of(self, case: Case, tag: str) -> list[Info]:
        query = "SELECT file, saved_at, info FROM label_history WHERE case_id = ? AND tag = ? ORDER BY id"
        rows = self._database.read(query, case.id, tag)
        return [json.loads(info) | {"file": str(self._folder / file), "saved_at": at} for file, at, info in rows]
