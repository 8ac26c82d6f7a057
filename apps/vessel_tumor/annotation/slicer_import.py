"""The order of the labels in /info. Slicer's Import Label gives a file's value n the n-th, whatever the task."""

from collections.abc import Sequence

from vessel_tumor.imaging.classes import meaning_of
from vessel_tumor.tasks import Task
from vessel_tumor.tasks.schema import fold_class_name


def names_in_import_order(tasks: Sequence[Task]) -> list[str]:
    """Return all the tasks' names, so that no value of a mask is imported as another of its task's classes.

    A value gets its own name, or one that its task refuses in a submission. The earlier tasks get theirs first.
    """
    names: list[str] = []
    for value in range(1, max(len(task.names) for task in tasks) + 1):
        own = {task: name for task in tasks for name, its_value in task.names.items() if its_value == value}
        safe = (name for name in own.values() if not any(_is_misread(name, task, own[task]) for task in own))
        names.append(next((name for name in safe if name not in names), f"Imported {value}: rename it"))
    return [*dict.fromkeys([*names, *(name for task in tasks for name in task.names)])]


def _is_misread(name: str, task: Task, meant: str) -> bool:
    """Return whether the task would take a segment of this name for something other than what is meant."""
    if fold_class_name(name) in map(fold_class_name, task.outline_names):
        return meant not in task.outline
    return meaning_of(task, name) not in (None, meant)
