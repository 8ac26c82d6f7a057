"""A click or a stroke, what it would change, and the evidence round it. Arrays here run (z, y, x)."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import ndimage, sparse

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.masks import Box
from vessel_tumor.learning.evidence import Evidence

# Each class's voxels, one to a row.
Seeds = Mapping[int, np.ndarray]
TOUCHING = np.ones((3, 3, 3), bool)


@dataclass(frozen=True, eq=False)
class Gesture:
    """Touching seeds that ask for one class where the mask has one other."""

    wanted: int
    found: int
    voxels: np.ndarray

    @property
    def is_click(self) -> bool:
        return len(self.voxels) == 1

    def unmet_in(self, labels: np.ndarray) -> "Gesture":
        """Return the part of it that still lies on the class that it found."""
        return replace(self, voxels=self.voxels[labels[tuple(self.voxels.T)] == self.found])

    def box(self, margin: np.ndarray | int, shape: tuple[int, ...]) -> Box:
        return box_round(self.voxels, margin, shape)


@dataclass(frozen=True, eq=False)
class Patch:
    """Some voxels within a box of the scan."""

    box: Box
    mask: np.ndarray
    # What finding them cost, as a count of voxels searched. Unlike a clock, it gives the same result every time.
    effort: int = 0
    # Its pieces count as joined if they touch when each is dilated by so many voxels.
    slack: np.ndarray | int = 0

    def joined_to(self, voxels: np.ndarray) -> np.ndarray:
        """Return, one to a row, those of the voxels that lie in its box, and its own that are joined to them."""
        starts = rasterise(voxels, self.box)
        reached = joined_to(dilate(self.mask, self.slack), starts)
        return np.argwhere(starts | (self.mask & reached)) + corner(self.box)


def gestures_of(labels: np.ndarray, seeds: Seeds) -> Iterator[Gesture]:
    """Group the seeds that the labels contradict into gestures. Each class's seeds must be sorted and distinct."""
    for wanted, voxels in seeds.items():
        present = labels[tuple(voxels.T)]
        for found in np.unique(present[present != wanted]):
            for group in _touching_groups(voxels[present == found]):
                yield Gesture(wanted, int(found), group)


def _touching_groups(voxels: np.ndarray) -> list[np.ndarray]:
    """Split voxels into connected groups.

    It uses a graph of neighbours, since a mask round a few distant seeds would be as large as the scan.
    """
    _, height, width = voxels.max(axis=0) + 2
    strides = np.array([height * width, width, 1])
    places = voxels @ strides
    links = []
    for offset in itertools.product((-1, 0, 1), repeat=3):
        if offset > (0, 0, 0):
            neighbours = places + strides @ offset
            found = np.searchsorted(places, neighbours).clip(max=len(places) - 1)
            linked = np.flatnonzero(places[found] == neighbours)
            links.append((linked, found[linked]))
    ends = np.concatenate(links, axis=1)
    graph = sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (len(places),) * 2)
    groups = sparse.csgraph.connected_components(graph, directed=False)[1]
    return np.split(voxels[np.argsort(groups, kind="stable")], np.bincount(groups).cumsum()[:-1])


def corner(box: Box) -> np.ndarray:
    """Return the indices of a box's first voxel."""
    return np.array([side.start for side in box])


def box_round(voxels: np.ndarray, margin: np.ndarray | int, shape: tuple[int, ...]) -> Box:
    """Return the box round these voxels, widened by a margin and cut to the shape."""
    low, high = np.maximum(voxels.min(axis=0) - margin, 0), np.minimum(voxels.max(axis=0) + margin + 1, shape)
    return tuple(slice(int(start), int(stop)) for start, stop in zip(low, high, strict=True))


