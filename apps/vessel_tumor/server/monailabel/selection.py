"""Next sample and scoring as MONAI Label tasks."""

import logging
import time
from typing import Any

from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy

from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.scoring import CaseScorer
from vessel_tumor.active_learning.strategies import STRATEGIES
from vessel_tumor.errors import Refusal
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.options import PickOptions
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.background.scoring import BackgroundScorer
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.store.database import timestamp
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import stands_alone

logger = logging.getLogger(__name__)
# Whoever asks for a ranking of a few cases that were never assessed would rather wait this long than get a guess.
PATIENCE_SECONDS = 20


class UncertaintyScoring(ScoringMethod):
    def __init__(self, picker: Picker, case_scorer: CaseScorer) -> None:
        super().__init__("The served model's expected error on each unlabelled case, and its disagreement with labels")
        self._picker, self._case_scorer = picker, case_scorer
        self.queue = JobQueue("Scoring")

    def __call__(self, request: dict[str, Any], datastore: StudiesDatastore) -> dict[str, Any]:
        job = self.start()
        job.finished.wait()
        return job.record()

    def start(self) -> Job:
        def work(job: Job) -> dict[str, Any]:
            steps, failures = self._case_scorer.all_due(), list[str]()
            for count, step in enumerate(steps, 1):
                if job.stopping.is_set():
                    break
                if (failure := step()) and failure not in failures:
                    failures.append(failure)
                job.say(f"Step {count} of {len(steps)}")
            if failures:
                raise Refusal(f"{len(failures)} cases could not be scored. The first is {failures[0]}")
            return {"scores": self._picker.scores()}

        return self.queue.current_or(Job({"method": "uncertainty"}, work))


class NextSample(Strategy):
    def __init__(
        self, name: str, workspace: Workspace, picker: Picker, drafter: Drafter, scorer: BackgroundScorer
    ) -> None:
        super().__init__(STRATEGIES[name])
        self._workspace = workspace
        self._name, self._picker, self._drafter, self._scorer = name, picker, drafter, scorer

    def info(self) -> dict[str, Any]:
        tasks = self._workspace.tasks.all()
        sequences = dict.fromkeys(name for task in tasks.values() for name in task.sequences if not stands_alone(name))
        config = {"model": ["any", *tasks], "sequence": ["default", *sequences], "case": ""}
        # Slicer sends every option, so it alone gets right-handed scans and tickets unasked.
        switches = {"skip": False, "right_handed": True, "download_ticket": True}
        return {"description": self.description, "config": config | switches}

    def __call__(self, request: dict[str, Any], datastore: StudiesDatastore) -> dict[str, Any]:
        options = PickOptions.parse(request)
        if self._name in ("uncertainty", "diversity") and not options.case:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while self._picker.is_nearly_ready(self._name, options.model) and time.monotonic() < deadline:
                if not self._scorer.hurry():
                    break
                time.sleep(0.2)
        with self._drafter.interactive():
            pick = self._picker.pick(self._name, options)
            sample: dict[str, Any] = {"reason": pick.reason, "strategy": self._name}
            if pick.view:
                self._scorer.make_ready(pick.view)
                sample = datastore.handed_out(pick.view) | sample
        for case_id in pick.skipped:
            logger.warning("Skipped the unreadable case %r; `vessel-tumor check` says why", case_id)
        if held := pick.reservation:
            sample |= {"reserved_for": held.annotator, "reserved_until": timestamp(held.until)}
        return sample | ({"skipped": pick.skipped} if pick.skipped else {})
