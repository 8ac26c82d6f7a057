"""Starting a training run once new labels have been followed by some quiet minutes."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from vessel_tumor.errors import Busy, Refusal
from vessel_tumor.options import ServerOptions
from vessel_tumor.server.background.jobs import Job, JobQueue
from vessel_tumor.server.background.scheduler import PeriodicJob
from vessel_tumor.server.monailabel.training import TrainingTask
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import label_state

logger = logging.getLogger(__name__)
TICK_SECONDS = 0.5
# Looking at the labels takes at most one part in this many of the time.
REST_FACTOR = 50


class AutoTraining:
    def __init__(
        self,
        workspace: Workspace,
        trainers: Callable[[], Mapping[str, TrainingTask]],
        queue: JobQueue,
        options: ServerOptions,
    ) -> None:
        self._workspace, self._trainers, self._queue, self._options = workspace, trainers, queue, options
        self._lock = threading.Lock()
        # The run that it started, with its task and the labels that it was for.
        self._own: tuple[Job, Task, str] | None = None
        # By task: the labels as last seen, and since when it has been quiet.
        self._labels: dict[str, str] = {}
        self._quiet_since: dict[str, float] = {}
        self._rested = 0.0

    def start(self) -> None:
        runs, tasks = self._workspace.runs, self._workspace.tasks
        runs.automatic.unlink(missing_ok=True)
        if self._options.auto_train:
            self._note_label_changes()
            for name, labels in self._labels.items():
                # Labels that were there before the server ever was are not new.
                if runs.labels_learned(tasks.named(name)) is None:
                    with unless_disk_is_full():
                        runs.note_learned(tasks.named(name), labels)
            PeriodicJob("Looking for new labels", self.tick, TICK_SECONDS).start()

    @contextmanager
    def by_hand(self) -> Iterator[None]:
        """Stop any automatic run, and start none within this block, so that a person's run can be submitted."""
        with self._lock:
            self._workspace.runs.automatic.unlink(missing_ok=True)
            self._settle_own_run()
            yield

    def tick(self) -> None:
        with self._lock:
            self._settle_own_run()
        if (started := time.monotonic()) >= self._rested:
            self._note_label_changes()
            self._rested = time.monotonic() + REST_FACTOR * (time.monotonic() - started)
            with self._lock:
                self._start_if_due()

    def _note_label_changes(self) -> None:
        by_hand = not self._own and (self._queue.current or self._workspace.runs.in_progress())
        for name, task in self._workspace.tasks.all().items():
            labels = label_state(self._workspace, task)
            if by_hand or labels != self._labels.get(name):
                self._labels[name], self._quiet_since[name] = labels, time.monotonic()

    def _settle_own_run(self) -> None:
        """Stop the automatic run if it was displaced. Once it is over, record which labels it learned."""
        if not self._own:
            return
        job, task, labels = self._own
        runs = self._workspace.runs
        if displaced := not runs.automatic.exists():
            job.stopping.set()
            job.finished.wait()
            self._quiet_since = dict.fromkeys(self._quiet_since, time.monotonic())
        if job.finished.is_set():
            # A run that failed, or that someone stopped, is not tried again on the same labels.
            if not displaced and self._labels[task.name] == labels:
                runs.note_learned(task, labels)
            runs.automatic.unlink(missing_ok=True)
            self._own = None

    def _start_if_due(self) -> None:
        # A run's own process reads the task files anew, and a run that failed is not tried again.
        if self._workspace.tasks.fault():
            return
        runs, tasks = self._workspace.runs, self._workspace.tasks.all()
        for name in sorted(tasks.keys() & self._labels.keys(), key=lambda name: (self._quiet_since[name], name)):
            task, labels = tasks[name], self._labels[name]
            quiet = time.monotonic() - self._quiet_since[name] >= 60 * self._options.quiet_minutes
            if self._own or not quiet or labels == runs.labels_learned(task):
                continue
            try:
                served = self._workspace.versions.served(task)
                options = {"minutes": self._options.train_minutes, "recipe": served and served.card.recipe_name}
                job = self._trainers()[name].job(options, automatic=True)
                self._own = self._queue.submit(job), task, labels
            except Busy:
                return
            except Refusal:
                runs.note_learned(task, labels)
            else:
                runs.automatic.touch()
                logger.info("Training %s on its new labels", name)
