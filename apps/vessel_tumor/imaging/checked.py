"""Which slices of a label a person checked, and the marks that say so in a viewer that knows only segments."""

from collections.abc import Sequence

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled, same_voxels
from vessel_tumor.tasks import Task

# The server frames the slices that it suggests with the first. A person dabs those they checked with the second.
TO_CHECK, CHECKED = "to_check", "checked_slices"
MARKS = (TO_CHECK, CHECKED)
FRAME_PIXELS = 2
# A dab that crosses slices is one layer thick if its shadow along their axis has this share of its voxels.
THIN = 2 / 3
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


def dabbed_slices(dabs: Volume, classes: np.ndarray, frames: np.ndarray | None, sent_on: Grid) -> np.ndarray:
    """Return a mask of the slices that hold a dab. Each dab is flat, and so shows the plane that it was painted in.

    A refusal counts voxels as the grid does that the label was `sent_on`.
    """
    planes: Planes = [[], [], []]
    # Transposed, since SciPy is several times slower on arrays in Fortran order.
    pieces = ndimage.label(dabs.voxels.T)[0].T
    for number, reverse_box in enumerate(ndimage.find_objects(pieces.T), 1):
        box = reverse_box[::-1]
        voxels = np.argwhere(pieces[box] == number) + [side.start for side in box]
        mark = f"The {CHECKED} mark at {_describe_place(voxels.mean(0), dabs.grid, sent_on)}"
        if not (plane := _plane_of(voxels, frames)):
            raise Refusal(
                f"{mark} does not lie in one slice. Paint a round dab with the sphere brush off, in a view along the "
                "scan's own slices (Rotate to volume plane), and not at the same spot on neighbouring slices."
            )
        axis, index = plane
        near = tuple(
            side if other == axis else slice(max(0, side.start - 1), side.stop + 1) for other, side in enumerate(box)
        )
        if classes[near][ndimage.binary_dilation(pieces[near] == number)].any():
            raise Refusal(f"{mark} touches the label, and may have erased part of it. Move it to an empty spot.")
        planes[axis].append(index)
    return mask_of_planes(planes, pieces.shape)


def _describe_place(voxel: np.ndarray, grid: Grid, sent_on: Grid) -> str:
    """Return a voxel's position as Slicer's data probe shows it."""
    world = apply_affine(grid.affine, np.rint(voxel))
    position = "RAS ({:.1f}, {:.1f}, {:.1f})".format(*world)
    if not same_voxels(sent_on, grid):
        return position
    index = np.rint(apply_affine(np.linalg.inv(sent_on.affine), world)).astype(int)
    return "voxel ({}, {}, {}), {},".format(*index, position)


def _plane_of(voxels: np.ndarray, frames: np.ndarray | None) -> tuple[int, int] | None:
    """Return the axis and the index of the slice that a dab with these voxels marks, if that is clear."""
    flat = np.flatnonzero(np.ptp(voxels, axis=0) == 0)
    if len(flat):
        return (int(flat[0]), int(voxels[0, flat[0]])) if len(flat) == 1 else None
    # A view that is oblique to the scan shows another slice at every spot, so only a frame tells which was meant.
    shadows = [len(np.unique(np.delete(voxels, axis, 1), axis=0)) for axis in range(3)]
    axis = int(np.argmax(shadows))
    index = round(voxels[:, axis].mean())
    if frames is None or shadows[axis] < THIN * len(voxels):
        return None
    plane = np.moveaxis(frames, axis, 0)[index]
    return (axis, index) if plane[_frame_of(plane.shape)].mean() > 0.5 else None


def _frame_of(shape: tuple[int, ...]) -> np.ndarray:
    frame = np.ones(shape, bool)
    frame[FRAME_PIXELS:-FRAME_PIXELS, FRAME_PIXELS:-FRAME_PIXELS] = False
    return frame


def add_slice_frames(classes: np.ndarray, slices: Sequence[int], value: int, axis: int = 2) -> np.ndarray:
    """Return a copy with a frame round each of these slices. The frame covers no label."""
    marked = classes.copy("F")
    for index in slices:
        plane = np.moveaxis(marked, axis, 0)[index]
        plane[_frame_of(plane.shape) & (plane == 0)] = value
    return marked


def frame_checked_slices(task: Task, classes: np.ndarray, checked: np.ndarray) -> np.ndarray:
    """Return a partial label with its checked slices framed, so that Slicer cannot submit it as a whole one."""
    for axis in range(3):
        classes = add_slice_frames(classes, whole_slices(checked, axis), marked_names(task)[TO_CHECK], axis)
    return classes
