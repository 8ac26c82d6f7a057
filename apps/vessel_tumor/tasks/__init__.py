"""Tasks: what a model segments, in which sequences, and by which method. Each is a TOML file."""

from pathlib import Path

from vessel_tumor.tasks.task import Task, parse_task

__all__ = ["BUILT_IN", "TUMOR", "VESSEL", "Task", "default_task", "parse_task", "stands_alone"]

VESSEL, TUMOR = (
    parse_task(name, Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))
    for name in ("vessel", "tumor")
)
BUILT_IN = {task.name: task for task in (VESSEL, TUMOR)}


def stands_alone(sequence: str) -> bool:
    """Return whether a scan is a case by itself, as an angiogram or an unnamed volume is, and never one of a set."""
    return sequence in ("tof", "unknown")


def default_task(sequence: str) -> Task:
    """Return the built-in task that a scan goes to unless a team's task claims its case."""
    return VESSEL if stands_alone(sequence) else TUMOR
