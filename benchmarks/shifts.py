"""What other scanners and protocols would have made of a labelled scan."""

from collections.abc import Callable

import numpy as np
import torch
from scipy import ndimage
from torch.nn import functional

from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.scan import Scan
from vessel_tumor.training.examples import Example

Shift = Callable[[Example], Example]
Box = tuple[slice, ...]
WHITE = 245
TWELVE_BITS = 4095


def _example(channels: list[np.ndarray], label: np.ndarray, affine: np.ndarray) -> Example:
    grid = Grid(label.shape, affine)
    return Example(Scan(tuple(channels), grid), Volume(label, grid))


def _recoloured(example: Example, change: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> Example:
    random = np.random.default_rng(0)
    channels = [change(channel.astype(np.float32), random) for channel in example.scan.channels]
    return _example(channels, example.label.voxels, example.scan.grid.affine)


def _resized(voxels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    tensor = torch.from_numpy(np.array(voxels.T, np.float32, order="C"))[None, None]
    return functional.interpolate(tensor, shape[::-1], mode="trilinear")[0, 0].numpy().T


def _twelve_bits(voxels: np.ndarray) -> np.ndarray:
    return (voxels * (TWELVE_BITS / voxels.max())).astype(np.uint16)


def unclipped(example: Example) -> Example:
    """Whatever is white, vessel or not, grows up to three times as bright towards its middle."""

    def change(voxels: np.ndarray, _: np.random.Generator) -> np.ndarray:
        white = (voxels >= WHITE).astype(np.float32)
        return _twelve_bits(voxels * (1 + 2 * white * ndimage.gaussian_filter(white, 1.0) ** 2))

    return _recoloured(example, change)


def strong_inflow(example: Example) -> Example:
    """The labelled vessels at some five times the brain's brightness, blurred as a scanner would."""
    inflow = ndimage.gaussian_filter(example.label.voxels.astype(np.float32), 0.5)
    return _recoloured(example, lambda voxels, _: _twelve_bits(voxels + 450 * inflow))


def bias_field(example: Example) -> Example:
    """Each sequence times its own smooth field, of up to 1.3 times brighter or darker."""
    return _recoloured(
        example, lambda voxels, random: voxels * 1.3 ** _resized(random.uniform(-1, 1, (3, 3, 3)), voxels.shape)
    )


def noise(example: Example) -> Example:
    """Rician noise at 7% of the tissue's brightness."""

    def change(voxels: np.ndarray, random: np.random.Generator) -> np.ndarray:
        real, imaginary = random.standard_normal((2, *voxels.shape), np.float32)
        sigma = 0.07 * float(np.median(voxels[example.scan.tissue]))
        return np.hypot(voxels + sigma * real, sigma * imaginary) * (voxels != 0)

    return _recoloured(example, change)


def contrast(example: Example) -> Example:
    """Each sequence raised to a power of 0.7 or 1.4."""
    return _recoloured(example, lambda voxels, random: voxels.clip(0) ** float(random.choice([0.7, 1.4])))


def voxels_of_size(*millimetres: float | None) -> Shift:
    """Scan and label on a grid of these voxels. None keeps an axis as it is."""

    def shift(example: Example) -> Example:
        grid, label = example.scan.grid, example.label.voxels
        wanted = np.array([new or old for new, old in zip(millimetres, grid.spacing, strict=True)])
        shape = tuple(round(size) for size in grid.shape * grid.spacing / wanted)
        scale = np.divide(grid.shape, shape)
        # A larger voxel averages what lies in it.
        sigma = np.sqrt((scale**2 - 1).clip(0) / 12)
        channels = [
            _resized(ndimage.gaussian_filter(channel.astype(np.float32), sigma), shape)
            for channel in example.scan.channels
        ]
        moved = (_resized(label > 0, shape) >= 0.5).astype(np.uint8)
        if label.max() > 1:
            moved *= np.argmax([_resized(label == value, shape) for value in (1, 2, 3)], axis=0).astype(np.uint8) + 1
        return _example(channels, moved, grid.affine @ np.diag([*scale, 1]))

    return shift


def cut(example: Example, box: Box) -> Example:
    channels = [channel[box] for channel in example.scan.channels]
    return _example(channels, example.label.voxels[box], example.scan.grid.affine)


def circle_of_willis(example: Example, *millimetres: float | None) -> Box:
    """A box round the circle, which lies where the lowest quarter of the labelled voxels ends."""
    voxels = np.argwhere(example.label.voxels)
    height = np.percentile(voxels[:, 2], 25)
    centre = np.median(voxels[np.abs(voxels[:, 2] - height) < 10], axis=0)
    return tuple(
        slice(max(0, round(middle - size / 2 / step)), round(middle + size / 2 / step)) if size else slice(None)
        for middle, size, step in zip(centre, millimetres, example.scan.grid.spacing, strict=True)
    )


TUMOR_SHIFTS: dict[str, Shift] = {
    "bias field": bias_field,
    "noise": noise,
    "other contrast": contrast,
    "0.7 mm pixels": voxels_of_size(0.7, 0.7, None),
    "1.5 mm voxels": voxels_of_size(1.5, 1.5, 1.5),
    "3 mm slices": voxels_of_size(None, None, 3.0),
}
VESSEL_SHIFTS: dict[str, Shift] = {
    "unclipped, 12-bit": unclipped,
    "strong inflow, 12-bit": strong_inflow,
    "bias field": bias_field,
    "noise": noise,
    "0.25 mm pixels": voxels_of_size(0.25, 0.25, None),
    "0.8 mm pixels": voxels_of_size(0.8, 0.8, None),
}
# In mm. Each is compared with the whole scan's mask inside the same box.
VESSEL_CUTS = {"20 mm slab": (None, None, 20), "crop round the circle of Willis": (70, 70, 40)}
