"""Which of the visits' separate pieces are one lesion. Masks are only looked up in each other, never resampled."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage, sparse, spatial

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask
from vessel_tumor.imaging.morphometry.lesions import SMALLEST_LESION_ML

# How far a piece may lie from its match: the brain shifts a little, and the registration errs a little.
REACH_MM = 3.0


class Pieces:
    """A mask's connected pieces, numbered from 1, with their places in the first visit's world."""

    def __init__(self, mask: Volume, to_first: np.ndarray) -> None:
        """`to_first` is the motion from the mask's own world."""
        part = crop_to_mask(mask) if mask.voxels.any() else Volume(mask.voxels[:1, :1, :1], mask.grid)
        self.grid, self.to_first = part.grid, to_first
        self.numbers, self.count = ndimage.label(part.voxels, np.ones((3, 3, 3)))
        self.indices = np.argwhere(self.numbers)
        # For each marked voxel, like `points`.
        self.owners: np.ndarray = self.numbers[tuple(self.indices.T)]
        self.points: np.ndarray = apply_affine(to_first @ self.grid.affine, self.indices)
        self.ml = np.bincount(self.owners, minlength=self.count + 1) * self.grid.voxel_ml

    def _indices_of(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(apply_affine(np.linalg.inv(self.to_first @ self.grid.affine), points))

    def at(self, points: np.ndarray) -> np.ndarray:
        """Return the number of the piece at each point, or 0."""
        return np.asarray(
            ndimage.map_coordinates(self.numbers, self._indices_of(points).T, order=0, mode="grid-constant")
        )

    def near(self, points: np.ndarray) -> np.ndarray:
        """Return the number of the piece at each point, else of the nearest within reach, else 0."""
        found = self.at(points)
        if self.count and not found.all():
            missed = self._indices_of(points[found == 0]) / self._reach
            found[found == 0] = np.append(self.owners, 0)[self._tree.query(missed, p=np.inf, distance_upper_bound=1)[1]]
        return found

    @property
    def _reach(self) -> np.ndarray:
        """In voxels from a voxel's centre. A small lesion may show in the next of two thick slices."""
        return np.asarray(0.5 + np.maximum(REACH_MM / self.grid.spacing, 0.51))

    @cached_property
    def _tree(self) -> spatial.KDTree:
        return spatial.KDTree(self.indices / self._reach, balanced_tree=False)

    def mask_of(self, chosen: np.ndarray) -> Volume:
        """Return a mask of some of the marked voxels, on the visit's own voxels."""
        voxels = np.zeros(self.numbers.shape, bool)
        voxels[tuple(self.indices[chosen].T)] = True
        return Volume(voxels, self.grid)


def match_lesions(visits: Sequence[Pieces]) -> list[np.ndarray]:
    """Return, for each visit, the lesion that each piece's number belongs to.

    Lesions count from 1, the largest first. Pieces that merge or split are one lesion. A speck that is never more
    belongs to none, which is 0.
    """
    starts = np.cumsum([0, *(visit.count + 1 for visit in visits)])
    pairs = itertools.combinations(range(len(visits)), 2)
    links = np.vstack([_links(visits[first], visits[second]) + starts[[first, second]] for first, second in pairs])
    graph = sparse.coo_array((np.ones(len(links)), tuple(links.T)), shape=(starts[-1], starts[-1]))
    count, groups = sparse.csgraph.connected_components(graph, directed=False)
    by_visit = np.split(groups, starts[1:-1])
    largest = np.max([np.bincount(own, visit.ml, count) for own, visit in zip(by_visit, visits, strict=True)], axis=0)
    ranks = np.argsort(np.argsort(-largest, kind="stable")) + 1
    return [np.where(largest >= SMALLEST_LESION_ML, ranks, 0)[own] for own in by_visit]


def _links(first: Pieces, second: Pieces) -> np.ndarray:
    """Return the pairs of pieces that overlap and, for a piece that overlaps none, those within its reach."""

    def pairs(own: np.ndarray, other: np.ndarray) -> np.ndarray:
        return np.column_stack(
            np.divmod(np.unique((own.astype(np.int64) << 32 | other)[own * other.astype(bool) > 0]), 1 << 32)
        )

    overlaps = np.vstack([pairs(first.owners, second.at(first.points)), pairs(first.at(second.points), second.owners)])
    lost, gained = ~np.isin(first.owners, overlaps[:, 0]), ~np.isin(second.owners, overlaps[:, 1])
    onward = pairs(first.owners[lost], second.near(first.points[lost]))
    back = pairs(first.near(second.points[gained]), second.owners[gained])
    return np.vstack([overlaps, onward, back])
