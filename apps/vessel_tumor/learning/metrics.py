"""How good a mask is, measured against a label or estimated without one."""

from collections.abc import Mapping

import numpy as np

from vessel_tumor.tasks import Task

# Millions of background voxels at a probability of 0.001 would outweigh any lesion.
NEGLIGIBLE = 0.05
# Keeps a few doubtful voxels of an absent region from counting as total failure.
STEADYING_VOXELS = 20


class Overlap:
    """Voxel counts by predicted and true class. Adding two pools their voxels."""

    def __init__(self, task: Task, confusion: np.ndarray | None = None) -> None:
        self._task = task
        size = len(task.names) + 1
        self._confusion = np.zeros((size, size), np.int64) if confusion is None else confusion

    @classmethod
    def of(cls, task: Task, predicted: np.ndarray, truth: np.ndarray) -> "Overlap":
        size, marked = len(task.names) + 1, (predicted > 0) | (truth > 0)
        pairs = predicted[marked].astype(np.intp) * size + truth[marked]
        return cls(task, np.bincount(pairs, minlength=size**2).reshape(size, size))

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(self._task, self._confusion + other._confusion)

    def dice(self) -> dict[str, float | None]:
        """Per region and per label. None where both the label and the prediction lack the class."""
        scores: dict[str, float | None] = {}
        for name in (*self._task.regions, *self._task.labels):
            values = self._task.values_of(name)
            total = self._confusion[values].sum() + self._confusion[:, values].sum()
            scores[name] = float(2 * self._confusion[np.ix_(values, values)].sum() / total) if total else None
        return scores


def as_number(dice: float | None) -> float:
    """Rightly finding nothing counts as 1, as in BraTS."""
    return 1.0 if dice is None else dice


def mean_over_regions(task: Task, scores: Mapping[str, float | None]) -> float:
    return float(np.mean([as_number(scores[region]) for region in task.regions]))


def expected_error(probability: np.ndarray) -> float:
    """1 - Dice of the thresholded mask, if the truth were drawn from these probabilities."""
    plausible = probability[probability > NEGLIGIBLE].astype(np.float64)
    chosen = plausible[plausible > 0.5]
    return float(1 - (2 * chosen.sum() + STEADYING_VOXELS) / (plausible.sum() + chosen.size + STEADYING_VOXELS))
