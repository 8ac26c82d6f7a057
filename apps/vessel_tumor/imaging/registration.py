"""Rigid registration of one head's sequences, and resampling that averages. A motion is a 4x4 matrix in RAS."""

import itertools
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import SimpleITK as sitk
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation

from vessel_tumor.imaging.geometry import Grid, Volume, rearranged
from vessel_tumor.imaging.scan import TISSUE_LEVEL
from vessel_tumor.imaging.skull import Survey

WORKING_MM = 2.0
# Each level's voxel size, first step and last step in mm, and its number of samples.
COARSE = (6.0, 4.0, 0.2, 4000)
FINE = ((4.0, 1.0, 0.05, 8000), (2.0, 0.5, 0.02, 20000))
# What lies this deep under the surface is brain, whose folds differ between people, as outlines hardly do.
CORE_DEPTH_MM = 16
PROBE_MM = 6
LEAST_MATCH = 0.05


def moved(grid: Grid, motion: np.ndarray) -> Grid:
    return Grid(grid.shape, motion @ grid.affine)


def corners(grid: Grid) -> np.ndarray:
    return apply_affine(grid.affine, list(itertools.product(*((-0.5, size - 0.5) for size in grid.shape))))


def upright_grid(points: np.ndarray, millimetres: float) -> Grid:
    """Cubic voxels along the world's axes, round these points."""
    low, high = points.min(axis=0), points.max(axis=0)
    shape = np.ceil((high - low) / millimetres - 1e-6).astype(int).clip(1)
    return Grid(
        tuple(map(int, shape)), from_matvec(np.eye(3) * millimetres, (low + high - (shape - 1) * millimetres) / 2)
    )


def _image(volume: Volume) -> sitk.Image:
    image = sitk.GetImageFromArray(np.ascontiguousarray(volume.voxels.T, np.float32))
    _place(image, volume.grid)
    return image


def _place(image: sitk.Image, grid: Grid) -> None:
    image.SetSpacing(grid.spacing.tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing).ravel().tolist())
    image.SetOrigin(grid.affine[:3, 3].tolist())


def averaged(volume: Volume, target: Grid) -> np.ndarray:
    """Each target voxel as the mean of what lies in it, so that a thick slice is not one thin slice of its middle."""
    if exact := rearranged(volume, target):
        return exact.voxels.astype(np.float32)
    bins = np.clip(target.spacing.min() / volume.grid.spacing + 0.01, 1, volume.grid.shape).astype(int)
    image = sitk.BinShrink(_image(volume), bins.tolist())
    crossed = np.linalg.inv(volume.grid.affine[:3, :3] * bins) @ target.affine[:3, :3]
    parts = np.rint(np.linalg.norm(crossed, axis=0)).clip(1).astype(int)
    fine = Grid(tuple(target.shape * parts), target.affine @ from_matvec(np.diag(1 / parts), (1 / parts - 1) / 2))
    frame = sitk.Image(list(map(int, fine.shape)), sitk.sitkUInt8)
    _place(frame, fine)
    return sitk.GetArrayFromImage(sitk.BinShrink(sitk.Resample(image, frame), parts.tolist())).T


def field_of_view(source: Grid, target: Grid) -> np.ndarray:
    """Which of the target's voxel centres lie in the source."""
    image, frame = (sitk.Image(list(map(int, grid.shape)), sitk.sitkUInt8) for grid in (source, target))
    _place(image, source)
    _place(frame, target)
    return sitk.GetArrayFromImage(sitk.Resample(image + 1, frame, interpolator=sitk.sitkNearestNeighbor)).T > 0


def solid(mask: np.ndarray) -> np.ndarray:
    """With every hole filled that some plane encloses, since bone and sinuses open to the air elsewhere."""
    filled = mask.copy()
    for axis in range(3):
        within_plane = ndimage.generate_binary_structure(3, 1)
        np.moveaxis(within_plane, axis, 0)[::2] = False
        gaps, count = ndimage.label(~np.pad(mask, 1), within_plane)
        enclosed = np.ones(count + 1, bool)
        enclosed[np.moveaxis(gaps, axis, 0)[:, 0, 0]] = False
        filled |= enclosed[gaps[1:-1, 1:-1, 1:-1]]
    return filled


