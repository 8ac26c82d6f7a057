"""A few numbers that tell scans apart, with no model and no label."""

from collections.abc import Sequence

import numpy as np

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.imaging.scan import subsample, tissue_mask

# Lesions and vessels lie in the tails.
QUANTILES = (1, 10, 90, 97, 99, 99.8)
PER_SEQUENCE = len(QUANTILES) + 3


def features_of(channels: Sequence[np.ndarray | None], grid: Grid) -> np.ndarray:
    """Return the voxel size and the amount of tissue and, per sequence, its contrast, grain and asymmetry.

    None of them depends on the scanner's intensity scale or offset. Each channel has canonical axes, or is None if the
    scan lacks it. They need not be registered; `grid` is the first one's.
    """
    channels = [None if voxels is None else standardise_intensities(Volume(voxels, grid)).voxels for voxels in channels]
    first = next(channel for channel in channels if channel is not None)
    tissue_ml = max(np.mean(tissue_mask(subsample(first))) * first.size, 1) * grid.voxel_ml
    size = np.log([*grid.canonical().spacing, tissue_ml])
    return np.array([*size, *(number for channel in channels for number in _of_sequence(channel))], np.float32)


def _of_sequence(channel: np.ndarray | None) -> list[float]:
    if channel is None:
        return [0.0] * PER_SEQUENCE
    voxels = subsample(channel).astype(np.float32)
    tissue = tissue_mask(voxels)
    tissue |= not tissue.any()
    low, median, high = np.percentile(voxels[tissue], [16, 50, 84])
    spread = float(high - low) / 2 or float(voxels.std()) or 1.0
    levels = (voxels - median) / spread
    steps = np.abs(subsample(channel[1:]).astype(np.float32) - subsample(channel[:-1])) / spread
    grain = np.median(steps[steps > 0]) if steps.any() else 0.0
    columns = np.flatnonzero(tissue.any((1, 2)))
    across = (levels * tissue)[columns[0] : columns[-1] + 1]
    unlike = np.abs(across - across[::-1])[tissue[columns[0] : columns[-1] + 1]]
    numbers = [*np.percentile(levels[tissue], QUANTILES), grain, unlike.mean(), np.percentile(unlike, 95)]
    return [float(number) for number in np.arcsinh(numbers)]
