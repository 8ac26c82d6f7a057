"""Copying lesions between the patches of a batch, in place. `slices` is the number of channels for each sequence."""

import torch

from vessel_tumor.learning.augmentation.tools import BatchRandom, any_region, mostly_known, sequences_in, smoothed

FAINTEST_PASTE = 0.6
# In pixels.
FEATHERING = 2.5
SEED_RADII = (2.5, 8.0)


def paste_lesions(
    image: torch.Tensor, target: torch.Tensor, hidden: torch.Tensor, count: int, slices: int, random: BatchRandom
) -> None:
    """Blend the last patches' lesions into the first ones' healthy tissue, some of them faintly."""
    hosts, donors = slice(count), slice(len(image) - count, None)
    # The seam lies outside the lesion, where it gives no outline away.
    weight = (4 * smoothed(any_region(target[donors]), FEATHERING)).clamp_(max=1)
    weight *= _room(image[hosts], target[hosts], image[donors], slices) * mostly_known(hidden[donors])
    strength = random.uniform(FAINTEST_PASTE, 1.1, count, 1, 1, 1).clamp_(max=1)
    image[hosts] = image[hosts].lerp(image[donors], weight * strength * (image[hosts] != 0))
    target[hosts] = target[hosts].maximum(target[donors] * weight)
    hidden[hosts] = hidden[hosts].maximum(hidden[donors] * weight)


def seed_lesions(
    image: torch.Tensor, target: torch.Tensor, hidden: torch.Tensor, count: int, slices: int, random: BatchRandom
) -> None:
    """Blend a disc from some patch's core into each of the last patches, as a small second lesion."""
    if not count:
        return
    size, hosts = image.shape[-1], slice(len(image) - count, None)
    # How many pixels of a core there are up to each pixel. Listing them would make a GPU wait.
    cores = (target[:, 1] * (1 - hidden[:, :2][:, -1]) > 0.9).flatten().cumsum(0)
    chosen = torch.searchsorted(cores, (random.uniform(0, 1, count, 1, 1) * cores[-1]).long(), right=True)
    donors, row, column = chosen // size**2 % len(image), chosen // size % size, chosen % size
    # Each pixel's offset from the disc's centre.
    offsets = torch.arange(size, device=image.device) - random.uniform(0.1 * size, 0.9 * size, 2, count, 1).long()
    down, across = offsets[0, :, :, None], offsets[1, :, None]
    rows, columns = (row + down).clamp(0, size - 1), (column + across).clamp(0, size - 1)
    seed, label, unknown = (part[donors, :, rows, columns].movedim(-1, 1) for part in (image, target, hidden))
    radius, stretch = random.uniform(*SEED_RADII, count, 1, 1), random.uniform(0.8, 1.25, count, 1, 1)
    depth = radius - torch.hypot(down * stretch, across / stretch)
    weight = (0.5 + depth / random.uniform(1, 3, count, 1, 1)).clamp_(0, 1)[:, None]
    weight *= _room(image[hosts], target[hosts], seed, slices) * (chosen < len(cores))[:, None]
    strength = random.uniform(FAINTEST_PASTE, 1.4, count, 1, 1, 1).clamp_(max=1)
    image[hosts] = image[hosts].lerp(seed, weight * strength * (image[hosts] != 0))
    target[hosts] = target[hosts].maximum(label * weight)
    hidden[hosts] = hidden[hosts].maximum(unknown * weight)


def _room(host: torch.Tensor, host_target: torch.Tensor, donor: torch.Tensor, slices: int) -> torch.Tensor:
    """Return where the donor's tissue meets the host's healthy tissue: nowhere, if it lacks a sequence of the host."""
    fits = (sequences_in(donor, slices) | ~sequences_in(host, slices)).all(1)[:, None, None, None]
    return fits * host.any(1, keepdim=True) * donor.any(1, keepdim=True) * (1 - any_region(host_target))
