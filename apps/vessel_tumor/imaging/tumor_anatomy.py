"""Checking a tumour label's classes against its scan, for labels whose values have no names."""

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.scan import subsample, tissue_mask
from vessel_tumor.tasks import Task

CLASSES = ("edema", "necrotic_core", "enhancing_tumor")
# A class of fewer voxels says too little.
FEWEST_VOXELS = 200
# Brightness is a class's median, in standard deviations above the tissue's median.
CLEARLY_BRIGHTER = 0.5
PLAINLY_ENHANCED = 1.0
# Over the edema. Of 20 real gliomas, the faintest had 0.57.
LEAST_ENHANCEMENT = 0.3
# The share of a class's voxels that lie on the tumour's surface: this many times the edema's is no core.
MORE_EXPOSED = 2.0


def has_glioma_classes(task: Task) -> bool:
    return task.labels.keys() >= {*CLASSES}


def contradiction(task: Task, label: Volume, contrast_t1: Volume | None) -> str | None:
    """Return what speaks against the label's values being the task's classes, if anything does."""
    if not label.voxels.any():
        return None
    (box,) = ndimage.find_objects((label.voxels > 0).astype(np.uint8))
    classes = label.voxels[box]
    edema, necrosis, enhancing = (classes == task.labels[name] for name in CLASSES)
    if contrast_t1:
        scan = resampled(contrast_t1, label.grid, labels=False).voxels
        low, median, high = np.percentile(subsample(scan)[tissue_mask(subsample(scan))], [16, 50, 84])

        def brightness(mask: np.ndarray) -> float:
            """Return a class's brightness. If it is all but absent, return NaN, which fails every comparison."""
            is_present = mask.sum() >= FEWEST_VOXELS and high > low
            return float(2 * (np.median(scan[box][mask]) - median) / (high - low)) if is_present else np.nan

        for name, other in (("edema", brightness(edema)), ("necrosis", brightness(necrosis))):
            if other > brightness(enhancing) + CLEARLY_BRIGHTER:
                return f"what would be enhancing tumour is darker on the contrast T1 than what would be {name}"
            if other > PLAINLY_ENHANCED and not enhancing.any():
                return f"what would be {name} enhances on the contrast T1"
        if brightness(enhancing) < brightness(edema) + LEAST_ENHANCEMENT:
            return "what would be enhancing tumour does not enhance on the contrast T1"
    if min(edema.sum(), necrosis.sum()) >= FEWEST_VOXELS:
        # Some collections leave the necrosis unlabelled, as a hole that is closed in most slices.
        in_slice = ndimage.generate_binary_structure(2, 1)[..., None]
        surface = ~ndimage.binary_erosion(ndimage.binary_fill_holes(classes > 0, in_slice))
        if surface[necrosis].mean() > MORE_EXPOSED * surface[edema].mean():
            return "what would be necrosis lies round what would be edema"
    return None
