"""Which task each case belongs to."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.names import UNKNOWN, Spellings
from vessel_tumor.imaging.vocabulary import USUAL_SEQUENCES
from vessel_tumor.store.database import Database
from vessel_tumor.store.labels.records import LabelRecords
from vessel_tumor.tasks import BUILT_IN, Task, default_task


@dataclass(frozen=True, eq=False)
class TaskAssignment:
    tasks: Mapping[str, Task] = field(default_factory=lambda: BUILT_IN)
    # By case id, the name of its stored task.
    stored: Mapping[str, str] = field(default_factory=dict)
    # The ids of the cases that people have saved labels for.
    with_history: Collection[str] = ()
    # For scans from outside the studies: the task that was asked for.
    wanted: Task | None = None

    @classmethod
    def read(cls, database: Database, tasks: Mapping[str, Task]) -> "TaskAssignment":
        with_history = LabelRecords(database).ids_with_history()
        return cls(tasks, dict(database.read("SELECT case_id, task FROM case_tasks")), with_history)

    @cached_property
    def spellings(self) -> Spellings:
        """Each word that a task file gives for a sequence, with that sequence. A new sequence's name is one."""
        found: dict[str, str] = {}
        for task in self.tasks.values():
            found |= {name: name for name in task.sequences if name not in USUAL_SEQUENCES}
            found |= {word: name for name, words in task.spellings.items() for word in words}
        return tuple(found.items())

    def task_of(self, case_id: str, sequences: Collection[str], *, has_label_file: bool = False) -> Task:
        """Return the task of a case with these sequences.

        Saved labels keep a case in its task. Otherwise it goes to the task that claims its id, or else to the built-in
        one, unless a label file was read as another task's before.
        """
        default = self.tasks[default_task(next(iter(sequences))).name]
        if self.wanted:
            return self.wanted if _fits(self.wanted, sequences) else default
        if case_id in self.with_history:
            return self._stored_task(case_id, default)
        claims = [task for task in self.tasks.values() if task.claims(case_id) and _fits(task, sequences)]
        if len(claims) > 1:
            raise Refusal(f"The tasks {claims[0].name} and {claims[1].name} both claim it. Change `cases` in one.")
        if claims:
            return claims[0]
        return self._stored_task(case_id, default) if has_label_file else default

    def _stored_task(self, case_id: str, default: Task) -> Task:
        if (name := self.stored.get(case_id, default.name)) not in self.tasks:
            raise Refusal(f"It was labelled for the task {name}, whose file is gone. Put {name}.toml back.")
        return self.tasks[name]


def _fits(task: Task, sequences: Collection[str]) -> bool:
    """Return whether the task takes some of these sequences. One that has only one also takes an unnamed volume."""
    if UNKNOWN in sequences:
        return len(task.sequences) == 1
    return any(name in sequences for name in task.sequences)
