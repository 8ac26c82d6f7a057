"""Which slices of a label a person checked, and the marks that say so in a viewer that knows only segments."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.tasks import Task

# The server frames the slices that it suggests with the first. A person dabs those they checked with the second.
TO_CHECK, CHECKED = "to_check", "checked_slices"
MARKS = (TO_CHECK, CHECKED)
FRAME_PIXELS = 2
# For each axis, the indices of whole slices.
Planes = list[list[int]]


def marked_names(task: Task) -> dict[str, int]:
    """Return the task's names and the marks', each with its value.

    Slicer clears each segment that a mask names. So it clears the dabs, which were made on another mask.
    """
    return task.names | {name: value for value, name in enumerate(MARKS, len(task.names) + 1)}


def mask_of_planes(planes: Sequence[Sequence[int]], shape: tuple[int, ...]) -> np.ndarray:
    """Return a mask of the whole slices that `planes` lists for each axis."""
    mask = np.zeros(shape, bool, order="F")
    for axis, indices in enumerate(planes):
        if outside := [index for index in indices if not 0 <= index < shape[axis]]:
            raise Refusal(f"There is no slice {outside[0]}: they run from 0 to {shape[axis] - 1}.")
        np.moveaxis(mask, axis, 0)[list(indices)] = True
    return mask


def whole_slices(mask: np.ndarray, axis: int) -> list[int]:
    """Return the indices of the slices along an axis that the mask fills."""
    return np.flatnonzero(mask.all(tuple({0, 1, 2} - {axis}))).tolist()


def canonical_planes(checked: Volume) -> Planes | None:
    """Return a mask's slices on the canonical grid, or None if it is not made of whole slices.

    There they survive a change of axis order.
    """
    mask = checked.canonical().voxels
    planes = [whole_slices(mask, axis) for axis in range(3)]
    return planes if np.array_equal(mask, mask_of_planes(planes, mask.shape)) else None


def mask_of_canonical(planes: Planes, grid: Grid) -> np.ndarray:
    """Return the mask, on `grid`, of slices that `canonical_planes` gave."""
    canonical = grid.canonical()
    return resampled(Volume(mask_of_planes(planes, canonical.shape), canonical), grid, labels=True).voxels


def dabbed_slices(dabs: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return a mask of the slices that hold a dab. Each dab is flat, and so shows the plane that it was painted in."""
    planes: Planes = [[], [], []]
    pieces = ndimage.label(dabs)[0]
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        flat = [axis for axis, side in enumerate(box) if side.stop - side.start == 1]
        place = ", ".join(str((side.start + side.stop) // 2) for side in box)
        if len(flat) != 1:
            raise Refusal(
                f"The {CHECKED} mark near voxel ({place}) does not lie in one slice. Paint a round dab with the sphere "
                "brush off, in a view along the scan's own slices, and not at the same spot on neighbouring slices."
            )
        near = tuple(
            side if axis in flat else slice(max(0, side.start - 1), side.stop + 1) for axis, side in enumerate(box)
        )
        if classes[near][ndimage.binary_dilation(pieces[near] == number)].any():
            raise Refusal(
                f"The {CHECKED} mark near voxel ({place}) touches the label, and may have erased part of it. "
                "Move it to an empty spot."
            )
        planes[flat[0]].append(box[flat[0]].start)
    return mask_of_planes(planes, dabs.shape)


def add_slice_frames(classes: np.ndarray, slices: Sequence[int], value: int) -> np.ndarray:
    """Return a copy with a frame round each of these slices of the last axis. The frame covers no label."""
    marked = classes.copy("F")
    edge = np.ones(classes.shape[:2], bool)
    edge[FRAME_PIXELS:-FRAME_PIXELS, FRAME_PIXELS:-FRAME_PIXELS] = False
    for index in slices:
        marked[..., index][edge & (classes[..., index] == 0)] = value
    return marked
