"""The latest training run of each task, as every process sees it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from vessel_tumor.errors import Busy
from vessel_tumor.store.database import Database
from vessel_tumor.store.files import unless_disk_is_full
from vessel_tumor.store.models.cards import Scores
from vessel_tumor.tasks import Task

DISPLACING_SECONDS = 30
# The words of a run's message that others look for.
NOW_SERVED, NOT_SERVED, AWAITS_ADMIN = "now served", "kept, but not served", "waits for an admin."
KILLED = "Training was killed, or its machine stopped. Ask again to resume it."
Ending = Literal["DONE", "ERROR", "STOPPED"]


class HeldBack(BaseModel):
    """A label that does not train until a reviewer approves it."""

    reason: str
    # The label's `state` when it was read. One that was saved again since has not been judged.
    label: str


class Run(BaseModel):
    status: Literal["RUNNING", "DONE", "ERROR", "STOPPED"] = "RUNNING"
    message: str = "Starting"
    # The share of the time budget that is spent.
    progress: float = 0.0
    seconds: float = 0.0
    steps: int = 0
    training_dice: dict[str, float] = {}
    scores: Scores = {}
    version: str | None = None
    served: bool = False
    notes: list[str] = []
    # By case id.
    held_back: dict[str, HeldBack] = {}

    def line(self) -> str:
        figures = self.scores or (self.training_dice if self.status == "RUNNING" else {})
        dice = ", ".join(f"{name} {value:.2f}" for name, value in figures.items() if value is not None)
        return self.message + (f" ({'held-out' if self.scores else 'training'} Dice: {dice})" if dice else "")


class RunStore:
    def __init__(self, database: Database, lock_file: Path) -> None:
        self._database, self._lock_file = database, lock_file
        # Exists while a run that nobody asked for may go on.
        self.automatic = lock_file.with_suffix(".automatic")
        # By task: a dead trainer's last state, and how it ended. A full disk keeps that from being stored.
        self._ended: dict[str, tuple[Run, Run]] = {}
        self._is_supervising = False

    @contextmanager
    def exclusive(self, wait_seconds: float = 1) -> Iterator[None]:
        """Hold the lock of the one running trainer. The system frees it if the trainer dies."""
        try:
            held = FileLock(self._lock_file).acquire(timeout=wait_seconds)
        except Timeout:
            raise Busy("A training run is already in progress on these studies. Wait for it, or stop it.") from None
        with held:
            yield

    def require_idle(self) -> None:
        with self.exclusive(wait_seconds=0):
            pass

    def displace_automatic(self) -> None:
        """Ask the server to end a run that it started by itself, and wait until it has."""
        with suppress(FileNotFoundError):
            self.automatic.unlink()
            with self.exclusive(DISPLACING_SECONDS):
                pass

    def in_progress(self) -> bool:
        if not any(run.status == "RUNNING" for run in self.latest().values()):
            return False
        try:
            self.require_idle()
        except Busy:
            return True
        return False

    def labels_learned(self, task: Task) -> str | None:
        """Return the state of the labels that need no further run."""
        rows = self._database.read("SELECT labels FROM learned WHERE task = ?", task.name)
        return str(rows[0][0]) if rows else None

    def note_learned(self, task: Task, labels: str) -> None:
        self._database.write("REPLACE INTO learned VALUES (?, ?)", task.name, labels)

    def begin(self, task: Task) -> Run:
        """Record and return a run's first state. The caller holds the lock, so any other unfinished run is dead.

        The last run's held-back labels stay listed until this one has read them.
        """
        last = self.latest().get(task.name)
        run = Run(held_back=last.held_back if last else {})
        with unless_disk_is_full():
            self.record(task, run)
        self._close("ERROR", KILLED, but_for=task.name)
        return run

    @contextmanager
    def supervising(self, task: Task) -> Iterator[None]:
        """Begin a run whose trainer is another process. It counts as alive in this block, even without the lock."""
        self._is_supervising = True
        try:
            with self.exclusive():
                self.begin(task)
            yield
        finally:
            self._is_supervising = False

    def record(self, task: Task, run: Run) -> None:
        self._ended.pop(task.name, None)
        self._database.write("REPLACE INTO runs VALUES (?, ?, ?)", task.name, time.time(), run.model_dump_json())

    def latest(self) -> dict[str, Run]:
        """Return each task's latest run, the most recently active first."""
        rows = self._database.read("SELECT task, state FROM runs ORDER BY updated DESC")
        runs = {task: Run.model_validate_json(state) for task, state in rows}
        return runs | {task: end for task, (last, end) in list(self._ended.items()) if runs.get(task) == last}

    def current(self) -> dict[str, Run]:
        """Return `latest`, in which a run whose trainer was killed has failed."""
        if not self._is_supervising and any(run.status == "RUNNING" for run in self.latest().values()):
            with suppress(Busy), self.exclusive(wait_seconds=0):
                # A run may have begun since the first look.
                if not self._is_supervising:
                    self._close("ERROR", KILLED)
        return self.latest()

    def close_unfinished(self, status: Ending, message: str) -> None:
        """Account for a trainer that died without a word. A live one is left alone."""
        with suppress(Busy), self.exclusive(wait_seconds=0):
            self._close(status, message)

    def _close(self, status: Ending, message: str, but_for: str | None = None) -> None:
        for task, run in self.latest().items():
            if run.status == "RUNNING" and task != but_for:
                closed = run.model_copy(update={"status": status, "message": message})
                self._ended[task] = run, closed
                with unless_disk_is_full():
                    self._database.write("UPDATE runs SET state = ? WHERE task = ?", closed.model_dump_json(), task)
