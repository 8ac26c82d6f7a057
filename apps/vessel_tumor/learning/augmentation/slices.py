"""Random changes to a whole batch of patches at once."""

import math

import torch
from torch.nn import functional

from vessel_tumor.learning.augmentation.lesions import paste_lesions, seed_lesions
from vessel_tumor.learning.augmentation.tools import (
    OFFSET_SHARE,
    BatchRandom,
    SequenceDropper,
    mostly_known,
    smoothed,
    smoothing,
)
from vessel_tumor.learning.augmentation.vessels import VesselAugmenter
from vessel_tumor.learning.patches import Batch
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

# A larger source would mostly be read for nothing: only the corners of the few most shrunken patches lack it.
LARGEST_SOURCE = 1.4


class Augmenter:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device, seed: int) -> None:
        self._settings, self._device = recipe.augmentation, device
        self._patch, self._slices = recipe.optimisation.patch, recipe.network.input_slices
        self._random = BatchRandom(device, seed)
        self._dropper = SequenceDropper(task, self._random)
        self._vessels = VesselAugmenter(recipe, self._random, seed)

    @property
    def source_size(self) -> int:
        """The patch to draw, so that turning and shrinking it leave little padding."""
        turn = math.radians(min(self._settings.rotation_degrees, 45))
        needed = (math.cos(turn) + math.sin(turn)) / self._settings.zoom[0]
        return 2 * math.ceil(self._patch / 2 * min(needed, LARGEST_SOURCE))

    def __call__(self, batch: Batch) -> Batch:
        grid = self._sampling_grid(len(batch.image), batch.image.shape[-1])
        parts = (batch.image, batch.target, 1 - batch.known)
        warped = functional.grid_sample(torch.cat(parts, 1), grid, align_corners=False)
        image, target, hidden = warped.split([part.shape[1] for part in parts], 1)
        # A single checked slice survives the warp, and takes nothing from the unknown ones beside it.
        target, hidden = (target / (1 - hidden).clamp(min=0.5)).clamp_(max=1), (hidden >= 0.5).float()
        for copy, share in ((paste_lesions, self._settings.pasted_share), (seed_lesions, self._settings.seeded_share)):
            if share:
                copy(image, target, hidden, round(share * len(image)), self._slices, self._random)
        image, target = self._vessels(image, target)
        image, known = self._recoloured(image, target * mostly_known(hidden)), (hidden < 1e-3).float()
        if self._settings.dropped_share and self._dropper.can_drop:
            shares = self._settings.dropped_share, self._settings.truncated_share
            shown = self._dropper.shown(image, self._slices, *shares)[..., None]
            image = image * shown.repeat_interleave(self._slices, 1)
            known = self._dropper.known_with(shown, known.expand_as(target))
        # Padding reads as known, but says nothing of a region that is known nowhere else in the patch.
        known = known * batch.known.amax((2, 3), keepdim=True).ceil()
        return Batch(image.contiguous(memory_format=torch.channels_last), target, known)

    def _thick_slicing(self, *shape: int) -> torch.Tensor:
        """Matrices that average one axis of a patch over thick slices, and interpolate between those."""
        thickness = self._random.uniform(*self._settings.thickness, *shape, 1, 1)
        steps = torch.arange(self._patch, device=self._device)
        slices = steps[: math.ceil(self._patch / self._settings.thickness[0]) + 2]
        centres = (slices - self._random.uniform(0, 1, *shape, 1, 1)) * thickness
        averaging = (thickness / 2 + 0.5 - (steps[:, None] - centres.clamp(0, self._patch - 1)).abs()).clamp(0, 1).mT
        interpolating = (1 - (steps[:, None] - centres).abs() / thickness).clamp(min=0)
        return interpolating @ (averaging / averaging.sum(-1, keepdim=True))

    def _sampling_grid(self, count: int, source_size: int) -> torch.Tensor:
        settings, patch = self._settings, self._patch
        warped = (torch.arange(count, device=self._device) >= settings.plain_share * count).float()
        # The order is shuffled, because later steps choose patches by their place.
        warped = warped[torch.randperm(count, generator=self._random.generator, device=self._device)]
        zoom = (warped * self._random.uniform(math.log(settings.zoom[0]), math.log(settings.zoom[1]), count)).exp()
        angle = warped * self._random.uniform(-1, 1, count) * math.radians(settings.rotation_degrees)
        shear = warped * self._random.uniform(-1, 1, count) * settings.shear
        mirror = self._random.chance(0.5, count) * 2.0 - 1
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([cos * mirror, shear - sin, sin * mirror, cos], 1).view(count, 2, 2) / zoom[:, None, None]
        # A zoomed-in view may lie anywhere within the patch.
        offset = self._random.uniform(-1, 1, count, 2, 1) * (1 - 1 / zoom).clamp(min=0)[:, None, None]
        grid = functional.affine_grid(torch.cat([matrix, offset], 2), [count, 1, patch, patch], align_corners=False)
        if settings.elastic_alpha:
            field = smoothed(self._random.uniform(-1, 1, count, 2, patch, patch), settings.elastic_sigma)
            grid.addcmul_(field.permute(0, 2, 3, 1), warped.view(-1, 1, 1, 1), value=settings.elastic_alpha * 2 / patch)
        return grid.mul_(patch / source_size)

    def _recoloured(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        settings, patch = self._settings, self._patch
        # A sequence's neighbouring slices change together.
        stacks = image.unflatten(1, (-1, self._slices))
        count, sequences = stacks.shape[:2]
        tissue = stacks != 0
        if any(settings.target_offset):
            offsets = self._random.uniform(*settings.target_offset, count, sequences, target.shape[1])
            offsets *= self._random.chance(OFFSET_SHARE, count, 1, 1)
            # A sharp step would give the outline away, so the offset fades across it.
            soft = smoothed(target, 0.8)
            stacks = stacks + torch.einsum("bsr,bryx->bsyx", offsets, soft)[:, :, None]
        if settings.gain:
            stacks = stacks * self._random.uniform(-settings.gain, settings.gain, count, sequences, 1, 1, 1).exp()
        if settings.bias_field:
            coarse = self._random.uniform(-1, 1, count, sequences, 3, 3) + self._random.uniform(
                -1, 1, count, sequences, 1, 1
            )
            field = functional.interpolate(coarse * settings.bias_field, patch, mode="bilinear", align_corners=True)
            stacks = stacks + field[:, :, None]
        if settings.blur:
            # Each axis by itself, as thick slices look from the side. Patches come in random order.
            some = math.ceil(settings.blurred_share * count)
            rows, columns = smoothing(
                self._random.uniform(-settings.blur / 2, settings.blur, 2, some, sequences, 1), patch
            )
            stacks = torch.cat([rows @ stacks[:some] @ columns.mT, stacks[some:]])
        if settings.thick_share:
            # Each sequence has slices of its own, and a few are cut in another plane.
            some = math.ceil(settings.thick_share * count)
            slicing, last = self._thick_slicing(some, sequences, 1), stacks[-some:]
            across = self._random.chance(0.2, some, sequences, 1, 1, 1)
            stacks = torch.cat([stacks[:-some], torch.where(across, last @ slicing.mT, slicing @ last)])
        if settings.noise:
            strength = self._random.uniform(-settings.noise, settings.noise, count, sequences, 1, 1, 1).clamp(min=0)
            grain = torch.randn(stacks.shape[1:], generator=self._random.generator, device=self._device)
            stacks = torch.addcmul(stacks, strength, grain)
        stacks = stacks * tissue
        if settings.salt_and_pepper:
            extremes = torch.where(self._random.chance(0.5, *stacks.shape), stacks.max(), stacks.min())
            stacks = torch.where(self._random.chance(settings.salt_and_pepper, *stacks.shape), extremes, stacks)
        return stacks.flatten(1, 2)
