"""A simulated annotator, who sees only the mask and the truth."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.masks import bounding_box


def next_click(
    mask: np.ndarray, truth: np.ndarray, spacing: Sequence[float] | np.ndarray
) -> tuple[int, tuple[int, int, int]] | None:
    """The true class and the deepest voxel of the largest connected error of one true class. None if all is right."""
    wrong = mask != truth
    if not wrong.any():
        return None
    box = bounding_box(wrong, 0)
    wrong, truth = wrong[box], truth[box]
    errors = {int(value): _largest_piece(wrong & (truth == value)) for value in np.unique(truth[wrong])}
    value = max(errors, key=lambda value: np.count_nonzero(errors[value]))
    near = bounding_box(errors[value], 0)
    depth = ndimage.distance_transform_edt(np.pad(errors[value][near], 1), sampling=spacing)[1:-1, 1:-1, 1:-1]
    deepest = np.unravel_index(depth.argmax(), depth.shape)
    x, y, z = (int(outer.start + inner.start + index) for outer, inner, index in zip(box, near, deepest, strict=True))
    return value, (x, y, z)


def _largest_piece(mask: np.ndarray) -> np.ndarray:
    pieces = ndimage.label(mask)[0]
    return pieces == np.bincount(pieces[mask]).argmax()
