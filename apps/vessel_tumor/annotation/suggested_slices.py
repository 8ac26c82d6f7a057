"""The few slices of a scan that are most worth correcting.

It follows ClaSP PE (class-stratified entropy with decaying noise), with slices in place of patches.
"""

from collections.abc import Collection

import numpy as np
from scipy import special

from vessel_tumor.learning.evidence import CERTAIN, Evidence
from vessel_tumor.learning.metrics import nest
from vessel_tumor.tasks import Task

# Beliefs up to this are the haze over healthy tissue, which would favour the largest slices.
HAZE = 8
# The noise's power falls from 1 to 1 / this as labels arrive: a young model's doubts are a poor guide.
SHARPEST = 20
LABELS_TO_SHARPEN = 20


def _class_probabilities(task: Task, regions: np.ndarray) -> np.ndarray:
    """Return the probability of lying in each region and in none inside it, and last that of lying in none at all."""
    nested = regions.copy()
    nest(task, nested)
    classes = np.vstack([nested, np.ones(regions.shape[1])])
    for probability, parent in zip(nested, task.parents, strict=False):
        classes[-1 if parent is None else parent] -= probability
    return classes.clip(0)


def doubt_per_slice(task: Task, evidence: Evidence, axis: int) -> np.ndarray:
    """Return the entropy that falls to each class, as (class, slice) along an axis of the canonical grid."""
    beliefs = np.moveaxis(evidence.beliefs, 3 - axis, 1)
    roots = [root for root in task.roots if root < len(beliefs)]
    working = np.zeros(beliefs.shape[:2])
    for index in range(beliefs.shape[1]):
        plane = beliefs[:, index]
        classes = _class_probabilities(task, plane[:, (plane[roots] > HAZE).any(0)] / CERTAIN)
        working[:, index] = (classes[:-1] * special.entr(classes).sum(0)).sum(1)
    side = evidence.prepared.box[2 - axis]
    doubt = np.zeros((len(beliefs), evidence.grid.shape[axis]))
    covered = side.stop - side.start
    positions = (np.arange(covered) + 0.5) * working.shape[1] / covered - 0.5
    doubt[:, side] = [np.interp(positions, np.arange(len(row)), row) for row in working]
    return doubt


def suggest(
    doubt: np.ndarray, count: int, checked: Collection[int], labels_so_far: int, random: np.random.Generator
) -> list[int]:
    """Choose up to `count` slices. The classes take turns, so that a small one gets its share."""
    places = np.arange(doubt.shape[1])
    rows = [row for row in doubt if row.any()]
    # A model that finds nothing gives no lead, so the slices spread out from the middle.
    rows = rows or [np.hanning(len(places) + 2)[1:-1]]
    total = np.sum(rows, axis=0)
    # Neighbouring slices are near copies.
    reach = max(1.0, np.count_nonzero(total > 0.05 * total.max()) / (2 * count))
    sharpness = SHARPEST ** min(1, labels_so_far / LABELS_TO_SHARPEN)
    taken = list(checked)
    first = random.integers(len(rows))
    for turn in range(min(count, len(places) - len(taken))):
        row = rows[(first + turn) % len(rows)]
        distance = np.abs(places[:, None] - np.array(taken, int)).min(1, initial=len(places))
        worth = (row / row.max() + 1e-6) * np.minimum(1, distance / (2 * reach)) ** 2
        noisy = np.log(worth + 1e-300) + random.gumbel(size=len(places)) / sharpness
        taken.append(int(noisy.argmax()))
    return sorted(taken[len(checked) :])
