"""Blanking air whose noise is as bright as tissue, as in MP2RAGE and other ratios of two images."""

import itertools
from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.geometry import Volume, resampled, same_voxels
from vessel_tumor.imaging.scan import TISSUE_LEVEL, subsample
from vessel_tumor.preprocessing.skull import fill_holes

CORNER_VOXELS = 12
# Of a volume's eight corners. A neck or a shoulder may fill the rest.
FEWEST_NOISY_CORNERS = 4
# In standard deviations: the mean step between neighbours. It is 1.13 in pure noise, and less once interpolated.
LEAST_ROUGHNESS = 0.4
WINDOW = 5
# A window is air if its steps are at least this share of the air's, and its mean within so many deviations of it.
ROUGH_ENOUGH, NEAR_ENOUGH = 0.55, 1.2
# With more than this share of its middle taken for air, a volume is noisy all through.
MOST_AIR_IN_MIDDLE = 0.2
LEAST_OVERLAP, LARGEST_SHIFT_MM = 0.93, 1.0


def blank_noisy_air(volumes: Mapping[str, Volume]) -> dict[str, Volume]:
    """Zero any noise round a head that would pass for tissue. The sequences must be in standard form."""
    bodies = {name: body for name, volume in volumes.items() if (body := _body_in_noise(volume)) is not None}
    quiet = [volume for name, volume in volumes.items() if name not in bodies]
    blanked = dict(volumes)
    for name, body in bodies.items():
        grid = volumes[name].grid
        blanked[name] = Volume(volumes[name].voxels * _exact_outline(Volume(body, grid), quiet), grid)
    return blanked


def _exact_outline(body: Volume, others: list[Volume]) -> np.ndarray:
    """Return the outline of a sequence that was masked alike, or else the body's own.

    An outline found in noise is a voxel or two off.
    """
    for other in others:
        if same_voxels(other.grid, body.grid):
            outline = resampled(other, body.grid, labels=True).voxels != 0
            overlap = 2 * np.count_nonzero(outline & body.voxels) / (outline.sum() + body.voxels.sum())
            shift = np.subtract(ndimage.center_of_mass(outline), ndimage.center_of_mass(body.voxels))
            if overlap > LEAST_OVERLAP and np.linalg.norm(shift * body.grid.spacing) < LARGEST_SHIFT_MM:
                return outline
    return body.voxels


def _body_in_noise(volume: Volume) -> np.ndarray | None:
    """Return the mask of what is not air. None if the air is dark, or there is none."""
    voxels = volume.voxels
    # Thick slices differ from each other as much as noise does.
    axes = np.argsort(volume.grid.spacing, kind="stable")[:2].tolist()
    corners = [corner for corner in _corners(voxels) if _is_rough(corner, axes)]
    if len(corners) < FEWEST_NOISY_CORNERS:
        return None
    level, spread, step = np.median(
        [(one.mean(), one.std(), _local_differences(one, axes).mean()) for one in corners], axis=0
    )
    darkest_tissue = TISSUE_LEVEL * np.percentile(subsample(voxels), 95)
    if level + 2 * spread < darkest_tissue or spread < darkest_tissue / 4:
        return None
    window = [WINDOW if size < 2 * volume.grid.spacing.min() else 1 for size in volume.grid.spacing]
    levels = voxels.astype(np.float32)
    air = ndimage.uniform_filter(_local_differences(levels, axes), window) > ROUGH_ENOUGH * step
    air &= np.abs(ndimage.uniform_filter(levels, window) - level) < NEAR_ENOUGH * spread
    body = _body(~air, window)
    middle = body[tuple(slice(size // 3, size - size // 3) for size in body.shape)]
    if 1 - middle.mean() > MOST_AIR_IN_MIDDLE:
        return None
    return body


def _corners(voxels: np.ndarray) -> list[np.ndarray]:
    ends = slice(None, CORNER_VOXELS), slice(-CORNER_VOXELS, None)
    return [voxels[box].astype(np.float32) for box in itertools.product(ends, repeat=3)]


def _local_differences(voxels: np.ndarray, axes: list[int]) -> np.ndarray:
    """Return how much each voxel differs from the next, averaged over these axes."""
    steps = (np.abs(np.diff(voxels, axis=axis, append=voxels.take([-2], axis))) for axis in axes)
    return np.add(*steps) / 2


def _is_rough(corner: np.ndarray, axes: list[int]) -> bool:
    return bool(_local_differences(corner, axes).mean() > LEAST_ROUGHNESS * corner.std())


def _body(calm: np.ndarray, window: list[int]) -> np.ndarray:
    """Return the large calm pieces, with their holes filled. Noise is calm here and there by chance."""
    pieces = ndimage.label(ndimage.minimum_filter(calm, np.minimum(window, 3)))[0]
    sizes = np.bincount(pieces.ravel())
    sizes[0] = 0
    core = (sizes > 0.01 * sizes.max())[pieces]
    return fill_holes(ndimage.maximum_filter(core, np.minimum(window, 3)))
