"""The labels' records in the index: the current one of each case and tag, and every earlier one."""

import json
import sqlite3

from vessel_tumor.store.database import Database, now
from vessel_tumor.store.labels.record import APPROVED, FLAGGED, VERDICT, Info, LabelRecord
from vessel_tumor.store.labels.tags import PARTIAL

# A case id and a tag.
Key = tuple[str, str]


def _parse(text: str) -> LabelRecord:
    return LabelRecord.from_json(json.loads(text))


class LabelRecords:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, case_id: str, tag: str) -> LabelRecord:
        """Returns an empty record for a label that has none."""
        rows = self._database.read("SELECT info FROM label_info WHERE case_id = ? AND tag = ?", case_id, tag)
        return _parse(rows[0][0]) if rows else LabelRecord()

    def all(self) -> dict[Key, LabelRecord]:
        return {(case_id, tag): _parse(text) for case_id, tag, text in self._database.read("SELECT * FROM label_info")}

    def put(self, connection: sqlite3.Connection, case_id: str, tag: str, record: LabelRecord) -> None:
        connection.execute("REPLACE INTO label_info VALUES (?, ?, ?)", (case_id, tag, json.dumps(record.to_json())))

    def remove(self, connection: sqlite3.Connection, case_id: str, tag: str) -> None:
        connection.execute("DELETE FROM label_info WHERE case_id = ? AND tag = ?", (case_id, tag))

    def verdicts(self) -> dict[Key, str]:
        """Returns the approvals and flags, the oldest first. A verdict on a model's draft is none."""
        query = f"""
            SELECT case_id, tag, json_extract(info, '$.{VERDICT}.status') AS status FROM label_info
            WHERE info LIKE '%{VERDICT}%' AND status IN (?, ?) AND json_extract(info, '$.model_version') IS NULL
            ORDER BY json_extract(info, '$.reviewed_at')"""
        return {(case_id, tag): status for case_id, tag, status in self._database.read(query, APPROVED, FLAGGED)}

    def checked_counts(self) -> dict[str, int]:
        """Returns, by case id, how many slices its partial label has."""
        query = "SELECT case_id, json_extract(info, '$.checked_slices') AS n FROM label_info WHERE tag = ? AND n"
        return dict(self._database.read(query, PARTIAL))

    def add_to_history(
        self, connection: sqlite3.Connection, key: Key, file: str, record: LabelRecord, *, again: bool
    ) -> None:
        """List a file in a label's history.

        A file that is already in the history is listed only if it was saved `again`.
        """
        query = "SELECT 1 FROM label_history WHERE case_id = ? AND tag = ? AND file = ?"
        if again or not connection.execute(query, (*key, file)).fetchone():
            row = *key, file, now(), json.dumps(record.to_json())
            connection.execute("INSERT INTO label_history VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def history(self, case_id: str, tag: str) -> list[Info]:
        """Returns every version's record, oldest first, with the name of its `file`."""
        query = "SELECT file, saved_at, info FROM label_history WHERE case_id = ? AND tag = ? ORDER BY id"
        rows = self._database.read(query, case_id, tag)
        return [json.loads(text) | {"file": file, "saved_at": at} for file, at, text in rows]

    def history_files(self) -> list[tuple[str, str]]:
        """Returns each file's name with a case that it belongs to."""
        return self._database.read("SELECT file, case_id FROM label_history")

    def ids_with_history(self) -> set[str]:
        return {case_id for (case_id,) in self._database.read("SELECT DISTINCT case_id FROM label_history")}

    def corrections_of_drafts(self) -> list[tuple[str, LabelRecord]]:
        """Returns every save that began from a draft, oldest first, with its case id."""
        query = "SELECT case_id, info FROM label_history WHERE json_extract(info, '$.change') IS NOT NULL ORDER BY id"
        return [(case_id, _parse(text)) for case_id, text in self._database.read(query)]
