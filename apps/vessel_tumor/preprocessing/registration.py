"""Rigid registration of one head's sequences, and resampling that averages. A motion is a 4x4 matrix in RAS."""

import itertools
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import attrgetter, itemgetter

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.masks import bounding_box
from vessel_tumor.preprocessing.skull import SequenceProfile, fill_holes

WORKING_MM = 2.0
# Under this depth from the crown, the jaw and the neck move on their own.
CRANIUM_MM = 140
UP = np.array([0.0, 0.0, 1.0])
BODY_LEVEL = 0.1
# The search measures in brain radii, so that a step in radians goes as far as a step in length. ITK's parameter
# scales only steer: once the shift is right, they let a step of 4 mm become one of 4 radians.
RADIUS_MM = 50
_TO_RADII = np.diag([1 / RADIUS_MM] * 3 + [1])
MOST_STEPS = 60
# Under a head's surface lie scalp and skull; under a brain's, the edge that stripping left.
CORE_DEPTH_MM = {True: 14, False: 6}
# In working voxels: the blocks that vote on a motion, and how far each looks for a better place.
BLOCK = 10
REACH = 2
# Two people's brains mostly stay below the first, and one brain mostly passes the second.
LEAST_MATCH = 0.13
WEAK_MATCH = 0.26
# A brain and its mirror image stay below this.
SURE_MATCH = 0.45


@dataclass(frozen=True, eq=False)
class Fit:
    """The result of a rigid registration."""

    # Takes a point in the fixed sequence to the same anatomy in the moving one.
    motion: np.ndarray
    match: float


@dataclass(frozen=True)
class Level:
    """The settings of one resolution of the search."""

    voxel_mm: float
    first_step_mm: float
    last_step_mm: float
    samples: int


COARSE = Level(6, 4, 0.3, 3000)
FINE = (Level(4, 1, 0.1, 6000), Level(2, 0.4, 0.03, 15000))


def apply_motion(volume: Volume, motion: np.ndarray) -> Volume:
    """Move a volume in the world, without resampling it."""
    return Volume(volume.voxels, Grid(volume.grid.shape, motion @ volume.grid.affine))


def corners(grid: Grid) -> np.ndarray:
    """Return the world coordinates of the eight corners of a grid's field of view."""
    return apply_affine(grid.affine, list(itertools.product(*((-0.5, size - 0.5) for size in grid.shape))))


def upright_grid(points: np.ndarray) -> Grid:
    """Return a grid of working voxels along the world's axes, round these points."""
    low, high = points.min(axis=0), points.max(axis=0)
    shape = np.ceil((high - low) / WORKING_MM - 1e-3).astype(int).clip(1)
    origin = (low + high - (shape - 1) * WORKING_MM) / 2
    return Grid(tuple(shape.tolist()), from_matvec(np.eye(3) * WORKING_MM, origin))


def _itk_geometry(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    return grid.affine[:3, 3].tolist(), grid.spacing.tolist(), (grid.affine[:3, :3] / grid.spacing).ravel().tolist()


def _itk_image(volume: Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.voxels.T, np.float32))
    origin, spacing, direction = _itk_geometry(volume.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def _bin(image: sitk.Image, factors: np.ndarray) -> sitk.Image:
    return sitk.BinShrink(image, factors.tolist()) if factors.max() > 1 else image


def resample_mean(volume: Volume, target: Grid, outside: float = 0.0) -> np.ndarray:
    """Resample by averaging over each target voxel, so that a thick slice is not one thin slice of its middle."""
    bins = np.clip(target.spacing.min() / volume.grid.spacing + 0.01, 1, volume.grid.shape).astype(int)
    crossed = np.linalg.inv(volume.grid.affine[:3, :3] * bins) @ target.affine[:3, :3]
    parts = np.rint(np.linalg.norm(crossed, axis=0)).clip(1).astype(int)
    size = (target.shape * parts).tolist()
    fine = Grid(tuple(size), target.affine @ from_matvec(np.diag(1 / parts), (1 / parts - 1) / 2))
    image = _bin(_itk_image(volume), bins)
    image = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *_itk_geometry(fine), outside)
    return sitk.GetArrayFromImage(_bin(image, parts)).T


def cranium_of(body: np.ndarray) -> np.ndarray:
    """Return the top of a head on a working grid, as deep as a brain reaches."""
    areas = body.sum(axis=(0, 1))
    crown = np.flatnonzero(areas >= 0.1 * areas.max())[-1]
    return body & (np.arange(len(areas)) > crown - CRANIUM_MM / WORKING_MM)