@dataclass(frozen=True, eq=False)
class Sketch:
    """A sequence in small form: upright 2 mm voxels, air at 0 and bright tissue near 1."""

    volume: Volume
    seen: np.ndarray

    @classmethod
    def of(cls, survey: Survey) -> "Sketch":
        source, levels = survey.volume, survey.levels
        grid = upright_grid(corners(source.grid), WORKING_MM)
        voxels = averaged(Volume(levels.lifted(source.voxels), source.grid), grid) / np.float32(levels.bright)
        return cls(Volume(voxels.clip(0, 2), grid), field_of_view(source.grid, grid))

    @cached_property
    def body(self) -> np.ndarray:
        return solid(self.volume.voxels > TISSUE_LEVEL)

    @cached_property
    def core(self) -> np.ndarray:
        inside = ndimage.minimum_filter(self.body | ~self.seen, 2 * round(0.7 * CORE_DEPTH_MM / WORKING_MM) + 1)
        return inside & ndimage.minimum_filter(self.seen, 3, mode="constant") & self.body

    @cached_property
    def centre(self) -> np.ndarray:
        return apply_affine(self.volume.grid.affine, ndimage.center_of_mass(self.body))

    def level(self, millimetres: float) -> sitk.Image:
        return sitk.BinShrink(
            _image(self.volume), np.minimum(round(millimetres / WORKING_MM), self.seen.shape).tolist()
        )

    def mask(self, voxels: np.ndarray) -> sitk.Image:
        return _image(Volume(voxels, self.volume.grid)) > 0


def _refined(fixed: Sketch, moving: Sketch, start: np.ndarray, level: tuple[float, float, float, int]) -> np.ndarray:
    millimetres, first_step, last_step, samples = level
    transform = sitk.Euler3DTransform()
    transform.SetCenter(fixed.centre.tolist())
    transform.SetMatrix(start[:3, :3].ravel().tolist(), 1e-6)
    transform.SetTranslation((apply_affine(start, fixed.centre) - fixed.centre).tolist())
    region = ndimage.maximum_filter(fixed.body, 5) & fixed.seen
    method = sitk.ImageRegistrationMethod()
    # Sums split among threads would round differently from one machine to the next.
    method.SetNumberOfWorkUnits(1)
    method.SetMetricAsMattesMutualInformation(32)
    method.SetMetricFixedMask(fixed.mask(region))
    method.SetMetricMovingMask(moving.mask(moving.seen))
    method.SetMetricSamplingStrategy(method.RANDOM)
    method.SetMetricSamplingPercentage(min(1.0, samples * (millimetres / WORKING_MM) ** 3 / region.sum()), seed=1)
    method.MetricUseFixedImageGradientFilterOff()
    method.MetricUseMovingImageGradientFilterOff()
    method.SetInterpolator(sitk.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(first_step, last_step, 60, 0.6, 1e-9)
    method.SetOptimizerScales([50.0**2] * 3 + [1.0] * 3)
    method.SetInitialTransform(transform)
    method.Execute(fixed.level(millimetres), moving.level(millimetres))
    return from_matvec(np.reshape(transform.GetMatrix(), (3, 3)), transform.TransformPoint((0.0, 0.0, 0.0)))


def match(fixed: Sketch, moving: Sketch, motion: np.ndarray) -> float:
    """How much better the edges inside the brain run parallel under this motion than a few millimetres beside it."""
    grid = fixed.volume.grid
    there = moved(moving.volume.grid, np.linalg.inv(motion))
    core = fixed.core & (averaged(Volume(moving.core, there), grid) > 0.5)
    places = np.argwhere(core)[::3]
    if len(places) < 300:
        return 0.0
    edges = []
    for voxels in (fixed.volume.voxels, averaged(Volume(moving.volume.voxels, there), grid)):
        slopes = np.stack(np.gradient(ndimage.gaussian_filter(voxels, 0.6)), axis=-1)
        squares = (slopes**2).sum(axis=-1, keepdims=True)
        edges.append(slopes / np.sqrt(squares + np.median(squares[core]) + 1e-12))

    def parallel(offset: np.ndarray) -> float:
        beside = (places + offset).clip(0, np.subtract(grid.shape, 1))
        return float(np.mean((edges[0][tuple(places.T)] * edges[1][tuple(beside.T)]).sum(axis=1) ** 2))

    steps = np.vstack([np.eye(3, dtype=int), -np.eye(3, dtype=int)]) * round(PROBE_MM / WORKING_MM)
    return parallel(np.zeros(3, int)) / (max(map(parallel, steps)) or 1.0) - 1


def register(fixed: Sketch, moving: Sketch) -> np.ndarray | None:
    """The motion that takes a point in `fixed` to the same anatomy in `moving`. None if no motion does."""
    for start in (np.eye(4), from_matvec(np.eye(3), moving.centre - fixed.centre)):
        try:
            for level in (COARSE, *FINE):
                start = _refined(fixed, moving, start, level)
        except RuntimeError:
            # ITK's word for scans that do not overlap.
            continue
        if match(fixed, moving, start) >= LEAST_MATCH:
            return start
    return None


def extent_of(motion: np.ndarray, centre: np.ndarray) -> tuple[float, float]:
    """How far a motion takes this point, in mm, and how far it turns, in degrees."""
    turn = Rotation.from_matrix(motion[:3, :3]).magnitude()
    return float(np.linalg.norm(apply_affine(motion, centre) - centre)), float(np.degrees(turn))
