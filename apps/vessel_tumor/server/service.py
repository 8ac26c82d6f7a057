"""The parts of one running server, wired together."""

import gc
import logging
import shlex
from collections import Counter
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from vessel_tumor import __version__
from vessel_tumor.active_learning.next_case import Picker
from vessel_tumor.active_learning.scoring import CaseScorer
from vessel_tumor.active_learning.strategies import STRATEGIES
from vessel_tumor.annotation.interaction import BACKGROUND
from vessel_tumor.annotation.slicer_import import names_in_import_order
from vessel_tumor.errors import ArchiveFault, Conflict, NotFound
from vessel_tumor.imaging.blas import use_one_blas_thread
from vessel_tumor.imaging.checked import MARKS
from vessel_tumor.inference.drafts import Drafter
from vessel_tumor.learning.devices import device_named, fallback_reason
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.auth.callers import Callers
from vessel_tumor.server.auth.logins import Logins
from vessel_tumor.server.background.archive_watch import PATIENCE_SECONDS, watch_archive
from vessel_tumor.server.background.auto_sending import AutoSending
from vessel_tumor.server.background.auto_training import AutoTraining
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.server.background.scoring import BackgroundScorer
from vessel_tumor.server.health import Health
from vessel_tumor.server.memory import return_free_memory, reuse_free_memory, share_one_heap
from vessel_tumor.server.monailabel.datastore import StudiesDatastore
from vessel_tumor.server.monailabel.inference import DraftingTask, Segmenter
from vessel_tumor.server.monailabel.interaction import Clicker, Scribbler, SliceSuggester
from vessel_tumor.server.monailabel.selection import NextSample, UncertaintyScoring
from vessel_tumor.server.monailabel.training import TrainingTask
from vessel_tumor.server.uploads import Sessions
from vessel_tumor.store.files import remove_idle
from vessel_tumor.store.locations import location_of, require_safe_place
from vessel_tumor.store.models.versions import starters_named
from vessel_tumor.store.repair import check_databases
from vessel_tumor.store.task_files import Tasks
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

logger = logging.getLogger(__name__)
NAME = "vessel-tumor"
DESCRIPTION = "Brain vessels and glioma. Research software, not a medical device."
ABANDONED_SECONDS = 8 * 24 * 3600
AUDIT_AGAIN_SECONDS = 300
SECONDS_BETWEEN_SWEEPS = 60


