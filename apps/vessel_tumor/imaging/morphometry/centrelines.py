"""The centre lines of a tree of tubes, and their length.

scikit-image's thinning erases a straight tube that is an even number of voxels wide, so this has its own.
"""

import itertools

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage, sparse, spatial
from scipy.sparse import csgraph

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import crop_to_mask

# A voxel's surroundings are 27 bits, one for each of these steps.
STEPS = np.array(list(itertools.product((-1, 0, 1), repeat=3)))
REACH = np.abs(STEPS).sum(axis=1)
SMOOTHING_ROUNDS = 6


def _bits(chosen: np.ndarray) -> int:
    return sum(1 << int(index) for index in np.flatnonzero(chosen))


FACES, FACES_AND_EDGES, AROUND = _bits(REACH == 1), _bits((REACH == 1) | (REACH == 2)), _bits(REACH > 0)
# For each axis: the bits' distance, and those that can move up and down it.
SHIFTS = [(3 ** (2 - axis), _bits(STEPS[:, axis] < 1), _bits(STEPS[:, axis] > -1)) for axis in range(3)]


def centreline_mm(mask: Volume) -> float:
    """Return the total length of a mask's centre lines."""
    if not mask.voxels.any():
        return 0.0
    points, links = centreline_tree(mask)
    return float(_lengths(links, points).sum())


def centreline_tree(mask: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a mask's smoothed centre lines, in the world, and their links as two rows of indices."""
    part = crop_to_mask(mask.canonical())
    solid, steps = _fill_cavities(part.voxels)
    voxels = np.flatnonzero(solid)
    wall = np.unique(np.concatenate([(voxels + step)[~solid.ravel()[voxels + step]] for step in steps[REACH == 1]]))
    line = _thin(solid, steps)
    points, outside = (
        apply_affine(part.grid.affine, np.column_stack(np.unravel_index(indices, solid.shape)))
        for indices in (line, wall)
    )
    radii = spatial.KDTree(outside).query(points)[0]
    links = _prune_spurs(_spanning_tree(line, points, steps), points, radii)
    return _smooth(links, points), links


def skeleton(mask: np.ndarray) -> np.ndarray:
    """Return the voxels of a mask that its centre lines run through."""
    solid, steps = _fill_cavities(np.pad(mask, 1))
    _thin(solid, steps)
    return solid[1:-1, 1:-1, 1:-1] & mask


def _fill_cavities(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fill the cavities of a mask with an empty border. Also return the flat offsets of a voxel's surroundings."""
    # A cavity would thin to a bubble, not a line.
    solid = np.ascontiguousarray(ndimage.label(mask == 0)[0] != 1)
    return solid, STEPS @ np.array(solid.strides)


def _thin(solid: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Peel each side in turn, in place, and return the flat indices that are left."""
    flat = solid.ravel()
    left = np.flatnonzero(solid)
    before = 0
    while len(left) != before:
        before = len(left)
        for side in steps[REACH == 1][[0, 5, 1, 4, 2, 3]]:
            exposed = left[~flat[left + side]]
            # Voxels of one parity never touch, so they can go together.
            parity = np.column_stack(np.unravel_index(exposed, solid.shape)) % 2 @ [4, 2, 1]
            for group in (exposed[parity == value] for value in np.unique(parity)):
                around = sum(flat[group + step].astype(np.int32) << bit for bit, step in enumerate(steps))
                flat[group[_is_removable(np.asarray(around) & AROUND)]] = False
            left = left[flat[left]]
    return left


def _is_removable(around: np.ndarray) -> np.ndarray:
    """Return where the voxel is no line's end, and removing it neither parts the mask nor pierces it."""
    open_faces = ~around & FACES
    whole = _flood_fill(around, around, diagonally=True) == around
    unpierced = _flood_fill(open_faces, ~around & FACES_AND_EDGES, diagonally=False) & FACES == open_faces
    return (around & (around - 1) > 0) & whole & unpierced


def _flood_fill(seeds: np.ndarray, within: np.ndarray, *, diagonally: bool) -> np.ndarray:
    """Return the bits of `within` that are connected to the lowest bit of the seeds."""
    reached = seeds & -seeds
    while True:
        grown = reached
        for shift, up, down in SHIFTS:
            source = grown if diagonally else reached
            grown = grown | (source & up) << shift | (source & down) >> shift
        grown = grown & within
        if np.array_equal(grown, reached):
            return reached
        reached = grown


def _lengths(links: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[links[0]] - points[links[1]], axis=1)


def _graph(links: np.ndarray, weights: np.ndarray, size: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((weights, tuple(links)), shape=(size, size))


def _spanning_tree(line: np.ndarray, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the shortest links that join touching voxels, as two rows of indices. A ring loses one voxel's length."""
    pairs = []
    for step in steps[steps > 0]:
        (first,) = np.isin(line + step, line).nonzero()
        pairs.append([first, np.searchsorted(line, line[first] + step)])
    links = np.hstack(pairs)
    return np.array(csgraph.minimum_spanning_tree(_graph(links, _lengths(links, points), len(line))).nonzero())


def _prune_spurs(links: np.ndarray, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Drop the twigs that bumps on a tube's wall thin to. One ends within twice the tube's radius of its fork."""
    degree = np.bincount(links.ravel(), minlength=len(points))
    # Each link's end that is no fork comes first.
    links = np.where(degree[links[0]] > 2, links[::-1], links)
    at_fork = degree[links[1]] > 2
    inner = links[:, ~at_fork]
    count, branch = csgraph.connected_components(_graph(inner, np.ones(inner.shape[1]), len(points)), directed=False)
    length = np.bincount(branch[links[0]], _lengths(links, points), count)
    radius = np.bincount(branch[links[0, at_fork]], radii[links[1, at_fork]], count)
    is_spur = (np.bincount(branch, degree == 1, count) > 0) & (length < 2 * radius)
    return links[:, ~is_spur[branch[links[0]]]]


def _smooth(links: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Smooth the points along their links.

    A staircase of voxels is up to a quarter longer than the line that it follows.
    """
    both = np.hstack([links, links[::-1]])
    neighbours = _graph(both, np.ones(both.shape[1]), len(points))
    degree = np.bincount(both[0], minlength=len(points))
    for _ in range(SMOOTHING_ROUNDS):
        mean = neighbours @ points / degree.clip(1)[:, None]
        points = np.where(degree[:, None] > 1, (points + mean) / 2, points)
    return points
