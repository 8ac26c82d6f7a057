"""Small generated studies of both tasks. They are shapes and noise, not anatomy."""

from pathlib import Path

import numpy as np
from scipy import ndimage

from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.store.files import replacing
from vessel_tumor.tasks import TUMOR

CASES_PER_TASK = 8
LABELLED = (1, 2, 7, 8)
FAINT_INFLOW = 22.0
# Brightness of brain, necrotic core, edema and enhancing tumour.
CONTRASTS = {
    "t1": (100, 60, 85, 90),
    "t1c": (100, 55, 90, 170),
    "t2": (100, 190, 150, 125),
    "flair": (100, 115, 145, 130),
}


def _grid(shape: tuple[int, ...], millimetres: float) -> Grid:
    affine = np.diag([millimetres] * 3 + [1.0])
    affine[:3, 3] = -np.array(shape) * millimetres / 2
    return Grid(shape, affine)


def _radius(shape: tuple[int, ...], centre: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Return each voxel's distance from a centre, 1 on an ellipsoid. Centre and reach are shares of the shape."""
    positions = np.moveaxis(np.indices(shape), 0, -1) / shape
    return np.linalg.norm((positions - centre) / reach, axis=-1)


def _smooth_noise(random: np.random.Generator, shape: tuple[int, ...], sigma: float) -> np.ndarray:
    noise = ndimage.gaussian_filter(random.normal(size=shape), sigma)
    return noise / noise.std()


def _head(shape: tuple[int, ...]) -> np.ndarray:
    return _radius(shape, np.full(3, 0.5), np.full(3, 0.46)) < 1


def _simulate_scan(random: np.random.Generator, signal: np.ndarray, grid: Grid) -> Volume:
    voxels = signal + 5 * _smooth_noise(random, grid.shape, 2) + random.normal(0, 4, grid.shape)
    return Volume((voxels.clip(1) * _head(grid.shape)).astype(np.int16), grid)


def tumor_phantom(seed: int, shape: tuple[int, ...] = (64, 72, 56)) -> tuple[dict[str, Volume], Volume]:
    """Generate the four sequences of a glioma, and its label."""
    random = np.random.default_rng(seed)
    grid = _grid(shape, 1.5)
    depth = _radius(shape, random.uniform(0.38, 0.62, 3), random.uniform(0.17, 0.25, 3))
    depth += 0.08 * _smooth_noise(random, shape, 4)
    layers = [TUMOR.labels[name] for name in ("necrotic_core", "enhancing_tumor", "edema")]
    label = (np.select([depth < 0.4, depth < 0.66, depth < 1], layers) * _head(shape)).astype(np.uint8)
    sequences = {
        name: _simulate_scan(random, ndimage.gaussian_filter(np.array(levels, float)[label], 0.6), grid)
        for name, levels in CONTRASTS.items()
    }
    return sequences, Volume(label, grid)


def vessel_phantom(seed: int, shape: tuple[int, ...] = (96, 96, 64)) -> tuple[Volume, Volume]:
    """Generate an angiogram, and its label."""
    random = np.random.default_rng(seed)
    grid = _grid(shape, 0.6)
    label, inflow = np.zeros(shape, bool), np.zeros(shape)
    for _ in range(8):
        headings = ndimage.gaussian_filter1d(random.normal(size=(200, 3)), 12, axis=0) + random.normal(0, 0.1, 3)
        path = np.cumsum(0.5 * headings / np.linalg.norm(headings, axis=1, keepdims=True), axis=0)
        path = np.rint(path - path.mean(axis=0) + random.uniform(0.3, 0.7, 3) * shape).astype(int)
        away = np.ones(shape, bool)
        away[tuple(path[((path >= 0) & (path < shape)).all(axis=1)].T)] = False
        tube = ndimage.distance_transform_edt(away) < random.uniform(1.2, 2.6)
        label |= tube
        inflow = np.maximum(inflow, tube * random.uniform(90, 260))
    scan = _simulate_scan(random, 100 + ndimage.gaussian_filter(inflow, 0.5), grid)
    return scan, Volume((label & _head(shape)).astype(np.uint8), grid)


def demo_angiogram(seed: int) -> tuple[Volume, Volume]:
    """Generate an angiogram with faint vessels too, and its label. The starter misses those, so training has work."""
    scan, label = vessel_phantom(seed)
    faint = ndimage.binary_erosion(vessel_phantom(seed + 100)[1].voxels) & (label.voxels == 0)
    voxels = scan.voxels + ndimage.gaussian_filter(FAINT_INFLOW * faint, 0.4).astype(np.int16)
    return Volume(voxels * _head(scan.grid.shape), scan.grid), Volume(label.voxels | faint, scan.grid)


def write_demo(folder: Path) -> None:
    """Write the demo's studies, and keep files that exist.

    Half of the cases come labelled, so training can start at once.
    """
    for number in range(1, CASES_PER_TASK + 1):
        sequences, tumor = tumor_phantom(number)
        scan, vessels = demo_angiogram(number)
        files = {f"glioma{number}/glioma{number}_{name}": volume for name, volume in sequences.items()}
        files[f"angio{number}_tof"] = scan
        if number in LABELLED:
            files |= {f"glioma{number}/glioma{number}_seg": tumor, f"angio{number}_tof_seg": vessels}
        for name, volume in files.items():
            path = folder / f"{name}.nii.gz"
            if not path.exists():
                with replacing(path) as partial:
                    write_volume(partial, volume)
