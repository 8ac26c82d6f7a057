"""The one preparation that serves training and inference, and its way back to the scan's grid."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from skimage import exposure
from torch.nn import functional

from vessel_tumor.imaging.scan import Scan, air_level, thinned
from vessel_tumor.recipes import Preparation

Box = tuple[slice, ...]
CROP_MARGIN = 4
# Interpolation blurs thin vessels, so a scan this close to the working voxel size keeps its own.
NEAR_ENOUGH = 0.1
MICROSCOPY_MM = 0.05
INFLOW_RATIO = 3


@dataclass(frozen=True)
class Prepared:
    image: torch.Tensor
    # The part of the scan that the image covers, and the scan's whole shape, both as (z, y, x).
    box: Box
    scan_shape: tuple[int, ...]

    def to_working(self, mask: np.ndarray) -> torch.Tensor:
        """A mask on the scan's grid as each working voxel's covered share."""
        return _resized(_tensor(mask.T[self.box]), tuple(self.image.shape[1:]))

    def to_scan(self, probability: torch.Tensor, threshold: float) -> np.ndarray:
        """A working-grid probability as a mask on the scan's grid."""
        mask = np.zeros(self.scan_shape, bool)
        mask[self.box] = (_resized(probability, mask[self.box].shape) > threshold).numpy()
        return mask.T

    def working_slices(self, start: int, stop: int) -> slice:
        """The working slices that touch a range of the scan's axial slices."""
        depth, covered = self.image.shape[1], self.box[0]
        low, high = (np.array([start, stop]) - covered.start) * depth / (covered.stop - covered.start)
        return slice(int(np.clip(np.floor(low), 0, depth)), int(np.clip(np.ceil(high), 0, depth)))


def prepare(scan: Scan, settings: Preparation) -> Prepared:
    tissue = scan.tissue.T
    if settings.slice_size:
        box = tuple(slice(0, size) for size in tissue.shape)
        shape: tuple[int, ...] = (tissue.shape[0], settings.slice_size, settings.slice_size)
    else:
        box = _bounding_box(tissue)
        scale = np.ones(3)
        if settings.spacing and scan.grid.measured:
            scale = (scan.grid.spacing / settings.spacing)[::-1]
            scale[np.abs(scale - 1) < NEAR_ENOUGH] = 1
        shape = tuple(max(1, round(size)) for size in tissue[box].shape * scale)
    image = torch.empty((len(scan.channels), *shape), dtype=torch.float16)
    for index, channel in enumerate(scan.channels):
        voxels = _tensor(channel.T[box])
        if settings.intensity == "z_score":
            voxels = _z_score(voxels, tissue[box])
        elif settings.intensity == "saturated":
            voxels = _saturated(voxels.sub_(air_level(channel)), tissue[box])
        else:
            voxels = _masked_range(voxels.numpy(), microscopy=bool(scan.grid.spacing.min() < MICROSCOPY_MM))
        image[index] = _resized(voxels, shape)
    return Prepared(image, box, tissue.shape)


def _tensor(voxels: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.array(voxels, np.float32, order="C"))


def _bounding_box(mask: np.ndarray) -> Box:
    box = []
    for axis, size in enumerate(mask.shape):
        filled = np.flatnonzero(mask.any(axis=tuple({0, 1, 2} - {axis})))
        low, high = (filled[0], filled[-1] + 1) if filled.size else (0, size)
        box.append(slice(max(0, int(low) - CROP_MARGIN), min(size, int(high) + CROP_MARGIN)))
    return tuple(box)


def _resized(voxels: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    if tuple(voxels.shape) == shape:
        return voxels
    batch = voxels.float()[None, None]
    # Averaging first keeps a much finer scan from aliasing.
    pooled = [2 * new if old > 2 * new else old for old, new in zip(voxels.shape, shape, strict=True)]
    if pooled != list(voxels.shape):
        batch = functional.interpolate(batch, pooled, mode="area")
    return functional.interpolate(batch, shape, mode="trilinear")[0, 0]


def _tissue_sample(voxels: torch.Tensor, tissue: np.ndarray) -> np.ndarray:
    sample = thinned(voxels.numpy())[thinned(tissue)]
    return sample if sample.size else voxels.numpy()


def _z_score(voxels: torch.Tensor, tissue: np.ndarray) -> torch.Tensor:
    """Centre and spread come from quantiles, so a large bright lesion does not shift them."""
    low, median, high = np.percentile(_tissue_sample(voxels, tissue), [16, 50, 84])
    spread = float(high - low) / 2 or float(voxels.std()) or 1.0
    return voxels.sub_(float(median)).div_(spread).clamp_(-6, 12).mul_(_tensor(tissue))


def _saturated(voxels: torch.Tensor, tissue: np.ndarray) -> torch.Tensor:
    """Scale to 0..4, clipping inflow at a few times still tissue, so that clipped and unclipped scans look alike."""
    sample = _tissue_sample(voxels, tissue)
    still = np.median(sample[sample >= sample.mean()])
    ceiling = float(min(INFLOW_RATIO * still, np.percentile(sample, 99.95))) or 1.0
    return voxels.div_(ceiling).clamp_(0, 1).mul_(4)


def _masked_range(voxels: np.ndarray, *, microscopy: bool) -> torch.Tensor:
    """UUr-cGAN's published preparation, with the result in 0..1."""
    if microscopy:
        levels = exposure.rescale_intensity(voxels, out_range=(0.0, 1.0))
        return _tensor(np.stack([exposure.equalize_adapthist(plane) for plane in levels]))
    masked = voxels * ndimage.grey_closing(voxels >= 10, size=(1, 9, 9))
    return _tensor(masked / (masked.max() or 1))
