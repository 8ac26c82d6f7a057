"""Real heads with their own vessels taken out, to render others over."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from nibabel.affines import apply_affine
from scipy import ndimage

from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.preprocessing.brain_extraction import extract_brain
from vessel_tumor.preprocessing.registration import WorkingImage, resample_mean
from vessel_tumor.preprocessing.skull import SequenceProfile

LARGEST_BRAIN_ML = 2300
# Vessels run this far outside the brain.
SURFACE_MM = 4.0
# Times the brain's brightness, after slight smoothing.
DIMMEST_VESSEL = 1.17


@dataclass(frozen=True, eq=False)
class Head:
    # Brain is 1.
    tissue: Volume
    # The distance from the brain in mm, on a coarse grid.
    distance: Volume

    @classmethod
    def of(cls, scan: Volume, vessels: np.ndarray | None = None) -> Self:
        """Whatever is bright within the skull is replaced, as are the labelled `vessels`. The scalp stays as it is."""
        sketch = WorkingImage.of(SequenceProfile(scan), has_skull=True).volume
        brain = extract_brain({"t1": sketch.voxels}, LARGEST_BRAIN_ML)
        distance = Volume(ndimage.distance_transform_edt(~brain, sketch.grid.spacing), sketch.grid)
        away = resample_mean(distance, scan.grid, np.inf)
        voxels = scan.voxels.astype(np.float32) / np.float32(np.percentile(scan.voxels[away == 0], 60))
        smooth = ndimage.gaussian_filter(voxels, 0.7)
        holes = (smooth > DIMMEST_VESSEL) & (away < SURFACE_MM + 2)
        holes = ndimage.maximum_filter(holes if vessels is None else holes | vessels, 3)
        around, weight = (ndimage.gaussian_filter(part, 3) for part in (voxels * ~holes, (~holes).astype(np.float32)))
        # The grain comes from elsewhere in the brain, so that a filled hole is not smoother than the rest.
        grain = np.roll(((voxels - smooth) * ~holes).clip(-0.2, 0.2), 23, axis=1)
        voxels[holes] = ((around / weight.clip(1e-4)).clip(max=1) + grain)[holes].clip(0)
        return cls(Volume(voxels, scan.grid), distance)

    @property
    def brain_points(self) -> np.ndarray:
        return apply_affine(self.distance.grid.affine, np.argwhere(self.distance.voxels == 0))

    def distance_at(self, points: np.ndarray) -> np.ndarray:
        places = apply_affine(np.linalg.inv(self.distance.grid.affine), points)
        return ndimage.map_coordinates(self.distance.voxels, places.T, order=1, cval=1e3)
