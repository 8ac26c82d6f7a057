"""Which connected pieces of a probability map go into the mask, and where the others lie."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from vessel_tumor.learning.prepare import bounding_box
from vessel_tumor.recipes import Recipe


@dataclass(frozen=True)
class Pieces:
    """One row per piece."""

    # Working voxels over the recipe's outline, and the mean (z, y, x) of those.
    sizes: np.ndarray
    centres: np.ndarray


def drop_doubtful_pieces(probability: np.ndarray, recipe: Recipe) -> Pieces:
    """Zero the small and the doubtful pieces in place, and give those that would otherwise have been marked."""
    joined = probability > (recipe.bridge or recipe.outline)
    if not recipe.smallest_piece or not joined.any():
        return Pieces(np.empty(0), np.empty((0, 3)))
    box = bounding_box(joined, 0)
    probability, joined = probability[box], joined[box]
    pieces, inside = ndimage.label(joined, np.ones((3, 3, 3)))[0][joined] - 1, probability[joined]
    found = inside > recipe.outline
    sizes, certainty = np.bincount(pieces, found), np.bincount(pieces, inside * found)
    kept = (sizes >= recipe.smallest_piece) & (certainty >= recipe.least_confidence * sizes)
    kept &= (kept & (certainty >= recipe.convincing * sizes)).any()
    # A lesion that is small or faint, but the only one, must not vanish.
    likely = np.bincount(pieces, inside > 0.5)
    kept[likely.argmax()] |= likely.any()
    probability[joined] *= kept[pieces]
    dropped = ~kept & (sizes > 0)
    sums = [
        np.bincount(pieces, (along + side.start) * found) for along, side in zip(joined.nonzero(), box, strict=True)
    ]
    return Pieces(sizes[dropped], np.column_stack(sums)[dropped] / sizes[dropped, None])
