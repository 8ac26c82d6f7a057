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
from vessel_tumor.preprocessing.skull import Survey, solid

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
    # Takes a point in the fixed sequence to the same anatomy in the moving one.
    motion: np.ndarray
    match: float


@dataclass(frozen=True)
class Level:
    voxel_mm: float
    first_step_mm: float
    last_step_mm: float
    samples: int


COARSE = Level(6, 4, 0.3, 3000)
FINE = (Level(4, 1, 0.1, 6000), Level(2, 0.4, 0.03, 15000))


def moved(volume: Volume, motion: np.ndarray) -> Volume:
    return Volume(volume.voxels, Grid(volume.grid.shape, motion @ volume.grid.affine))


def corners(grid: Grid) -> np.ndarray:
    return apply_affine(grid.affine, list(itertools.product(*((-0.5, size - 0.5) for size in grid.shape))))


def upright_grid(points: np.ndarray) -> Grid:
    """Working voxels along the world's axes, round these points."""
    low, high = points.min(axis=0), points.max(axis=0)
    shape = np.ceil((high - low) / WORKING_MM - 1e-3).astype(int).clip(1)
    origin = (low + high - (shape - 1) * WORKING_MM) / 2
    return Grid(tuple(shape.tolist()), from_matvec(np.eye(3) * WORKING_MM, origin))


def _placement(grid: Grid) -> tuple[list[float], list[float], list[float]]:
    return grid.affine[:3, 3].tolist(), grid.spacing.tolist(), (grid.affine[:3, :3] / grid.spacing).ravel().tolist()


def _image(volume: Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.voxels.T, np.float32))
    origin, spacing, direction = _placement(volume.grid)
    image.SetOrigin(origin)
    image.SetSpacing(spacing)
    image.SetDirection(direction)
    return image


def _binned(image: sitk.Image, factors: np.ndarray) -> sitk.Image:
    return sitk.BinShrink(image, factors.tolist()) if factors.max() > 1 else image


def averaged(volume: Volume, target: Grid, outside: float = 0.0) -> np.ndarray:
    """Each target voxel as the mean of what lies in it, so that a thick slice is not one thin slice of its middle."""
    bins = np.clip(target.spacing.min() / volume.grid.spacing + 0.01, 1, volume.grid.shape).astype(int)
    crossed = np.linalg.inv(volume.grid.affine[:3, :3] * bins) @ target.affine[:3, :3]
    parts = np.rint(np.linalg.norm(crossed, axis=0)).clip(1).astype(int)
    size = (target.shape * parts).tolist()
    fine = Grid(tuple(size), target.affine @ from_matvec(np.diag(1 / parts), (1 / parts - 1) / 2))
    image = _binned(_image(volume), bins)
    image = sitk.Resample(image, size, sitk.Transform(), sitk.sitkLinear, *_placement(fine), outside)
    return sitk.GetArrayFromImage(_binned(image, parts)).T


