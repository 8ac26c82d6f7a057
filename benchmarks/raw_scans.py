"""What a scanner would have made of a prepared glioma case: a whole head, moved between thick-sliced sequences."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional

from loop import Patient
from vessel_tumor.imaging.formats import read_channels
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.tasks import TUMOR

# In mm: room for a scalp, a face and a neck round BraTS's box, as (left, right), (back, front), (below, above).
ROOM = ((0, 0), (4, 12), (45, 18))
# Brightness beside the brain's median.
TISSUES = {
    #          CSF, dura, bone, marrow, muscle, fat, skin, eye, mucosa
    "t1": (0.3, 0.55, 0.08, 1.1, 0.7, 2.3, 0.9, 0.3, 0.8),
    "t1c": (0.3, 1.3, 0.08, 1.2, 0.8, 2.3, 1.1, 0.3, 1.8),
    "t2": (2.4, 0.6, 0.08, 0.9, 0.45, 2.0, 0.8, 2.6, 1.6),
    "flair": (0.2, 0.6, 0.06, 0.8, 0.55, 1.7, 0.8, 0.2, 1.2),
}
CSF, DURA, BONE, MARROW, MUSCLE, FAT, SKIN, EYE, MUCOSA = range(1, 10)
NOISE = 0.035


@dataclass(frozen=True)
class Study:
    volumes: dict[str, Volume]
    # Whole tumour, where the prepared case has it.
    tumor: Volume
    # From the prepared case's world to each sequence's.
    motions: dict[str, np.ndarray]

    def tumor_on(self, name: str) -> np.ndarray:
        """The voxels of a sequence whose centres lie in the tumour."""
        grid = self.volumes[name].grid.canonical()
        return resampled(in_header(self.tumor, self.motions[name]), grid, labels=True).voxels > 0

    def only(self, *names: str) -> "Study":
        return Study({name: one for name, one in self.volumes.items() if name in names}, self.tumor, self.motions)


def prepared(patient: Patient) -> Study:
    def read(path: Path) -> Volume:
        header, channels = read_channels(path)
        return Volume(channels[..., 0], header.grid).canonical()

    scans, label = dict(zip(("t1", "t1c", "t2", "flair"), patient.scans, strict=True)), read(patient.label)
    volumes = {name: read(scans[name]) for name in TUMOR.sequences}
    return Study(volumes, Volume((label.voxels > 0).astype(np.uint8), label.grid), dict.fromkeys(volumes, np.eye(4)))


def _middle(grid: Grid) -> np.ndarray:
    return apply_affine(grid.affine, (np.array(grid.shape) - 1) / 2)


def motion(random: np.random.Generator, centre: np.ndarray, millimetres: float, degrees: float) -> np.ndarray:
    """Exactly this far, in any direction and about any axis."""
    axis, heading = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
    turn = Rotation.from_rotvec(axis * degrees, degrees=True).as_matrix()
    return from_matvec(turn, centre - turn @ centre + heading * millimetres)


def moved(study: Study, seed: int, most: float = 10.0) -> Study:
    """Each sequence by half to all of `most` mm and degrees, in the voxels of an unchanged grid."""
    random = np.random.default_rng(seed)
    changes = [motion(random, _middle(one.grid), *random.uniform(most / 2, most, 2)) for one in study.volumes.values()]

    def rescanned(volume: Volume, change: np.ndarray) -> Volume:
        return resampled(in_header(volume, change), volume.grid, labels=False)

    with ThreadPoolExecutor() as workers:
        volumes = dict(zip(study.volumes, workers.map(rescanned, study.volumes.values(), changes), strict=True))
    motions = {name: change @ study.motions[name] for name, change in zip(volumes, changes, strict=True)}
    return Study(volumes, study.tumor, motions)


def in_header(volume: Volume, change: np.ndarray) -> Volume:
    return Volume(volume.voxels, Grid(volume.grid.shape, change @ volume.grid.affine))


def thickened(volume: Volume, axis: int, depth: int = 5) -> Volume:
    """Each slice the mean of `depth` thin ones."""
    thin = np.moveaxis(volume.voxels, axis, 0)
    thick = thin[: len(thin) // depth * depth].reshape(-1, depth, *thin.shape[1:]).mean(axis=1, dtype=np.float32)
    voxels, scale = np.moveaxis(thick, 0, axis), np.where(np.arange(3) == axis, depth, 1)
    return Volume(voxels, Grid(voxels.shape, volume.grid.affine @ from_matvec(np.diag(scale), (scale - 1) / 2)))


def thick(study: Study, depth: int = 5, **axes: int) -> Study:
    """Slices of `depth` mm: axial, but for the sequences named with another axis."""
    volumes = {name: thickened(volume, axes.get(name, 2), depth) for name, volume in study.volumes.items()}
    return Study(volumes, study.tumor, study.motions)


def _field(random: np.random.Generator, shape: tuple[int, ...], millimetres: int) -> np.ndarray:
    """Smooth noise of unit spread, whose blobs have about this size."""
    field = random.standard_normal([size // millimetres + 2 for size in shape], np.float32)
    field = functional.interpolate(torch.from_numpy(field)[None, None], shape, mode="trilinear")[0, 0].numpy()
    return field / field[::3, ::3, ::3].std()


def _distance(mask: np.ndarray) -> np.ndarray:
    """In mm, negative inside. Measured on every second voxel, which is eight times faster, and smoothed."""
    half = mask[::2, ::2, ::2]
    outside = ndimage.distance_transform_edt(~half) - ndimage.distance_transform_edt(half) + half - 0.5
    smooth = torch.from_numpy(ndimage.gaussian_filter(2 * outside.astype(np.float32), 0.5))[None, None]
    return functional.interpolate(smooth, scale_factor=2, mode="trilinear")[0, 0].numpy()[tuple(map(slice, mask.shape))]


def _anatomy(brain: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The tissues round a brain on an upright 1 mm grid. 0 is air."""
    shape, (box,) = brain.shape, ndimage.find_objects(brain.view(np.uint8))
    x, y, z = np.ogrid[tuple(map(slice, shape))]
    middle, front, top = (box[0].start + box[0].stop) / 2, box[1].stop, box[2].stop

    def ellipsoid(centre: tuple[float, float, float], reach: tuple[float, float, float]) -> np.ndarray:
        offsets = (np.abs(x - middle), y, z)
        return (
            sum(
                (((at - mid) / size) ** 2).astype(np.float32)
                for at, mid, size in zip(offsets, centre, reach, strict=True)
            )
            < 1
        )

    # A skull bridges the brain's clefts.
    cavity = brain | (_distance(_distance(brain) < 8) < -8)
    depth, slow, fine = _distance(cavity), _field(random, shape, 30), _field(random, shape, 5)
    fluid = (random.uniform(0.5, 2) + 0.6 * slow).clip(0)
    bone = fluid + 1 + (random.uniform(5, 8) + _field(random, shape, 25)).clip(3.5)
    stem = np.argwhere(brain[:, :, : box[2].start + 8])[:, 1].mean()
    neck = ellipsoid((0, stem + 2, top - 190), (58, 62, 110))
    face = ellipsoid((0, front - 52, top - 140), (60, 58, 72)) | ellipsoid((0, front + 8, top - 125), (11, 16, 24))
    under_skin = -_distance((depth < bone + random.uniform(5, 8) + 0.8 * slow) | neck | face)
    spine = np.hypot(x - middle, y - stem) + 100 * (z > box[2].start + 10)
    layers = [
        (under_skin < 0, 0),
        (spine < 5, MUSCLE),
        ((depth < fluid) | (spine < 9), CSF),
        (depth < fluid + 1, DURA),
        (ellipsoid((31, front - 20, top - 100), (12, 12, 12)) & (depth > 3), EYE),
        ((depth > fluid + 3) & (depth < bone - 1.5) & (fine > -0.8), MARROW),
        ((depth < bone) | (spine < 13), BONE),
        (under_skin < 1.5, SKIN),
        ((under_skin < 5 + 0.7 * slow) | ellipsoid((29, front - 34, top - 100), (17, 26, 16)), FAT),
        (ellipsoid((22, front - 30, top - 135), (13, 17, 15)) | ellipsoid((0, front - 65, top - 118), (13, 14, 10)), 0),
        (ellipsoid((0, front - 35, top - 125), (11, 42, 24)), MUCOSA * (fine > 0)),
        (_field(random, shape, 8) > 0.9, FAT),
    ]
    return np.select(*zip(*layers, strict=True), MUSCLE)


