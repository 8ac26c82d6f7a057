"""The shortest way from one mask to another, each on a grid of its own."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage, spatial

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask

# A larger voxel is divided, or its side would be one point in the middle of a thick slice.
LARGEST_FACE_MM = 1.0


@dataclass(frozen=True, eq=False)
class Gap:
    """The two nearest points, in the world. They are one point if the masks overlap."""

    start: np.ndarray
    end: np.ndarray

    @property
    def mm(self) -> float:
        return float(np.linalg.norm(self.end - self.start))


def gap_between(first: Volume, second: Volume) -> Gap:
    """Return the gap between the surfaces of two masks that are not empty."""
    starts, ends = surface_points(first), surface_points(second)
    shared = np.vstack([ends[_holds(first, ends)], starts[_holds(second, starts)]])
    if len(shared):
        middle = shared[np.linalg.norm(shared - shared.mean(axis=0), axis=1).argmin()]
        return Gap(middle, middle)
    distances, nearest = spatial.KDTree(ends).query(starts)
    return Gap(starts[distances.argmin()], ends[nearest[distances.argmin()]])


def surface_points(mask: Volume) -> np.ndarray:
    """Return the middles of the outer faces of a mask's voxels, in the world. Diameters end on these too."""
    part = crop_to_mask(mask)
    voxels, parts = part.voxels != 0, np.ceil(part.grid.spacing / LARGEST_FACE_MM - 0.01).clip(1).astype(int)
    for axis, count in enumerate(parts):
        voxels = voxels.repeat(count, axis)
    faces = np.vstack([np.argwhere(np.diff(voxels, axis=axis)) + np.eye(3)[axis] / 2 for axis in range(3)])
    return np.asarray(apply_affine(part.grid.affine @ from_matvec(np.diag(1 / parts), (1 / parts - 1) / 2), faces))


def _holds(mask: Volume, points: np.ndarray) -> np.ndarray:
    indices = apply_affine(np.linalg.inv(mask.grid.affine), points)
    return np.asarray(ndimage.map_coordinates(mask.voxels, indices.T, order=0, mode="grid-constant") != 0)
