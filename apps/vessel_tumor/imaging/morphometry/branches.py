"""A tree of tubes as a graph of branches, each with its length, radius and tortuosity."""

from dataclasses import dataclass

import numpy as np
from nibabel.affines import apply_affine
from scipy import sparse, spatial
from scipy.sparse import csgraph

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.morphometry.centrelines import Centrelines, branch_paths, trace_centrelines

# In clearances. Within this of one centre line, another is nearer to some of the first tube's voxels.
CROWDED = 2
# In clearances. A voxel further from every centre line is of a speck that has none.
FURTHEST = 3
# A point's radius is that of this many links round it.
WINDOW = 7


@dataclass(frozen=True, eq=False)
class Branch:
    """A stretch between two nodes, which are forks or ends. Nodes and pieces count from 1."""

    start_node: int
    end_node: int
    # The connected part of the graph that it lies in. The longest is the first.
    piece: int
    # In the world, from the start to the end, and the radius at each.
    points: np.ndarray
    radii: np.ndarray
    # That of a round tube with its mean cross-section.
    radius_mm: float

    @property
    def length_mm(self) -> float:
        return float(_steps(self.points).sum())

    @property
    def tortuosity(self) -> float:
        """Its length over the distance between its ends. NaN for a ring."""
        chord = float(np.linalg.norm(self.points[-1] - self.points[0]))
        return self.length_mm / chord if chord else np.nan


def branches_of(mask: Volume) -> list[Branch]:
    """Return the branches of a mask's centre lines, by piece and then the longest first."""
    if not mask.voxels.any():
        return []
    lines = trace_centrelines(mask)
    paths = [np.array(path) for path in branch_paths(lines.links, len(lines.points))]
    if not paths:
        return []
    lengths = np.array([_steps(lines.points[path]).sum() for path in paths])
    ends = np.array([path[[0, -1]] for path in paths])
    pieces = _pieces(ends, lengths, len(lines.points))
    order = np.lexsort((-lengths, pieces))
    nodes = {point: number for number, point in enumerate(dict.fromkeys(ends[order].ravel().tolist()), 1)}
    radii = _radii(mask, lines, paths)
    return [
        Branch(
            nodes[ends[index, 0]], nodes[ends[index, 1]], int(pieces[index]), lines.points[paths[index]], *radii[index]
        )
        for index in order
    ]


def _steps(points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.diff(points, axis=0), axis=1)


def _pieces(ends: np.ndarray, lengths: np.ndarray, size: int) -> np.ndarray:
    """Return the rank, by length, of the connected part that each branch lies in."""
    graph = sparse.csr_matrix((np.ones(len(ends)), tuple(ends.T)), shape=(size, size))
    part = np.unique(csgraph.connected_components(graph, directed=False)[1][ends[:, 0]], return_inverse=True)[1]
    return np.argsort(np.argsort(-np.bincount(part, lengths)))[part] + 1


def _radii(mask: Volume, lines: Centrelines, paths: list[np.ndarray]) -> list[tuple[np.ndarray, float]]:
    """Return each branch's radius at its points, and over all.

    A radius comes from the volume per length. The distance to the wall is no better than half a voxel, which is the
    whole radius of a thin vessel.
    """
    links = np.hstack([[path[:-1], path[1:]] for path in paths])
    middles, clearance = lines.points[links].mean(axis=0), lines.clearance[links].mean(axis=0)
    search = spatial.KDTree(middles)
    distance, owner = search.query(apply_affine(mask.grid.affine, np.argwhere(mask.voxels)))
    owned = np.bincount(owner, distance <= FURTHEST * clearance[owner], len(middles))
    volumes = owned * mask.grid.voxel_ml * 1000
    counts = [len(path) - 1 for path in paths]
    branch = np.repeat(np.arange(len(paths)), counts)
    clear = np.ones(len(middles), bool)
    for own, near in zip(branch, search.query_ball_point(middles, CROWDED * clearance), strict=True):
        clear[near] &= branch[near] == own
    of_each = (np.split(values, np.cumsum(counts)[:-1]) for values in (volumes, clearance, clear))
    return [_radii_along(_steps(lines.points[path]), *own) for path, *own in zip(paths, *of_each, strict=True)]


def _radii_along(
    steps: np.ndarray, volumes: np.ndarray, clearance: np.ndarray, clear: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return one branch's radii from its links. Those that share voxels with a fork or an end's cap do not count."""
    places = np.concatenate([[0], np.cumsum(steps)])
    middles = places[:-1] + steps / 2
    used = clear & (np.minimum(middles, places[-1] - middles) > clearance)
    if used.sum() < WINDOW // 2:
        # A stub between or beside forks. Its voxels may be a neighbour's, and its wall then says more.
        by_volume = np.sqrt(volumes.sum() / steps.sum() / np.pi)
        radius = float(min(by_volume or np.inf, np.median(clearance)))
        return np.full(len(places), radius), radius
    volume, length = (
        np.convolve(values[used], np.ones(WINDOW))[WINDOW // 2 : -(WINDOW // 2)] for values in (volumes, steps)
    )
    radii = np.interp(places, middles[used], np.sqrt(volume / length / np.pi))
    return radii, float(np.sqrt(volumes[used].sum() / steps[used].sum() / np.pi))