@dataclass(frozen=True, eq=False)
class WorkingImage:
    """A sequence as registration sees it: upright working voxels, air at 0 and bright tissue near 1."""

    volume: Volume
    has_skull: bool
    # The field of view, and what of it was not blanked.
    in_view: np.ndarray
    unblanked: np.ndarray
    body: np.ndarray
    cranium: np.ndarray
    # Brain, clear of every surface.
    core: np.ndarray

    @classmethod
    def of(cls, survey: SequenceProfile, has_skull: bool) -> "WorkingImage":
        source = survey.with_air_at_zero()
        grid = upright_grid(corners(source.grid))
        voxels = resample_mean(source, grid, np.nan) / np.float32(survey.levels.bright)
        return cls._with_masks(np.nan_to_num(voxels).clip(0, 2), np.isfinite(voxels), grid, has_skull)

    @classmethod
    def _with_masks(cls, voxels: np.ndarray, in_view: np.ndarray, grid: Grid, has_skull: bool) -> "WorkingImage":
        body = fill_holes(voxels > BODY_LEVEL) & in_view
        cranium = cranium_of(body)
        deep = ndimage.minimum_filter(body | ~in_view, 2 * round(CORE_DEPTH_MM[has_skull] / WORKING_MM) + 1)
        core = cranium & deep & ndimage.minimum_filter(in_view, 3, mode="constant")
        return cls(Volume(voxels, grid), has_skull, in_view, fill_holes(voxels > 0) & in_view, body, cranium, core)

    def strip_to(self, brain: np.ndarray) -> "WorkingImage":
        """Return a copy with all but the brain blanked."""
        return self._with_masks(self.volume.voxels * brain, self.in_view, self.volume.grid, has_skull=False)

    def on_grid(self, voxels: np.ndarray) -> Volume:
        """Return these voxels as a volume on the working grid."""
        return Volume(voxels, self.volume.grid)

    def centre(self, up: np.ndarray = UP) -> np.ndarray:
        """Return the centre of the cranium, if the crown lies towards `up`."""
        points = apply_affine(self.volume.grid.affine, np.argwhere(self.body)[::7])
        heights = points @ up
        return points[heights > np.percentile(heights, 99.5) - CRANIUM_MM].mean(axis=0)


class _Pair:
    def __init__(self, fixed: WorkingImage, moving: WorkingImage) -> None:
        self.fixed, self.moving = fixed, moving
        self.centre = fixed.centre()
        # The air just round the outline guides the search. Round a stripped brain, it was blanked on purpose.
        region = ndimage.maximum_filter(fixed.cranium, 5) & fixed.in_view
        moving_region = moving.in_view
        if fixed.has_skull:
            region &= fixed.unblanked
            moving_region = moving.unblanked
        self._region_voxels = np.count_nonzero(region)
        volumes = fixed.volume, moving.volume, fixed.on_grid(region), moving.on_grid(moving_region)
        images = [_itk_image(apply_motion(volume, _TO_RADII)) for volume in volumes]
        self._images = images[:2]
        self._masks = [mask > 0 for mask in images[2:]]

    def refine(self, start: np.ndarray, level: Level) -> tuple[float, np.ndarray]:
        """Optimise a motion at one level. Return its cost, the negated mutual information, and the motion."""
        centre = self.centre / RADIUS_MM
        transform = sitk.Euler3DTransform()
        transform.SetCenter(centre.tolist())
        transform.SetMatrix(start[:3, :3].ravel().tolist(), 1e-6)
        transform.SetTranslation((apply_affine(start, self.centre) / RADIUS_MM - centre).tolist())
        factor = round(level.voxel_mm / WORKING_MM)
        method = sitk.ImageRegistrationMethod()
        # Sums split among threads would round differently from one machine to the next.
        method.SetNumberOfWorkUnits(1)
        method.SetMetricAsMattesMutualInformation(32)
        method.SetMetricFixedMask(self._masks[0])
        method.SetMetricMovingMask(self._masks[1])
        method.SetMetricSamplingStrategy(method.RANDOM)
        method.SetMetricSamplingPercentage(min(1.0, level.samples * factor**3 / self._region_voxels), seed=1)
        method.MetricUseFixedImageGradientFilterOff()
        method.MetricUseMovingImageGradientFilterOff()
        method.SetInterpolator(sitk.sitkLinear)
        steps = level.first_step_mm / RADIUS_MM, level.last_step_mm / RADIUS_MM
        method.SetOptimizerAsRegularStepGradientDescent(*steps, MOST_STEPS, relaxationFactor=0.6)
        method.SetInitialTransform(transform)
        method.Execute(*(_bin(image, np.minimum(factor, image.GetSize())) for image in self._images))
        shift = np.multiply(transform.TransformPoint((0.0, 0.0, 0.0)), RADIUS_MM)
        return method.GetMetricValue(), from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), shift)

    def best_from(self, starts: list[np.ndarray]) -> Fit:
        """Try each start at the coarse level, and refine only the best."""
        coarse = []
        for start in starts:
            # ITK's word for scans that do not overlap.
            with suppress(RuntimeError):
                coarse.append(self.refine(start, COARSE))
        if coarse:
            _, motion = min(coarse, key=itemgetter(0))
            with suppress(RuntimeError):
                for level in FINE:
                    _, motion = self.refine(motion, level)
                return Fit(motion, match(self.fixed, self.moving, motion))
        return Fit(np.eye(4), 0.0)


