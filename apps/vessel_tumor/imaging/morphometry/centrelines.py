"""The centre lines of a tree of tubes, and their length.

scikit-image's thinning erases a straight tube that is an even number of voxels wide, so this has its own.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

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
# In links. A shorter loop is a knot of voxels at a fork, or goes round a pinhole in the mask.
SHORTEST_LOOP = 10


def _bits(chosen: np.ndarray) -> int:
    return sum(1 << int(index) for index in np.flatnonzero(chosen))


FACES, FACES_AND_EDGES, AROUND = _bits(REACH == 1), _bits((REACH == 1) | (REACH == 2)), _bits(REACH > 0)
# For each axis: the bits' distance, and those that can move up and down it.
SHIFTS = [(3 ** (2 - axis), _bits(STEPS[:, axis] < 1), _bits(STEPS[:, axis] > -1)) for axis in range(3)]


class Centrelines(NamedTuple):
    # In the world. Some are in no link.
    points: np.ndarray
    # Two rows of indices of points.
    links: np.ndarray
    # How far each point lies from the nearest voxel outside the mask.
    clearance: np.ndarray


def centreline_mm(mask: Volume) -> float:
    """Return the total length of a mask's centre lines."""
    if not mask.voxels.any():
        return 0.0
    points, links = centreline_tree(mask)
    return float(_lengths(links, points).sum())


def centreline_tree(mask: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return the points of a mask's smoothed centre lines, in the world, and their links as two rows of indices."""
    return trace_centrelines(mask)[:2]


def trace_centrelines(mask: Volume) -> Centrelines:
    """Return the smoothed centre lines of a mask that is not empty."""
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
    links = _link_voxels(line, points, steps)
    # A spur may itself fork.
    while (pruned := _prune_spurs(links, _smooth(links, points), radii)).size < links.size:
        links = pruned
    links, points = _merge_forks(links, points, radii)
    return Centrelines(_smooth(links, points), links, radii)


def branch_paths(links: np.ndarray, size: int) -> Iterator[list[int]]:
    """Yield the points of each stretch between forks or ends, in order. A ring starts and ends at one point."""
    left = _neighbours(links, size)
    is_node = [len(around) != 2 for around in left]
    for start in sorted(range(size), key=lambda point: not is_node[point]):
        while left[start]:
            path = [start]
            while len(path) == 1 or not (is_node[path[-1]] or path[-1] == start):
                following = left[path[-1]].pop()
                left[following].remove(path[-1])
                path.append(following)
            yield path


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


def _neighbours(links: np.ndarray, size: int) -> list[list[int]]:
    neighbours: list[list[int]] = [[] for _ in range(size)]
    for first, second in links.T.tolist():
        neighbours[first].append(second)
        neighbours[second].append(first)
    return neighbours


def _link_voxels(line: np.ndarray, points: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the shortest links that join touching voxels, as two rows of indices."""
    pairs = []
    for step in steps[steps > 0]:
        (first,) = np.isin(line + step, line).nonzero()
        pairs.append([first, np.searchsorted(line, line[first] + step)])
    links = np.hstack(pairs)
    touching = _graph(links, _lengths(links, points), len(line))
    tree = csgraph.minimum_spanning_tree(touching)
    return _close_loops(np.array(tree.nonzero()), np.array((touching - tree).nonzero()), len(line))


def _close_loops(tree: np.ndarray, spare: np.ndarray, size: int) -> np.ndarray:
    """Add to a spanning tree the spare links that close true loops, such as the circle of Willis."""
    neighbours, closing = _neighbours(tree, size), []
    for index, (first, second) in enumerate(spare.T.tolist()):
        near, front = {first}, {first}
        for _ in range(SHORTEST_LOOP - 2):
            front = {other for point in front for other in neighbours[point]} - near
            near |= front
            if second in near:
                break
        else:
            closing.append(index)
            neighbours[first].append(second)
            neighbours[second].append(first)
    return np.hstack([tree, spare[:, closing]])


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


def _merge_forks(links: np.ndarray, points: np.ndarray, radii: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Make one fork of those that lie within the tube's radius of each other. Return the links and the points."""
    is_fork = np.bincount(links.ravel(), minlength=len(points)) > 2
    between = (
        np.array([path[:-1], path[1:]])
        for path in branch_paths(links, len(points))
        if is_fork[[path[0], path[-1]]].all()
    )
    short = [own for own in between if _lengths(own, points).sum() <= radii[own].max()]
    if not short:
        return links, points
    inner = np.hstack(short)
    _, group = csgraph.connected_components(_graph(inner, np.ones(inner.shape[1]), len(points)), directed=False)
    centres = np.column_stack([np.bincount(group, along) / np.bincount(group) for along in points.T])
    merged = np.sort(np.unique(group, return_index=True)[1][group[links]], axis=0)
    return np.unique(merged[:, merged[0] != merged[1]], axis=1), centres[group]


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
