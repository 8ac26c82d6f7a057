"""Finding the brain in a head, with deepbet's networks."""

import warnings
from collections.abc import Mapping
from functools import cache

import numpy as np
import torch
from deepbet import BrainExtraction
from scipy import ndimage

from vessel_tumor.imaging.geometry import Volume


@cache
def _extraction() -> BrainExtraction:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return BrainExtraction(no_gpu=True)


def brain_of(heads: Mapping[str, Volume]) -> np.ndarray:
    """The brain's mask, from registered sequences on one upright grid."""
    head = heads.get("t1") or next(iter(heads.values()))
    with torch.inference_mode():
        found = _extraction().run_model(np.ascontiguousarray(head.voxels), shape=(160, 160, 160)) > 0.5
    return ndimage.binary_fill_holes(ndimage.binary_dilation(found))
