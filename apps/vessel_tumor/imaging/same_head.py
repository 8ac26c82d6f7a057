"""Whether two sequences show one head, as they lie. Two patients may share a name, and even a template's grid."""

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.scan import tissue_mask

VOXEL_MM = 2.0
MOST_VOXELS_A_SIDE = 160
# In voxels. A template brings the outlines of all brains together, so those say nothing.
MARGIN = 3
FEWEST_VOXELS = 1000
# Pairs of sequences of two patients reached 0.12; those of one, unless it had moved, mostly over 0.2.
LEAST_AGREEMENT = 0.17


def show_one_head(first: Volume, second: Volume) -> bool:
    return edge_agreement(first, second) >= LEAST_AGREEMENT


def edge_agreement(first: Volume, second: Volume) -> float:
    """Return how nearly parallel two volumes' fine edges run.

    It is 0 by chance, and 1 in a copy, whatever its contrast.
    """
    steps = np.maximum(VOXEL_MM / first.grid.spacing, np.array(first.grid.shape) / MOST_VOXELS_A_SIDE).clip(1)
    shape = tuple(np.ceil(first.grid.shape / steps).astype(int).tolist())
    grid = Grid(shape, first.grid.affine @ from_matvec(np.diag(steps)))
    both = [resampled(volume, grid, labels=False).voxels.astype(np.float32) for volume in (first, second)]
    inside = ndimage.binary_fill_holes(tissue_mask(both[0]) & tissue_mask(both[1]))
    inside = ndimage.binary_erosion(inside, iterations=MARGIN)
    if inside.sum() < FEWEST_VOXELS:
        return 0.0
    own, theirs = (_edge_directions(voxels, inside) for voxels in both)
    weights = np.square(own).sum(0) * np.square(theirs).sum(0)
    parallel = float(np.square((own * theirs).sum(0)).sum() / (weights.sum() or 1.0))
    # Directions within a plane agree by half on average.
    return 2 * parallel - 1


def _edge_directions(voxels: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return gradients within the slices, of about unit length on edges.

    Between thick slices they would always agree.
    """
    gradients = np.stack([along[inside] for along in np.gradient(voxels, axis=(0, 1))])
    lengths = np.hypot(*gradients)
    return np.asarray(gradients / np.hypot(lengths, np.median(lengths) or 1.0))
