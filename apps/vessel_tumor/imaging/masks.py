"""How far a mask extends."""

from collections.abc import Iterator

import nibabel as nib
import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.geometry import Grid, Volume


def crop_to_mask(mask: Volume) -> Volume:
    """Crop a mask that is not empty to its bounding box, with one empty voxel on every side."""
    (box,) = ndimage.find_objects((mask.voxels != 0).view(np.uint8))
    voxels = np.pad(mask.voxels[box], 1)
    corner = [side.start - 1 for side in box]
    affine = mask.grid.affine @ nib.affines.from_matvec(np.eye(3), corner)
    return Volume(voxels, Grid(voxels.shape, affine, mask.grid.measured, mask.grid.located))


def faces(voxels: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a volume's six outermost slices, each with the axis that it ends."""
    return ((axis, np.moveaxis(voxels, axis, 0)[end]) for axis in range(3) for end in (0, -1))


def reaches_edge(mask: np.ndarray) -> bool:
    return any(face.any() for _, face in faces(mask))
