"""Finding labels that look like a slip of the hand, going by a model that is sure of the scan."""

from itertools import combinations

import numpy as np

from vessel_tumor.imaging.names import title_of
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.learning.model import Prediction
from vessel_tumor.learning.prepare import bounding_box
from vessel_tumor.tasks import Task
from vessel_tumor.training.examples import Example

# The 1 - Dice that a model may expect of a region, and still be sure of it.
SURE = 0.25
# A class counts as left out if the model gives it this share of its mask, and the label this share of that.
LEAST_SHARE_OF_MASK, MOST_KEPT = 0.1, 0.02
# Under this Dice, a label marks another place.
ELSEWHERE = 0.25
# How much better a label must fit once it is moved, or once two of its classes change places.
GAIN_BY_MOVING, GAIN_BY_SWAPPING = 0.1, 0.4
LEAST_SHIFT_VOXELS = 3


def slip_in(task: Task, example: Example, prediction: Prediction) -> str | None:
    """Say what looks wrong with the example's label, or return None."""
    marked = [name for index, name in enumerate(task.regions) if index in task.roots and name in prediction.errors]
    if not marked or max(prediction.errors[name].dice_lost for name in marked) > SURE:
        return None
    mask, label = _comparable(task, example, prediction)
    if not mask.any():
        return None
    overlap = _dice(mask > 0, label > 0)
    # An empty label is how a team says that a finding is not the target.
    if label.any() and overlap < ELSEWHERE:
        return "it marks another place than the model, which is sure of its own"
    if label.any() and example.checked is None and (shift := _better_shift(mask > 0, label > 0, overlap)) is not None:
        size = (
            f"{np.linalg.norm(shift * example.scan.grid.spacing):.0f} mm" if example.scan.grid.measured else "a little"
        )
        return f"it fits the scan far better when moved by {size}"
    classes = {name: value for name, value in task.labels.items() if name not in example.unknown | prediction.unknown}
    for (first, one), (second, other) in combinations(classes.items(), 2):
        as_drawn = _dice(mask == one, label == one) + _dice(mask == other, label == other)
        if _dice(mask == one, label == other) + _dice(mask == other, label == one) > as_drawn + 2 * GAIN_BY_SWAPPING:
            return f"its {title_of(first).lower()} and its {title_of(second).lower()} seem to have changed places"
    for name, value in classes.items():
        found = np.count_nonzero(mask == value)
        is_sure = all(
            error.dice_lost <= SURE
            for region, error in prediction.errors.items()
            if name in task.regions.get(region, ())
        )
        if (
            label.any()
            and is_sure
            and found > LEAST_SHARE_OF_MASK * np.count_nonzero(mask)
            and np.count_nonzero(label == value) < MOST_KEPT * found
        ):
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


def _better_shift(mask: np.ndarray, label: np.ndarray, overlap: float) -> np.ndarray | None:
    """Return the step in voxels between the two centres, if moving the label by that makes it fit far better."""
    shift = np.rint(np.argwhere(mask).mean(0) - np.argwhere(label).mean(0)).astype(int)
    if np.linalg.norm(shift) < LEAST_SHIFT_VOXELS:
        return None
    moved = _dice(mask, np.roll(label, shift, (0, 1, 2)))
    # A label that only leaves a part out fits no better for being centred.
    return shift if moved > overlap + max(GAIN_BY_MOVING, (1 - overlap) / 3) else None
