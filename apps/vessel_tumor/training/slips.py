"""Finding labels that look like a slip of the hand, going by the served version's mask."""

import math
from collections.abc import Mapping
from itertools import combinations

import numpy as np
from scipy import fft

from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.imaging.names import title_of
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.learning.model import Prediction
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example

# The 1 - Dice that a model may expect of a region, and still be sure of its classes, or of its place.
SURE, SURE_OF_PLACE = 0.25, 0.35
# A class counts as left out if the model gives it this share of its mask, and the label this share of that.
LEAST_SHARE_OF_MASK, MOST_KEPT = 0.1, 0.02
# Under this Dice, a label marks another place.
ELSEWHERE = 0.25
# How much better a label must fit once it is moved, or once two of its classes change places. No true label of the
# glioma pools gains over 0.02 by moving.
GAIN_BY_MOVING, GAIN_BY_SWAPPING = 0.06, 0.4
# The Dice that shows a moved label to have the mask's shape.
SAME_SHAPE = 0.5
LEAST_SHIFT_VOXELS, FARTHEST_SHIFT_MM = 3, 30
# A larger box is searched on every second voxel, or fewer.
MOST_SEARCHED_VOXELS = 500_000


def slip_in(task: Task, example: Example, prediction: Prediction, *, is_familiar: bool) -> str | None:
    """Say what looks wrong with the example's label, or return None.

    The scan `is_familiar` if it is like those that the model learned from. On others it can be sure and wrong.
    """
    mask, label = _comparable(task, example, prediction)
    if not mask.any():
        return None
    grid, is_whole = example.scan.grid, example.checked is None
    # Two shapes that match are evidence enough, however unsure the model is.
    if is_whole and label.any() and (shift := _better_shift(mask > 0, label > 0, grid)):
        return f"it fits the scan far better when moved by {f'{shift:.0f} mm' if grid.measured else 'a little'}"
    errors = {region: error.dice_lost for region, error in prediction.errors.items()}
    doubt = max(errors.get(name, 0) for index, name in enumerate(task.regions) if index in task.roots)
    if not is_familiar or doubt > SURE_OF_PLACE:
        return None
    if not label.any():
        # A few checked slices may rightly cut off the mask's tip.
        return "it is empty, and the model is sure of a finding" if is_whole and doubt <= SURE else None
    classes = {name: value for name, value in task.labels.items() if name not in example.unknown | prediction.unknown}
    is_within_mask = np.count_nonzero(mask[label > 0]) > np.count_nonzero(label) / 2
    of_classes = None
    if doubt <= SURE:
        of_classes = _swapped(mask, label, classes) or _left_out(task, mask, label, classes, errors)
    # A label that lacks its largest class also overlaps the mask little.
    if _dice(mask > 0, label > 0) < ELSEWHERE and not (of_classes and is_within_mask):
        return "it marks another place than the model, which is sure of its own"
    return of_classes


def _swapped(mask: np.ndarray, label: np.ndarray, classes: Mapping[str, int]) -> str | None:
    for (first, one), (second, other) in combinations(classes.items(), 2):
        as_drawn = _dice(mask == one, label == one) + _dice(mask == other, label == other)
        if _dice(mask == one, label == other) + _dice(mask == other, label == one) > as_drawn + 2 * GAIN_BY_SWAPPING:
            return f"its {title_of(first).lower()} and its {title_of(second).lower()} seem to have changed places"
    return None


def _left_out(
    task: Task, mask: np.ndarray, label: np.ndarray, classes: Mapping[str, int], errors: Mapping[str, float]
) -> str | None:
    for name, value in classes.items():
        found = np.count_nonzero(mask == value)
        is_sure = all(error <= SURE for region, error in errors.items() if name in task.regions.get(region, ()))
        is_large = found > LEAST_SHARE_OF_MASK * np.count_nonzero(mask)
        if is_sure and is_large and np.count_nonzero(label == value) < MOST_KEPT * found:
            return f"it has no {title_of(name).lower()}, of which the model is sure"
    return None


def _comparable(task: Task, example: Example, prediction: Prediction) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask and the label within their box, without what only one of them could say."""
    mask, label = prediction.labels.voxels, example.label.voxels
    box = bounding_box((mask > 0) | (label > 0), 0)
    mask, label = mask[box], label[box]
    shared = ~np.isin(label, [task.labels[name] for name in prediction.unknown])
    shared &= ~np.isin(mask, [task.labels[name] for name in example.unknown])
    if example.checked is not None:
        shared &= example.checked[box]
    if prediction.outline_only or not example.has_parts(task):
        mask, label = as_outline(task, mask), as_outline(task, label)
    return mask * shared, label * shared


def _dice(one: np.ndarray, other: np.ndarray) -> float:
    return 2 * np.count_nonzero(one & other) / max(1, np.count_nonzero(one) + np.count_nonzero(other))


def _better_shift(mask: np.ndarray, label: np.ndarray, grid: Grid) -> float | None:
    """Return how far the label must move to fit the mask best, if it then fits far better."""
    stride = math.ceil((mask.size / MOST_SEARCHED_VOXELS) ** (1 / 3))
    mask, label = (one[::stride, ::stride, ::stride] for one in (mask, label))
    step = stride * grid.spacing
    reach = np.minimum(FARTHEST_SHIFT_MM // step, np.array(mask.shape) - 1).astype(int)
    shape = [fft.next_fast_len(int(size), real=True) for size in mask.shape + reach]
    of_mask, of_label = (fft.rfftn(one.astype(np.float32), shape) for one in (mask, label))
    moves = [np.arange(-most, most + 1) for most in reach]
    shared = fft.irfftn(of_mask * of_label.conj(), shape)[np.ix_(*moves)]
    move = np.unravel_index(shared.argmax(), shared.shape) - reach
    distance = float(np.linalg.norm(move * step))
    moved = 2 * shared.max() / max(1, np.count_nonzero(mask) + np.count_nonzero(label))
    fits = moved >= max(SAME_SHAPE, _dice(mask, label) + GAIN_BY_MOVING)
    return distance if fits and distance >= LEAST_SHIFT_VOXELS * grid.spacing.min() else None
