"""What a glioma must be told from: plaques, and slices that were saved with another brightness.

Each function takes z-scored images as (batch, sequence, ...), with any number of spatial axes.
"""

import torch

from vessel_tumor.learning.augmentation.tools import BatchRandom, smoothing

# Tissue's brightness over its spread, which says how far a change of gain moves a z-score.
TISSUE_OVER_SPREAD = (3.0, 7.0)
LOG_GAINS = (-0.75, 0.3)
# Plaques are the peaks of smoothed noise that stand this many standard deviations high.
PLAQUE_LEVELS = (1.3, 2.4)
PLAQUE_BRIGHTNESS, PLAQUE_DARKNESS = (1.2, 4.5), (-1.8, 0.0)


def with_shaded_slab(images: torch.Tensor, axis: int, random: BatchRandom) -> torch.Tensor:
    """Change the gain of some sequences, within a slab along `axis` that may take in the whole image."""
    size, each = images.shape[axis], (*images.shape[:2], *[1] * (images.ndim - 2))
    place = torch.linspace(0, 1, size, device=images.device).view(size, *[1] * (images.ndim - axis - 1))
    start, width = random.uniform(-0.7, 0.9, *each), random.uniform(0.1, 1.7, *each)
    shaded = (place >= start) & (place < start + width) & random.chance(0.5, *each)
    gain, tissue = random.uniform(*LOG_GAINS, *each).exp(), random.uniform(*TISSUE_OVER_SPREAD, *each)
    return torch.where(shaded & (images != 0), (images + tissue) * gain - tissue, images)


def with_plaques(
    images: torch.Tensor, room: torch.Tensor, bright: torch.Tensor, sigmas: tuple[float, float], random: BatchRandom
) -> torch.Tensor:
    """Return the images with scattered spots, as in multiple sclerosis or small-vessel disease.

    `room` is 1 where they may lie. They are bright in the sequences that `bright` marks, and dark in the others.
    `sigmas` is the range of their size, in voxels.
    """
    count, axes = len(images), images.ndim - 2
    each = (*images.shape[:2], *[1] * axes)
    noise = torch.randn(room.shape, generator=random.generator, device=random.device)
    sigma = random.uniform(*sigmas, count, *[1] * (axes - 1))
    for axis in range(2, images.ndim):
        noise = (noise.movedim(axis, -1) @ smoothing(sigma, images.shape[axis]).mT).movedim(-1, axis)
    noise /= noise.std(tuple(range(1, images.ndim)), keepdim=True)
    spots = (2 * (noise * room - random.uniform(*PLAQUE_LEVELS, count, *[1] * (axes + 1)))).clamp_(0, 1)
    change = torch.where(
        bright.view(-1, *[1] * axes), random.uniform(*PLAQUE_BRIGHTNESS, *each), random.uniform(*PLAQUE_DARKNESS, *each)
    )
    return images + spots * change * (images != 0)
