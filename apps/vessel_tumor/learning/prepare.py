"""The one preparation that serves training and inference, and its way back to the scan's grid."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from skimage import exposure
from torch.nn import functional

from vessel_tumor.errors import TooLarge
from vessel_tumor.imaging.scan import Scan, is_absent, subsample
from vessel_tumor.recipes import MICROSCOPY_MM, Preparation

Box = tuple[slice, ...]
CROP_MARGIN = 4
BRIGHTEST_INFLOW = 40
# Over all channels. A whole head takes a fifth of this with either starter.
MOST_ENLARGED_VOXELS = 1 << 28


@dataclass(frozen=True)
class Prepared:
    image: torch.Tensor
    # The part of the scan that the image covers, as (z, y, x).
    box: Box
    # The working voxel's size in mm, as (z, y, x).
    spacing: np.ndarray

    def to_working(self, mask: np.ndarray) -> torch.Tensor:
        """Resample a mask from the scan's grid, as each working voxel's covered share."""
        return resize(_tensor(mask.T[self.box]), tuple(self.image.shape[1:]))

    def paint(self, labels: np.ndarray, probability: torch.Tensor, threshold: float, value: int) -> None:
        """Set the labels, which lie on the scan's grid, where a working-grid probability exceeds the threshold."""
        found = (probability > threshold).numpy()
        if not found.any():
            return
        covered = labels.T[self.box]
        if any(old > 2 * new for old, new in zip(found.shape, covered.shape, strict=True)):
            # A thick slice takes the average over its depth.
            covered[(resize(probability, covered.shape) > threshold).numpy()] = value
            return
        # Only the box round the finds is resampled.
        near = bounding_box(found, 1)
        part, places = probability[near], []
        for axis, (side, old, new) in enumerate(zip(near, found.shape, covered.shape, strict=True)):
            positions = ((torch.arange(new, dtype=torch.float64) + 0.5) * old / new - 0.5).clamp(0, old - 1)
            (wanted,) = ((positions >= side.start) & (positions <= side.stop - 1)).nonzero(as_tuple=True)
            if not len(wanted):
                return
            places.append(slice(int(wanted[0]), int(wanted[-1]) + 1))
            if old != new:
                part = _interpolated(part, axis, positions[wanted] - side.start)
        covered[tuple(places)][(part > threshold).numpy()] = value

    def working_slices(self, start: int, stop: int) -> slice:
        """Return the working slices that touch a range of the scan's axial slices."""
        depth, covered = self.image.shape[1], self.box[0]
        low, high = (np.array([start, stop]) - covered.start) * depth / (covered.stop - covered.start)
        return slice(int(np.clip(np.floor(low), 0, depth)), int(np.clip(np.ceil(high), 0, depth)))


