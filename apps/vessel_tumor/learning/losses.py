"""How far a network's logits are from a batch's labels. Only known voxels count."""

import torch
from torch.nn import functional

from vessel_tumor.learning.patches import Batch
from vessel_tumor.networks.uur_cgan import tanh_mask
from vessel_tumor.recipes import Optimisation

# In pixels. A vessel of a larger radius is not missed, and needs no skeleton.
SKELETON_DEPTH = 4
# In voxels. With less, a batch that shows no lesion drives every logit far down.
DICE_SMOOTHING = 30


def dice_terms(mask: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return Dice's numerator and denominator per output channel, over the whole batch."""
    mask, target, others = mask * batch.known, batch.target * batch.known, (0, *range(2, mask.ndim))
    return torch.stack([2 * (mask * target).sum(others), (mask + target).sum(others)])


def dice_and_cross_entropy(logits: torch.Tensor, batch: Batch, entropy_weight: float) -> torch.Tensor:
    shared, total = dice_terms(logits.sigmoid(), batch)
    entropy = functional.binary_cross_entropy_with_logits(logits, batch.target, weight=batch.known)
    return entropy_weight * entropy + 1 - ((shared + DICE_SMOOTHING) / (total + DICE_SMOOTHING)).mean()


def mask_loss(logits: torch.Tensor, batch: Batch, settings: Optimisation) -> torch.Tensor:
    """Return the recipe's loss for a batch of slices."""
    if settings.loss == "l1":
        return ((tanh_mask(logits) - (2 * batch.target - 1)).abs() * batch.known).mean()
    loss = dice_and_cross_entropy(logits, batch, settings.entropy_weight)
    return loss + settings.skeleton_recall * missed_skeleton(logits, batch) if settings.skeleton_recall else loss


def missed_skeleton(logits: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the skeleton-recall loss (Kirchhoff et al. 2024), with each slice's own skeleton."""
    mask = (batch.target >= 0.5) & (batch.known > 0)
    skeleton = torch.zeros_like(mask)
    # Lantuéjoul's formula: what each erosion loses for good.
    for _ in range(SKELETON_DEPTH):
        eroded = ~_dilated(~mask)
        skeleton |= mask & ~_dilated(eroded)
        mask = eroded
    return ((1 - logits.sigmoid()) * skeleton).sum() / (skeleton.sum() + 1)


def _dilated(mask: torch.Tensor) -> torch.Tensor:
    for axis in (-1, -2):
        mask = mask | mask.roll(1, axis) | mask.roll(-1, axis)
    return mask