def match(fixed: WorkingImage, moving: WorkingImage, motion: np.ndarray) -> float:
    """Score how well a motion lays one brain on the other.

    The score is the share of the brain's blocks whose edges, shifted about, run most parallel within a voxel of it.
    Outlines and intensities also fit between two people, but the folds of their brains do not.
    """
    # Only the brain's box is looked at, with room for a shift and a gradient. Blocks lie as on the whole grid.
    box = bounding_box(fixed.core, REACH + 1)
    corner = np.array([side.start for side in box])
    grid = Grid(fixed.core[box].shape, fixed.volume.grid.affine @ from_matvec(np.eye(3), corner))
    back = np.linalg.inv(motion)
    core = fixed.core[box] & (resample_mean(apply_motion(moving.on_grid(moving.core), back), grid) > 0.5)
    core = np.pad(core, REACH)
    places = np.flatnonzero(core)[::2]
    indices = np.array(np.unravel_index(places, core.shape)) + corner[:, None]
    blocks = np.ravel_multi_index(tuple(indices // BLOCK), [size + 2 * REACH for size in fixed.core.shape])
    order = np.argsort(blocks, kind="stable")
    places = places[order]
    _, block_starts, sizes = np.unique(blocks[order], return_index=True, return_counts=True)
    voters = sizes > BLOCK**3 / 6
    if not voters.any():
        return 0.0

    def edges(voxels: np.ndarray) -> np.ndarray:
        slopes = np.stack(np.gradient(np.pad(np.ascontiguousarray(voxels), REACH, "edge"))).reshape(3, -1)
        squares = np.square(slopes).sum(axis=0)
        return slopes / np.sqrt(squares + np.float32(0.1 * np.median(squares[places]) + 1e-12))

    own = edges(fixed.volume.voxels[box]).take(places, axis=1)
    other = edges(resample_mean(apply_motion(moving.volume, back), grid))

    def parallel_at(offset: int) -> np.ndarray:
        cosines = (own * other.take(places + offset, axis=1, mode="clip")).sum(axis=0)
        return np.add.reduceat(np.square(cosines), block_starts)[voters]

    shifts = np.array(list(itertools.product(range(-REACH, REACH + 1), repeat=3)))
    parallel = [parallel_at(offset) for offset in shifts @ [core[0].size, core.shape[2], 1]]
    share = np.mean(np.abs(shifts[np.argmax(parallel, axis=0)]).sum(axis=1) <= 1)
    # Few blocks may agree by chance.
    return float(share - 0.5 / np.sqrt(voters.sum()))


def register(fixed: WorkingImage, moving: WorkingImage) -> Fit | None:
    """Register two heads, or two stripped brains. Return None if no rigid motion makes them one."""
    if not (fixed.core.any() and moving.core.any()):
        return None
    pair = _Pair(fixed, moving)
    centre = moving.centre()
    fit = pair.best_from([np.eye(4)])
    if fit.match < WEAK_MATCH:
        fit = max(fit, pair.best_from([from_matvec(np.eye(3), centre - pair.centre)]), key=attrgetter("match"))
    if fit.match < LEAST_MATCH:
        # One stack's centre may lie well above the other's.
        fit = pair.best_from([from_matvec(np.eye(3), centre - pair.centre + rise * UP) for rise in (-40, -20, 20, 40)])
    if fit.match < LEAST_MATCH:
        # A header may have its axes swapped.
        turns = Rotation.create_group("O").as_matrix()
        fit = pair.best_from([from_matvec(turn, moving.centre(turn @ UP) - turn @ pair.centre) for turn in turns])
    if fit.match < LEAST_MATCH:
        return None
    if fit.match < SURE_MATCH:
        # A header with left and right swapped would put the tumour on both sides.
        mirror = fit.motion @ from_matvec(np.diag([-1, 1, 1]), [2 * pair.centre[0], 0, 0]) @ np.linalg.inv(fit.motion)
        mirrored = replace(moving, volume=apply_motion(moving.volume, mirror))
        if _Pair(fixed, mirrored).best_from([fit.motion]).match > fit.match:
            return None
    return fit


def motion_size(motion: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    """Return how far a motion takes this point, in mm, and how far it turns, in degrees."""
    turn = Rotation.from_matrix(motion[:3, :3]).magnitude()
    return float(np.linalg.norm(apply_affine(motion, centre) - centre)), float(np.degrees(turn))
