"""Tracing a faint vessel as the smooth curve that gathers the most evidence. Arrays here run (z, y, x).

No threshold separates such a vessel from noise voxel by voxel, but its voxels line up.
"""

import math

import numpy as np
from scipy import ndimage

STEP_MM = 0.7
# So many curves are kept at each step.
BEAM = 150
# A step's turn costs the square of its angle over the first of these, and may not exceed the second.
TURN_DEGREES, SHARPEST_DEGREES = 40.0, 35.0
# A curve is given up once it lies this far below the best score yet.
PATIENCE = 14.0
# Noise alone gives curves up to about this score.
LEAST_SCORE = 8.0
# What a curve gains by ending on a marked vessel.
JOINING = 5.0
# No curve enters a voxel that any reached more than so many steps before, so none can circle or double back.
FRESH_STEPS = 3


def _directions(count: int) -> np.ndarray:
    """Return unit vectors that cover the sphere evenly, on a golden spiral."""
    heights, angles = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - np.sqrt(5))
    radii = np.sqrt(1 - heights**2)
    return np.column_stack([heights, radii * np.cos(angles), radii * np.sin(angles)])


_HEADINGS = _directions(200)
_DEGREES = np.degrees(np.arccos((_HEADINGS @ _HEADINGS.T).clip(-1, 1)))


def traced(evidence: np.ndarray, marked: np.ndarray, start: np.ndarray, size: np.ndarray) -> np.ndarray:
    """Return the voxels of the best curve through a voxel, if it beats noise. `evidence` is positive in vessels."""
    onwards, score = _best_curve(evidence, marked, start, size, np.arange(len(_HEADINGS)))
    way = (onwards[: FRESH_STEPS + 2][-1] - start) * size
    opposite = np.flatnonzero(_HEADINGS @ way < -np.linalg.norm(way) / 2)
    back, back_score = _best_curve(evidence, marked, start, size, opposite)
    curve = np.zeros(evidence.shape, bool)
    if score + back_score < LEAST_SCORE:
        return curve
    line = np.concatenate([back[::-1], onwards])
    # A step may be longer than a voxel.
    points = np.linspace(line[:-1], line[1:], math.ceil(STEP_MM / size.min()) + 1).reshape(-1, 3)
    curve[tuple(np.rint(points).astype(int).T)] = True
    return curve


def _best_curve(
    evidence: np.ndarray, marked: np.ndarray, start: np.ndarray, size: np.ndarray, headings: np.ndarray
) -> tuple[np.ndarray, float]:
    """Return the points and the score of the best curve that starts in one of these headings, by a beam search."""
    # (curve, point, axis)
    curves, scores = np.tile(start.astype(float), (len(headings), 1, 1)), np.zeros(len(headings))
    best, best_score = start[None], 0.0
    reached_at = np.full(evidence.size, np.iinfo(np.int16).max, np.int16)
    while len(curves):
        step = curves.shape[1]
        parents, turned = np.nonzero(_DEGREES[headings] < SHARPEST_DEGREES)
        ends = curves[parents, -1] + _HEADINGS[turned] * STEP_MM / size
        voxels = np.ravel_multi_index(tuple(np.rint(ends).astype(int).T), evidence.shape, mode="clip")
        joins = marked.take(voxels)
        gains = ndimage.map_coordinates(evidence, ends.T, order=1, cval=-np.inf)
        costs = (_DEGREES[headings[parents], turned] / TURN_DEGREES) ** 2
        scores = scores[parents] + gains - costs + JOINING * joins
        scores[reached_at[voxels] < step - FRESH_STEPS] = -np.inf
        order = np.argsort(-scores, kind="stable")
        if scores[first := order[0]] > best_score:
            best, best_score = np.vstack([curves[parents[first]], ends[first]]), scores[first]
        order = order[(scores[order] > best_score - PATIENCE) & ~joins[order]]
        # Each voxel keeps only its best curve, or the beam would fill with near copies of one.
        kept = order[np.sort(np.unique(voxels[order], return_index=True)[1])[:BEAM]]
        curves = np.concatenate([curves[parents[kept]], ends[kept, None]], axis=1)
        headings, scores = turned[kept], scores[kept]
        np.minimum.at(reached_at, voxels[kept], step)
    return best, best_score
