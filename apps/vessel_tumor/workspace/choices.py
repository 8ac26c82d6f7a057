"""The series that people have chosen for a study's sequences."""

import sqlite3
from collections import defaultdict

from vessel_tumor.workspace.cases import Study
from vessel_tumor.workspace.database import Database


class ChoiceStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def all(self) -> dict[str, dict[str, str]]:
        choices: dict[str, dict[str, str]] = defaultdict(dict)
        for study, sequence, series in self._database.read("SELECT * FROM series_choices"):
            choices[study][sequence] = series
        return dict(choices)

    def keep(self, study: Study) -> None:
        with self._database.writing() as connection:
            connection.execute("DELETE FROM series_choices WHERE study = ?", (study.uid,))
            for sequence, series in study.chosen.items():
                choose(connection, study.uid, sequence, series)


def choose(connection: sqlite3.Connection, study: str, sequence: str, series: str) -> None:
    connection.execute("REPLACE INTO series_choices VALUES (?, ?, ?)", (study, sequence, series))
