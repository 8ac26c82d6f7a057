"""The coarse stage's grid, and its prediction for a whole scan."""

from collections.abc import Sequence

import torch

from vessel_tumor.learning.engines import Engine
from vessel_tumor.recipes import CoarseStage, Recipe


def coarsened(voxels: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """(channel, z, y, x) on the working grid, averaged over the coarse stage's voxels."""
    assert recipe.coarse and recipe.preparation.spacing
    sizes = zip(voxels.shape[1:], reversed(recipe.preparation.spacing), strict=True)
    z, y, x = (_averaging(count, max(1, round(count * size / recipe.coarse.voxel_mm))) for count, size in sizes)
    slabs = (z @ voxels.float().flatten(2)).unflatten(2, voxels.shape[2:])
    return y @ slabs @ x.T


def _averaging(old: int, new: int) -> torch.Tensor:
    """Return the matrix that gives each new voxel the mean of what it covers."""
    edges = torch.linspace(0, old, new + 1)[:, None] - torch.arange(old)
    return edges.clamp(0, 1).diff(dim=0) * new / old


def padded_shape(shape: Sequence[int], stage: CoarseStage) -> tuple[int, ...]:
    """Return the next shape that every level of the network can halve."""
    multiple = 2 ** (len(stage.widths) - 1)
    return tuple(side + -side % multiple for side in shape)


def coarse_probabilities(engine: Engine, recipe: Recipe, image: torch.Tensor) -> torch.Tensor:
    """Return each region's probability on the coarse grid, averaged with that of the mirror image."""
    assert recipe.coarse
    small = coarsened(image, recipe)
    shape = padded_shape(small.shape[1:], recipe.coarse)
    z, y, x = (slice((new - old) // 2, (new + old) // 2) for old, new in zip(small.shape[1:], shape, strict=True))
    brain = small.new_zeros(1, len(small), *shape)
    brain[..., z, y, x] = small
    return (engine.predict(brain) + engine.predict(brain.flip(-1)).flip(-1))[0, :, z, y, x] / 2
