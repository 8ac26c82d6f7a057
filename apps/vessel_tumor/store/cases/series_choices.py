"""The series that people have chosen for a study's sequences."""

import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from vessel_tumor.errors import Conflict
from vessel_tumor.store.cases.case import Study
from vessel_tumor.store.cases.dicom_cases import case_id, tasks_of, with_choices
from vessel_tumor.store.database import Database
from vessel_tumor.store.labels.records import LabelRecords
from vessel_tumor.store.labels.tags import FINAL


class ChoiceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, dict[str, str]]:
        choices: dict[str, dict[str, str]] = defaultdict(dict)
        for study, sequence, series in self._database.read("SELECT * FROM series_choices"):
            choices[study][sequence] = series
        return dict(choices)

    def choose(self, study: Study, requested: Mapping[str, str]) -> Study:
        """Store a choice of series, unless it would take the one that a label was drawn on out of its case."""
        study = with_choices(study, requested)
        chosen = dict(study.chosen)
        with self._database.writing() as connection:
            for task in tasks_of(study):
                record = LabelRecords(self._database).get(case_id(study.uid, task), FINAL)
                if (uid := record.SeriesInstanceUID) and record.sequence and uid not in chosen.values():
                    chosen.setdefault(record.sequence, uid)
                if uid and uid not in map(chosen.get, task.sequences):
                    raise Conflict(
                        f"The case's label was drawn on the series {uid}, which this choice would put out of use. "
                        "Withdraw the label first, or draw a new one on the other series."
                    )
            connection.execute("DELETE FROM series_choices WHERE study = ?", (study.uid,))
            for sequence, series in chosen.items():
                record_choice(connection, study.uid, sequence, series)
        return replace(study, chosen=chosen)


def record_choice(connection: sqlite3.Connection, study: str, sequence: str, series: str) -> None:
    connection.execute("REPLACE INTO series_choices VALUES (?, ?, ?)", (study, sequence, series))
