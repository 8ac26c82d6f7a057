"""Cores for the low-grade outlines, drawn by a rule, so that the tumour starter learns of cores that do not enhance.

Only two BraTS patients of the pool show one. These labels are rule-made: nobody has checked them.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import ndimage

import pools
from loop import Patient
from vessel_tumor.imaging.formats import read_header, write_volume
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.store.workspace import visiting
from vessel_tumor.tasks import TUMOR
from vessel_tumor.training.examples import Example, labelled_cases, read_example

# The share of the tumour that is core in those two patients is 0.49 and 0.67.
CORE_SHARE = 0.58
SMOOTHING_MM = 1.5
THICKEST_SLICE_MM = 3.6
# A tumour enhances if this share of it gains this much, in units of the brain's brightness.
ENHANCING_SHARE, LEAST_GAIN = 0.03, 0.2


def _relative(example: Example, sequence: str) -> np.ndarray:
    """A sequence, smoothed, as a multiple of its median in the brain."""
    voxels = example.scan.channels[TUMOR.sequences.index(sequence)].astype(np.float32)
    smooth = ndimage.gaussian_filter(voxels, SMOOTHING_MM / example.scan.grid.spacing)
    return smooth / np.median(voxels[example.scan.tissue])


def with_core(example: Example) -> Volume | None:
    """The label with the part that is darkest in T1 as its core. None if the tumour may enhance."""
    if {"t1", "t1c"} & {*example.scan.missing}:
        return None
    whole, before, after = example.label.voxels > 0, _relative(example, "t1"), _relative(example, "t1c")
    if np.mean((after - before)[whole] > LEAST_GAIN) > ENHANCING_SHARE:
        return None
    core = whole & (before < np.quantile(before[whole], CORE_SHARE))
    classes = np.select([core, whole], [TUMOR.labels["necrotic_core"], TUMOR.labels["edema"]])
    return Volume(classes.astype(np.uint8), example.label.grid)


def with_cores(patients: list[Patient], folder: Path) -> list[Patient]:
    """The patients, with a new label in `folder` for each thinly sliced tumour that does not enhance."""
    thin = [one for one in patients if read_header(one.label).grid.spacing.max() < THICKEST_SLICE_MM]
    labels = {}
    with visiting(pools.link(folder / "read", thin)) as workspace:
        for case in labelled_cases(workspace, TUMOR):
            if label := with_core(read_example(workspace, TUMOR, case)):
                labels[case.id] = folder / f"{case.id}.nii.gz"
                write_volume(labels[case.id], label)
    return [replace(one, label=labels.get(one.id, one.label)) for one in patients]
