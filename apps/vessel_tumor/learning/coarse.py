"""The coarse stage's grid, and its prediction for a whole scan."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from vessel_tumor.learning.engines import Engine
from vessel_tumor.learning.resampling import averaging, transformed
from vessel_tumor.learning.threads import in_parallel
from vessel_tumor.recipes import CoarseStage, Recipe

if TYPE_CHECKING:
    import torch


def on_coarse_grid(voxels: np.ndarray, recipe: Recipe) -> np.ndarray:
    """Average (channel, z, y, x) on the working grid over the coarse stage's voxels."""
    assert recipe.coarse and recipe.preparation.spacing
    sizes = zip(voxels.shape[1:], reversed(recipe.preparation.spacing), strict=True)
    matrices = [averaging(count, max(1, round(count * size / recipe.coarse.voxel_mm))) for count, size in sizes]
    return np.stack([transformed(channel, matrices) for channel in voxels])


def coarsened(voxels: "torch.Tensor", recipe: Recipe) -> "torch.Tensor":
    """`on_coarse_grid`, for training's tensors."""
    import torch

    return torch.from_numpy(on_coarse_grid(voxels.float().numpy(), recipe))


def padded_shape(shape: Sequence[int], stage: CoarseStage) -> tuple[int, ...]:
    """Return the next shape that every level of the network can halve."""
    multiple = 2 ** (len(stage.widths) - 1)
    return tuple(side + -side % multiple for side in shape)


def coarse_probabilities(engine: Engine, recipe: Recipe, image: np.ndarray) -> np.ndarray:
    """Return each region's probability on the coarse grid, averaged with that of the mirror image."""
    assert recipe.coarse
    small = on_coarse_grid(image, recipe)
    shape = padded_shape(small.shape[1:], recipe.coarse)
    z, y, x = (slice((new - old) // 2, (new + old) // 2) for old, new in zip(small.shape[1:], shape, strict=True))
    brain = np.zeros((1, len(small), *shape), np.float32)
    brain[..., z, y, x] = small
    straight, mirrored = in_parallel(engine.predict, (brain, brain[..., ::-1]), engine.workers)
    return (straight + mirrored[..., ::-1])[0, :, z, y, x] / 2
