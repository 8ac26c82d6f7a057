"""Putting a volume through a network for slices: a first look finds where the target may be, then each plane."""

from collections.abc import Sequence

import numpy as np

from vessel_tumor.imaging.masks import Box, bounding_box
from vessel_tumor.learning.engines import PIXELS_PER_BATCH, Engine
from vessel_tumor.learning.threads import in_parallel
from vessel_tumor.recipes import Network, Recipe

# Scouting is generous: what it passes over is never looked at.
SUSPICIOUS, COARSELY_SUSPICIOUS = 0.2, 0.02
# On the `inflow` scale, where brain is about 2 and the dimmest vessel about 1.5.
DARKEST_SUSPECT = 1.0
# Working voxels round a find that are predicted too, and that give the network its context. The coarse stage's suspects
# already reach well past a lesion, and only air lies beyond a head.
MARGIN, COARSE_MARGIN, HEAD_MARGIN = 16, 8, 4
SLICE_MARGIN = 3


def probabilities(
    engine: Engine,
    recipe: Recipe,
    image: np.ndarray,
    out: np.ndarray,
    coarse: np.ndarray | None = None,
    roots: Sequence[int] = (0,),
) -> None:
    """Add each region's probability, averaged over the recipe's planes, to `out`. Both are (channel, z, y, x).

    With the `coarse` stage's probability of the `roots`, the outermost regions, only what that suspects is looked at.
    Where a first look finds nothing, all is looked at, so that no scan is called clear on a glance.
    """
    settings, suspects, margin = recipe.network, None, MARGIN
    if coarse is not None:
        suspects, margin = coarse > COARSELY_SUSPICIOUS if coarse.max() > 0.5 else None, COARSE_MARGIN
    elif recipe.scout_step:
        suspects = _scout(engine, recipe, image, len(out), roots)
    elif recipe.preparation.intensity == "inflow":
        suspects, margin = _tissue(image), HEAD_MARGIN
    engine = engine.mirroring() if recipe.mirroring else engine
    for plane in settings.planes:
        slices, total = np.moveaxis(image, plane + 1, 0), np.moveaxis(out, plane + 1, 0)
        wanted = None if suspects is None else np.moveaxis(suspects, plane, 0)
        _sweep(engine, settings, slices, total, wanted, margin)
    if len(settings.planes) > 1:
        out /= len(settings.planes)


def _tissue(image: np.ndarray) -> np.ndarray | None:
    """Return what is not air in an angiogram. None if nothing is."""
    bright = image[0] > DARKEST_SUSPECT
    for channel in image[1:]:
        bright |= channel > DARKEST_SUSPECT
    return bright if bright.any() else None


def _scout(engine: Engine, recipe: Recipe, image: np.ndarray, regions: int, roots: Sequence[int]) -> np.ndarray | None:
    """Return where the target may be, going by every so-many axial slices. None if nothing is found."""
    step, slices = recipe.scout_step, np.moveaxis(image, 1, 0)
    found = np.zeros((len(slices), regions, *slices.shape[2:]), np.float32)
    _sweep(engine, recipe.network, slices, found, step=step)
    likeliest = found[:, list(roots)].max(axis=1)
    if not (likeliest[::step] > 0.5).any():
        return None
    suspects = likeliest > SUSPICIOUS
    filled = suspects.copy()
    for gap in range(1, step):
        filled[gap:] |= suspects[:-gap]
        filled[:-gap] |= suspects[gap:]
    return filled


def _sweep(
    engine: Engine,
    settings: Network,
    slices: np.ndarray,
    out: np.ndarray,
    wanted: np.ndarray | None = None,
    margin: int = 0,
    step: int = 1,
) -> None:
    """Add the prediction for every `step`th slice to `out`, or for those near a `wanted` voxel."""
    group, multiple = settings.slices, 2 ** (len(settings.widths) - 1)
    depth, _, height, width = slices.shape
    # A batch shares one crop, which shows in the mask. So every device crops the batches that a CPU would.
    pixels = engine.pixels_per_batch if wanted is None else min(engine.pixels_per_batch, PIXELS_PER_BATCH["cpu"])
    span = step * group * max(1, pixels // (height * width))

    def predict_from(start: int) -> None:
        crop: Box = (slice(0, height), slice(0, width))
        if wanted is not None:
            near = wanted[max(0, start - SLICE_MARGIN) : start + span + SLICE_MARGIN].any(axis=0)
            if not near.any():
                return
            # Pooling must fall on the same pixels as in the whole slice.
            crop = tuple(
                slice(side.start - side.start % multiple, side.stop + -side.stop % multiple)
                for side in bounding_box(near, margin)
            )
        firsts = range(start, min(start + span, depth), step * group)
        part = out[start : start + span : step, :, *crop]
        tall, wide = part.shape[2:]
        found = engine.predict(_batch(slices[:, :, *crop], firsts, settings, multiple))[..., :tall, :wide]
        by_slice = found.reshape(len(firsts), -1, group, tall, wide).swapaxes(1, 2)
        part += by_slice.reshape(len(firsts) * group, -1, tall, wide)[: len(part)]

    in_parallel(predict_from, range(0, depth, span), engine.workers)


def _batch(slices: np.ndarray, firsts: range, settings: Network, multiple: int) -> np.ndarray:
    """Stack each group of slices with its neighbours as channels. Zeros fill each side up to a `multiple`."""
    depth, channels, tall, wide = slices.shape
    sides = tall + -tall % multiple, wide + -wide % multiple
    batch = np.zeros((len(firsts), channels, settings.input_slices, *sides), np.float32)
    for stack, first in zip(batch, firsts, strict=True):
        lowest = first - settings.neighbours
        low, high = max(0, lowest), min(depth, lowest + settings.input_slices)
        stack[:, low - lowest : high - lowest, :tall, :wide] = slices[low:high].swapaxes(0, 1)
    return batch.reshape(len(firsts), -1, *sides)