def prepare(scan: Scan, settings: Preparation) -> Prepared:
    tissue = scan.tissue.T
    if settings.slice_size:
        box = tuple(slice(0, size) for size in tissue.shape)
        shape: tuple[int, ...] = (tissue.shape[0], settings.slice_size, settings.slice_size)
    else:
        box = bounding_box(tissue, CROP_MARGIN)
        scale = np.ones(3)
        if settings.spacing and scan.grid.measured:
            own = scan.grid.spacing
            scale = (own / (own.clip(*settings.spacing_range) if settings.spacing_range else settings.spacing))[::-1]
            scale[np.abs(scale - 1) < settings.near_enough] = 1
        shape = tuple(max(1, round(size)) for size in tissue[box].shape * scale)
    if math.prod(shape) > max(tissue.size, MOST_ENLARGED_VOXELS // len(scan.channels)):
        raise TooLarge(
            f"The scan has {scan.grid}, which makes {math.prod(shape):,} voxels at the model's resolution; "
            f"the limit is {MOST_ENLARGED_VOXELS // len(scan.channels):,}. Check the file's voxel size."
        )
    inside = np.ascontiguousarray(tissue[box])
    image = torch.zeros((len(scan.channels), *shape), dtype=torch.float16)
    for index, channel in enumerate(scan.channels):
        if is_absent(channel):
            continue
        voxels = _tensor(channel.T[box])
        if settings.intensity == "z_score":
            voxels = _z_score(voxels, inside, skip_gaps=settings.skip_gaps)
        elif settings.intensity == "inflow":
            voxels = _inflow(voxels, inside)
        elif settings.intensity == "glow":
            voxels = _glow(voxels)
        else:
            voxels = _masked_range(voxels.numpy(), microscopy=bool(scan.grid.spacing.min() < MICROSCOPY_MM))
        image[index] = resize(voxels, shape)
    return Prepared(image, box, scan.grid.spacing[::-1] * inside.shape / shape)


def _tensor(voxels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(voxels, np.float32, order="C"))


def bounding_box(mask: np.ndarray, margin: int) -> Box:
    """Return the box round the mask, with a margin. An empty mask gives its whole extent."""
    box = []
    for axis, size in enumerate(mask.shape):
        filled = np.flatnonzero(mask.any(axis=tuple(set(range(mask.ndim)) - {axis})))
        low, high = (filled[0], filled[-1] + 1) if filled.size else (0, size)
        box.append(slice(max(0, int(low) - margin), min(size, int(high) + margin)))
    return tuple(box)


def _interpolated(voxels: torch.Tensor, axis: int, positions: torch.Tensor) -> torch.Tensor:
    below = positions.long()
    above = (below + 1).clamp(max=voxels.shape[axis] - 1)
    weight = (positions - below).float().view(-1, *[1] * (2 - axis))
    return voxels.index_select(axis, below).lerp_(voxels.index_select(axis, above), weight)


def resize(voxels: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if tuple(voxels.shape) == shape:
        return voxels
    batch = voxels.float()[None, None]
    # Averaging first keeps a much finer scan from aliasing.
    pooled = [2 * new if old > 2 * new else old for old, new in zip(voxels.shape, shape, strict=True)]
    if pooled != list(voxels.shape):
        batch = functional.interpolate(batch, pooled, mode="area")
    return functional.interpolate(batch, shape, mode="trilinear")[0, 0]


def _tissue_sample(voxels: torch.Tensor, tissue: np.ndarray) -> np.ndarray:
    sample = subsample(voxels.numpy())[subsample(tissue)]
    return sample if sample.size else voxels.numpy()


def _z_score(voxels: torch.Tensor, tissue: np.ndarray, *, skip_gaps: bool) -> torch.Tensor:
    """Centre and spread come from quantiles, so a large bright lesion does not shift them."""
    sample = _tissue_sample(voxels, tissue)
    low, median, high = np.percentile(sample, [16, 50, 84])
    # Alignment fills a gap with the median, which would pass for a narrow spread.
    if skip_gaps and (covered := sample[sample != median]).size:
        low, high = np.percentile(covered, [16, 84])
    spread = float(high - low) / 2 or float(voxels.std()) or 1.0
    return voxels.sub_(float(median)).div_(spread).clamp_(-6, 12).mul_(torch.from_numpy(tissue))


def _inflow(voxels: torch.Tensor, tissue: np.ndarray) -> torch.Tensor:
    """Scale brain to about 2. The middle's upper quartile is brain even in a crop full of bone and sinuses."""
    middle = tuple(slice(size // 4, size - size // 4) for size in tissue.shape)
    brain = float(np.percentile(_tissue_sample(voxels[middle], tissue[middle]), 75))
    return voxels.mul_(2.25 / (brain or float(voxels.max()) or 1.0)).clamp_(0, BRIGHTEST_INFLOW)


def _glow(voxels: torch.Tensor) -> torch.Tensor:
    """Fluorescence spans decades, from a dim capillary to a pial vessel, so its scale is logarithmic."""
    dark, bright = np.percentile(subsample(voxels.numpy()), [5, 99.5])
    return voxels.sub_(float(dark)).mul_(30 / (float(bright - dark) or 1.0)).asinh_()


def _masked_range(voxels: np.ndarray, *, microscopy: bool) -> torch.Tensor:
    """UUr-cGAN's published preparation, with the result in 0..1."""
    if microscopy:
        levels = exposure.rescale_intensity(voxels, out_range=(0.0, 1.0))
        return _tensor(np.stack([exposure.equalize_adapthist(plane) for plane in levels]))
    # The published level is 10, on a scale of at least 8 bits.
    level = 10 * min(1.0, float(voxels.max()) / 255)
    masked = voxels * ndimage.grey_closing(voxels >= level, size=(1, 9, 9))
    return _tensor(masked / (masked.max() or 1))