def with_skull(study: Study, seed: int) -> Study:
    """CSF, dura, bone with marrow, a scalp, a face and a neck round the brain, and noise in the air."""
    random, grid = np.random.default_rng(seed), next(iter(study.volumes.values())).grid
    thin = {name: np.pad(volume.voxels.astype(np.float32, order="C"), ROOM) for name, volume in study.volumes.items()}
    brain = ndimage.label(np.logical_and.reduce([voxels <= 0 for voxels in thin.values()]))[0] != 1
    grid = Grid(brain.shape, grid.affine @ from_matvec(np.eye(3), [-low for low, _ in ROOM]))
    tissues, volumes = _anatomy(brain, random), {}
    for name, voxels in thin.items():
        levels = np.array([0, *TISSUES[name]], np.float32) * random.uniform(0.8, 1.2, 10).astype(np.float32)
        around = ndimage.gaussian_filter(levels[tissues], 0.7)
        around *= 1 + 0.08 * _field(random, brain.shape, 3) + 0.1 * _field(random, brain.shape, 60)
        real, imaginary = NOISE * random.standard_normal((2, *brain.shape), np.float32)
        around = np.hypot(around + real, imaginary) * np.median(voxels[voxels > 0])
        volumes[name] = Volume(np.where(brain, voxels, around), grid)
    return Study(volumes, study.tumor, study.motions)
