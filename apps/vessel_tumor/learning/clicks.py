"""Correcting a mask by clicks and scribbles."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from vessel_tumor.learning.evidence import Evidence
from vessel_tumor.tasks import Task

REACH_VOXELS = 4


def corrected(task: Task, evidence: Evidence, labels: np.ndarray, seeds: Mapping[int, np.ndarray]) -> np.ndarray:
    """A copy of the labels in which each seed, and the error round it, has the seed's class."""
    result = labels.copy(order="K")
    for value, voxels in sorted(seeds.items()):
        wrong = voxels[labels[tuple(voxels.T)] != value]
        if len(wrong):
            low = np.maximum(wrong.min(axis=0) - REACH_VOXELS, 0)
            box = tuple(map(slice, low, wrong.max(axis=0) + REACH_VOXELS + 1))
            away = np.ones(labels[box].shape, bool)
            away[tuple((wrong - low).T)] = False
            result[box][ndimage.distance_transform_edt(away) <= REACH_VOXELS] = value
    for value, voxels in sorted(seeds.items()):
        result[tuple(voxels.T)] = value
    return result
