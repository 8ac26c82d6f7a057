"""The points round a gesture at which the click network looks. Arrays here run (z, y, x)."""

from dataclasses import dataclass

import numpy as np
import torch

from vessel_tumor.annotation.clicks.gestures import apply_per_axis, corner, interpolation_matrix, voxel_size
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.masks import Box, bounding_box
from vessel_tumor.learning.evidence import Evidence

SIDE = 40
MOST_BUMPS = 2000
_STEPS = np.arange(SIDE + 1) - SIDE / 2
# Cells are 1.3 mm wide in the middle and 3.8 mm at the ends, so that few points serve small and large lesions alike.
EDGES_MM = 1.3 * _STEPS + 0.0022 * _STEPS**3
POINTS_MM = ((EDGES_MM[:-1] + EDGES_MM[1:]) / 2).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Lattice:
    # In the scan's voxels.
    centre: np.ndarray
    # The scan's voxel size in mm, and its shape.
    size: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def round(cls, voxels: np.ndarray, grid: Grid) -> "Lattice":
        """Return the lattice whose centre is the middle of these voxels."""
        centre = (voxels.min(axis=0) + voxels.max(axis=0)) / 2
        return cls(centre, voxel_size(grid, usual_mm=1.0, finest_mm=0.35), grid.shape[::-1])

    @property
    def edges(self) -> np.ndarray:
        """(axis, edge): where the cells meet, on a scale on which the scan's first voxel runs from 0 to 1."""
        return self.centre[:, None] + 0.5 + EDGES_MM / self.size[:, None]

    @property
    def box(self) -> Box:
        """The scan's voxels that it covers."""
        ends = np.rint(self.edges[:, [0, -1]]).astype(int)
        return tuple(slice(max(0, low), min(size, high)) for (low, high), size in zip(ends, self.shape, strict=True))

    def sample(self, evidence: Evidence, channels: np.ndarray) -> np.ndarray:
        """Average channels of the working grid over each cell. They are zero outside the prepared box."""
        box = evidence.prepared.box
        scale = np.divide(channels.shape[1:], [side.stop - side.start for side in box])
        return _cell_means(channels, (self.edges - corner(box)[:, None]) * scale[:, None])

    def class_shares(self, labels: np.ndarray, count: int) -> np.ndarray:
        """Return, for each of so many voxel values, its share of each cell."""
        within = labels[self.box]
        marked = bounding_box(within, 0)
        values, edges = within[marked], self.edges - (corner(self.box) + corner(marked))[:, None]
        shares = np.zeros((count, SIDE, SIDE, SIDE), np.float32)
        for value in range(1, count):
            if (mask := values == value).any():
                shares[value] = _cell_means(mask[None], edges)[0]
        shares[0] = 1 - shares.sum(axis=0)
        return shares

    def bumps(self, voxels: np.ndarray, width_mm: float) -> np.ndarray:
        """Return Gaussian bumps on these voxels, summed and capped at 1."""
        places = ((voxels - self.centre) * self.size).astype(np.float32)
        places = places[np.abs(places).max(axis=1, initial=0) < EDGES_MM[-1]]
        # A stroke's voxels are thinned to about one per bump.
        places = places[:: len(places) // MOST_BUMPS + 1]
        places = places[np.unique(np.rint(places / width_mm), axis=0, return_index=True)[1]]
        offsets = (POINTS_MM - places.T[..., None]) / np.float32(width_mm)
        # The far tails would be denormal numbers, which are slow.
        deep, tall, wide = np.exp(-0.5 * np.minimum(offsets**2, 40))
        planes = (tall[:, :, None] * wide[:, None, :]).reshape(-1, SIDE * SIDE)
        return np.minimum(deep.T @ planes, 1).reshape(SIDE, SIDE, SIDE)

    def to_scan(self, box: Box) -> list[np.ndarray]:
        """Return the matrices that interpolate each axis at a box's voxels."""
        places = (
            np.interp((np.arange(side.start, side.stop, side.step) - centre) * size, POINTS_MM, np.arange(SIDE))
            for side, centre, size in zip(box, self.centre, self.size, strict=True)
        )
        return [interpolation_matrix(along, SIDE) for along in places]


def _cell_means(channels: np.ndarray, edges: np.ndarray) -> np.ndarray:
    part, weights = [], []
    for along, size in zip(edges, channels.shape[1:], strict=True):
        start = int(np.clip(along[0], 0, size - 1))
        stop = int(np.clip(np.ceil(along[-1]), start + 1, size))
        covered = (along[:, None] - np.arange(start, stop)).clip(0, 1)
        part.append(slice(start, stop))
        weights.append((np.diff(covered, axis=0) / np.diff(along)[:, None]).astype(np.float32))
    # Torch converts half floats faster than numpy.
    return apply_per_axis(torch.from_numpy(channels[:, part[0], part[1], part[2]]).float().numpy(), weights)
