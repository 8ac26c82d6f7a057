"""Storing a viewer's label: adding checked slices to earlier work, and moving labels between sequences."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from vessel_tumor.annotation.slicer_segments import is_from_stock_module, label_as_meant
from vessel_tumor.annotation.viewer_state import Segments, ViewerState
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.checked import TO_CHECK, frame_checked_slices
from vessel_tumor.imaging.geometry import Volume, resampled, same_voxels
from vessel_tumor.imaging.labels import Label, is_outline
from vessel_tumor.imaging.names import titles
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.record import APPROVED, Info, LabelRecord, annotator_of, from_client
from vessel_tumor.store.labels.submissions import SentDraft
from vessel_tumor.store.labels.tags import FINAL, PARTIAL
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task


def record_label(
    workspace: Workspace, case: Case, tag: str, label: Label, sent: Info, draft: SentDraft | None
) -> tuple[str, Label, list[str]]:
    """Returns the tag and the label as they were stored, and what the annotator should know."""
    annotator, notes = annotator_of(sent), list[str]()
    viewer = ViewerState(workspace.mask_cache, case, annotator)
    record = LabelRecord(annotator, extra=from_client(sent))
    if tag == PARTIAL and label.checked is None:
        raise Refusal(f"The tag {PARTIAL!r} is for labels that say which slices were checked.")
    if label.framed and (last := viewer.last_mask()) and last.facts.get("model_version"):
        # Slicer keeps the marks when a plain draft replaces the corrections under them.
        raise Conflict(
            "A new draft has replaced the label since the slices were suggested. "
            f"Check each dabbed slice again, then clear the segment {TO_CHECK} and submit."
        )
    enable_transfers(workspace)
    if tag not in (FINAL, PARTIAL):
        workspace.submissions.save(case, tag, label, record)
        return tag, label, notes
    is_stock = is_from_stock_module(sent.get("label_info")) and label.task is case.task
    if is_stock:
        label = label_as_meant(viewer, label)
    stored = label
    with workspace.submissions.lock(case):
        if label.checked is not None:
            notes.append("Only the checked slices count.")
            if earlier := label_to_build_on(workspace, case):
                # As it came, for merging may leave part of it out, or be refused.
                workspace.labels.keep_in_history(case, PARTIAL, label, LabelRecord(annotator))
                stored = _merged(workspace, case, earlier, label)
                notes.append("They were added to the case's label.")
            tag = FINAL if stored.checked is None else PARTIAL
        workspace.submissions.save(case, tag, label, record, stored, draft)
    shown = label.volume.voxels
    if label.checked is not None and "checked_slices" not in sent:
        # Slicer still holds the dabs, and only the answer to a click on a framed mask clears them.
        shown = frame_checked_slices(label.task, shown, label.checked)
    viewer.take_back(Volume(shown, label.volume.grid), label.sequence)
    if is_stock and label.covered is not None:
        viewer.note_segments(Segments(label.volume.voxels, label.covered), label.sequence, label.volume.grid)
    counted = workspace.reviews.counted([case]).get(case.id)
    if counted and counted.tag != tag and workspace.reviews.verdicts().get((case.id, counted.tag)) == APPROVED:
        notes.append(f"The approved label {counted.tag} still counts, until a reviewer approves this one.")
    return tag, stored, notes


def enable_transfers(workspace: Workspace) -> None:
    """Let the store compare labels that were drawn on different sequences."""
    workspace.submissions.transfer = partial(_transfer, workspace.alignments)


def transfer_label(workspace: Workspace, case: Case, label: Label, sequence: str) -> Label:
    """Returns the label on another of the case's sequences."""
    return _transfer(workspace.alignments, case, label, sequence)


def _transfer(alignments: Path, case: Case, label: Label, sequence: str) -> Label:
    if label.sequence == sequence:
        return label
    aligned, grid = align(case.task, case.read(), alignments), case.grids[sequence]

    def moved(voxels: np.ndarray) -> Volume:
        return resampled(
            aligned.carried(Volume(voxels, label.volume.grid), label.sequence, sequence), grid, labels=True
        )

    checked = None if label.checked is None else moved(label.checked.astype(np.uint8)).voxels > 0
    return replace(label, volume=moved(label.volume.voxels), sequence=sequence, checked=checked)


def label_to_build_on(workspace: Workspace, case: Case) -> Label | None:
    """Returns the label that counts or, if that is approved, any newer work. One that cannot be read is none."""
    if not (counted := workspace.reviews.counted([case]).get(case.id)):
        return None
    newer = workspace.reviews.counted([case], approvals=False).get(case.id, counted)
    old, new = (workspace.labels.records.get(case.id, one.tag) for one in (counted, newer))
    with suppress(Refusal):
        label = workspace.labels.read(case, newer.tag if new.is_newer_than(old) else counted.tag)
        return label if label.task is case.task else None
    return None


def _merged(workspace: Workspace, case: Case, earlier: Label, label: Label) -> Label:
    """Returns the earlier label with the newly checked slices in place of its own."""
    new, task, grid = transfer_label(workspace, case, label, earlier.sequence), earlier.task, earlier.volume.grid
    assert new.checked is not None and label.checked is not None
    unmoved = same_voxels(label.volume.grid, grid) and np.array_equal(
        resampled(Volume(label.checked, label.volume.grid), grid, labels=True).voxels, new.checked
    )
    if not unmoved or label.task is not task:
        raise Conflict(
            f"{case.id} has a label on the {titles([earlier.sequence])}, whose slices are not these. "
            "Open the case on that sequence, or submit the whole scan."
        )
    kept = ~new.checked if earlier.checked is None else earlier.checked & ~new.checked
    voxels, known = np.where(kept, earlier.volume.voxels, new.volume.voxels), kept | new.checked
    if is_outline(task, voxels) and np.isin(voxels, list(task.labels.values())).any():
        raise Conflict(
            f"One of this label and the one that {case.id} has is an outline, and the other has classes. "
            "Label these slices in the same way, or submit the whole scan."
        )
    return replace(
        new,
        volume=Volume(voxels, grid),
        checked=None if known.all() else known,
        unknown=_unknown(task, voxels, earlier, new),
    )


def _unknown(task: Task, voxels: np.ndarray, *parts: Label) -> frozenset[str]:
    """Returns the classes that a merged label says nothing of, and refuses if part of it draws one."""
    unknown = frozenset().union(*(part.unknown for part in parts))
    if drawn := [name for name in unknown if (voxels == task.labels[name]).any()]:
        raise Conflict(f"The case's label is older than the class {drawn[0]}. Check the whole scan, and submit that.")
    return unknown
