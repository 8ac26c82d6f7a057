"""The standard form of a sequence's intensities, which all that reads a scan's brightness relies on.

In it, no signal is 0, so is any padding, and tissue is positive. That is how a scanner writes them. The scale is free.
"""

import itertools

import numpy as np

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.scan import subsample

# Padding fills this share of a volume's edges, and is this many times as common as the values next to it.
LEAST_PADDED_SHARE, LEAST_SPIKE = 0.1, 4
NEIGHBOURS = 4
# Air is among this many lowest values, or spills this share of its voxels into the next value on each side.
MOST_AIR_VALUES, AIR_SPILL = 8, 0.02
# A lowest value with a smaller share of the voxels is an outlier.
RARE_SHARE = 0.002
# Saturated vessels are also one value, but fill less of the edges than this.
SURELY_PADDED_SHARE = 0.5
# With fewer values than this, a picture is a drawing, and its brightest value may well stand alone.
FEWEST_MEASURED_VALUES = 32
# Of the range of values: how far noise, interpolation and compression take air from the level of no signal.
SLACK = 0.05
# How far under the darkest voxels that level may lie, in widths of the darkest sixth of the voxels. Stripping may
# take the darkest ones away, and then leaves no long tail of dark values.
AIR_REACH, REACH, STRIPPED_REACH = 1.0, 2.5, 6.0
# The width of that sixth against the way from there to the median. Noise alone gives 1.7.
DARK_TAIL = 2.1
# Against the range of the tissue's values.
GROSS_OFFSET = 0.75
# Of the range of values.
TISSUE_OVER_AIR = 0.25


def standardise_intensities(volume: Volume) -> Volume:
    """Return the volume with any offset, z-score or padding undone.

    One that is in standard form is returned as it is.
    """
    voxels = volume.voxels
    values, counts = np.unique(subsample(voxels).astype(np.float32), return_counts=True)
    if len(values) == 1:
        return volume
    padded = _is_padding(values, counts, edge_voxels(voxels))
    padding = values[padded].tolist()
    measured = np.repeat(values[~padded], counts[~padded])
    zero = _level_of_no_signal(padding, measured)
    if not any([zero, *padding]):
        return volume
    shifted = voxels.astype(np.float32)
    for value in {*padding} - {zero}:
        np.copyto(shifted, np.float32(zero), where=voxels == value)
    shifted -= np.float32(zero)
    return Volume(shifted, volume.grid)


def edge_voxels(voxels: np.ndarray) -> np.ndarray:
    """Return the voxels along a volume's twelve edges, where padding lies if there is any."""
    ends = itertools.product(range(3), (0, -1), (0, -1))
    return np.concatenate([np.moveaxis(voxels, axis, 0)[:, one, other] for axis, one, other in ends])


def _is_padding(values: np.ndarray, counts: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return which of these sorted values were filled in round the scan, or round a mask, and not measured."""
    padded = np.zeros(len(values), bool)
    outer, outer_counts = np.unique(edges.astype(np.float32), return_counts=True)
    common = (outer_counts >= LEAST_PADDED_SHARE * edges.size) & np.isin(outer, values)
    for index, count in zip(np.searchsorted(values, outer[common]), outer_counts[common], strict=True):
        near = np.r_[counts[max(0, index - NEIGHBOURS) : index], counts[index + 1 : index + 1 + NEIGHBOURS]]
        saturated = index == len(values) - 1 and count < SURELY_PADDED_SHARE * edges.size
        spike = counts[index] > LEAST_SPIKE * np.median(near)
        padded[index] = spike and not saturated and not _is_flat_air(values, counts, index)
    if len(values) >= FEWEST_MEASURED_VALUES:
        span = values[-2] - values[1]
        padded[0] |= values[1] - values[0] > SLACK * span and counts[0] > RARE_SHARE * counts.sum()
        padded[-1] |= values[-1] - values[-2] > span
    return padded


def _is_flat_air(values: np.ndarray, counts: np.ndarray, index: int) -> bool:
    """Return whether a common value among the others is air that a coarse scale has rounded to one or two values."""
    if index in (0, len(values) - 1) or values[index] == 0:
        return False
    dark = index <= MOST_AIR_VALUES and values[index] - values[1] < SLACK * (values[-2] - values[1])
    # A phase-sensitive scan has grey air.
    noisy = min(counts[index - 1], counts[index + 1]) > AIR_SPILL * counts[index]
    return bool(dark or noisy)


def _level_of_no_signal(padding: list[float], measured: np.ndarray) -> float:
    """Return the value that stands for no signal.

    It is 0 or a padding value, whichever lies closer under the darkest voxels. If neither is near, it is those voxels'
    level.
    """
    ranks = np.array([0, 0.005, 0.05, 1 / 6, 0.5, 0.88, 0.99, 0.999]) * len(measured)
    lowest, darker, dark, sixth, median, upper, bright, brightest = measured[ranks.astype(int)].tolist()
    if lowest == bright:
        return min([lowest, *padding])
    in_air = sixth - darker < SLACK * (bright - darker)
    # A stripped angiogram's brain is as even as air, but nothing large stands above it.
    shows_air = in_air and upper - darker > TISSUE_OVER_AIR * (bright - darker)
    # A mask may leave no dark tissue at all, so within one it takes a gross offset to be sure of any.
    if padding == [0] and not shows_air and 0 < lowest < GROSS_OFFSET * (brightest - lowest):
        return 0.0
    # In air, ringing takes a few voxels far under the rest. In tissue, the few darkest are the best guide to 0.
    darkest = max(lowest, darker - (sixth - darker)) if in_air else lowest
    slack = SLACK * (bright - darkest)
    levels = [value for value in padding if value <= max(dark + slack, sixth)]
    if darkest >= 0 or (darker >= 0 and not levels):
        levels.append(0.0)
    has_dark_tail = sixth - darker > DARK_TAIL * (median - sixth)
    if padding:
        widths = REACH if has_dark_tail else STRIPPED_REACH
    else:
        widths = AIR_REACH if sixth - darkest < 2 * SLACK * (bright - darkest) else REACH
    reach = widths * (sixth - darkest)
    return max(levels) if levels and darkest - max(levels) <= max(reach, slack) else darkest
