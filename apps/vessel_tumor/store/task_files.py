"""The tasks of a workspace: the built-in ones, and the TOML files that a team keeps in its `tasks` folder."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.names import UNKNOWN, sequence_named
from vessel_tumor.store.cases.listing import stamp_of
from vessel_tumor.store.files import replacing
from vessel_tumor.store.stored_files import StoredFiles
from vessel_tumor.tasks import BUILT_IN, Task, parse_task, stands_alone

logger = logging.getLogger(__name__)
Tasks = Mapping[str, Task]
MOST_TASKS = 32


class _Reading(NamedTuple):
    # The files' paths and stamps.
    state: object
    tasks: Tasks
    # Why the files cannot be used. The tasks are then those of the reading before.
    fault: str | None = None


class TaskFiles:
    FILES = (StoredFiles("tasks/*.toml", backup=True),)

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._last: _Reading | None = None
        self._borrowed: dict[str, Task] = {}

    def all(self) -> Tasks:
        """Return the tasks as the files now stand. It is the same object for as long as they do not change.

        While a file is broken, they stay as they were last read. Leaving its task out would give its cases to others.
        """
        return self._reading().tasks

    def fault(self) -> str | None:
        """Return the rule that a file has broken since the tasks were last read. None if all are sound."""
        return self._reading().fault

    def _reading(self) -> _Reading:
        state, last = [(path, stamp_of(path)) for path in self._paths()], self._last
        if last and last.state == state:
            return last
        try:
            _require_few(len(state))
            last = _Reading(state, BUILT_IN | {path.stem: _read(path) for path, _ in state} | self._borrowed)
        except Refusal as refusal:
            if not last:
                raise
            logger.error("%s Until it is mended, the tasks stay as they were.", refusal)
            last = _Reading(state, last.tasks, str(refusal))
        self._last = last
        return last

    def named(self, name: str) -> Task:
        if name not in (tasks := self.all()):
            raise NotFound(f"There is no model {name!r}. Choose from: {', '.join(tasks)}.")
        return tasks[name]

    def borrow(self, task: Task) -> None:
        """Use another workspace's task in this process, unless a file here defines it."""
        if not self.path_of(task.name).exists():
            self._borrowed[task.name] = task
            self._last = None

    def path_of(self, name: str) -> Path:
        return self.folder / f"{name}.toml"

    def _paths(self) -> list[Path]:
        return sorted(self.folder.glob("[!.]*.toml"))

    def write(self, task: Task) -> None:
        """Store a task's file, unless the workspace could then no longer be opened."""
        _require_few(len({*self._paths(), self.path_of(task.name)}))
        _require_known_sequences(task)
        with replacing(self.path_of(task.name)) as path:
            path.write_text(task.text, encoding="utf-8")


def _read(path: Path) -> Task:
    try:
        task = parse_task(path.stem, path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise Refusal(f"The task file {path.name} cannot be used: save it as UTF-8.") from None
    _require_known_sequences(task)
    return task


def _require_few(files: int) -> None:
    if files > MOST_TASKS:
        raise Refusal(f"A workspace may have at most {MOST_TASKS} task files.")


def _require_known_sequences(task: Task) -> None:
    """Refuse sequences that would take scans from the built-in tasks unasked, or leave those none."""
    unusable = f"The task file {task.name}.toml cannot be used"
    if (built_in := BUILT_IN.get(task.name)) and stands_alone(built_in.sequences[0]) != stands_alone(task.sequences[0]):
        raise Refusal(f"{unusable}: the task vessel must keep the sequence tof, and the task tumor cannot have it.")
    for name in task.sequences:
        if (usual := sequence_named(name)) not in (UNKNOWN, name):
            raise Refusal(f"{unusable}: the sequence {name} is called {usual} here.")
