"""Scoring and drafting in a thread of the server, while no request and no training run needs the cores."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.scoring import NEXT_IN_LINE, CaseScorer
from vessel_tumor.admin.deletion import follow_up
from vessel_tumor.errors import Refusal
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.store.cases.case import View

logger = logging.getLogger(__name__)
# How often it looks for new scans, labels and versions, and thinks again about what comes first.
SECONDS_BETWEEN_ROUNDS = 10
MOST_HANDED_OUT = 24


class BackgroundScorer:
    def __init__(
        self, datastore: StudiesDatastore, picker: Picker, case_scorer: CaseScorer, is_training: Callable[[], bool]
    ) -> None:
        self._datastore, self._picker, self._case_scorer, self._is_training = (
            datastore,
            picker,
            case_scorer,
            is_training,
        )
        self._handed_out: deque[View] = deque(maxlen=MOST_HANDED_OUT)
        self._wake, self._drafting = threading.Event(), False

    def start(self, *, drafting: bool) -> None:
        """Without `drafting`, it only keeps the list of cases fresh."""
        self._drafting = drafting
        threading.Thread(target=self._work, daemon=True).start()

    def hurry(self) -> bool:
        """Look for work now. False if none will be done."""
        self._wake.set()
        return self._drafting and not self._is_training()

    def make_ready(self, view: View) -> None:
        if self._drafting:
            self._handed_out.append(view)
        self._wake.set()

    def _work(self) -> None:
        reported = ""
        while True:
            self._wake.clear()
            fault = ""
            try:
                if not self._round():
                    continue
            # Whatever went wrong in one round, the next must come. The error's text may quote DICOM.
            except Exception as error:
                fault = type(error).__name__
            if fault and fault != reported:
                logger.warning("Drafting ahead failed with %s, and will be tried again.", fault)
            reported = fault
            self._wake.wait(SECONDS_BETWEEN_ROUNDS)

    def _round(self) -> bool:
        """Whether there was nothing to do."""
        if self._handed_out:
            with suppress(Refusal):
                self._case_scorer.make_ready(self._handed_out.popleft())
        self._case_scorer.look_for_cases()
        follow_up(self._datastore.workspace)
        if self._handed_out:
            return False
        # A run's budget is the clock, and what it serves will need new scores anyway.
        if not self._drafting or self._is_training():
            return True
        for case in self._picker.line()[:NEXT_IN_LINE]:
            with suppress(Refusal):
                self._datastore.write_views(case)
        ends = time.monotonic() + SECONDS_BETWEEN_ROUNDS
        idle = True
        for step in self._case_scorer.due():
            step()
            idle = False
            if self._handed_out or time.monotonic() > ends:
                break
        return idle
