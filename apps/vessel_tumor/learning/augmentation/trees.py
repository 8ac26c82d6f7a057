"""Generated vessel trees. Laid over real patches, they teach contrasts and calibres that the labelled scans lack."""

import math
from collections.abc import Iterator

import numpy as np

# A position, a heading and a radius.
Stride = tuple[np.ndarray, np.ndarray, float]
# In working voxels.
WIDEST, NARROWEST = 3.5, 0.6
STRIDE = 0.7
WINDING = 0.05
BRANCH_EVERY = 22
VOXELS_PER_STRIDE = 500


def grow_trees(shape: tuple[int, int, int], random: np.random.Generator) -> np.ndarray:
    """Generate vessel trees, and return the share of each voxel that lies in one."""
    filled = np.zeros(shape, np.float32)
    for position, _, radius in strides(shape, math.prod(shape) // VOXELS_PER_STRIDE, random):
        _stamp(filled, position, radius)
    return filled


def strides(shape: tuple[int, ...], count: int, random: np.random.Generator) -> Iterator[Stride]:
    """At least `count` steps along branching vessels, each branch from its root to its end."""
    branches: list[Stride] = []
    while count > 0:
        root = random.uniform(0, shape), random.normal(size=3), random.uniform(1.2, WIDEST)
        position, heading, radius = branches.pop() if branches else root
        bend = np.zeros(3)
        while radius > NARROWEST and (position >= 0).all() and (position < shape).all():
            yield position, heading, radius
            count -= 1
            bend = 0.9 * bend + random.normal(0, WINDING, 3)
            heading = (heading + bend) / np.linalg.norm(heading + bend)
            position, radius = position + STRIDE * heading, radius * 0.998
            if random.random() < STRIDE / BRANCH_EVERY:
                # Murray's law: the cubes of the radii add up.
                share = random.uniform(0.1, 0.5)
                branches.append((position, heading + random.normal(0, 0.7, 3), radius * share ** (1 / 3)))
                radius *= (1 - share) ** (1 / 3)


def _stamp(filled: np.ndarray, centre: np.ndarray, radius: float) -> None:
    box = tuple(
        slice(max(0, int(middle - radius)), min(size, int(middle + radius) + 2))
        for middle, size in zip(centre, filled.shape, strict=True)
    )
    distance = np.sqrt(sum((axis - middle) ** 2 for axis, middle in zip(np.ogrid[box], centre, strict=True)))
    np.maximum(filled[box], np.minimum(radius + 0.5 - distance, 1), out=filled[box])