class Service:
    def __init__(self, workspace: Workspace, options: ServerOptions) -> None:
        self.workspace, self.options = workspace, options
        check_databases(workspace.folder)
        workspace.remove_leftovers()
        self.health = Health(workspace)
        self.callers, self.logins = Callers(workspace.accounts), Logins(workspace)
        self.recently_audited = TTLCache[tuple[str, ...], bool](10_000, AUDIT_AGAIN_SECONDS)
        # By account, case and tag: when the label that a reviewer last opened was saved. A verdict does not say.
        self.under_review: dict[tuple[str, str, str], str | None] = {}
        self.datastore = StudiesDatastore(workspace)
        self.sessions = Sessions(workspace.folder / "sessions", "session")
        self.training, self.batches = JobQueue("Training"), JobQueue("Batch segmentation")
        self.drafter, picker = Drafter(workspace), Picker(workspace, options)
        case_scorer = CaseScorer(workspace, picker, self.drafter)
        self.scoring = UncertaintyScoring(picker, case_scorer)
        self._scorer = BackgroundScorer(self.datastore, picker, case_scorer, self._is_training)
        self._models: tuple[Tasks, dict[str, DraftingTask]] | None = None
        self.auto_training = AutoTraining(workspace, lambda: self.trainers, self.training, options)
        self._auto_sending = AutoSending(workspace, self.drafter, options)
        self.strategies = {name: NextSample(name, workspace, picker, self.drafter, self._scorer) for name in STRATEGIES}
        workspace.runs.close_unfinished("ERROR", "Training was cut off when the server stopped.")
        remove_idle(workspace.scratch, ABANDONED_SECONDS)

    @property
    def trainers(self) -> dict[str, TrainingTask]:
        tasks = self.workspace.tasks.all()
        return {name: TrainingTask(self.workspace, self.training, task) for name, task in tasks.items()}

    @property
    def models(self) -> dict[str, DraftingTask]:
        """The infer tasks by name. They are rebuilt when a task is defined or edited while the server runs."""
        tasks = self.workspace.tasks.all()
        if not self._models or self._models[0] is not tasks:
            # Slicer's automatic draft takes the first model that has a label, so the plain ones lead.
            models: dict[str, DraftingTask] = {name: self._segmenter(task) for name, task in tasks.items()}
            for kind, task in product((SliceSuggester, Clicker, Scribbler), self._tasks_for_slicer()):
                models[task.name + kind.SUFFIX] = kind(self.workspace, self.drafter, task)
            self._models = tasks, models
        return self._models[1]

    def _segmenter(self, task: Task) -> Segmenter:
        return Segmenter(self.workspace, self.drafter, task, self._scorer)

    def model_named(self, name: str) -> DraftingTask:
        if name not in self.models:
            raise NotFound(f"There is no model {name!r}. Choose from: {', '.join(self.models)}.")
        return self.models[name]

    def start_training(self, requests: dict[str, Any], *, enqueue: bool) -> tuple[dict[str, Job], dict[str, str]]:
        """Submit a run of each model with its options. Returns the jobs, and why models without labels have none."""
        jobs, left_out = {}, {}
        # What is here can be trained on while the archive is down.
        with suppress(ArchiveFault):
            self.workspace.catch_up(PATIENCE_SECONDS)
        for name, params in requests.items():
            try:
                jobs[name] = self.trainers[self.workspace.tasks.named(name).name].job(params)
            except Conflict as conflict:
                left_out[name] = str(conflict)
        if not jobs:
            raise Conflict(" ".join(left_out.values()))
        with self.auto_training.by_hand():
            for job in jobs.values():
                self.training.submit(job, enqueue=enqueue)
        return jobs, left_out

    def start_batch(self, model: str, images: str | list[str], params: dict[str, Any]) -> Job:
        return self.batches.submit(self._segmenter(self.workspace.tasks.named(model)).batch_job(images, params))

    def start_scoring(self, method: str) -> Job:
        if method != "uncertainty":
            raise NotFound(f"There is no scoring method {method!r}. Choose: uncertainty.")
        return self.scoring.start()

    def _expire_uploads(self) -> None:
        for folders in (self.sessions, self.workspace.dropped, self.workspace.results):
            folders.expire()

    def _return_memory(self) -> None:
        self.drafter.give_way()
        return_free_memory()

    def info(self) -> dict[str, Any]:
        """Return the answer to /info, in a stock server's shape."""
        # Clients show only the first entry of train_stats, so the latest run leads.
        trainers = self.trainers
        latest_first = dict.fromkeys(name for name in (*self.workspace.runs.latest(), *trainers) if name in trainers)
        return {
            "name": NAME,
            "description": DESCRIPTION,
            "version": __version__,
            "device": {"name": str(device_named("auto")), "note": fallback_reason()},
            "labels": self.label_names(),
            "models": {name: model.info() for name, model in self.models.items() if model.is_valid()},
            "trainers": {name: trainer.info() for name, trainer in trainers.items()},
            "strategies": {name: strategy.info() for name, strategy in self.strategies.items()},
            "scoring": {"uncertainty": self.scoring.info()},
            "train_stats": {name: trainers[name].stats() for name in latest_first},
            "datastore": self.datastore.status(),
        }

    def _is_training(self) -> bool:
        return bool(self.training.current) or self.workspace.runs.in_progress()

    def label_names(self) -> list[str]:
        """Return the names of all classes and marks.

        Slicer fills segments and sends clicks only for these. Its Auto-Run takes the model that owns the first.
        """
        return [*names_in_import_order(self._tasks_for_slicer()), *MARKS, BACKGROUND]

    def _tasks_for_slicer(self) -> list[Task]:
        """Return the tasks that have cases first, and of those the one with the most names, or else the most cases."""
        counts = Counter(case.task.name for case in self.workspace.studies.last_catalog.cases.values())
        tasks = self.workspace.tasks.all().values()
        return sorted(tasks, key=lambda task: (not counts[task.name], -len(task.names), -counts[task.name]))

    def start(self) -> None:
        """Begin a server's background work, and tell its admin how it is set up."""
        workspace = self.workspace
        if not self.callers.need_accounts():
            elsewhere = ["--workspace", str(workspace.folder)] if self.options.workspace else []
            logger.info(
                "There are no accounts, so only this machine is answered. To make the first: "
                "vessel-tumor users add %s NAME --role admin",
                shlex.join([str(workspace.location), *elsewhere]),
            )
        if locked := workspace.accounts.locked():
            logger.warning("%d accounts are locked. `vessel-tumor users unlock` opens one.", len(locked))
        if self.options.plain_http is True:
            logger.warning("plain_http is on: passwords and scans may cross the network in the clear.")
        logger.info("The networks run on %s", device_named("auto"))
        self._scorer.start(drafting=self.options.draft_ahead)
        self.auto_training.start()
        self._auto_sending.start()
        PeriodicJob("Removing idle uploads", self._expire_uploads, SECONDS_BETWEEN_SWEEPS).start()
        reuse_free_memory()
        PeriodicJob("Returning free memory", self._return_memory, SECONDS_BETWEEN_SWEEPS).start()
        found = workspace.studies.catalog
        logger.info("%d cases; %d files skipped (`vessel-tumor check` says why)", len(found.cases), len(found.skipped))
        # Or each full collection walks torch and every case's headers, and all requests wait for it.
        gc.freeze()


def started_service(studies: str, conf: dict[str, str], *, serving: bool = True) -> Service:
    """Open the studies. Unless it is `serving`, the service trains and drafts only when asked."""
    share_one_heap()
    use_one_blas_thread()
    options = ServerOptions.parse(conf)
    folder = Path(options.workspace) if options.workspace else None
    require_safe_place(location_of(studies), folder)
    workspace = Workspace(location_of(studies), folder, starters_named(options.starters))
    service = Service(workspace, options)
    if workspace.archive:
        logger.info("The workspace is %s", workspace.folder)
        watch_archive(workspace)
    if serving:
        service.start()
    return service
