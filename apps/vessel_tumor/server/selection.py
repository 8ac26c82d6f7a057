"""Next sample and uncertainty scoring as MONAI Label tasks. Scoring runs in a thread of the server."""

import logging
import threading
from typing import Any

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.scoring import ScoringMethod
from monailabel.interfaces.tasks.strategy import Strategy

from vessel_tumor.server.jobs import Job, JobQueue
from vessel_tumor.tasks import TASKS
from vessel_tumor.workflows.options import PickOptions
from vessel_tumor.workflows.pick import STRATEGIES, Picker

logger = logging.getLogger(__name__)
# The request that starts the scoring waits this long for it, then picks among the cases scored so far.
PATIENCE_SECONDS = 20


class UncertaintyScoring(ScoringMethod):
    def __init__(self, picker: Picker) -> None:
        super().__init__("The served model's expected error on each unlabelled case")
        self._picker = picker
        self._starting = threading.Lock()
        self.queue = JobQueue("Scoring")

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        job = self.start()
        job.finished.wait()
        return job.record()

    def start(self, model: str = "any") -> Job:
        def work(job: Job) -> dict[str, Any]:
            cases = self._picker.unscored(model)
            for count, _ in enumerate(self._picker.score(cases), 1):
                job.say(f"Scored {count} of {len(cases)}")
                if job.stopping.is_set():
                    break
            return {"scores": self._picker.scores(self._picker.candidates(model))}

        with self._starting:
            return self.queue.current or self.queue.submit(Job({"method": "uncertainty"}, work))

    def catch_up(self, model: str) -> None:
        if unscored := self._picker.unscored(model):
            some_are_known = len(unscored) < len(self._picker.candidates(model))
            if not (self.queue.current and some_are_known):
                self.start(model).finished.wait(PATIENCE_SECONDS)


class NextSample(Strategy):
    def __init__(self, name: str, picker: Picker, scoring: UncertaintyScoring) -> None:
        super().__init__(STRATEGIES[name])
        self._name, self._picker, self._scoring = name, picker, scoring

    def info(self) -> dict[str, Any]:
        sequences = [name for task in TASKS.values() if len(task.sequences) > 1 for name in task.sequences]
        config = {"model": ["any", *TASKS], "sequence": ["default", *sequences], "case": ""}
        return {"description": self.description, "config": config}

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        options = PickOptions.parse(request)
        if self._name == "uncertainty" and not options.case:
            self._scoring.catch_up(options.model)
        pick = self._picker.pick(self._name, options)
        for case_id in pick.skipped:
            logger.warning("Skipped the unreadable case %r; `vessel-tumor check` says why", case_id)
        sample = {"id": pick.view.id, "reason": pick.reason} if pick.view else {}
        return sample | ({"skipped": pick.skipped} if pick.skipped else {})
