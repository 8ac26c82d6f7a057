"""Whether a volume's voxels look like an angiogram's: what is far brighter than the brain is mostly thin tubes."""

import numpy as np

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.intensities import edge_voxels
from vessel_tumor.imaging.scan import subsample
from vessel_tumor.preprocessing.skull import spread_directions
from vessel_tumor.recipes import MICROSCOPY_MM

# Beside the brain's brightness.
BRIGHT, DARK = 1.6, 0.3
# A voxel lies in a tube if it is this many times as bright as most of the sphere round it.
SPHERE_MM, SPHERE_PERCENTILE, TUBE_CONTRAST = 4, 80, 1.4
# Fat is bright too, but has air or bone this near.
DEPTH_MM, MOST_DARK_SHARE = 9, 0.08
DIRECTIONS = spread_directions(40)
SAMPLE_MM, MOST_SAMPLES = 1.0, 4000
# Of the tissue. A plain T1 shows a few large arteries.
LEAST_VESSEL_SHARE = 0.0004
# Of the bright voxels, the share in tubes. Contrast T1 also shows vessels, so more is asked of a scan that is
# laid out like one: it covers the whole brain, with coarser voxels than an angiogram has.
LEAST_TUBES_IN_SLAB, LEAST_TUBES_IN_HEAD, LEAST_TUBES_IF_COARSE = 0.15, 0.5, 0.62
WHOLE_BRAIN_MM = 100
SMALLEST_MIDDLE_MM = 50
COARSE_PIXEL_MM, COARSE_SLICE_MM = 0.8, 1.5
# A smaller field of view shows too little to judge by, and a larger one is no head's.
SMALLEST_VIEW_MM, LARGEST_VIEW_MM = 30, 400
FEWEST_VOXELS_ACROSS = 100


def looks_like_angiogram(volume: Volume) -> bool:
    """Return whether a volume in standard form may be taken for one. Microscopy, and what cannot be judged, may."""
    return not _shows_a_head(volume) or _tube_share(volume) >= _least_tube_share(volume.grid)


def is_plainly_no_angiogram(volume: Volume) -> bool:
    """Return whether a volume in standard form shows a head with next to no bright vessels."""
    return _shows_a_head(volume) and _tube_share(volume) < _least_tube_share(volume.grid) / 2


def _least_tube_share(grid: Grid) -> float:
    if not grid.measured:
        return LEAST_TUBES_IN_SLAB
    if np.median(grid.spacing) > COARSE_PIXEL_MM or grid.spacing.max() > COARSE_SLICE_MM:
        return LEAST_TUBES_IF_COARSE
    return LEAST_TUBES_IN_HEAD if min(grid.shape * grid.spacing) > WHOLE_BRAIN_MM else LEAST_TUBES_IN_SLAB


def _shows_a_head(volume: Volume) -> bool:
    """Return whether a volume shows a head, or part of one.

    Without a voxel size, only a solid body with air round it tells a head from microscopy.
    """
    grid = volume.grid
    if grid.measured:
        view = np.median(grid.shape * grid.spacing)
        return bool(grid.spacing.min() > MICROSCOPY_MM and SMALLEST_VIEW_MM <= view <= LARGEST_VIEW_MM)
    if np.median(grid.shape) < FEWEST_VOXELS_ACROSS:
        return False
    middle = subsample(volume.voxels[tuple(slice(size // 3, size - size // 3) for size in grid.shape)])
    return bool(np.percentile(edge_voxels(volume.voxels), 75) < DARK * np.percentile(middle, 25))


def _brain_level(volume: Volume) -> float:
    """Return the median of the tissue in the volume's middle, where little but brain lies."""
    shape = np.array(volume.grid.shape)
    margins = np.minimum(shape / 4, (shape - SMALLEST_MIDDLE_MM / volume.grid.spacing) / 2).clip(0).astype(int)
    sample = subsample(volume.voxels[tuple(map(slice, margins, shape - margins))])
    sample = sample[sample > 0]
    return float(np.median(sample[sample > 0.4 * np.percentile(sample, 75)])) if sample.size else 0.0


def _tube_share(volume: Volume) -> float:
    """Return the share of the bright voxels deep in the tissue that lie in tubes; 0 if those are next to none."""
    brain = _brain_level(volume)
    steps = np.rint(SAMPLE_MM / volume.grid.spacing).clip(1).astype(int)
    sample = volume.voxels[:: steps[0], :: steps[1], :: steps[2]]
    bright = np.argwhere(sample > BRIGHT * brain) * steps
    skip = 1 + len(bright) // MOST_SAMPLES
    places = bright[::skip]
    places = places[np.mean(_sample_spheres(volume, places, DEPTH_MM) < DARK * brain, axis=1) < MOST_DARK_SHARE]
    if not len(places):
        return 0.0
    surroundings = np.percentile(_sample_spheres(volume, places, SPHERE_MM), SPHERE_PERCENTILE, axis=1)
    in_tube = volume.voxels[tuple(places.T)] > TUBE_CONTRAST * surroundings
    enough = skip * in_tube.sum() >= LEAST_VESSEL_SHARE * np.count_nonzero(sample > DARK * brain)
    return float(in_tube.mean()) if enough else 0.0


def _sample_spheres(volume: Volume, centres: np.ndarray, radius_mm: float) -> np.ndarray:
    """Return the brightness round each voxel, as (centre, direction). The volume is mirrored at its faces."""
    last = np.subtract(volume.grid.shape, 1)
    places = np.rint(centres[:, None] + DIRECTIONS * radius_mm / volume.grid.spacing).astype(int)
    places = (last - np.abs(last - np.abs(places))).clip(0)
    return volume.voxels[tuple(np.moveaxis(places, -1, 0))]
