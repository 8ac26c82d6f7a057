"""How far a mask extends, and quick ways to work on one that is nearly empty."""

from collections.abc import Iterator

import nibabel as nib
import numpy as np

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.scan import reversed_axes

Box = tuple[slice, ...]


def bounding_box(mask: np.ndarray, margin: int) -> Box:
    """Return the box round the mask, with a margin. An empty mask gives its whole extent."""
    box, axes = [], reversed_axes(mask)
    forwards = np.flip(mask, axes)
    for axis, size in enumerate(mask.shape):
        shadow = forwards.any(axis=tuple(set(range(mask.ndim)) - {axis}), keepdims=True)
        filled = np.flatnonzero(np.flip(shadow, axes))
        low, high = (filled[0], filled[-1] + 1) if filled.size else (0, size)
        box.append(slice(max(0, int(low) - margin), min(size, int(high) + margin)))
    return tuple(box)


def crop_to_mask(mask: Volume) -> Volume:
    """Crop a mask that is not empty to its bounding box, with one empty voxel on every side."""
    box = bounding_box(mask.voxels != 0, 0)
    voxels = np.pad(mask.voxels[box], 1)
    corner = [side.start - 1 for side in box]
    affine = mask.grid.affine @ nib.affines.from_matvec(np.eye(3), corner)
    return Volume(voxels, Grid(voxels.shape, affine, mask.grid.measured, mask.grid.located))


def overlaid(base: np.ndarray, where: np.ndarray, values: np.ndarray | int) -> np.ndarray:
    """Return `base` with the values laid over it. For few places, this is many times faster than `np.where`."""
    result = base.copy("K")
    np.copyto(result, values, where=where)
    return result


def marked_places(mask: np.ndarray) -> np.ndarray:
    """Return what `np.argwhere` does. That is many times slower, above all on a file's voxels."""
    places = np.column_stack(np.unravel_index(np.flatnonzero(mask.T), mask.shape, order="F"))
    return places[np.lexsort(places.T[::-1])]


def faces(voxels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a volume's six outermost slices, each with the axis that it ends."""
    return ((axis, np.moveaxis(voxels, axis, 0)[end]) for axis in range(3) for end in (0, -1))


def reaches_edge(mask: np.ndarray) -> bool:
    return any(face.any() for _, face in faces(mask))
