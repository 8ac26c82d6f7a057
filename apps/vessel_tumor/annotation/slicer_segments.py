"""What an annotator meant by the segments that Slicer's MONAI Label module sends.

A scribble's answer replaces one segment and leaves the others under it, and from then on so does the brush. Unless
Slicer is set to send all layers, it sends one value a voxel: that of the segment that is last in its list.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from vessel_tumor.annotation.viewer_state import Segments, ViewerState
from vessel_tumor.errors import Conflict
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import Label
from vessel_tumor.imaging.masks import overlaid

_OVERLAPS = (
    "Not stored yet. Once you scribble, Slicer lets segments overlap until the next sample, and it has sent only one "
    "of them for each voxel."
)
_SEND_ALL_LAYERS = (
    "have Slicer send it all: under Edit > Application Settings > MONAI Label, set File Extension to .seg.nrrd and "
    "tick Allow Overlapping Segmentations. Then press the refresh button beside the server's address, and submit."
)
MAY_HIDE_EDITS = (
    f"{_OVERLAPS} Your scribbles are safe, but not what you have painted, erased, undone or imported since you began "
    f"to scribble. If that is nothing, press Submit Label again. Otherwise {_SEND_ALL_LAYERS}"
)
HAS_EDITS = f"{_OVERLAPS} The label has been edited since, and part of that may be hidden. So {_SEND_ALL_LAYERS}"


def is_from_stock_module(label_info: Any) -> bool:
    """Return whether a submission's `label_info` is as Slicer's module writes it."""
    entries = label_info if isinstance(label_info, list) else []
    return any(isinstance(entry, dict) and "idx" in entry for entry in entries)


def uncover(exported: np.ndarray, known: Segments) -> Segments:
    """Return the classes of an export with one value a voxel, with those that an older class hid put back."""
    is_older = exported == known.covered
    if known.guessed is not None:
        is_older |= known.guessed
    hides = is_older & (exported > 0) & (exported != known.top)
    top = overlaid(exported, hides, known.top)
    return Segments(top, overlaid(known.covered * (top == known.top), hides, exported))


def is_export_of(exported: np.ndarray, known: Segments) -> bool:
    """Return whether the known segments, in some order, could give this export with one value a voxel."""
    fits = (exported == known.top) | ((exported == known.covered) & (exported > 0))
    if known.guessed is not None:
        fits |= known.guessed
    return bool(fits.all())


def newest_on_top(layers: Segments, known: Segments) -> Segments:
    """Return overlapping classes in the order in which they were painted. Where both are new, they stay as given."""

    def age(classes: np.ndarray) -> np.ndarray:
        return (classes == known.top) + np.uint8(2) * (classes == known.covered)

    swap = (layers.covered > 0) & (age(layers.top) > age(layers.covered))
    return Segments(overlaid(layers.top, swap, layers.covered), overlaid(layers.covered, swap, layers.top))


def after_scribble(
    before: Segments, exported: np.ndarray, found: np.ndarray, strokes: np.ndarray, value: int
) -> Segments:
    """Return the segments once the one of this value is replaced with `found`."""
    is_on_top = before.top == value
    others = overlaid(before.top, is_on_top, before.covered)
    # Of two others, the one that an export shows could hide this one too.
    shown = overlaid(others, (exported > 0) & (exported != value), exported)
    beneath_others = before.covered * (~is_on_top & (before.covered != value))
    # Nobody has seen what lies under a stroke, nor whether a third class lay under the one that leaves.
    guessed = overlaid(before.covered == value, found, strokes)
    return Segments(overlaid(others, found, value), overlaid(beneath_others, found, shown), guessed)


def label_as_meant(viewer: ViewerState, label: Label) -> Label:
    """Return a submission with the newest class in each voxel, and the older as `covered`. Refuse a doubtful one."""
    if label.repeated and viewer.last_mask():
        raise Conflict(
            f"Two segments are named {label.repeated[0]!r}, and models change only one of them: as a rule the later "
            "in the list. Together they would bring back what a click removed. Delete the one that is out of date, or "
            "add it to the other with Logical operators and then delete it. Then submit again."
        )
    voxels, grid = label.volume.voxels, label.volume.grid
    if label.covered is None:
        if not viewer.may_overlap():
            return label
        known = viewer.segments(label.sequence, grid)
        if not is_export_of(voxels, known):
            raise Conflict(HAS_EDITS)
        if not viewer.was_warned():
            viewer.note_warning()
            raise Conflict(MAY_HIDE_EDITS)
        meant = uncover(voxels, known)
    elif label.covered.any():
        known = viewer.segments(label.sequence, grid)
        meant = newest_on_top(Segments(voxels, label.covered), known)
        _require_none_buried(label, meant, known)
    else:
        return label
    return replace(label, volume=Volume(meant.top, grid), covered=meant.covered)


def _require_none_buried(label: Label, meant: Segments, known: Segments) -> None:
    """Refuse a class that was painted all over another: that may be a correction, or an outline round it."""
    for name, value in label.task.labels.items():
        buried = (meant.covered == value) & (known.covered != value)
        if buried.any() and not (meant.top == value).any():
            raise Conflict(
                f"All of {name} lies under segments that were painted later. If it is false, clear it. "
                "Otherwise subtract it from those with Logical operators. Then submit again."
            )
