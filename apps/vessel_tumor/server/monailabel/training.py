"""Training as a MONAI Label train task."""

import logging
import signal
from collections.abc import Collection
from datetime import timedelta
from typing import Any

from monailabel.interfaces.datastore import Datastore
from monailabel.interfaces.tasks.train import TrainTask

from vessel_tumor.errors import Refusal
from vessel_tumor.learning.devices import device_names
from vessel_tumor.learning.metrics import mean_over_regions
from vessel_tumor.options import TrainOptions
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training import worker
from vessel_tumor.training.examples import label_state
from vessel_tumor.training.plan import plan_training

logger = logging.getLogger(__name__)
# Clients draw their bar from epochs, so each hundredth of the time budget is reported as one.
EPOCHS = 100
# Scoring a version reports nothing, and may take this share of the budget.
SCORING_SHARE = 0.5
UNCHANGED = "The served model is unchanged."


def options_by_model(models: Collection[str], params: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each model's options: those that are nested under its name, over those that are not nested."""
    if malformed := [name for name in models if not isinstance(params.get(name) or {}, dict)]:
        raise Refusal(f"The options under {malformed[0]!r} must be a JSON object.")
    shared = {key: value for key, value in params.items() if key not in models}
    return {name: shared | (params.get(name) or {}) for name in models}


class TrainingTask(TrainTask):
    def __init__(self, workspace: Workspace, queue: JobQueue, task: Task) -> None:
        super().__init__(task.description)
        self._workspace, self._queue, self._task = workspace, queue, task

    def config(self) -> dict[str, Any]:
        choices = {"start_from": ["served", "starter", "scratch"], "recipe": ["default", "paper"]}
        return TrainOptions().model_dump() | choices | {"device": device_names()}

    def stats(self) -> dict[str, Any]:
        served = {"served_version": self._workspace.versions.served_id(self._task)}
        if not (run := self._workspace.runs.current().get(self._task.name)):
            return served
        figures = run.scores or (run.training_dice if run.status == "RUNNING" else {})
        stats = {"epoch": int(run.progress * EPOCHS), "total_epochs": EPOCHS}
        best = {"best_metric": mean_over_regions(self._task, figures) if figures else 0.0}
        ended = {} if run.status == "RUNNING" else {"total_time": str(timedelta(seconds=round(run.seconds)))}
        return run.model_dump() | served | stats | best | ended

    def __call__(self, request: dict[str, Any], datastore: Datastore) -> dict[str, Any]:
        return self._queue.submit(self.job(request)).result()

    def job(self, params: dict[str, Any], *, automatic: bool = False) -> Job:
        """Return a job that trains with these options. A run that cannot work is refused at once."""
        options = TrainOptions.parse({key: params[key] for key in params.keys() - {"client_id", "model"}})
        plan_training(self._workspace, self._task, options)
        if not self._queue.current:
            self._workspace.runs.require_idle()
        request = {"model": self._task.name, "automatic": automatic, **options.model_dump()}

        def work(job: Job) -> dict[str, Any]:
            with self._workspace.runs.supervising(self._task):
                return self._supervise(job, options, automatic)

        return Job(request, work)

    def _supervise(self, job: Job, options: TrainOptions, automatic: bool) -> dict[str, Any]:
        runs, task = self._workspace.runs, self._task
        order = {"options": options.model_dump(), "processes": options.processes, "automatic": automatic}
        labels, served = label_state(self._workspace, task), self._workspace.versions.served_id(task)
        quiet_seconds = SCORING_SHARE * 60 * options.minutes
        with worker.running(self._workspace, task, job.stopping, quiet_seconds, **order) as trainer:
            line = ""
            for line in trainer.progress():
                job.say(line)
        status = trainer.process.returncode
        # It may have been cut off just after its version was promoted.
        now_served = self._workspace.versions.served_id(task)
        outcome = UNCHANGED if now_served == served else f"{now_served} is now served."
        if job.stopping.is_set():
            runs.close_unfinished("STOPPED", f"Stopped. {outcome}")
        elif not status:
            # The disk was too full for it to say so itself.
            runs.close_unfinished("DONE", line)
        elif trainer.hung:
            silence = f"It reported nothing for {trainer.patience / 60:.0f} minutes, and was ended."
            runs.close_unfinished("ERROR", f"Training hung. {silence} Ask again to resume it. {outcome}")
        elif status in (-signal.SIGKILL, 128 + signal.SIGKILL):
            runs.close_unfinished("ERROR", f"Training was killed, most likely for lack of memory. {outcome}")
        else:
            reason = trainer.failure or f"It crashed with exit status {status}."
            runs.close_unfinished("ERROR", f"Training failed: {reason} {outcome}")
        run = runs.latest()[task.name]
        if not automatic and run.status != "DONE":
            # Whoever asked may want to resume it, from the same served weights.
            with unless_disk_is_full():
                runs.note_learned(task, labels)
        logger.info("Training %s ended: %s", task.name, run.status)
        if run.status in ("ERROR", "RUNNING"):
            raise Refusal(run.message if run.status == "ERROR" else trainer.failure or line)
        return run.model_dump()
