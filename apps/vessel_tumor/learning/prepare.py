"""The one preparation that serves training and inference, and its way back to the scan's grid."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from scipy import ndimage

from vessel_tumor.errors import TooLarge
from vessel_tumor.imaging.masks import Box, bounding_box
from vessel_tumor.imaging.scan import Scan, is_absent, subsample
from vessel_tumor.learning.resampling import Scaling, resize_into, resized, resizing, transformed
from vessel_tumor.recipes import MICROSCOPY_MM, Preparation

if TYPE_CHECKING:
    import torch

CROP_MARGIN = 4
BRIGHTEST_INFLOW = 40
# Over all channels. A whole head takes a fifth of this with either starter.
MOST_ENLARGED_VOXELS = 1 << 28


class _HalfTensor:
    """A field that is given as an array or a tensor, and read as a tensor of half floats. Only reading loads torch."""

    def __set__(self, prepared: "Prepared", image: "np.ndarray | torch.Tensor") -> None:
        vars(prepared)["voxels"] = np.asarray(image)

    def __get__(self, prepared: "Prepared | None", _: type) -> "torch.Tensor":
        if prepared is None:
            raise AttributeError("The field has no default.")
        import torch

        return torch.from_numpy(prepared.voxels).half()


@dataclass(frozen=True, eq=False)
class Prepared:
    # (channel, z, y, x), as training and clicks read it. Inference reads the same as the array `voxels`.
    image: _HalfTensor = _HalfTensor()
    voxels: np.ndarray = field(init=False)
    # The part of the scan that the image covers, as (z, y, x).
    box: Box  # type: ignore[misc]
    # The working voxel's size in mm, as (z, y, x).
    spacing: np.ndarray  # type: ignore[misc]

    def to_working(self, mask: np.ndarray) -> "torch.Tensor":
        """Resample a mask from the scan's grid, as each working voxel's covered share."""
        import torch

        return torch.from_numpy(resized(_floats(mask.T[self.box]), self.voxels.shape[1:]))

    def paint(self, labels: np.ndarray, probability: np.ndarray, threshold: float, value: int) -> None:
        """Set the labels, which lie on the scan's grid, where a working-grid probability exceeds the threshold."""
        probability = np.asarray(probability)
        found = probability > threshold
        if not found.any():
            return
        covered = labels.T[self.box]
        if covered.shape == found.shape:
            np.copyto(covered, value, where=found)
            return
        # Only the new voxels that the box round the finds has a part in are resampled.
        places, matrices = [], []
        for side, old, new in zip(bounding_box(found, 0), found.shape, covered.shape, strict=True):
            matrix = resizing(old, new)
            (place,) = bounding_box(matrix[:, side].any(axis=1), 0)
            places.append(place)
            matrices.append(matrix[place])
        np.copyto(covered[tuple(places)], value, where=transformed(probability, matrices) > threshold)

    def working_slices(self, start: int, stop: int) -> slice:
        """Return the working slices that touch a range of the scan's axial slices."""
        depth, covered = self.voxels.shape[1], self.box[0]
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
    image = np.empty((len(scan.channels), *shape), np.float32)
    microscopy = bool(scan.grid.spacing.min() < MICROSCOPY_MM)

    for channel, working in zip(scan.channels, image, strict=True):
        voxels = channel.T[box]
        if is_absent(channel):
            working[:] = 0
        elif settings.intensity == "masked_range":
            working[:] = resized(_masked_range(_floats(voxels), microscopy=microscopy), shape)
        else:
            resize_into(working, voxels, _scaling(voxels, inside, settings))
    return Prepared(image, box, scan.grid.spacing[::-1] * inside.shape / shape)


def _floats(voxels: np.ndarray) -> np.ndarray:
    return np.array(voxels, np.float32, order="C")


def _scaling(voxels: np.ndarray, tissue: np.ndarray, settings: Preparation) -> Scaling:
    if settings.intensity == "z_score":
        return _z_score(voxels, tissue, skip_gaps=settings.skip_gaps)
    return _inflow(voxels, tissue) if settings.intensity == "inflow" else _glow(voxels)


def _tissue_sample(voxels: np.ndarray, tissue: np.ndarray) -> np.ndarray:
    sample = subsample(voxels)[subsample(tissue)]
    return _floats(sample if sample.size else voxels)


def _z_score(voxels: np.ndarray, tissue: np.ndarray, *, skip_gaps: bool) -> Scaling:
    """Centre and spread come from quantiles, so a large bright lesion does not shift them."""
    sample = _tissue_sample(voxels, tissue)
    low, median, high = np.percentile(sample, [16, 50, 84]).tolist()
    # Alignment fills a gap with the median, which would pass for a narrow spread.
    if skip_gaps and (covered := sample[sample != median]).size:
        low, high = np.percentile(covered, [16, 84]).tolist()
    spread = (high - low) / 2 or float(voxels.std()) or 1.0
    return lambda slab, place: ((slab - median) / spread).clip(-6, 12) * tissue[place]


def _inflow(voxels: np.ndarray, tissue: np.ndarray) -> Scaling:
    """Scale brain to about 2. The middle's upper quartile is brain even in a crop full of bone and sinuses."""
    middle = tuple(slice(size // 4, size - size // 4) for size in tissue.shape)
    brain = float(np.percentile(_tissue_sample(voxels[middle], tissue[middle]), 75))
    gain = 2.25 / (brain or float(voxels.max()) or 1.0)
    return lambda slab, _: (slab * gain).clip(0, BRIGHTEST_INFLOW)


def _glow(voxels: np.ndarray) -> Scaling:
    """Fluorescence spans decades, from a dim capillary to a pial vessel, so its scale is logarithmic."""
    dark, bright = np.percentile(_floats(subsample(voxels)), [5, 99.5]).tolist()
    return lambda slab, _: np.arcsinh((slab - dark) * (30 / (bright - dark or 1.0)))


def _masked_range(voxels: np.ndarray, *, microscopy: bool) -> np.ndarray:
    """UUr-cGAN's published preparation, with the result in 0..1."""
    if microscopy:
        from skimage import exposure

        levels = exposure.rescale_intensity(voxels, out_range=(0.0, 1.0))
        return _floats(np.stack([exposure.equalize_adapthist(plane) for plane in levels]))
    # The published level is 10, on a scale of at least 8 bits.
    level = 10 * min(1.0, float(voxels.max()) / 255)
    masked = voxels * ndimage.grey_closing(voxels >= level, size=(1, 9, 9))
    return _floats(masked / (masked.max() or 1))
