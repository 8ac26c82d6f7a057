"""Changes to a batch of patches that only vessels need."""

import math

import numpy as np
import torch
from torch.nn import functional

from vessel_tumor.learning.augmentation.tools import BatchRandom, smoothed
from vessel_tumor.learning.augmentation.trees import grow_trees
from vessel_tumor.recipes import Recipe

TREE_SLICES = 48
# How bright generated vessels are, and how much brighter a clipped core becomes, as multiples of the knee.
DIMMEST_TREE, BRIGHTEST_TREE = 0.9, 3.0
CORE_GAIN = 2.5
# On the scale on which a stack's brightest vessels are 30.
BRIGHTEST_HAZE = 16.0
# In pixels.
SOFTENING, CELL = 0.8, 3


class VesselAugmenter:
    def __init__(self, recipe: Recipe, random: BatchRandom, seed: int) -> None:
        self._settings, self._random = recipe.augmentation, random
        self._patch, self._slices = recipe.optimisation.patch, recipe.network.input_slices
        self._predicted = slice(recipe.network.neighbours, self._slices - recipe.network.neighbours)
        self._knee = recipe.network.knee or 0.0
        if self._settings.tree_share:
            trees = grow_trees((TREE_SLICES, 4 * self._patch, 4 * self._patch), np.random.default_rng(seed))
            self._trees = torch.from_numpy(trees).to(random.device)

    def __call__(self, image: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self._settings.unclipped_share:
            image = self._unclipped(image)
        if self._settings.hazy_share:
            image = self._hazy(image)
        if self._settings.tree_share:
            image, target = self._with_trees(image, target)
        return self._cut_off(image, target) if self._settings.cut_off_share else (image, target)

    def _unclipped(self, image: torch.Tensor) -> torch.Tensor:
        """Brighten vessels towards their middle, as a scanner does. Those of an 8-bit export stop at white."""
        random, each = self._random, (len(image), 1, 1, 1)
        white = (image / self._knee - 0.97).mul_(20).clamp_(0, 1)
        depth = smoothed(white, SOFTENING) ** random.uniform(1, 3, *each)
        gain = random.uniform(0, CORE_GAIN, *each) * random.chance(self._settings.unclipped_share, *each)
        return image + gain * self._knee * white * depth

    def _hazy(self, image: torch.Tensor) -> torch.Tensor:
        """Dye that leaks from the vessels lights up wide, grainy clouds. Light adds up before the logarithm."""
        random, each, size = self._random, (len(image), 1, 1, 1), self._patch
        field = functional.interpolate(random.uniform(-1, 1, len(image), 1, 4, 4), size, mode="bicubic")
        clouds = (field * random.uniform(0, 2, *each) + random.uniform(-1, 1, *each)).sigmoid() ** 2
        # Cells take up no dye, and show as dark spots.
        cells = random.uniform(-1, 1, *image.shape[:2], size // CELL, size // CELL) * random.uniform(0, 0.9, *each)
        haze = clouds * (1 + functional.interpolate(cells, size, mode="bilinear"))
        haze *= random.uniform(0, BRIGHTEST_HAZE, *each) * random.chance(self._settings.hazy_share, *each)
        return (image.sinh() + haze * (image != 0)).asinh()

    def _with_trees(self, image: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        random, count, size = self._random, len(image), (self._slices, self._patch, self._patch)
        windows = self._trees.unfold(0, size[0], 1).unfold(1, size[1], 1).unfold(2, size[2], 1)
        trees = windows[tuple((random.uniform(0, 1, count) * (places - 1)).long() for places in windows.shape[:3])]
        # Only beside labelled vessels, and not in air: elsewhere, as in the scalp, a team may not want them marked.
        chosen = random.chance(self._settings.tree_share, count) & (target.amax((1, 2, 3)) > 0.5)
        trees = trees * chosen[:, None, None, None] * (4 * image / self._knee - 0.5).clamp(0, 1).round()
        peak = self._knee * random.uniform(math.log(DIMMEST_TREE), math.log(BRIGHTEST_TREE), count, 1, 1, 1).exp()
        blurred = torch.lerp(trees, smoothed(trees, SOFTENING), random.uniform(0, 0.8, count, 1, 1, 1))
        lit = image + blurred * (peak - image).clamp(min=0)
        return lit, torch.maximum(target, (trees[:, self._predicted] > 0.5).float())

    def _cut_off(self, image: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Empty the slices past one of the patch's, as they are beyond the scan's first or last."""
        random, count, slices = self._random, len(image), torch.arange(self._slices, device=image.device)
        last = random.uniform(self._predicted.start, self._predicted.stop, count, 1).long()
        beyond = torch.where(random.chance(0.5, count, 1), slices > last, slices < last)
        shown = ~(beyond & random.chance(self._settings.cut_off_share, count, 1))[..., None, None]
        predicted = shown[:, self._predicted]
        return image * shown, target * predicted.repeat(1, target.shape[1] // predicted.shape[1], 1, 1)
