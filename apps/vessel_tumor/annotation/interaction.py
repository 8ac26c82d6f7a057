"""Working on a draft with the model's help: suggested slices, clicks and scribbles."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from nibabel import orientations
from nibabel.affines import apply_affine
from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError
from scipy import ndimage

from vessel_tumor.annotation.clicks.correction import correct_labels
from vessel_tumor.annotation.provenance import label_to_build_on, transfer_label
from vessel_tumor.annotation.suggested_slices import doubt_per_slice, suggest
from vessel_tumor.annotation.viewer_state import Click, ViewerState
from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.checked import MARKS, TO_CHECK, marked_names, whole_slices
from vessel_tumor.imaging.formats import read_header, read_voxels
from vessel_tumor.imaging.geometry import Grid, Volume, resampled, same_voxels
from vessel_tumor.imaging.labels import (
    Label,
    classes_of,
    is_outline,
    meaning_of,
    named_masks,
    read_label,
    slicer_legend,
)
from vessel_tumor.inference.drafts import evidence_of
from vessel_tumor.inference.segment import Segmentation
from vessel_tumor.store.labels.mask_cache import CachedMask
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import labels_of

BACKGROUND = "background"
ADDING, ERASING = "foreground_scribbles", "background_scribbles"
MOST_CLICKS = 200
MOST_SCRIBBLED_VOXELS = 500_000
_POINTS = TypeAdapter(list[tuple[FiniteFloat, FiniteFloat, FiniteFloat]])
_BOX = TypeAdapter(Annotated[list[int], Field(min_length=6, max_length=6)])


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
        return resampled(Volume(after, evidence.grid), self.grid, labels=True).voxels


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
    doubt = doubt_per_slice(evidence_of(session.draft), axis)[:, ::direction]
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
    values = {name: _value_to_paint(session, mask, str(name)) for name in {name for name, *_ in clicks}}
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


def _value_to_paint(session: EditingSession, mask: np.ndarray, name: str) -> int:
    if name == BACKGROUND:
        return 0
    task = session.task
    outline = session.showing(mask).label.notes["labels"] == task.outline
    if name in task.outline:
        return task.outline[name] if outline else task.shell_value(name)
    if outline:
        raise Refusal(f"This mask is an outline with no classes, so use {next(iter(task.outline))}, not {name}.")
    return task.labels[name]


def apply_scribbles(session: EditingSession, params: Mapping[str, Any], file: Path | None) -> np.ndarray:
    """Return the chosen segment as corrected by scribbles, as 0 and 1.

    `file` holds all of Slicer's segments, the scribbles too.
    """
    task = session.task
    chosen = str(params.get("selected_label_name"))
    name = meaning_of(task, chosen)
    if not name or name not in task.names:
        raise Refusal(f"Scribbles on {chosen!r} mean nothing here. Choose one of: {', '.join(task.names)}.")
    if not file:
        raise Refusal("Send the segments and the scribbles as the file `label`.")
    mask, adding, erasing, frames = _read_scribbles(session, file, params.get("label_info"))
    if not (count := np.count_nonzero(adding | erasing)):
        raise Refusal("There is no scribble. Paint on what is missed or false first.")
    if count > MOST_SCRIBBLED_VOXELS:
        raise TooLarge(f"Scribbles may cover at most {MOST_SCRIBBLED_VOXELS:,} voxels.")
    _fill_beneath(mask, adding | erasing)
    value = _value_to_paint(session, mask, name)
    if value != task.names[name]:
        raise Refusal(f"This mask has classes, so scribble on one of: {', '.join(task.labels)}.")
    box = _parse_roi(params.get("roi"))
    found = mask == value
    result = session.correct(mask, {value: np.argwhere(adding), 0: np.argwhere(erasing)})
    found[box] = result[box] == value
    mask[mask == value] = 0
    mask[found] = value
    mask[frames & (mask == 0)] = marked_names(task)[TO_CHECK]
    session.viewer.take_back(Volume(mask, session.grid), session.draft.label.sequence)
    return found.astype(np.uint8)


def _read_scribbles(session: EditingSession, file: Path, label_info: Any) -> Sequence[np.ndarray]:
    """Return the classes, the two kinds of scribble, and the frames."""
    header = read_header(file)
    if header.channels > 1 or not same_voxels(header.grid, session.grid):
        raise Refusal(
            f"The scribbles belong to another scan: they have {header.grid}, and the scan has {session.grid}."
        )
    try:
        legend = [(str(entry["name"]), [int(entry["id"])]) for entry in label_info]
    except (TypeError, KeyError, ValueError, OverflowError):
        raise Refusal('label_info must give each value a name, such as [{"name": "edema", "id": 1}].') from None
    voxels = resampled(Volume(read_voxels(file)[..., 0], header.grid), session.grid, labels=True).voxels
    masks = named_masks(voxels, legend)
    own = [(name, mask) for name, mask in masks if meaning_of(session.task, name)]
    strokes = ([value for name, (value,) in legend if name == kind] for kind in (ADDING, ERASING, TO_CHECK))
    return [classes_of(session.task, own, voxels.shape), *(np.isin(voxels, values) for values in strokes)]


def _fill_beneath(mask: np.ndarray, strokes: np.ndarray) -> None:
    """Fill the mask under the strokes, in place, with what lies beside them.

    Slicer sends one value a voxel, so a stroke hides what it lies on.
    """
    for box in ndimage.find_objects(ndimage.label(strokes)[0]):
        near = tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)
        nearest = ndimage.distance_transform_edt(strokes[near], return_distances=False, return_indices=True)
        mask[near] = mask[near][tuple(nearest)]


def _parse_roi(roi: Any) -> tuple[slice, ...]:
    if not roi:
        return (slice(None),) * 3
    try:
        ends = np.sort(np.reshape(_BOX.validate_python(roi), (3, 2)))
    except ValidationError:
        raise Refusal("roi must be six voxel indices: two for each axis.") from None
    return tuple(slice(max(0, int(low)), max(0, int(high) + 1)) for low, high in ends)
