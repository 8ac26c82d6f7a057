"""Labelled cases, read and checked for training or scoring."""

import hashlib
from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.imaging.tumor_anatomy import has_glioma_classes
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.record import APPROVED
from vessel_tumor.store.labels.reviews import EffectiveLabel
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

WHOLE_BRAIN = 0.8


@dataclass(frozen=True)
class Example:
    scan: Scan
    # On the scan's grid.
    label: Volume
    # Of each sequence as it came, the one that gives the grid first.
    digests: tuple[str, ...] = ()
    # The voxels that a person checked, if not all. The label is empty elsewhere.
    checked: np.ndarray | None = None
    # The classes that the label says nothing of.
    unknown: frozenset[str] = frozenset()
    # The stored label's `state`, from before it was read.
    state: str = ""

    def has_parts(self, task: Task) -> bool:
        """Return whether the inner regions are labelled, and can be seen."""
        return task.parts_need not in self.scan.missing and not is_outline(task, self.label.voxels)

    def regions(self, task: Task) -> list[np.ndarray | None]:
        """Return each region's mask, or None for a region that cannot be learned from this label."""
        inside = [np.isin(np.arange(256), task.values_of(region)) for region in task.regions]
        parts = self.has_parts(task)
        known = [
            (parts or not index) and not self.unknown.issuperset(labels)
            for index, labels in enumerate(task.regions.values())
        ]
        return [table[self.label.voxels] if is_known else None for table, is_known in zip(inside, known, strict=True)]


def labelled_cases(workspace: Workspace, task: Task) -> list[Case]:
    """Return the task's cases with a label that counts, whole or partial."""
    cases = [case for case in workspace.studies.refresh().cases.values() if case.task is task]
    labelled = workspace.reviews.counted(cases)
    return [_fetched_if_possible(workspace, case) for case in cases if case.id in labelled]


def labels_of(workspace: Workspace, task: Task) -> dict[str, EffectiveLabel]:
    return workspace.reviews.counted([case for case in workspace.studies.at_hand.cases.values() if case.task is task])


def label_state(workspace: Workspace, task: Task) -> str:
    """Return a digest that changes when the labels that training would use do."""
    labels = labels_of(workspace, task)
    counted = {(case_id, label.tag) for case_id, label in labels.items()}
    states = sorted((case_id, label.state) for case_id, label in labels.items())
    # An approval lets in a label that was held back.
    states += sorted(
        key for key, verdict in workspace.reviews.verdicts().items() if verdict == APPROVED and key in counted
    )
    return hashlib.sha256(repr(states).encode()).hexdigest()


def _fetched_if_possible(workspace: Workspace, case: Case) -> Case:
    """Fetch a case from the archive. One that stays there is refused when it is read, and the others are used."""
    try:
        return workspace.studies.fetched(case)
    except Refusal:
        return case


def read_example(workspace: Workspace, task: Task, case: Case, like: Task | None = None) -> Example:
    """Read a case with the label that counts. `like` is the task of a version that is to see it, as in `align`."""
    case.require_fit(task)
    if not (counted := workspace.reviews.counted([case]).get(case.id)):
        raise NotFound(f"{case.id} has no label, or a reviewer has flagged it.")
    state, volumes = counted.state, case.read()
    label = workspace.labels.read(case, counted.tag, volumes)
    if label.task is not task:
        raise Refusal(f"Its label is for the {label.task.name} model, but its name does not say which sequence it is.")
    if not task.can_be_empty and label.checked is None and not label.volume.voxels.any():
        raise Refusal("Its label is empty.")
    aligned = align(task, volumes, workspace.alignments, like)
    scan, volume = aligned.scan(case.reference), aligned.carried(label.volume, label.sequence, case.reference)
    aligned.require_room(volume, case.reference)
    checked = None
    if label.checked is not None:
        part = Volume(label.checked.astype(np.uint8), label.volume.grid)
        checked = aligned.carried(part, label.sequence, case.reference).voxels > 0
        volume = Volume(volume.voxels * checked, volume.grid)
    # FSL, for one, names its map of tissue classes t1_seg.
    if has_glioma_classes(task) and np.count_nonzero(volume.voxels) > WHOLE_BRAIN * np.count_nonzero(scan.tissue):
        raise Refusal(f"Its label covers the whole brain, so it is no {task.name} label.")
    digests = tuple(sequence.digest() for sequence in volumes.values())
    return Example(scan, volume, digests, checked, label.unknown, state)
