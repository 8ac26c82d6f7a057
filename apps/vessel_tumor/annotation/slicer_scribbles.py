"""Scribbles from Slicer's MONAI Label module, which keeps the other segments under each answer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vessel_tumor.annotation.interaction import (
    ADDING,
    ERASING,
    EditingSession,
    _fill_beneath,
    _read_scribbles,
    apply_scribbles,
)
from vessel_tumor.annotation.slicer_segments import after_scribble, uncover
from vessel_tumor.annotation.viewer_state import Segments
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.checked import TO_CHECK
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import is_outline, meaning_of

NOT_UPLOADED = (
    "Slicer would hide this scribble under the other classes, and the server can keep it for you only on a stored "
    "case. Press Upload Volume, and then Update."
)


def apply_overlapping_scribbles(session: EditingSession, params: Mapping[str, Any], file: Path) -> np.ndarray:
    """Return what `apply_scribbles` does, building on earlier scribbles that Slicer hides, and remember this one."""
    task, viewer, grid, sequence = session.task, session.viewer, session.grid, session.draft.label.sequence
    name = meaning_of(task, str(params.get("selected_label_name")))
    if name not in task.outline:
        if name and not session.stored and not is_outline(task, session.draft.label.volume.voxels):
            raise Refusal(NOT_UPLOADED)
        # Slicer's brush has changed even if this scribble is refused.
        viewer.note_scribbling()
    # Arithmetic on arrays of both memory orders is many times slower.
    exported, adding, erasing, frames = map(np.asfortranarray, _read_scribbles(session, file, params.get("label_info")))
    known = viewer.segments(sequence, grid)
    before = _with_strokes_removed(uncover(exported, known), known, adding | erasing)
    if known.covered.any() or known.guessed is not None:
        names, voxels = [*task.names, TO_CHECK, ERASING, ADDING], before.top.copy("K")
        for value, mask in enumerate((frames, erasing, adding), len(task.names) + 1):
            np.copyto(voxels, value, where=mask)
        label_info = [{"name": name, "id": value} for value, name in enumerate(names, 1)]
        with session.workspace.temporary_folder() as folder:
            write_volume(uncovered := folder / "uncovered.nrrd", Volume(voxels, grid), compress=False)
            found = apply_scribbles(session, {**params, "label_info": label_info}, uncovered)
    else:
        found = apply_scribbles(session, params, file)
    value = task.names[str(name)]
    viewer.note_segments(after_scribble(before, exported, value, found > 0, adding), sequence, grid)
    return found


def _with_strokes_removed(seen: Segments, known: Segments, strokes: np.ndarray) -> Segments:
    """Return the segments with the known ones under the strokes, or else the brush work that lies beside them."""
    # One more than the class, so that 0 can mean unchanged.
    painted = (seen.top + 1) * (seen.top != known.top)
    _fill_beneath(painted.T, strokes.T)
    top = np.where(painted > 0, painted - 1, known.top)
    return Segments(top, np.where(strokes, known.covered * (top == known.top), seen.covered))
