"""Who is working on which case, and which cases each has passed over."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from vessel_tumor.store.database import Database

# Nobody can come back for an anonymous reservation, or skip it, so it lapses sooner.
ANONYMOUS_SECONDS = 3600


@dataclass(frozen=True)
class Reservation:
    # Empty if anonymous.
    annotator: str
    until: float


class ReservationStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def current(self) -> dict[str, Reservation]:
        """Return the reservations by case id, the oldest first."""
        rows = self._database.read("SELECT * FROM reservations WHERE until > ? ORDER BY until", time.time())
        return {case_id: Reservation(annotator, until) for case_id, annotator, until in rows}

    def take(self, ranked: Iterable[str], annotator: str, seconds: float) -> str | None:
        """Reserve the first of these cases that is free."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM reservations WHERE until <= ?", (time.time(),))
            taken = {case_id for (case_id,) in connection.execute("SELECT case_id FROM reservations")}
            if case_id := next((case_id for case_id in ranked if case_id not in taken), None):
                until = time.time() + (seconds if annotator else min(seconds, ANONYMOUS_SECONDS))
                connection.execute("INSERT INTO reservations VALUES (?, ?, ?)", (case_id, annotator, until))
        return case_id

    def renew(self, case_id: str, annotator: str, seconds: float) -> None:
        query = "UPDATE reservations SET until = ? WHERE case_id = ? AND annotator = ?"
        self._database.write(query, time.time() + seconds, case_id, annotator)

    def release(self, case_id: str) -> None:
        self._database.write("DELETE FROM reservations WHERE case_id = ?", case_id)

    def skip(self, case_id: str, annotator: str) -> None:
        """Free the annotator's reservation, and put the case at the back of their queue."""
        with self._database.writing() as connection:
            connection.execute("DELETE FROM reservations WHERE case_id = ? AND annotator = ?", (case_id, annotator))
            connection.execute("REPLACE INTO skips VALUES (?, ?, ?)", (annotator, case_id, time.time()))

    def skipped(self, annotator: str) -> dict[str, float]:
        """Return when each case was skipped."""
        return dict(self._database.read("SELECT case_id, at FROM skips WHERE annotator = ?", annotator))
