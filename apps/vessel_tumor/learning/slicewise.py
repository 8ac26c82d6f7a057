"""Putting a volume through a network for slices: coarsely to find the target, then finely in each plane."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.engines import PIXELS_PER_BATCH, Engine
from vessel_tumor.learning.prepare import bounding_box
from vessel_tumor.recipes import Network, Recipe

# Scouting is generous: what it passes over is never looked at.
SUSPICIOUS, COARSELY_SUSPICIOUS = 0.2, 0.02
# Working voxels round a find that are predicted too, and that give the network its context.
MARGIN = 16
SLICE_MARGIN = 3


def probabilities(
    engine: Engine,
    recipe: Recipe,
    image: torch.Tensor,
    out: torch.Tensor,
    coarse: torch.Tensor | None = None,
    roots: Sequence[int] = (0,),
) -> None:
    """Add each region's probability, averaged over the recipe's planes, to `out`. Both are (channel, z, y, x).

    With the `coarse` stage's probability of the `roots`, the outermost regions, only what that suspects is looked at.
    Where a first look finds nothing, all is looked at, so that no scan is called clear on a glance.
    """
    settings, suspects = recipe.network, None
    if coarse is not None:
        suspects = (coarse > COARSELY_SUSPICIOUS).numpy() if coarse.max() > 0.5 else None
    elif recipe.scout_step:
        suspects = _scout(engine, recipe, image, len(out), roots)
    engine = engine.mirroring() if recipe.mirroring else engine
    for plane in settings.planes:
        slices, total = image.movedim(plane + 1, 0), out.movedim(plane + 1, 0)
        wanted = None if suspects is None else np.moveaxis(suspects, plane, 0)
        _sweep(engine, settings, slices, total, wanted)
    out /= len(settings.planes)


def _scout(
    engine: Engine, recipe: Recipe, image: torch.Tensor, regions: int, roots: Sequence[int]
) -> np.ndarray | None:
    """Return where the target may be, going by every so-many axial slices. None if nothing is found."""
    step, slices = recipe.scout_step, image.movedim(1, 0)
    found = torch.zeros(len(slices), regions, *slices.shape[2:])
    _sweep(engine, recipe.network, slices, found, None, step)
    found = found[:, list(roots)].amax(1)
    if not (found[::step] > 0.5).any():
        return None
    suspects = (found > SUSPICIOUS).numpy()
    filled = suspects.copy()
    for gap in range(1, step):
        filled[gap:] |= suspects[:-gap]
        filled[:-gap] |= suspects[gap:]
    return filled


def _sweep(
    engine: Engine, settings: Network, slices: torch.Tensor, out: torch.Tensor, wanted: np.ndarray | None, step: int = 1
) -> None:
    """Add the prediction for every `step`th slice to `out`, or for those near a `wanted` voxel."""
    reach, group, multiple = settings.neighbours, settings.slices, 2 ** (len(settings.widths) - 1)
    depth, _, height, width = slices.shape
    stacks = functional.pad(slices, (0, 0, 0, 0, 0, 0, reach, reach + -depth % group)) if reach or group > 1 else slices
    stacks = stacks.unfold(0, settings.input_slices, 1).movedim(-1, 2)
    # A batch shares one crop, which shows in the mask. So every device crops the batches that a CPU would.
    pixels = engine.pixels_per_batch if wanted is None else min(engine.pixels_per_batch, PIXELS_PER_BATCH["cpu"])
    span = step * group * max(1, pixels // (height * width))
    for start in range(0, depth, span):
        rows, columns = slice(0, height), slice(0, width)
        if wanted is not None:
            near = wanted[max(0, start - SLICE_MARGIN) : start + span + SLICE_MARGIN].any(axis=0)
            if not near.any():
                continue
            # Pooling must fall on the same pixels as in the whole slice.
            rows, columns = (
                slice(side.start - side.start % multiple, side.stop + -side.stop % multiple)
                for side in bounding_box(near, MARGIN)
            )
        batch = stacks[start : start + span : step * group, ..., rows, columns].flatten(1, 2)
        tall, wide = batch.shape[-2:]
        found = engine.predict(functional.pad(batch, (0, -wide % multiple, 0, -tall % multiple)))[..., :tall, :wide]
        part = out[start : start + span : step, :, rows, columns]
        part += found.unflatten(1, (-1, group)).transpose(1, 2).flatten(0, 1)[: len(part)]
