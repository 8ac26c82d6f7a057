"""Working on a draft with the model's help: suggested slices and clicks."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from vessel_tumor.annotation.clicks.correction import correct_labels
from vessel_tumor.annotation.provenance import label_to_build_on, transfer_label
from vessel_tumor.annotation.suggested_slices import doubt_per_slice, suggest
from vessel_tumor.annotation.viewer_state import Click, ViewerState
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.checked import MARKS, TO_CHECK, marked_names, whole_slices
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.labels import Label, is_outline, read_label
from vessel_tumor.imaging.legends import slicer_legend
from vessel_tumor.inference.drafts import evidence_of
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.store.labels.mask_cache import CachedMask
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import labels_of

BACKGROUND = "background"
MOST_CLICKS = 200
_POINTS = TypeAdapter(list[tuple[FiniteFloat, FiniteFloat, FiniteFloat]])


@dataclass(frozen=True)
class EditingSession:
    """One annotator's work on one case. Masks and points lie on `grid`, as the viewer holds the scan."""

    workspace: Workspace
    viewer: ViewerState
    draft: Segmentation
    grid: Grid
    # Whether the case is among the studies, and so may have labels.
    stored: bool

    @property
    def task(self) -> Task:
        return self.draft.label.task

    def showing(self, voxels: np.ndarray) -> Segmentation:
        """Return the draft with these voxels as its mask."""
        unknown = frozenset(name for name in self.draft.label.unknown if not (voxels == self.task.labels[name]).any())
        label = replace(self.draft.label, volume=Volume(voxels, self.grid), unknown=unknown)
        names = label.names if voxels.any() else label.notes["labels"]
        return replace(self.draft, label=replace(label, notes=label.notes | {"labels": names}))

    def on_viewer_grid(self, label: Label) -> Label:
        """Resample a label from any of the case's sequences onto the viewer's grid."""
        label = transfer_label(self.workspace, self.viewer.case, label, self.draft.label.sequence)
        checked = label.checked
        if checked is not None:
            checked = resampled(Volume(checked, label.volume.grid), self.grid, labels=True).voxels
        return replace(label, volume=resampled(label.volume, self.grid, labels=True), checked=checked)

    def correct(self, mask: np.ndarray, *steps: Mapping[int, np.ndarray]) -> np.ndarray:
        """Return the mask as corrected by each step in turn. A step holds voxel indices by class value."""
        evidence = evidence_of(self.draft)
        turn = np.linalg.inv(evidence.grid.affine) @ self.grid.affine
        turned = [
            {value: np.rint(apply_affine(turn, points)).astype(int) for value, points in step.items() if len(points)}
            for step in steps
        ]
        before = resampled(Volume(mask, self.grid), evidence.grid, labels=True).voxels
        after = correct_labels(self.task, evidence, before, turned)
        # Every later step reads the mask in the file's order.
        return np.asfortranarray(resampled(Volume(after, evidence.grid), self.grid, labels=True).voxels)


def suggest_slices(session: EditingSession, count: int) -> tuple[np.ndarray, list[int], list[int]]:
    """Return the draft under what people have checked so far; the slices to check next; and those checked before."""
    mask = session.on_viewer_grid(session.draft.label).volume.voxels
    checked: list[int] = []
    labels_so_far = 0
    if session.stored:
        workspace, task = session.workspace, session.task
        labels_so_far = len(labels_of(workspace, task))
        if earlier := label_to_build_on(workspace, session.viewer.case):
            earlier = session.on_viewer_grid(earlier)
            alike = is_outline(task, earlier.volume.voxels) == is_outline(task, mask) or not earlier.volume.voxels.any()
            if earlier.checked is None or not alike:
                mask = earlier.volume.voxels
            else:
                mask = np.where(earlier.checked, earlier.volume.voxels, mask)
            checked = [] if earlier.checked is None else whole_slices(earlier.checked, 2)
    axis, direction = orientations.io_orientation(session.grid.affine)[2].astype(int)
    doubt = doubt_per_slice(session.task, evidence_of(session.draft), axis)[:, ::direction]
    # Asking again gives the same slices, until some have been checked.
    random = np.random.default_rng([zlib.crc32(session.draft.label.notes["scan"][1].encode()), len(checked)])
    return mask, suggest(doubt, count, checked, labels_so_far, random), checked


