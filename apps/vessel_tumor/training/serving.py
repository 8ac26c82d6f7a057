"""Changing which version is served. A run, the web page and the command all come through here."""

import torch

from vessel_tumor.inference.segment import model_of
from vessel_tumor.store.models.versions import Version, VersionStore
from vessel_tumor.tasks import Task


def promote(versions: VersionStore, task: Task, name: str, instead_of: str | None) -> Version:
    """Serve a version, unless another than `instead_of` is served by now. That is None if there was none."""
    version = _in_working_order(versions.get(task, name), task)
    versions.serve(task, version.id, still_served=lambda served_id: served_id == instead_of)
    return version


def roll_back(versions: VersionStore, task: Task, expected: tuple[str, str] | None = None) -> Version:
    """Serve what was served before. `expected` are the ids of the served version and of that one."""
    if previous := versions.previous_id(task):
        _in_working_order(versions.get(task, previous), task)
    return versions.roll_back(task, expected)


def _in_working_order(version: Version, task: Task) -> Version:
    """Refuse a version whose weights are damaged, or that paints a class which the task has lost."""
    model_of(version, torch.device("cpu"), task)
    return version
