"""Storing a person's label with its story: the draft it began from, earlier checked slices, and others' labels."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.checked import TO_CHECK, canonical_planes, framed, marked_names, whole_slices
from vessel_tumor.imaging.geometry import Volume, resampled, same_voxels
from vessel_tumor.imaging.labels import Label, is_outline
from vessel_tumor.imaging.names import titles
from vessel_tumor.learning.metrics import overlap_of
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.store.cases.case import Case
from vessel_tumor.store.labels.record import APPROVED, Info, annotator_of, author_of, from_client
from vessel_tumor.store.labels.tags import FINAL, PARTIAL, SET_ASIDE
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

# Two people who submit one case at once must each see the other's label.
_turns = [threading.Lock() for _ in range(64)]


def record_label(workspace: Workspace, case: Case, tag: str, label: Label, sent: Info) -> tuple[str, Label, list[str]]:
    """Gives the tag and the label as they were stored, and what the annotator should know."""
    annotator, notes, stored = annotator_of(sent), list[str](), label
    viewer, info = ViewerState(workspace.mask_cache, case, annotator), from_client(sent) | {"annotator": annotator}
    if tag == PARTIAL and label.checked is None:
        raise Refusal(f"The tag {PARTIAL!r} is for labels that say which slices were checked.")
    if label.framed and (last := viewer.shown()) and last.facts.get("model_version"):
        # Slicer keeps the marks when a plain draft replaces the corrections under them.
        raise Conflict(
            "A new draft has replaced the label since the slices were suggested. "
            f"Check each dabbed slice again, then clear the segment {TO_CHECK} and submit."
        )
    with _turns[hash(case.id) % len(_turns)]:
        info["agreement"] = list(_agreements(workspace, case, label, annotator))
        if tag not in (FINAL, PARTIAL):
            workspace.labels.save(case, tag, label, info)
            return tag, label, notes
        info |= _against_draft(workspace, viewer, label)
        if label.checked is not None:
            notes.append("Only the checked slices count.")
            if earlier := label_to_build_on(workspace, case):
                # As it came, for merging may leave part of it out, or be refused.
                workspace.labels.keep_in_history(case, PARTIAL, label, {"annotator": annotator})
                stored = _merged(workspace, case, earlier, label)
                notes.append("They were added to the case's label.")
            tag = FINAL if stored.checked is None else PARTIAL
        workspace.labels.save(case, tag, stored, info)
    held = workspace.reservations.current().get(case.id)
    # A few slices from a colleague do not finish the case, so it must not go to a third person meanwhile.
    if tag == FINAL or not (held and held.annotator and annotator) or held.annotator == annotator:
        workspace.reservations.release(case.id)
    shown = label.volume.voxels
    if label.checked is not None and "checked_slices" not in sent:
        # Slicer still holds the dabs, and only the answer to a click on a framed mask clears them.
        shown = framed(shown, whole_slices(label.checked, 2), marked_names(label.task)[TO_CHECK])
    viewer.take_back(Volume(shown, label.volume.grid), label.sequence)
    counted = workspace.reviews.counted([case]).get(case.id)
    if counted and counted.tag != tag and workspace.reviews.verdicts().get((case.id, counted.tag)) == APPROVED:
        notes.append(f"The approved label {counted.tag} still counts, until a reviewer approves this one.")
    return tag, stored, notes


def transfer_label(workspace: Workspace, case: Case, label: Label, sequence: str) -> Label:
    """The label on another of the case's sequences."""
    if label.sequence == sequence:
        return label
    aligned, grid = align(case.task, case.read(), workspace.alignments), case.grids[sequence]

    def moved(voxels: np.ndarray) -> Volume:
        return resampled(
            aligned.carried(Volume(voxels, label.volume.grid), label.sequence, sequence), grid, labels=True
        )

    checked = None if label.checked is None else moved(label.checked.astype(np.uint8)).voxels > 0
    return replace(label, volume=moved(label.volume.voxels), sequence=sequence, checked=checked)


def label_to_build_on(workspace: Workspace, case: Case) -> Label | None:
    """The label that counts or, if that is approved, any newer work. One that cannot be read is none."""
    if not (counted := workspace.reviews.counted([case]).get(case.id)):
        return None
    newer = workspace.reviews.counted([case], approvals=False).get(case.id, counted)
    since = [workspace.labels.info(case, one.tag).get("saved_at", "") for one in (counted, newer)]
    with suppress(Refusal):
        label = workspace.labels.read(case, newer.tag if since[1] > since[0] else counted.tag)
        return label if label.task is case.task else None
    return None


def _merged(workspace: Workspace, case: Case, earlier: Label, label: Label) -> Label:
    """What was checked before stays, voxel for voxel, but where it has been checked again."""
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
    """The classes that a merged label says nothing of. One that is drawn in part of it cannot be left unsaid."""
    unknown = frozenset().union(*(part.unknown for part in parts))
    if drawn := [name for name in unknown if (voxels == task.labels[name]).any()]:
        raise Conflict(f"The case's label is older than the class {drawn[0]}. Check the whole scan, and submit that.")
    return unknown


def _against_draft(workspace: Workspace, viewer: ViewerState, label: Label) -> Info:
    sent, case = viewer.draft(), viewer.case
    if not sent or label.task is not case.task:
        return {"draft": None}
    try:
        draft = transfer_label(workspace, case, Label(label.task, sent.volume, sent.sequence), label.sequence).volume
    except Refusal:
        return {"draft": None}
    overlap = overlap_of(label.task, draft.voxels, label.volume.voxels, label.checked)
    slices = None if label.checked is None else canonical_planes(Volume(label.checked, label.volume.grid))
    change = {
        "voxels": overlap.differing,
        "share": round(overlap.differing / max(1, overlap.marked), 4),
        "dice": overlap.dice(),
        "slices": slices and sum(map(len, slices)),
    }
    return {"draft": {"model_version": sent.facts["model_version"], "digest": sent.volume.digest()}, "change": change}


def _agreements(workspace: Workspace, case: Case, label: Label, annotator: str) -> Iterator[Info]:
    """With each other person's latest label, where both checked."""
    labels = workspace.labels
    tags = [tag for tag in labels.tags() if tag.startswith(SET_ASIDE)]
    latest = {author_of(labels.info(case, tag)): tag for tag in (*tags, PARTIAL, FINAL) if labels.find([case], tag)}
    for other, tag in latest.items():
        with suppress(Refusal):
            if other == annotator or (theirs := labels.read(case, tag)).task is not label.task:
                continue
            theirs = transfer_label(workspace, case, theirs, label.sequence)
            masks = [mask for mask in (theirs.checked, label.checked) if mask is not None]
            both = np.logical_and.reduce(masks) if masks else None
            if both is None or both.any():
                dice = overlap_of(label.task, theirs.volume.voxels, label.volume.voxels, both).dice()
                yield {"annotator": other, "dice": dice}
