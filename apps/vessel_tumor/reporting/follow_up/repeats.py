"""A visit's mask as it would be had the head lain otherwise, which shows the measurement's own noise."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy.spatial.transform import Rotation

from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.masks import crop_to_mask
from vessel_tumor.imaging.scan import blank_channel, is_absent
from vessel_tumor.inference.segment import model_of
from vessel_tumor.inference.turns import segmentation_slot
from vessel_tumor.learning.devices import device_named
from vessel_tumor.preprocessing.registration import apply_motion, corners, resample_mean
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.store.models.versions import Version

# As far as a head commonly lies otherwise at another visit. A model errs more with the angle.
MOVE_MM, TURN_DEGREES = 10.0, 10.0
# A mask, and the motion that takes it back to the visit's own world.
Repeat = tuple[Volume, np.ndarray]


def random_motion(random: np.random.Generator, centre: np.ndarray, millimetres: float, degrees: float) -> np.ndarray:
    """Return a motion of exactly this size, in any direction and about any axis through the centre."""
    axis, heading = (vector / np.linalg.norm(vector) for vector in random.normal(size=(2, 3)))
    turn = Rotation.from_rotvec(axis * degrees, degrees=True).as_matrix()
    return np.asarray(from_matvec(turn, centre - turn @ centre + heading * millimetres))


def repeats_of_label(mask: Volume, count: int) -> Iterator[Repeat]:
    """Yield a label moved and resampled. Nobody draws it again, so only the voxels' share of the noise shows."""
    part = crop_to_mask(mask) if mask.voxels.any() else mask
    for motion in _motions(mask.grid, count):
        moved = apply_motion(part, motion)
        yield resampled(moved, _box_round(moved.grid, mask.grid), labels=True), np.linalg.inv(motion)


def repeats_of_model(findings: Findings, version: Version, device: str, count: int) -> Iterator[Repeat]:
    """Yield the model's masks of a scan that was moved and resampled, after its registration and stripping."""
    scan = findings.aligned.scan(findings.view.sequence)
    for index, name in enumerate(findings.task.sequences):
        if name not in (*findings.result.inputs, *scan.missing):
            scan = scan.without(index, name)
    for motion in _motions(scan.grid, count):
        moved = [apply_motion(Volume(channel, scan.grid), motion) for channel in scan.channels]
        # Blank slices round the scan keep a lesion at its edge from being moved out of view.
        grid = _box_round(moved[0].grid, scan.grid)
        channels = [blank_channel(grid) if is_absent(one.voxels) else resample_mean(one, grid) for one in moved]
        with segmentation_slot():
            model = model_of(version, device_named(device), findings.task)
            labels = model.segment(replace(scan, channels=tuple(channels), grid=grid)).labels
        yield labels, np.linalg.inv(motion)


def _motions(grid: Grid, count: int) -> list[np.ndarray]:
    # Seeded, so that the same visits always give the same report.
    random, centre = np.random.default_rng(0), corners(grid).mean(axis=0)
    return [random_motion(random, centre, MOVE_MM, TURN_DEGREES) for _ in range(count)]


def _box_round(moved: Grid, like: Grid) -> Grid:
    """Return a box of one grid's voxels, within it or beyond, that holds all of another."""
    reach = apply_affine(np.linalg.inv(like.affine), corners(moved))
    low, high = np.floor(reach.min(axis=0)), np.ceil(reach.max(axis=0))
    return Grid(tuple((high - low + 1).astype(int).tolist()), like.affine @ from_matvec(np.eye(3), low))
