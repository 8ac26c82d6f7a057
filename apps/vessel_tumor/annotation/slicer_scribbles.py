"""Scribbles from Slicer's MONAI Label module, which keeps the other segments under each answer."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter

import numpy as np

from vessel_tumor.annotation.interaction import EditingSession
from vessel_tumor.annotation.scribbles import Scribbles, apply_scribbles, fill_beneath
from vessel_tumor.annotation.slicer_segments import after_scribble, uncover
from vessel_tumor.annotation.viewer_state import Segments
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.masks import bounding_box, overlaid

NOT_UPLOADED = (
    "Slicer would hide this scribble under the other classes, and the server can keep it for you only on a stored "
    "case. Press Upload Volume, and then Update."
)


def apply_overlapping_scribbles(session: EditingSession, scribbles: Scribbles) -> np.ndarray:
    """Return what `apply_scribbles` does, building on earlier scribbles that Slicer hides, and remember this one."""
    task, viewer, grid, sequence = session.task, session.viewer, session.grid, session.draft.label.sequence
    if scribbles.name not in task.outline:
        if not session.stored and not is_outline(task, session.draft.label.volume.voxels):
            raise Refusal(NOT_UPLOADED)
        # Slicer's brush has changed even if this scribble is refused.
        viewer.note_scribbling()
    exported, known = scribbles.classes, viewer.segments(sequence, grid)
    before = _on_marked_part(_without_strokes, known, exported, scribbles.adding | scribbles.erasing)
    has_hidden = known.covered.any() or known.guessed is not None
    found = apply_scribbles(session, scribbles._replace(classes=before.top) if has_hidden else scribbles)
    replace_segment = partial(after_scribble, value=task.names[scribbles.name])
    after = _on_marked_part(replace_segment, before, exported, found.view(bool), scribbles.adding)
    viewer.note_segments(after, sequence, grid)
    return found


def _on_marked_part(change: Callable[..., Segments], segments: Segments, *masks: np.ndarray) -> Segments:
    """Return `change(segments, *masks)`, worked out only in the box round what they mark. Most of a scan is empty."""
    marked = np.zeros_like(segments.top, bool)
    for mask in (*segments, *masks):
        if mask is not None:
            np.logical_or(marked, mask, out=marked)
    box = bounding_box(marked, 1)

    def whole(part: np.ndarray) -> np.ndarray:
        voxels = np.zeros(marked.shape, part.dtype, order="F")
        voxels[box] = part
        return voxels

    return change(segments.mapped(itemgetter(box)), *(mask[box] for mask in masks)).mapped(whole)


def _without_strokes(known: Segments, exported: np.ndarray, strokes: np.ndarray) -> Segments:
    """Return the export's segments with the known ones under the strokes, or else the brush work beside them."""
    seen = uncover(exported, known)
    # One more than the class, so that 0 can mean unchanged.
    painted = (seen.top + 1) * (seen.top != known.top)
    fill_beneath(painted, strokes)
    top = overlaid(known.top, painted > 0, painted - 1)
    return Segments(top, overlaid(seen.covered, strokes, known.covered * (top == known.top)))
