"""Storing a person's label with its story: the draft it began from, earlier checked slices, and others' labels."""

import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.checked import canonical_planes
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.labels import Label, is_outline
from vessel_tumor.imaging.names import titles
from vessel_tumor.learning.metrics import compared
from vessel_tumor.workflows.alignment import align
from vessel_tumor.workspace.cases import Case
from vessel_tumor.workspace.label_info import APPROVED, Info, annotator_of, author_of, from_client
from vessel_tumor.workspace.labels import FINAL, PARTIAL, SET_ASIDE
from vessel_tumor.workspace.shelf import Shelved
from vessel_tumor.workspace.workspace import Workspace

# Two people who submit one case at once must each see the other's label.
_turns = [threading.Lock() for _ in range(64)]


def record_label(workspace: Workspace, case: Case, tag: str, label: Label, sent: Info) -> tuple[str, Label, list[str]]:
    """Gives the tag and the label as they were stored, and what the annotator should know."""
    annotator, notes = annotator_of(sent), []
    info = from_client(sent) | {"annotator": annotator}
    if tag == PARTIAL and label.checked is None:
        raise Refusal(f"The tag {PARTIAL!r} is for labels that say which slices were checked.")
    with _turns[hash(case.id) % len(_turns)]:
        info["agreement"] = list(_agreements(workspace, case, label, annotator))
        submitted = tag in (FINAL, PARTIAL)
        if submitted:
            info |= _against_draft(workspace, case, label, annotator)
        stored = label
        if submitted and label.checked is not None:
            stored = _with_earlier_slices(workspace, case, label)
            tag = FINAL if stored.checked is None else PARTIAL
            notes.append(
                "Only the checked slices count."
                if stored is label
                else "The checked slices were added to the case's label."
            )
            if not np.array_equal(stored.volume.voxels, label.volume.voxels):
                workspace.labels.keep_in_history(case, tag, label, {"annotator": annotator})
        workspace.labels.save(case, tag, stored, info)
    if submitted:
        workspace.reservations.release(case.id)
        workspace.shelf.put(case, "shown", annotator, Shelved(label.volume, label.sequence, {}))
        counted = workspace.reviews.counted([case]).get(case.id)
        if counted and counted.tag != tag and workspace.reviews.verdicts().get((case.id, counted.tag)) == APPROVED:
            notes.append(f"The approved label {counted.tag} still counts, until a reviewer approves this one.")
    return tag, stored, notes


def note_sent(workspace: Workspace, case: Case, annotator: str | None, mask: Label) -> None:
    """So that clicks go on from this mask and, if it is a draft, the label that comes back can name it.

    `annotator` is None for a download.
    """
    own, version = resampled(mask.volume, case.grids[mask.sequence], labels=True), mask.notes.get("model_version")
    if version:
        workspace.labels.note_draft(case, mask)
    facts = {"model_version": version, "downloaded": annotator is None}
    workspace.shelf.put(
        case, ("sent", "shown") if version else "shown", annotator or "", Shelved(own, mask.sequence, facts)
    )


def carried(workspace: Workspace, case: Case, label: Label, sequence: str) -> Label:
    """The label on another of the case's sequences."""
    if label.sequence == sequence:
        return label
    aligned, grid = align(case.task, case.read(), workspace.alignments), case.grids[sequence]

    def moved(voxels: np.ndarray) -> Volume:
        return resampled(
            aligned.carried(Volume(voxels, label.volume.grid), label.sequence, sequence), grid, labels=True
        )

    checked = None if label.checked is None else moved(label.checked.astype(np.uint8)).voxels > 0
    return Label(label.task, moved(label.volume.voxels), sequence, label.notes, checked)


def counted_label(workspace: Workspace, case: Case) -> Label | None:
    """A label that cannot be read counts for nothing."""
    with suppress(Refusal):
        if counted := workspace.reviews.counted([case]).get(case.id):
            return workspace.labels.read(case, counted.tag)
    return None


def _with_earlier_slices(workspace: Workspace, case: Case, label: Label) -> Label:
    """What was checked before stays, but where it has been checked again."""
    if not (earlier := counted_label(workspace, case)) or earlier.task is not label.task:
        return label
    assert label.checked is not None
    moved, task, grid = carried(workspace, case, earlier, label.sequence), label.task, label.volume.grid
    kept = ~label.checked if moved.checked is None else moved.checked & ~label.checked
    known = kept | label.checked
    if not canonical_planes(Volume(known, grid)):
        raise Conflict(
            f"{case.id} has slices that were checked on {titles([earlier.sequence])}, which lie across these. "
            "Open the case on that sequence."
        )
    voxels = np.where(kept, moved.volume.voxels, label.volume.voxels)
    if is_outline(task, voxels) and np.isin(voxels, list(task.labels.values())).any():
        raise Conflict(
            f"One of this label and the one that {case.id} has is an outline, and the other has classes. "
            "Label these slices in the same way, or submit the whole scan."
        )
    return replace(label, volume=Volume(voxels, grid), checked=None if known.all() else known)


def _against_draft(workspace: Workspace, case: Case, label: Label, annotator: str) -> Info:
    sent = workspace.shelf.of_annotator(case, "sent", annotator)
    if not sent or label.task is not case.task:
        return {"draft": None}
    try:
        draft = carried(workspace, case, Label(label.task, sent.volume, sent.sequence), label.sequence).volume
    except Refusal:
        return {"draft": None}
    overlap = compared(label.task, draft.voxels, label.volume.voxels, label.checked)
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
            theirs = carried(workspace, case, theirs, label.sequence)
            masks = [mask for mask in (theirs.checked, label.checked) if mask is not None]
            both = np.logical_and.reduce(masks) if masks else None
            if both is None or both.any():
                dice = compared(label.task, theirs.volume.voxels, label.volume.voxels, both).dice()
                yield {"annotator": other, "dice": dice}
