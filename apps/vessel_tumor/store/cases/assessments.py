"""What has been worked out about each case in the background. All of it can be worked out again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.cases.deleted import is_deleted
from vessel_tumor.store.database import Database


class Assessment(NamedTuple):
    # As float32. None until the scans have been read, and empty if they cannot be.
    features: bytes | None = None
    # The version that was last run on it, and the error that it expects: None if it refused the case.
    version: str | None = None
    uncertainty: float | None = None
    # The version and label that were last compared, and 1 - Dice between them.
    compared: str | None = None
    disagreement: float | None = None
    trained_on: bool | None = None


class AssessmentStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def of_all(self, cases: Mapping[str, Case]) -> dict[str, Assessment]:
        """Returns the assessments by case id, but for those of files that have changed since."""
        return {
            case_id: Assessment(*found)
            for case_id, stamp, *found in self._database.read("SELECT * FROM assessments")
            if case_id in cases and cases[case_id].stamp == stamp
        }

    def of(self, case: Case) -> Assessment:
        rows = self._database.read("SELECT * FROM assessments WHERE case_id = ? AND stamp = ?", case.id, case.stamp)
        return Assessment(*rows[0][2:]) if rows else Assessment()

    def forget_refusals(self) -> None:
        """Have each refused case tried again: its cause may have lain in the machine."""
        with self._database.writing() as connection:
            connection.execute("UPDATE assessments SET features = NULL WHERE length(features) = 0")
            connection.execute("UPDATE assessments SET version = NULL WHERE version NOT NULL AND uncertainty IS NULL")
            connection.execute("UPDATE assessments SET compared = NULL WHERE compared NOT NULL AND disagreement ISNULL")

    def update(self, case: Case, **found: Any) -> None:
        with self._database.writing() as connection:
            if is_deleted(connection, case.id):
                return
            row = case.id, case.stamp, *self.of(case)._replace(**found)
            connection.execute(f"REPLACE INTO assessments VALUES ({', '.join('?' * len(row))})", row)
