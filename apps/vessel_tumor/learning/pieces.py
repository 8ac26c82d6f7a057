"""Which connected pieces of a probability map go into the mask, and where the others lie."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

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
    places = np.unravel_index(np.flatnonzero(joined), joined.shape)
    pieces, inside = numbered_pieces(places, joined.shape), probability[places]
    found = inside > recipe.outline
    sizes, certainty = np.bincount(pieces, found), np.bincount(pieces, inside * found)
    kept = (sizes >= recipe.smallest_piece) & (certainty >= recipe.least_confidence * sizes)
    if recipe.sure_piece:
        fewest, confidence = recipe.sure_piece
        kept |= (sizes >= fewest) & (certainty >= confidence * sizes)
    kept &= (kept & (certainty >= recipe.convincing * sizes)).any()
    # A lesion that is small or faint, but the only one, must not vanish.
    likely = np.bincount(pieces, inside > 0.5)
    kept[likely.argmax()] |= likely.any()
    probability[places] *= kept[pieces]
    dropped = ~kept & (sizes > 0)
    sums = [np.bincount(pieces, along * found) for along in places]
    return Pieces(sizes[dropped], np.column_stack(sums)[dropped] / sizes[dropped, None])


def numbered_pieces(places: tuple[np.ndarray, ...], shape: tuple[int, ...]) -> np.ndarray:
    """Return the number of each voxel's piece, given the voxels in C order. Those that share a corner are of one.

    It joins runs along the last axis. Labelling a whole angiogram would take four bytes for every empty voxel too.
    """
    # A spare voxel ends each row, and a spare row each slice, so that no run touches one across the volume's edge.
    row = shape[2] + 1
    plane = (shape[1] + 1) * row
    flat = places[0] * plane + places[1] * row + places[2]
    starts_run = np.diff(flat, prepend=-2) > 1
    firsts, lasts = flat[starts_run], flat[np.roll(starts_run, -1)]
    touching = sparse.csr_array((len(firsts), len(firsts)), dtype=bool)
    for offset in (row, plane - row, plane, plane + row):
        # Each run touches those from `low` up to `high` in the row that lies this far on.
        low, high = np.searchsorted(lasts, firsts + offset - 1), np.searchsorted(firsts, lasts + offset + 1, "right")
        bounds = np.concatenate([[0], np.cumsum(high - low)])
        others = np.arange(bounds[-1]) + np.repeat(low - bounds[:-1], high - low)
        touching += sparse.csr_array((np.ones(len(others), bool), others, bounds), touching.shape)
    return connected_components(touching, directed=False)[1][np.cumsum(starts_run) - 1]
