"""How good a mask is, measured against a label or estimated without one."""

from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

# Millions of background voxels at a probability of 0.001 would outweigh any lesion.
NEGLIGIBLE = 0.05
# Keeps a few doubtful voxels of an absent region from counting as total failure.
STEADYING_VOXELS = 5
# On a new patient, a lone network is far surer of a lesion than it should be. Fitted on the glioma pool: what it marks
# with less than this probability is as good as wrong, and of what it nearly marks, this share is real.
SURE = 0.9
MISSED_SHARE = 0.3
# An empty mask is either wholly right or wholly wrong.
NOTHING_FOUND = 0.5


class Overlap:
    """Voxel counts by predicted and true class. Adding two pools their voxels."""

    def __init__(self, task: Task, confusion: np.ndarray | None = None, scored: Collection[str] = ()) -> None:
        self._task, self._scored = task, frozenset(scored or scored_names(task, outline_only=True))
        size = len(task.names) + 1
        self._confusion = np.zeros((size, size), np.int64) if confusion is None else confusion

    @classmethod
    def of(
        cls,
        task: Task,
        predicted: np.ndarray,
        truth: np.ndarray,
        *,
        outline_only: bool = False,
        unknown: Collection[str] = (),
    ) -> "Overlap":
        """Count a mask's overlap with the truth, except in the `unknown` classes, of which that says nothing."""
        size, marked = len(task.names) + 1, (predicted > 0) | (truth > 0)
        found, true = predicted[marked].astype(np.intp), truth[marked]
        if outline_only:
            found, true = as_outline(task, found), as_outline(task, true)
        found[np.isin(found, [task.labels[name] for name in unknown])] = 0
        confusion = np.bincount(found.astype(np.intp) * size + true, minlength=size**2).reshape(size, size)
        confusion[0, 0] = 0
        return cls(task, confusion, scored_names(task, outline_only=outline_only, unknown=unknown))

    def __add__(self, other: "Overlap") -> "Overlap":
        return Overlap(self._task, self._confusion + other._confusion, self._scored | other._scored)

    @property
    def marked(self) -> int:
        """Voxels that either side marks."""
        return int(self._confusion.sum())

    @property
    def volumes(self) -> tuple[int, int]:
        """How many voxels the prediction marks, and how many the truth does."""
        return int(self._confusion[1:].sum()), int(self._confusion[:, 1:].sum())

    def is_labelled(self, name: str) -> bool:
        """Return whether the truth has any voxel of this region or class."""
        return bool(self._confusion[:, self._task.values_of(name)].any())

    def share_of(self, name: str) -> float:
        """Return the share of the marked voxels that either side gives to this region or class."""
        values = self._task.values_of(name)
        inside = self._confusion[values].sum() + self._confusion[:, values].sum()
        return float(inside - self._confusion[np.ix_(values, values)].sum()) / max(1, self.marked)

    @property
    def differing(self) -> int:
        return self.marked - int(self._confusion.trace())

    def dice(self) -> dict[str, float | None]:
        """Return the Dice of each region and class that could be scored. None where both masks lack it."""
        scores: dict[str, float | None] = {}
        for name in filter(self._scored.__contains__, scored_names(self._task, outline_only=False)):
            values = self._task.values_of(name)
            total = self._confusion[values].sum() + self._confusion[:, values].sum()
            scores[name] = float(2 * self._confusion[np.ix_(values, values)].sum() / total) if total else None
        return scores


def overlap_of(task: Task, first: np.ndarray, second: np.ndarray, within: np.ndarray | None = None) -> Overlap:
    """Compare two masks, of which either may be only an outline."""
    outline_only = is_outline(task, first) or is_outline(task, second)
    first, second = (first, second) if within is None else (first[within], second[within])
    return Overlap.of(task, first, second, outline_only=outline_only)


def as_outline(task: Task, voxels: np.ndarray) -> np.ndarray:
    """Return the mask with one value for its first region, and without the classes outside that."""
    ((name, value),) = task.outline.items()
    table = np.zeros(256, np.uint8)
    table[task.values_of(name)] = value
    return table[voxels]


def scored_names(task: Task, *, outline_only: bool, unknown: Collection[str] = ()) -> list[str]:
    names = [name for name in dict.fromkeys((*task.regions, *task.labels)) if name not in unknown]
    return names[:1] if outline_only else names


def as_number(dice: float | None) -> float:
    """Rightly finding nothing counts as 1, as in BraTS."""
    return 1.0 if dice is None else dice


def mean_over_regions(task: Task, scores: Mapping[str, float | None]) -> float:
    return float(np.mean([as_number(scores[region]) for region in task.regions if region in scores]))


def nest(task: Task, regions: np.ndarray) -> None:
    """Lower each region's probability, in place, to that of the region round it. These may be only the first few."""
    for probability, parent in zip(regions, task.parents, strict=False):
        if parent is not None:
            np.minimum(probability, regions[parent], out=probability)


class ExpectedError(NamedTuple):
    # 1 - Dice.
    dice_lost: float
    # The voxels that are expected to be wrong, as a share of all that the mask marks.
    share: float


def expected_errors(task: Task, recipe: Recipe, regions: Sequence[np.ndarray]) -> dict[str, ExpectedError]:
    """Return each region's error against a guess at the truth, from the probabilities of the task's first regions."""
    roots = [index for index in task.roots if index < len(regions)]
    plausible = reduce(np.logical_or, (regions[index] > NEGLIGIBLE for index in roots))
    truth = nested = np.array([region[plausible] for region in regions])
    nest(task, nested)
    marked = nested > 0.5
    if recipe.coarse:
        # The mean of two networks is about as sure as it should be.
        marked[roots] = nested[roots] > recipe.outline
    elif task.method == "nnret":
        # Not for vessels: much of a thin one is wall, where a middling probability is the share of a voxel.
        truth = np.where(marked, nested > SURE, MISSED_SHARE * nested)
    total = truth.sum(1, float, where=nested > NEGLIGIBLE) + marked.sum(1)
    wrong = total - 2 * truth.sum(1, float, where=marked)
    lost = (wrong / (total + STEADYING_VOXELS)).clip(0 if marked[roots].any() else NOTHING_FOUND)
    errors = map(ExpectedError, lost.tolist(), (wrong / max(1, marked[roots].sum())).tolist())
    return dict(zip(task.regions, errors, strict=False))