def cranium_of(body: np.ndarray) -> np.ndarray:
    """The top of a head on a working grid, as deep as a brain reaches."""
    areas = body.sum(axis=(0, 1))
    crown = np.flatnonzero(areas >= 0.1 * areas.max())[-1]
    return body & (np.arange(len(areas)) > crown - CRANIUM_MM / WORKING_MM)


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sequence in small form: upright working voxels, air at 0 and bright tissue near 1."""

    volume: Volume
    has_skull: bool
    # The field of view, and what of it was not blanked.
    seen: np.ndarray
    shown: np.ndarray
    body: np.ndarray
    cranium: np.ndarray
    # Brain, clear of every surface.
    core: np.ndarray

    @classmethod
    def of(cls, survey: Survey, has_skull: bool) -> "Sketch":
        source = survey.lifted()
        grid = upright_grid(corners(source.grid))
        voxels = averaged(source, grid, np.nan) / np.float32(survey.levels.bright)
        return cls._drawn(np.nan_to_num(voxels).clip(0, 2), np.isfinite(voxels), grid, has_skull)

    @classmethod
    def _drawn(cls, voxels: np.ndarray, seen: np.ndarray, grid: Grid, has_skull: bool) -> "Sketch":
        body = solid(voxels > BODY_LEVEL) & seen
        cranium = cranium_of(body)
        deep = ndimage.minimum_filter(body | ~seen, 2 * round(CORE_DEPTH_MM[has_skull] / WORKING_MM) + 1)
        core = cranium & deep & ndimage.minimum_filter(seen, 3, mode="constant")
        return cls(Volume(voxels, grid), has_skull, seen, solid(voxels > 0) & seen, body, cranium, core)

    def stripped(self, brain: np.ndarray) -> "Sketch":
        return self._drawn(self.volume.voxels * brain, self.seen, self.volume.grid, has_skull=False)

    def placed(self, voxels: np.ndarray) -> Volume:
        return Volume(voxels, self.volume.grid)

    def centre(self, up: np.ndarray = UP) -> np.ndarray:
        """Of the cranium, if the crown lies this way."""
        points = apply_affine(self.volume.grid.affine, np.argwhere(self.body)[::7])
        heights = points @ up
        return points[heights > np.percentile(heights, 99.5) - CRANIUM_MM].mean(axis=0)


class _Pair:
    def __init__(self, fixed: Sketch, moving: Sketch) -> None:
        self.fixed, self.moving, self.centre = fixed, moving, fixed.centre()
        # The air just round the outline guides the search. Round a stripped brain, it was blanked on purpose.
        region, seen = ndimage.maximum_filter(fixed.cranium, 5) & fixed.seen, moving.seen
        if fixed.has_skull:
            region, seen = region & fixed.shown, moving.shown
        self._region_voxels = np.count_nonzero(region)
        volumes = fixed.volume, moving.volume, fixed.placed(region), moving.placed(seen)
        images = [_image(moved(volume, _TO_RADII)) for volume in volumes]
        self._images, self._masks = images[:2], [mask > 0 for mask in images[2:]]

    def refined(self, start: np.ndarray, level: Level) -> tuple[float, np.ndarray]:
        """The nearest best motion, after its cost: the mutual information, negated."""
        centre, transform = self.centre / RADIUS_MM, sitk.Euler3DTransform()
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
        method.Execute(*(_binned(image, np.minimum(factor, image.GetSize())) for image in self._images))
        shift = np.multiply(transform.TransformPoint((0.0, 0.0, 0.0)), RADIUS_MM)
        return method.GetMetricValue(), from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), shift)

    def best_from(self, starts: list[np.ndarray]) -> Fit:
        """Only the start that comes out best at the coarse level is followed further."""
        coarse = []
        for start in starts:
            # ITK's word for scans that do not overlap.
            with suppress(RuntimeError):
                coarse.append(self.refined(start, COARSE))
        if coarse:
            _, motion = min(coarse, key=itemgetter(0))
            with suppress(RuntimeError):
                for level in FINE:
                    _, motion = self.refined(motion, level)
                return Fit(motion, match(self.fixed, self.moving, motion))
        return Fit(np.eye(4), 0.0)


def match(fixed: Sketch, moving: Sketch, motion: np.ndarray) -> float:
    """The share of the brain's blocks whose edges, shifted about, run most parallel within a voxel of this motion.

    Outlines and intensities also fit between two people, but the folds of their brains do not.
    """
    grid, back = fixed.volume.grid, np.linalg.inv(motion)
    core = fixed.core & (averaged(moved(moving.placed(moving.core), back), grid) > 0.5)
    core = np.pad(core, REACH)
    places = np.flatnonzero(core)[::2]
    blocks = np.ravel_multi_index(tuple(np.array(np.unravel_index(places, core.shape)) // BLOCK), core.shape)
    blocks = np.unique(blocks, return_inverse=True)[1]
    if not (voters := np.bincount(blocks) > BLOCK**3 / 6).any():
        return 0.0

    def edges(voxels: np.ndarray) -> np.ndarray:
        slopes = np.stack(np.gradient(np.pad(voxels, REACH, "edge")), axis=-1).reshape(-1, 3)
        squares = np.einsum("ij,ij->i", slopes, slopes)
        return slopes / np.sqrt(squares + 0.1 * np.median(squares[places]) + 1e-12)[:, None]

    own, other = edges(fixed.volume.voxels)[places], edges(averaged(moved(moving.volume, back), grid))
    shifts = np.array(list(itertools.product(range(-REACH, REACH + 1), repeat=3)))
    parallel = [
        np.bincount(blocks, np.einsum("ij,ij->i", own, other.take(places + offset, axis=0)) ** 2)[voters]
        for offset in shifts @ [core[0].size, core.shape[2], 1]
    ]
    share = np.mean(np.abs(shifts[np.argmax(parallel, axis=0)]).sum(axis=1) <= 1)
    # Few blocks may agree by chance.
    return float(share - 0.5 / np.sqrt(voters.sum()))


def register(fixed: Sketch, moving: Sketch) -> Fit | None:
    """Two heads, or two stripped brains. None if no rigid motion makes them one."""
    if not (fixed.core.any() and moving.core.any()):
        return None
    pair, centre = _Pair(fixed, moving), moving.centre()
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
        if _Pair(fixed, replace(moving, volume=moved(moving.volume, mirror))).best_from([fit.motion]).match > fit.match:
            return None
    return fit


def extent_of(motion: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    """How far a motion takes this point, in mm, and how far it turns, in degrees."""
    turn = Rotation.from_matrix(motion[:3, :3]).magnitude()
    return float(np.linalg.norm(apply_affine(motion, centre) - centre)), float(np.degrees(turn))
