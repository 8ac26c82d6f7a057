"""Scoring and drafting in a thread of the server, while no request needs the cores."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.scoring import NEXT_IN_LINE, CaseScorer
from vessel_tumor.admin.deletion import follow_up
from vessel_tumor.errors import Refusal
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.store.cases.case import View

# How often it looks for new scans, labels and versions, and thinks again about what comes first.
SECONDS_BETWEEN_ROUNDS = 10
MOST_HANDED_OUT = 24


class BackgroundScorer:
    def __init__(
        self, datastore: StudiesDatastore, picker: Picker, case_scorer: CaseScorer, is_training: Callable[[], bool]
    ) -> None:
        self._datastore, self._picker = datastore, picker
        self._case_scorer, self._is_training = case_scorer, is_training
        # The cases to make ready, the oldest first.
        self._handed_out: list[View] = []
        self._lock = threading.Lock()
        self._drafting = False
        self._job = PeriodicJob("Drafting ahead", self._work, SECONDS_BETWEEN_ROUNDS)

    def start(self, *, drafting: bool) -> None:
        """Start the rounds. Without `drafting`, it only keeps the list of cases fresh."""
        self._drafting = drafting
        self._job.start()

    def hurry(self) -> bool:
        """Look for work now. False if no case will be scored."""
        self._job.wake()
        return self._drafting and not self._is_training()

    def make_ready(self, view: View) -> None:
        """Have the case's draft at hand soon, and what clicks need."""
        if self._drafting:
            with self._lock:
                self._handed_out = [*self._without(view), view][-MOST_HANDED_OUT:]
        self._job.wake()

    def note_ready(self, view: View) -> None:
        """Strike off a case that a request has made ready.

        In a crowd it may drop out of memory before its turn. Making it again would push out the next, and so on.
        """
        with self._lock:
            self._handed_out = self._without(view)

    def _without(self, view: View) -> list[View]:
        return [one for one in self._handed_out if (one.case.id, one.sequence) != (view.case.id, view.sequence)]

    def _work(self) -> None:
        """Do one round, and have the next follow at once if there may be more to do."""
        with self._lock:
            view = self._handed_out.pop(0) if self._handed_out else None
        if view:
            with suppress(Refusal):
                self._case_scorer.make_ready(view)
        self._case_scorer.look_for_cases()
        follow_up(self._datastore.workspace)
        if not self._drafting:
            return
        self._case_scorer.read_ahead()
        if self._handed_out:
            self._job.wake()
            return
        for case in self._picker.line()[:NEXT_IN_LINE]:
            with suppress(Refusal):
                self._datastore.write_views(case)
        ends = time.monotonic() + SECONDS_BETWEEN_ROUNDS
        # A run's budget is the clock, and what it serves will need new scores anyway.
        for step in self._case_scorer.to_draft() if self._is_training() else self._case_scorer.due():
            step()
            self._job.wake()
            if self._handed_out or time.monotonic() > ends:
                break