def apply_clicks(
    session: EditingSession, params: Mapping[str, Any], current: Path | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask as corrected by a request's clicks, and the frames that it was shown with.

    `params` holds voxel indices under each label's name. Without the `current` mask, the last one shown is used.
    """
    task = session.task
    clicks = _parse_clicks(params, session)
    if current:
        legend = slicer_legend(params.get("label_info"))
        mask = read_label(current, [task], {"": session.grid}, stated=legend).volume.voxels
    else:
        own = session.draft.label
        shown = session.viewer.last_mask() or CachedMask(own.volume, own.sequence, {})
        mask = session.on_viewer_grid(Label(task, shown.volume, shown.sequence)).volume.voxels
        clicks = [click for click in clicks if click not in shown.facts.get("spent", ())]
        # A request lists its clicks by label, so only the request before it tells which came first.
        earlier = shown.facts.get("clicks", [])
        clicks.sort(key=lambda click: earlier.index(click) if click in earlier else len(earlier))
        session.viewer.note_clicks(shown, clicks)
    frames = mask == marked_names(task)[TO_CHECK]
    mask = mask * ~frames
    steps = []
    values = {name: value_to_paint(session, mask, str(name)) for name in {name for name, *_ in clicks}}
    for name, *voxel in clicks:
        # Among classes, a click on the whole tumour only says that the voxel is not background.
        if name not in task.outline or not mask[tuple(map(int, voxel))]:
            steps.append({values[name]: np.array([voxel])})
    return session.correct(mask, *steps), frames


def _parse_clicks(params: Mapping[str, Any], session: EditingSession) -> list[Click]:
    task, grid = session.task, session.grid
    classes = [name for one in session.workspace.tasks.all().values() for name in one.names]
    sent = {name: params.get(name) for name in (BACKGROUND, *MARKS, *classes)}
    if params.get("foreground"):
        # As viewers send them for a deepgrow model.
        default = next(iter(task.names)) if len(task.names) == 1 else "foreground"
        sent[str(params.get("label") or default)] = params["foreground"]
    clicks: list[Click] = []
    for name, listed in sent.items():
        if not listed:
            continue
        if name not in (BACKGROUND, *task.names):
            raise Refusal(f"A click on {name!r} means nothing here. Click on: {', '.join(task.names)}, {BACKGROUND}.")
        try:
            points = np.rint(_POINTS.validate_python(listed))
        except ValidationError:
            raise Refusal(f"The clicks on {name!r} must be a list of voxels, such as [[120, 98, 70]].") from None
        outside = points[((points < 0) | (points >= grid.shape)).any(1)]
        if len(outside):
            place = ", ".join(f"{index:g}" for index in outside[0])
            raise Refusal(f"The click on {name} at voxel ({place}) lies outside the scan. Delete that point.")
        clicks += [[name, *voxel] for voxel in points.astype(int).tolist()]
    if len(clicks) > MOST_CLICKS:
        raise TooLarge(f"A request may carry at most {MOST_CLICKS} clicks. Submit the label, then clear the points.")
    return clicks


def value_to_paint(session: EditingSession, mask: np.ndarray, name: str) -> int:
    if name == BACKGROUND:
        return 0
    task = session.task
    outline = session.showing(mask).label.notes["labels"] == task.outline
    if name in task.outline:
        return task.outline[name] if outline else task.shell_value(name)
    if outline:
        raise Refusal(f"This mask is an outline with no classes, so use {next(iter(task.outline))}, not {name}.")
    return task.labels[name]
