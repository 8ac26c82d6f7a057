"""Copying lesions between whole brains. No step reads a result back, so a GPU never waits."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation

from vessel_tumor.learning.augmentation.brains import like, softened, voxels_of, warped
from vessel_tumor.learning.augmentation.tools import BatchRandom, any_region, sequences_in
from vessel_tumor.learning.patches import Batch

# The radius of a pasted lesion, in mm.
SMALLEST_PASTE, LARGEST_PASTE, LARGEST_BALL = 4.0, 28.0, 8.8
BALL_SHARE = 0.6
# The extra weight in the loss of a pasted ball, which is a hundredth of a tumour.
BALL_WEIGHT = 3


def paste_into_brains(
    hosts: Batch, donors: Batch, voxel_mm: float, random: np.random.Generator, noise: BatchRandom
) -> None:
    """Blend each donor's lesion, shrunk, or a ball from its core, into its host's tissue, in place."""
    image, count = donors.image, len(donors.image)
    solid = donors.target > 0.9
    core = solid[:, 1:2].any(1)
    has_core = core.flatten(1).any(1)
    lesion = torch.where(has_core[:, None, None, None], core, solid[:, 0]).flatten(1).float()
    # Without enhancement to show for it, a very small lesion is no likelier a tumour than a plaque.
    smallest = np.array([[1], [2]]) * SMALLEST_PASTE
    radii = smallest * (LARGEST_PASTE / smallest) ** random.random(count) / voxel_mm
    with_core, without_core = like(image, radii)
    radius = torch.where(has_core, with_core, without_core)
    is_ball = has_core & noise.chance(BALL_SHARE, count)
    radius = torch.where(is_ball, radius.clamp(max=LARGEST_BALL / voxel_mm), radius)
    middle = lesion @ voxels_of(image.shape[2:], image.device) / lesion.sum(1, keepdim=True).clamp(min=1)
    centres = torch.where(is_ball[:, None], _random_voxels(lesion, image.shape[2:], noise), middle)
    own_radius = (donors.target[:, 0].sum((1, 2, 3)) * 3 / (4 * math.pi)) ** (1 / 3)
    shrinking = torch.where(is_ball, 1, (own_radius / radius).clamp(min=1))
    turns = like(image, Rotation.random(count, random).as_matrix())
    shape = (2 * math.ceil(1.5 * radii.max()) + 3,) * 3
    copies = warped(donors, shape, centres, turns * shrinking[:, None, None], random)

    offsets = voxels_of(shape, image.device) - shape[0] // 2
    weight = ((2 * softened(any_region(copies.target))).clamp_(max=1) * copies.image.any(1, keepdim=True)).flatten(2)
    weight *= (torch.where(is_ball, radius, 1.5 * radius)[:, None, None] + 0.5 - offsets.norm(dim=1)).clamp(0, 1)
    has_sequences = (sequences_in(image, 1) | ~sequences_in(hosts.image, 1)).all(1)
    weight *= (has_sequences & lesion.any(1) & _mostly_checked(donors))[:, None, None]
    spots = _random_voxels(hosts.image.any(1).flatten(1), hosts.image.shape[2:], noise)
    _blend(hosts, copies, spots[:, None] + offsets, weight, BALL_WEIGHT * is_ball[:, None, None], noise)


def _mostly_checked(brains: Batch) -> torch.Tensor:
    """Return which brains are labelled in most of their tissue. The padding round it is always known."""
    tissue = brains.image.any(1)
    return (brains.known[:, 0] * tissue).sum((1, 2, 3)) >= 0.5 * tissue.sum((1, 2, 3))


def _random_voxels(masks: torch.Tensor, shape: torch.Size, noise: BatchRandom) -> torch.Tensor:
    """Return the place of one voxel of each flattened mask."""
    return voxels_of(shape, masks.device)[(masks * noise.uniform(0.1, 1, *masks.shape)).argmax(1)]


def _blend(
    hosts: Batch, copies: Batch, places: torch.Tensor, weight: torch.Tensor, emphasis: torch.Tensor, noise: BatchRandom
) -> None:
    """Blend each voxel of the copies, by its weight, into its place in the host, if that is healthy tissue."""
    sides = np.array(hosts.image.shape[2:])
    inside = ((places >= 0) & (places < like(places, sides))).all(-1)
    index = ((places * like(places, sides.prod() // sides.cumprod())).sum(-1) * inside).long()[:, None]
    parts = [part.flatten(2) for part in (hosts.image, hosts.target, hosts.known)]
    image, target, known = (part.gather(2, index.expand(-1, part.shape[1], -1)) for part in parts)
    weight = weight * inside[:, None] * image.any(1, keepdim=True) * (1 - any_region(target))
    strength = noise.uniform(0.6, 1.3, len(image), 1, 1).clamp_(max=1)
    changes = (
        (copies.image.flatten(2) - image) * weight * strength * (image != 0),
        copies.target.flatten(2) * weight,
        known * ((1 - (1 - copies.known.flatten(2)) * weight) * (1 + emphasis * weight) - 1),
    )
    for part, change in zip(parts, changes, strict=True):
        part.scatter_add_(2, index.expand_as(change), change)
