"""Random changes to a whole batch at once, on the training device."""

import itertools
import math

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.patches import Batch
from vessel_tumor.learning.trees import grow_trees
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

OFFSET_SHARE = 0.5
FAINTEST_PASTE = 0.6
# A larger source would mostly be read for nothing: only the corners of the few most shrunken patches lack it.
LARGEST_SOURCE = 1.4
TREE_SLICES = 48
# How bright generated vessels are, and how much brighter a clipped core becomes, as multiples of the knee.
DIMMEST_TREE, BRIGHTEST_TREE = 1.15, 4.0
CORE_GAIN = 2.5


def _usable_subsets(task: Task) -> list[tuple[bool, ...]]:
    """Each way to lose sequences and still see the target."""
    choices = itertools.product((False, True), repeat=len(task.sequences))
    return [kept for kept in choices if not all(kept) and task.can_use([*itertools.compress(task.sequences, kept)])]


def _mostly_known(hidden: torch.Tensor) -> torch.Tensor:
    """A cut across checked slices shows only stripes of a lesion, which are no shape to paste or brighten."""
    return hidden[:, :1].mean((2, 3), keepdim=True) < 0.5


class Augmenter:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device, seed: int) -> None:
        self._task = task
        self._settings = settings = recipe.augmentation
        self._patch = patch = recipe.optimisation.patch
        self._slices = 2 * recipe.network.neighbours + 1
        self._knee = recipe.network.knee or 0.0
        self._device = device
        self._random = torch.Generator(device).manual_seed(seed)
        self._softening = self._smoothing(torch.tensor(0.8, device=device))
        self._feathering = self._smoothing(torch.tensor(2.5, device=device))
        self._bending = self._smoothing(torch.tensor(settings.elastic_sigma, device=device))
        self._subsets = torch.tensor(_usable_subsets(task), device=device)
        if settings.tree_share:
            trees = grow_trees((TREE_SLICES, 4 * patch, 4 * patch), np.random.default_rng(seed))
            self._trees = torch.from_numpy(trees).to(device)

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
        if self._settings.pasted_share:
            image, target, hidden = self._pasted(image, target, hidden)
        if self._settings.unclipped_share:
            image = self._unclipped(image)
        if self._settings.tree_share:
            image, target = self._with_trees(image, target)
        image, known = self._recoloured(image, target * _mostly_known(hidden)), (hidden < 1e-3).float()
        if self._settings.dropped_share and len(self._subsets):
            image, known = self._with_fewer_sequences(image, known.expand_as(target).clone())
        # Padding reads as known, but says nothing of a region that is known nowhere else in the patch.
        known = known * batch.known.amax((2, 3), keepdim=True).ceil()
        return Batch(image.contiguous(memory_format=torch.channels_last), target, known)

    def _sequences_in(self, image: torch.Tensor) -> torch.Tensor:
        """For each patch and sequence, whether it is there. A missing one is all zero."""
        return image.unflatten(1, (-1, self._slices)).flatten(2).any(2)

    def _with_fewer_sequences(self, image: torch.Tensor, known: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        task, count, present = self._task, len(image), self._sequences_in(image)
        kept = present & self._subsets[(self._uniform(0, 1, count) * len(self._subsets)).long()]
        usable = kept[:, [task.sequences.index(name) for name in task.needs_one_of]].any(1, keepdim=True)
        kept = torch.where(usable & self._chance(self._settings.dropped_share, count, 1), kept, present)
        if task.parts_need:
            # What will not be reported need not be guessed.
            known[:, 1:] *= kept[:, task.sequences.index(task.parts_need), None, None, None]
        return image * kept.repeat_interleave(self._slices, 1)[..., None, None], known

    def _thick_slicing(self, *shape: int) -> torch.Tensor:
        """Matrices that average one axis of a patch over thick slices, and interpolate between those."""
        thickness = self._uniform(*self._settings.thickness, *shape, 1, 1)
        steps = torch.arange(self._patch, device=self._device)
        slices = steps[: math.ceil(self._patch / self._settings.thickness[0]) + 2]
        centres = (slices - self._uniform(0, 1, *shape, 1, 1)) * thickness
        averaging = (thickness / 2 + 0.5 - (steps[:, None] - centres.clamp(0, self._patch - 1)).abs()).clamp(0, 1).mT
        interpolating = (1 - (steps[:, None] - centres).abs() / thickness).clamp(min=0)
        return interpolating @ (averaging / averaging.sum(-1, keepdim=True))

    def _pasted(self, image: torch.Tensor, target: torch.Tensor, hidden: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Blend lesions into other patches' healthy tissue, some of them faintly. Changes the patches in place."""
        count = round(self._settings.pasted_share * len(image))
        hosts, donors = slice(count), slice(len(image) - count, None)
        # The seam lies outside the lesion, where it gives no outline away.
        weight = (4 * self._feathering @ target[donors, :1] @ self._feathering.T).clamp_(max=1)
        tissue, present = image.any(1, keepdim=True), self._sequences_in(image)
        fits = (present[donors] | ~present[hosts]).all(1)[:, None, None, None]
        weight *= tissue[hosts] * tissue[donors] * fits * _mostly_known(hidden[donors]) * (1 - target[hosts, :1])
        strength = self._uniform(FAINTEST_PASTE, 1.1, count, 1, 1, 1).clamp_(max=1)
        image[hosts] = image[hosts].lerp(image[donors], weight * strength * (image[hosts] != 0))
        target[hosts] = target[hosts].maximum(target[donors] * weight)
        hidden[hosts] = hidden[hosts].maximum(hidden[donors] * weight)
        return image, target, hidden

    def _unclipped(self, image: torch.Tensor) -> torch.Tensor:
        """A scanner's vessels grow brighter towards their middle; those of an 8-bit export stop at white."""
        count, white = len(image), (image / self._knee - 0.97).mul_(20).clamp_(0, 1)
        depth = (self._softening @ white @ self._softening.T) ** self._uniform(1, 3, count, 1, 1, 1)
        gain = self._uniform(0, CORE_GAIN, count, 1, 1, 1) * self._chance(
            self._settings.unclipped_share, count, 1, 1, 1
        )
        return image + gain * self._knee * white * depth

    def _with_trees(self, image: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        count, size = len(image), (self._slices, self._patch, self._patch)
        windows = self._trees.unfold(0, size[0], 1).unfold(1, size[1], 1).unfold(2, size[2], 1)
        trees = windows[tuple((self._uniform(0, 1, count) * (places - 1)).long() for places in windows.shape[:3])]
        # Only beside labelled vessels, and not in air: elsewhere, as in the scalp, a team may not want them marked.
        chosen = self._chance(self._settings.tree_share, count) & (target.amax((1, 2, 3)) > 0.5)
        trees = trees * chosen[:, None, None, None] * (4 * image / self._knee - 0.5).clamp(0, 1).round()
        peak = self._knee * self._uniform(math.log(DIMMEST_TREE), math.log(BRIGHTEST_TREE), count, 1, 1, 1).exp()
        blurred = torch.lerp(trees, self._softening @ trees @ self._softening.T, self._uniform(0, 0.8, count, 1, 1, 1))
        lit = image + blurred * (peak - image).clamp(min=0)
        return lit, torch.maximum(target, (trees[:, self._slices // 2, None] > 0.5).float())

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
        warped = (torch.arange(count, device=self._device) >= settings.plain_share * count).float()
        # The order is shuffled, because later steps choose patches by their place.
        warped = warped[torch.randperm(count, generator=self._random, device=self._device)]
        zoom = (warped * self._uniform(math.log(settings.zoom[0]), math.log(settings.zoom[1]), count)).exp()
        angle = warped * self._uniform(-1, 1, count) * math.radians(settings.rotation_degrees)
        shear = warped * self._uniform(-1, 1, count) * settings.shear
        mirror = self._chance(0.5, count) * 2.0 - 1
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([cos * mirror, shear - sin, sin * mirror, cos], 1).view(count, 2, 2) / zoom[:, None, None]
        # A zoomed-in view may lie anywhere within the patch.
        offset = self._uniform(-1, 1, count, 2, 1) * (1 - 1 / zoom).clamp(min=0)[:, None, None]
        grid = functional.affine_grid(torch.cat([matrix, offset], 2), [count, 1, patch, patch], align_corners=False)
        if settings.elastic_alpha:
            field = self._bending @ self._uniform(-1, 1, count, 2, patch, patch) @ self._bending.T
            grid.addcmul_(field.permute(0, 2, 3, 1), warped.view(-1, 1, 1, 1), value=settings.elastic_alpha * 2 / patch)
        return grid.mul_(patch / source_size)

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
            soft = self._softening @ target @ self._softening.T
            stacks = stacks + torch.einsum("bsr,bryx->bsyx", offsets, soft)[:, :, None]
        if settings.gain:
            stacks = stacks * self._uniform(-settings.gain, settings.gain, count, sequences, 1, 1, 1).exp()
        if settings.bias_field:
            coarse = self._uniform(-1, 1, count, sequences, 3, 3) + self._uniform(-1, 1, count, sequences, 1, 1)
            field = functional.interpolate(coarse * settings.bias_field, patch, mode="bilinear", align_corners=True)
            stacks = stacks + field[:, :, None]
        if settings.blur:
            # Each axis by itself, as thick slices look from the side. Patches come in random order.
            some = math.ceil(settings.blurred_share * count)
            rows, columns = self._smoothing(self._uniform(-settings.blur / 2, settings.blur, 2, some, sequences, 1))
            stacks = torch.cat([rows @ stacks[:some] @ columns.mT, stacks[some:]])
        if settings.thick_share:
            # Each sequence has slices of its own, and a few are cut in another plane.
            some = math.ceil(settings.thick_share * count)
            slicing, last = self._thick_slicing(some, sequences, 1), stacks[-some:]
            across = self._chance(0.2, some, sequences, 1, 1, 1)
            stacks = torch.cat([stacks[:-some], torch.where(across, last @ slicing.mT, slicing @ last)])
        if settings.noise:
            strength = self._uniform(-settings.noise, settings.noise, count, sequences, 1, 1, 1).clamp(min=0)
            grain = torch.randn(stacks.shape[1:], generator=self._random, device=self._device)
            stacks = torch.addcmul(stacks, strength, grain)
        stacks = stacks * tissue
        if settings.salt_and_pepper:
            extremes = torch.where(self._chance(0.5, *stacks.shape), stacks.max(), stacks.min())
            stacks = torch.where(self._chance(settings.salt_and_pepper, *stacks.shape), extremes, stacks)
        return stacks.flatten(1, 2)