def rasterise(voxels: np.ndarray, box: Box) -> np.ndarray:
    """Return a mask of the box, set at those of the voxels that lie in it."""
    mask = np.zeros([side.stop - side.start for side in box], bool)
    local = voxels - corner(box)
    mask[tuple(local[((local >= 0) & (local < mask.shape)).all(axis=1)].T)] = True
    return mask


def joined_to(mask: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the starts, with the pieces of the mask that touch them."""
    pieces, count = ndimage.label(mask | starts, TOUCHING)
    kept = np.zeros(count + 1, bool)
    kept[pieces[starts]] = True
    return kept.take(pieces)


def voxel_size(grid: Grid, usual_mm: float, finest_mm: float) -> np.ndarray:
    """Return the voxel size as (z, y, x), in millimetres.

    Finer or unmeasured voxels count as of the usual size, so that reaches scale with them.
    """
    size = grid.spacing[::-1]
    return size if grid.measured and size.min() >= finest_mm else size * usual_mm / size.min()


def sample_channels(evidence: Evidence, working: np.ndarray, positions: Sequence[np.ndarray]) -> np.ndarray:
    """Sample channels of the working grid at each axis's fractional indices of the scan.

    They are zero outside the prepared box.
    """
    part, weights = [], []
    for along, side, size in zip(positions, evidence.prepared.box, working.shape[1:], strict=True):
        places = (along - side.start + 0.5) * size / (side.stop - side.start) - 0.5
        matrix = interpolation_matrix(places, size) * ((places >= -0.5) & (places <= size - 0.5))[:, None]
        used = np.flatnonzero(matrix.any(axis=0))
        part.append(slice(used[0], used[-1] + 1) if used.size else slice(0, 1))
        weights.append(matrix[:, part[-1]])
    # Torch converts half floats faster than numpy.
    voxels = torch.from_numpy(working[:, part[0], part[1], part[2]]).float().numpy()
    is_identity = all(np.array_equal(one, np.eye(len(one))) for one in weights)
    return voxels if is_identity else apply_per_axis(voxels, weights)


def interpolation_matrix(places: np.ndarray, size: int) -> np.ndarray:
    """Return the matrix that interpolates an axis linearly at fractional indices."""
    return np.maximum(0, 1 - np.abs(places.clip(0, size - 1)[:, None] - np.arange(size))).astype(np.float32)


def blur(voxels: np.ndarray, sigma: float | np.ndarray) -> np.ndarray:
    """Apply a Gaussian blur along the last three axes."""
    weights = []
    for size, width in zip(voxels.shape[-3:], np.broadcast_to(sigma, 3), strict=True):
        offsets = (np.arange(size)[:, None] - np.arange(size)) / width
        # The far tails would be denormal numbers, which are slow.
        bell = np.exp(-0.5 * offsets**2) * (np.abs(offsets) < 4)
        weights.append((bell / bell.sum(axis=1, keepdims=True)).astype(np.float32))
    return apply_per_axis(voxels, weights)


def apply_per_axis(voxels: np.ndarray, weights: Sequence[np.ndarray]) -> np.ndarray:
    """Apply a matrix to each of the last three axes. On small boxes this is several times faster than a filter."""
    deep, tall, wide = weights
    *channels, depth, height, width = voxels.shape
    voxels = (deep @ voxels.reshape(*channels, depth, height * width)).reshape(-1, width) @ wide.T
    return tall @ voxels.reshape(*channels, len(deep), height, len(wide))


def dilate(voxels: np.ndarray, steps: int | np.ndarray) -> np.ndarray:
    """Dilate: take the maximum within so many steps along each axis. For few steps, shifting beats a filter."""
    for axis, count in enumerate(np.broadcast_to(steps, 3)):
        for _ in range(count):
            before = np.moveaxis(voxels, axis, 0)
            voxels = voxels.copy()
            after = np.moveaxis(voxels, axis, 0)
            np.maximum(after[1:], before[:-1], out=after[1:])
            np.maximum(after[:-1], before[1:], out=after[:-1])
    return voxels
