"""Random changes to a whole batch at once, on the training device."""

import math

import torch
from torch.nn import functional

from vessel_tumor.learning.patches import Batch
from vessel_tumor.recipes import Recipe

BLURRED_SHARE = 0.2
OFFSET_SHARE = 0.5


class Augmenter:
    def __init__(self, recipe: Recipe, device: torch.device, seed: int) -> None:
        self._settings = recipe.augmentation
        self._patch = recipe.optimisation.patch
        self._slices = 2 * recipe.network.neighbours + 1
        self._device = device
        self._random = torch.Generator(device).manual_seed(seed)

    @property
    def source_size(self) -> int:
        """The patch to draw, so that turning and shrinking it leave little padding."""
        turn = math.radians(min(self._settings.rotation_degrees, 45))
        return 2 * math.ceil(self._patch / 2 * (math.cos(turn) + math.sin(turn)) / self._settings.zoom[0])

    def __call__(self, batch: Batch) -> Batch:
        plain = round(self._settings.plain_share * len(batch.image))
        margin = (batch.image.shape[-1] - self._patch) // 2
        middle = slice(margin, margin + self._patch)
        parts = (batch.image, batch.target, batch.known)
        kept = [part[:plain, :, middle, middle] for part in parts]
        mirrored = self._chance(0.5, plain, 1, 1, 1)
        changed = self._changed(Batch(*(part[plain:] for part in parts)))
        image, target, known = (
            torch.cat([torch.where(mirrored, same.flip(-1), same), other])
            for same, other in zip(kept, changed, strict=True)
        )
        return Batch(image.contiguous(memory_format=torch.channels_last), target, known)

    def _changed(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        grid = self._sampling_grid(len(batch.image), batch.image.shape[-1])
        image = functional.grid_sample(batch.image, grid, align_corners=False)
        masks = functional.grid_sample(torch.cat([batch.target, 1 - batch.known], 1), grid, align_corners=False)
        target, known = masks[:, :-1], (masks[:, -1:] < 1e-3).float()
        return self._recoloured(image, target), target, known

    def _uniform(self, low: float, high: float, *shape: int) -> torch.Tensor:
        return low + (high - low) * torch.rand(shape, generator=self._random, device=self._device)

    def _chance(self, share: float, *shape: int) -> torch.Tensor:
        return self._uniform(0, 1, *shape) < share

    def _smoothing(self, sigma: torch.Tensor) -> torch.Tensor:
        """Matrices that smooth one axis of a patch by a Gaussian."""
        steps = torch.arange(self._patch, device=self._device)
        distance = (steps[:, None] - steps) / sigma.clamp(min=0.01)[..., None, None]
        # Cut off, because denormal weights make a CPU's matrix product crawl.
        weights = torch.exp(-0.5 * distance.square().clamp(max=25)) * (distance.abs() < 5)
        return weights / weights.sum(-1, keepdim=True)

    def _sampling_grid(self, count: int, source_size: int) -> torch.Tensor:
        settings, patch = self._settings, self._patch
        zoom = self._uniform(math.log(settings.zoom[0]), math.log(settings.zoom[1]), count).exp()
        angle = self._uniform(-1, 1, count) * math.radians(settings.rotation_degrees)
        shear = self._uniform(-1, 1, count) * settings.shear
        mirror = self._chance(0.5, count) * 2.0 - 1
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([cos * mirror, shear - sin, sin * mirror, cos], 1).view(count, 2, 2) / zoom[:, None, None]
        # A zoomed-in view may lie anywhere within the patch.
        offset = self._uniform(-1, 1, count, 2, 1) * (1 - 1 / zoom).clamp(min=0)[:, None, None]
        grid = functional.affine_grid(torch.cat([matrix, offset], 2), [count, 1, patch, patch], align_corners=False)
        if settings.elastic_alpha:
            smooth = self._smoothing(torch.tensor(settings.elastic_sigma, device=self._device))
            pixels = settings.elastic_alpha * (smooth @ self._uniform(-1, 1, count, 2, patch, patch) @ smooth.T)
            grid = grid + pixels.permute(0, 2, 3, 1) * 2 / patch
        return grid * patch / source_size

    def _recoloured(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        settings, patch = self._settings, self._patch
        # A sequence's neighbouring slices change together.
        stacks = image.unflatten(1, (-1, self._slices))
        count, sequences = stacks.shape[:2]
        tissue = stacks != 0
        if any(settings.target_offset):
            offsets = self._uniform(*settings.target_offset, count, sequences, target.shape[1])
            offsets *= self._chance(OFFSET_SHARE, count, 1, 1)
            # A sharp step would give the outline away, so the offset fades across it.
            soft = functional.avg_pool2d(target, 3, stride=1, padding=1)
            stacks = stacks + torch.einsum("bsr,bryx->bsyx", offsets, soft)[:, :, None]
        if settings.gain:
            stacks = stacks * self._uniform(-settings.gain, settings.gain, count, sequences, 1, 1, 1).exp()
        if settings.bias_field:
            coarse = self._uniform(-1, 1, count, sequences, 3, 3) + self._uniform(-1, 1, count, sequences, 1, 1)
            field = functional.interpolate(coarse * settings.bias_field, patch, mode="bilinear", align_corners=True)
            stacks = stacks + field[:, :, None]
        if settings.blur:
            # Each axis by itself, as thick slices look from the side. Patches come in random order.
            some = math.ceil(BLURRED_SHARE * count)
            rows, columns = self._smoothing(self._uniform(-settings.blur / 2, settings.blur, 2, some, sequences, 1))
            stacks = torch.cat([rows @ stacks[:some] @ columns.mT, stacks[some:]])
        if settings.noise:
            strength = self._uniform(-settings.noise, settings.noise, count, sequences, 1, 1, 1).clamp(min=0)
            grain = torch.randn(stacks.shape[1:], generator=self._random, device=self._device)
            stacks = torch.addcmul(stacks, strength, grain)
        stacks = stacks * tissue
        if settings.salt_and_pepper:
            extremes = torch.where(self._chance(0.5, *stacks.shape), stacks.max(), stacks.min())
            stacks = torch.where(self._chance(settings.salt_and_pepper, *stacks.shape), extremes, stacks)
        return stacks.flatten(1, 2)
