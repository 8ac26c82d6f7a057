"""The figures reported for a mask, and their summary over cases."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage, spatial

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.imaging.morphometry.centrelines import skeleton
from vessel_tumor.learning.metrics import scored_names
from vessel_tumor.tasks import Task

# None where a figure is undefined, such as the precision of an empty mask.
Measures = dict[str, float | None]
RESAMPLES = 2000


@dataclass(frozen=True)
class Estimate:
    mean: float
    # The 95% percentile bootstrap interval over cases. None for a single case.
    interval: tuple[float, float] | None
    cases: int


def measure(
    task: Task, predicted: np.ndarray, truth: Volume, *, outline_only: bool = False, unknown: Collection[str] = ()
) -> dict[str, Measures]:
    """Compare a mask with the truth: overlap and surface distance, for each region and each label."""
    box = bounding_box((predicted > 0) | (truth.voxels > 0), 1)
    spacing = truth.grid.spacing if truth.grid.measured else None
    figures = {}
    for name in scored_names(task, outline_only=outline_only, unknown=unknown):
        found, true = (np.isin(voxels[box], task.values_of(name)) for voxels in (predicted, truth.voxels))
        figures[name] = _overlaps(found, true, predicted.size) | {"hd95_mm": _hausdorff_95(found, true, spacing)}
        if task.measures == "centrelines":
            figures[name]["cldice"] = centre_line_dice(found, true)
    return figures


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _overlaps(found: np.ndarray, true: np.ndarray, scan_voxels: int) -> Measures:
    marked, labelled, shared = (int(np.count_nonzero(mask)) for mask in (found, true, found & true))
    either = marked + labelled - shared
    return {
        # Rightly finding nothing counts as 1, as in BraTS.
        "dice": 2 * shared / (marked + labelled) if either else 1.0,
        "iou": shared / either if either else 1.0,
        "precision": _share(shared, marked),
        "sensitivity": _share(shared, labelled),
        "specificity": _share(scan_voxels - either, scan_voxels - labelled),
    }


def _hausdorff_95(found: np.ndarray, true: np.ndarray, spacing: np.ndarray | None) -> float | None:
    """Return the larger of the two surfaces' 95th-percentile distances to the other."""
    if spacing is None or not (found.any() and true.any()):
        return None
    one, other = (np.argwhere(mask & ~ndimage.binary_erosion(mask)) * spacing for mask in (found, true))
    return max(
        float(np.percentile(spatial.KDTree(goal).query(start)[0], 95)) for start, goal in ((one, other), (other, one))
    )


def centre_line_dice(found: np.ndarray, true: np.ndarray) -> float | None:
    """Return clDice (Shit et al. 2021), in which a thin vessel counts by its length, as much as a thick one."""
    if not (found.any() and true.any()):
        return float(found.any() == true.any())
    precision, sensitivity = (
        _share(np.count_nonzero(line & other), np.count_nonzero(line))
        for line, other in ((skeleton(found), true), (skeleton(true), found))
    )
    if precision is None or sensitivity is None:
        return None
    return _share(2 * precision * sensitivity, precision + sensitivity) or 0.0


def estimate(values: Sequence[float | None]) -> Estimate | None:
    """Return a figure's mean and bootstrap interval, over the cases where it is defined."""
    known = np.array([value for value in values if value is not None])
    if known.size < 2:
        return Estimate(float(known[0]), None, 1) if known.size else None
    random = np.random.default_rng(0)
    low, high = np.percentile([random.choice(known, known.size).mean() for _ in range(RESAMPLES)], [2.5, 97.5])
    return Estimate(float(known.mean()), (float(low), float(high)), known.size)
