"""What the changes to a batch of whole brains share: warping, softening and choosing. Axes run (z, y, x)."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.patches import Batch

# The largest spread, in voxels, of the random shifts that bend a whole brain.
BENDING_VOXELS, WHOLE_BRAIN_VOXELS = 2.0, 60
KNOTS = 5


def like(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """Return the values with the tensor's type and device. Unlike `new_tensor`, it does not wait for a GPU."""
    return torch.from_numpy(np.array(values)).to(tensor.dtype).to(tensor.device, non_blocking=True)


@lru_cache(maxsize=64)
def voxels_of(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Return (voxel, axis): the place of each voxel of a flattened volume."""
    return torch.cartesian_prod(*(torch.arange(float(side), device=device) for side in shape))


def some_of(count: int, share: float, random: np.random.Generator) -> slice | None:
    """Return about that share of a batch, which is in random order. None if that is no brain this time."""
    size = random.binomial(count, share)
    start = random.integers(count - size + 1)
    return slice(start, start + size) if size else None


def warped(
    source: Batch, shape: Sequence[int], centres: torch.Tensor, matrices: torch.Tensor, random: np.random.Generator
) -> Batch:
    """Return blocks round the `centres`, bent at random. A matrix takes a step in its block to one in the source."""
    image, count = source.image, len(source.image)
    steps = np.stack(np.meshgrid(*(np.linspace(-0.5, 0.5, KNOTS) * (side - 1) for side in shape), indexing="ij"), -1)
    bending = random.uniform(0, BENDING_VOXELS * min(1, max(shape) / WHOLE_BRAIN_VOXELS), (count, 1, 1))
    knots = like(image, steps.reshape(-1, 3) + random.normal(0, bending, (count, KNOTS**3, 3)))
    places = (2 * (knots @ matrices.mT + centres[:, None]) + 1) / like(image, np.array(image.shape[2:])) - 1
    grid = places.flip(-1).mT.unflatten(2, (KNOTS,) * 3)
    grid = functional.interpolate(grid, tuple(shape), mode="trilinear", align_corners=True).movedim(1, -1)
    hidden = 1 - source.known.amax(1, keepdim=True)
    sampled = functional.grid_sample(torch.cat([image, source.target, hidden], 1), grid, align_corners=False)
    image, target, hidden = sampled.split([image.shape[1], source.target.shape[1], 1], 1)
    labelled = source.known.amax((2, 3, 4), keepdim=True) > 0
    return Batch(image, (target / (1 - hidden).clamp(min=0.05)).clamp_(max=1), (1 - hidden) * labelled)


def softened(mask: torch.Tensor) -> torch.Tensor:
    """Blur by about half a voxel, so that an edit fades across the outline and does not give it away."""
    for axis in (2, 3, 4):
        mask = (mask.roll(1, axis) + mask.roll(-1, axis)).mul_(0.2).add_(mask, alpha=0.6)
    return mask
