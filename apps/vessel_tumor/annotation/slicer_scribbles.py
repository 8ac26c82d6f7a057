"""Scribbles from Slicer's MONAI Label module, which keeps the other segments under each answer."""

import numpy as np

from vessel_tumor.annotation.interaction import EditingSession
from vessel_tumor.annotation.scribbles import Scribbles, apply_scribbles, fill_beneath
from vessel_tumor.annotation.slicer_segments import after_scribble, uncover
from vessel_tumor.annotation.viewer_state import Segments
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.masks import overlaid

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
    before = _with_strokes_removed(uncover(exported, known), known, scribbles.adding | scribbles.erasing)
    has_hidden = known.covered.any() or known.guessed is not None
    found = apply_scribbles(session, scribbles._replace(classes=before.top) if has_hidden else scribbles)
    after = after_scribble(before, exported, task.names[scribbles.name], found > 0, scribbles.adding)
    viewer.note_segments(after, sequence, grid)
    return found


def _with_strokes_removed(seen: Segments, known: Segments, strokes: np.ndarray) -> Segments:
    """Return the segments with the known ones under the strokes, or else the brush work that lies beside them."""
    # One more than the class, so that 0 can mean unchanged.
    painted = (seen.top + 1) * (seen.top != known.top)
    fill_beneath(painted, strokes)
    top = overlaid(known.top, painted > 0, painted - 1)
    return Segments(top, overlaid(seen.covered, strokes, known.covered * (top == known.top)))
