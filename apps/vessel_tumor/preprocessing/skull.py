"""Whether a scan shows the skull, and whether scans share an outline. Both are read from a few hundred rays."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.geometry import Volume, same_voxels
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.imaging.scan import TISSUE_LEVEL, subsample

RAYS = 600
STEP_MM = 0.5
REACH_MM = 150
# Depths under the surface. Bone lies between the first two; a generous mask ends sooner.
THINNEST_SCALP_MM = 5
DEEPEST_BONE_MM = 22
BRAIN_DEPTH_MM = 36
# Bone is at most this bright, beside what lies over it and what lies under it.
BONE_TO_SCALP = 0.35
BONE_TO_BRAIN = 0.7
LEAST_BONY_SHARE = 0.3
FEWEST_RAYS = 20
NEIGHBOURS = 9
# Beyond these, a motion of a millimetre or two degrees, and a stack that is cut short.
MOST_PROTRUDING_OUTLINE = 0.15
LARGEST_UNSHARED_VOLUME = 0.05
# Strippings differ by a thin rim. Where one outline ends this far short, slices are missing, and less is allowed.
THICKEST_RIM_MM, LARGEST_MISSING_VOLUME = 5, 0.01


@dataclass(frozen=True)
class Levels:
    """The brightness of air and of bright tissue, in a sequence whose intensities are in standard form."""

    # Noise lifts it a little above 0.
    air: float
    # Whether much of the air has exactly one value, as after stripping.
    blank: bool
    # Below `air` where much of the noise is.
    darkest: float
    bright: float

    @classmethod
    def of(cls, voxels: np.ndarray) -> "Levels":
        sample = subsample(voxels).astype(np.float32)
        values, counts = np.unique(sample, return_counts=True)
        blank = bool(counts.max() > 0.1 * sample.size and len(values) > 1)
        air = float(values[counts.argmax()]) if blank else float(np.percentile(sample, 0.5))
        rest = sample[sample != air] if len(values) > 1 else sample
        darkest = float(np.percentile(rest, 0.1)) if np.mean(rest < air) > 0.2 and blank else air
        return cls(air, blank, darkest, float(np.percentile(rest, 95)) - darkest or 1.0)

    def subtract_air(self, voxels: np.ndarray) -> np.ndarray:
        """Return the voxels as floats, with air at 0."""
        shifted = np.subtract(voxels, np.float32(self.darkest), dtype=np.float32)
        if self.darkest != self.air:
            np.copyto(shifted, 0, where=voxels == self.air)
        return shifted.clip(0, out=shifted)


def spread_directions(count: int) -> np.ndarray:
    """Return unit vectors, evenly spread by the golden angle."""
    height = np.linspace(-1, 1, count + 2)[1:-1]
    turn = np.arange(count) * np.pi * (3 - np.sqrt(5))
    across = np.sqrt(1 - height**2)
    return np.stack([across * np.cos(turn), across * np.sin(turn), height], axis=1)


class SequenceProfile:
    """One sequence's brightness levels, tissue volume and centre, and the outline that rays from there meet."""

    def __init__(self, volume: Volume) -> None:
        self.volume = volume
        self.levels = Levels.of(volume.voxels)
        sample = subsample(volume.voxels)
        tissue = self.levels.subtract_air(sample) > TISSUE_LEVEL * self.levels.bright
        self.tissue_ml = float(tissue.mean()) * volume.voxels.size * volume.grid.voxel_ml
        middle = np.argwhere(tissue if tissue.any() else ~tissue).mean(axis=0)
        self.centre = (volume.grid.affine @ [*(middle * volume.voxels.shape / sample.shape), 1])[:3]
        self._own_rays = self._rays(self.centre)
        self.bony_share = self._bony_share()

    def with_air_at_zero(self) -> Volume:
        return Volume(self.levels.subtract_air(self.volume.voxels), self.volume.grid)

    def _rays(self, centre: np.ndarray) -> np.ndarray:
        """Sample the brightness outwards from a point, as (ray, step). It is NaN outside the field of view."""
        inverse = np.linalg.inv(self.volume.grid.affine)
        headings = np.einsum("ij,kj->ik", inverse[:3, :3], spread_directions(RAYS)).astype(np.float32)
        distances = np.arange(0, REACH_MM, STEP_MM, np.float32)
        places, seen = [], np.ones((RAYS, len(distances)), bool)
        for heading, start, size in zip(
            headings, (inverse @ [*centre, 1]).tolist(), self.volume.grid.shape, strict=False
        ):
            along = np.rint(heading[:, None] * distances + start)
            within = along.clip(0, size - 1)
            seen &= along == within
            places.append(within.astype(np.intp))
        rays = self.levels.subtract_air(self.volume.voxels[tuple(places)]) / self.levels.bright
        np.copyto(rays, np.nan, where=~seen)
        return rays

    def _bony_share(self) -> float:
        """Of the rays that end in air, the share that cross a dark layer under a bright one on the way."""
        rays = self._own_rays
        directions = spread_directions(RAYS)
        smooth = ndimage.uniform_filter1d(np.nan_to_num(rays), 3, axis=1)
        scalp, bone, brain = (round(depth / STEP_MM) for depth in (THINNEST_SCALP_MM, DEEPEST_BONE_MM, BRAIN_DEPTH_MM))
        surface = _last_true(smooth > 1.5 * TISSUE_LEVEL)
        usable = (surface > brain) & (surface + 2 < _last_true(np.isfinite(rays)))
        # A face and a neck have no such layer.
        upper = usable & (directions[:, 2] > -0.2)
        if np.count_nonzero(upper) >= FEWEST_RAYS:
            usable = upper
        if np.count_nonzero(usable) < FEWEST_RAYS:
            return 0.0
        inwards = np.take_along_axis(smooth[usable], surface[usable, None] - np.arange(brain), axis=1)
        # Bone is a sheet, which neighbouring rays meet at one depth. A sulcus is not.
        # A matrix product would wake BLAS's threads, which then spin beside the network's.
        nearness = np.einsum("ik,jk->ij", directions[usable], directions[usable])
        neighbours = np.argpartition(-nearness, NEIGHBOURS, axis=1)[:, :NEIGHBOURS]
        layers = np.median(inwards[neighbours], axis=1)
        over = np.maximum.accumulate(layers, axis=1)
        under = np.maximum.accumulate(layers[:, ::-1], axis=1)[:, ::-1]
        dark = (layers < BONE_TO_SCALP * over) & (layers < BONE_TO_BRAIN * under)
        return float(dark[:, scalp:bone].any(axis=1).mean())

    def has_skull(self, largest_brain_ml: float) -> bool:
        return self.tissue_ml > largest_brain_ml or self.bony_share > LEAST_BONY_SHARE

    def _outline(self, rays: np.ndarray) -> np.ndarray:
        """Return how many steps the tissue reaches along each ray."""
        return _last_true(rays > (0 if self.levels.blank else TISSUE_LEVEL))

    def lies_on(self, other: "SequenceProfile") -> bool:
        """Return whether both have the same voxels and outline, as sequences that were prepared together do."""
        if not same_voxels(self.volume.grid, other.volume.grid):
            return False
        outlines = np.array([self._outline(self._own_rays), other._outline(other._rays(self.centre))], float)
        # The share of the volume along each ray that only one of them has.
        unshared = np.ptp(outlines**3, axis=0) / max(1, (outlines.max(axis=0) ** 3).sum())
        # A motion takes each outline beyond the other somewhere. A tighter stripping leaves one within the other.
        gaps = outlines[0] - outlines[1]
        protruding = min(np.mean(gaps > 1), np.mean(gaps < -1))
        missing = unshared[np.abs(gaps) * STEP_MM > THICKEST_RIM_MM].sum()
        return bool(
            protruding <= MOST_PROTRUDING_OUTLINE
            and unshared.sum() <= LARGEST_UNSHARED_VOLUME
            and missing <= LARGEST_MISSING_VOLUME
        )


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Fill every hole that some plane encloses, since bone and sinuses open to the air elsewhere."""
    filled, box = mask.copy(), bounding_box(mask, 0)
    open_space = ~np.pad(mask[box], 1)
    within_plane = ndimage.generate_binary_structure(3, 1)
    within_plane[::2] = False
    for axis in range(3):
        # SciPy labels along rows in memory, so those must lie within the planes.
        gaps = ndimage.label(np.ascontiguousarray(np.moveaxis(open_space, axis, 0)), within_plane)[0]
        enclosed = gaps != gaps[:, :1, :1]
        filled[box] |= np.moveaxis(enclosed, 0, axis)[1:-1, 1:-1, 1:-1]
    return filled


def _last_true(rays: np.ndarray) -> np.ndarray:
    return np.where(rays, np.arange(rays.shape[1]), 0).max(axis=1)
