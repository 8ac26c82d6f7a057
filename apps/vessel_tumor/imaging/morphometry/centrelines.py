"""The centre lines of a tree of tubes, and their length.

scikit-image's thinning erases a straight tube that is an even number of voxels wide, so this has its own.
"""

import itertools

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage, sparse, spatial
from scipy.sparse import csgraph

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import cropped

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
    if not mask.voxels.any():
        return 0.0
    points, links = centreline_tree(mask)
    return float(_lengths(links, points).sum())


def centreline_tree(mask: Volume) -> tuple[np.ndarray, np.ndarray]:
    """The points of a mask's smoothed centre lines, in the world, and their links as two rows of indices."""
    part = cropped(mask.canonical())
    solid, steps = _filled(part.voxels)
    voxels = np.flatnonzero(solid)
    wall = np.unique(np.concatenate([(voxels + step)[~solid.ravel()[voxels + step]] for step in steps[REACH == 1]]))
    line = _thinned(solid, steps)
    points, outside = (
        apply_affine(part.grid.affine, np.column_stack(np.unravel_index(indices, solid.shape)))
        for indices in (line, wall)
    )
    links = _without_spurs(_tree(line, points, steps), points, spatial.KDTree(outside).query(points)[0])
    return _smoothed(links, points), links


def skeleton(mask: np.ndarray) -> np.ndarray:
    """The voxels of a mask that its centre lines run through."""
    solid, steps = _filled(np.pad(mask, 1))
    _thinned(solid, steps)
    return solid[1:-1, 1:-1, 1:-1] & mask


def _filled(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask with an empty border, without its cavities, and the flat offsets of a voxel's surroundings in that."""
    # A cavity would thin to a bubble, not a line.
    solid = np.ascontiguousarray(ndimage.label(mask == 0)[0] != 1)
    return solid, STEPS @ np.array(solid.strides)


def _thinned(solid: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Peels each side in turn, in place, and gives the flat indices that are left."""
    flat, left, before = solid.ravel(), np.flatnonzero(solid), 0
    while len(left) != before:
        before = len(left)
        for side in steps[REACH == 1][[0, 5, 1, 4, 2, 3]]:
            exposed = left[~flat[left + side]]
            # Voxels of one parity never touch, so they can go together.
            parity = np.column_stack(np.unravel_index(exposed, solid.shape)) % 2 @ [4, 2, 1]
            for group in (exposed[parity == value] for value in np.unique(parity)):
                around = sum(flat[group + step].astype(np.int32) << bit for bit, step in enumerate(steps))
                flat[group[_can_go(np.asarray(around) & AROUND)]] = False
            left = left[flat[left]]
    return left


def _can_go(around: np.ndarray) -> np.ndarray:
    """Where the voxel is no line's end, and removing it neither parts the mask nor pierces it."""
    open_faces = ~around & FACES
    whole = _flooded(around, around, diagonally=True) == around
    unpierced = _flooded(open_faces, ~around & FACES_AND_EDGES, diagonally=False) & FACES == open_faces
    return (around & (around - 1) > 0) & whole & unpierced


def _flooded(seeds: np.ndarray, within: np.ndarray, *, diagonally: bool) -> np.ndarray:
    """What the lowest bit of the seeds is joined to."""
    reached = seeds & -seeds
    while True:
        grown = reached
        for shift, up, down in SHIFTS:
            source = grown if diagonally else reached
            grown = grown | (source & up) << shift | (source & down) >> shift
        if np.array_equal(grown := grown & within, reached):
            return reached
        reached = grown


def _lengths(links: np.ndarray, points: np.ndarray) -> np.ndarray:
    return np.linalg.norm(points[links[0]] - points[links[1]], axis=1)


def _graph(links: np.ndarray, weights: np.ndarray, size: int) -> sparse.csr_matrix:
    return sparse.csr_matrix((weights, tuple(links)), shape=(size, size))


def _tree(line: np.ndarray, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The shortest links that join touching voxels, as two rows of indices. A ring loses one voxel's length."""
    pairs = []
    for step in steps[steps > 0]:
        (first,) = np.isin(line + step, line).nonzero()
        pairs.append([first, np.searchsorted(line, line[first] + step)])
    links = np.hstack(pairs)
    return np.array(csgraph.minimum_spanning_tree(_graph(links, _lengths(links, points), len(line))).nonzero())


def _without_spurs(links: np.ndarray, points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """A bump on a tube's wall thins to a twig, which ends within twice the tube's radius of its fork."""
    degree = np.bincount(links.ravel(), minlength=len(points))
    # Each link's end that is no fork comes first.
    links = np.where(degree[links[0]] > 2, links[::-1], links)
    inner, at_fork = links[:, degree[links[1]] <= 2], degree[links[1]] > 2
    count, branch = csgraph.connected_components(_graph(inner, np.ones(inner.shape[1]), len(points)), directed=False)
    length = np.bincount(branch[links[0]], _lengths(links, points), count)
    radius = np.bincount(branch[links[0, at_fork]], radii[links[1, at_fork]], count)
    is_spur = (np.bincount(branch, degree == 1, count) > 0) & (length < 2 * radius)
    return links[:, ~is_spur[branch[links[0]]]]


def _smoothed(links: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A staircase of voxels is up to a quarter longer than the line that it follows."""
    both = np.hstack([links, links[::-1]])
    neighbours, degree = _graph(both, np.ones(both.shape[1]), len(points)), np.bincount(both[0], minlength=len(points))
    for _ in range(SMOOTHING_ROUNDS):
        mean = neighbours @ points / degree.clip(1)[:, None]
        points = np.where(degree[:, None] > 1, (points + mean) / 2, points)
    return points
