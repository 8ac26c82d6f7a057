"""The series that people have chosen for a study's sequences."""

import json
import sqlite3
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from vessel_tumor.errors import Conflict
from vessel_tumor.store.cases.case import Study
from vessel_tumor.store.cases.dicom_cases import case_id, tasks_of, with_choices
from vessel_tumor.store.database import Database


class ChoiceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, dict[str, str]]:
        choices: dict[str, dict[str, str]] = defaultdict(dict)
        for study, sequence, series in self._database.read("SELECT * FROM series_choices"):
            choices[study][sequence] = series
        return dict(choices)

    def choose(self, study: Study, requested: Mapping[str, str]) -> Study:
        """The series that a label was drawn on stays in its case."""
        study = with_choices(study, requested)
        chosen = dict(study.chosen)
        with self._database.writing() as connection:
            for task in tasks_of(study):
                query = "SELECT info FROM label_info WHERE case_id = ? AND tag = 'final'"
                row = connection.execute(query, (case_id(study.uid, task),)).fetchone()
                info = json.loads(row[0]) if row else {}
                if (uid := info.get("SeriesInstanceUID")) and uid not in chosen.values():
                    chosen.setdefault(info["sequence"], uid)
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
