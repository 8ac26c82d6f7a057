"""Random changes to a batch of whole brains on the coarse grid."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

from vessel_tumor.learning.augmentation.brain_lesions import paste_into_brains
from vessel_tumor.learning.augmentation.brains import like, softened, some_of, warped
from vessel_tumor.learning.augmentation.tools import (
    OFFSET_SHARE,
    BatchRandom,
    SequenceDropper,
    any_region,
)
from vessel_tumor.learning.patches import Batch
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

# A head lies nearly upright, and the network relies on that to find the other hemisphere.
TILT_DEGREES = 9
ZOOM = 0.15
SHIFT_VOXELS = (3.0, 3.0, 1.0)
FADED_SHARE, FAINTEST = 0.3, 0.45
# The shares of brains that get a pasted lesion, in each of two rounds.
PASTED_SHARES = (0.5, 0.35)
THICK_SHARE, THICKEST_MM = 0.2, 10.0


class CoarseAugmenter:
    def __init__(self, task: Task, recipe: Recipe, device: torch.device, seed: int) -> None:
        assert recipe.coarse
        self._stage, self._settings = recipe.coarse, recipe.augmentation
        # What decides the steps is drawn on the host, and all else on the device.
        self._random, self._noise = np.random.default_rng(seed), BatchRandom(device, seed)
        self._dropper = SequenceDropper(task, self._noise)

    def __call__(self, brains: Batch, donors: Batch) -> Batch:
        """Augment the brains, some of them with copies of the lesions of as many donors."""
        brains = self._moved(brains)
        image, target, known = brains.image, brains.target, brains.known
        tissue = image != 0
        if some := self._some(image, FADED_SHARE):
            lesion = any_region(target[some])
            fading = softened(lesion) * self._noise.uniform(0, 1 - FAINTEST, *image[some].shape[:2], 1, 1, 1)
            image[some] = image[some].lerp(image[some].flip(-1), fading * (1 - lesion.flip(-1)))
        for share in PASTED_SHARES if self._settings.pasted_share else ():
            if some := self._some(image, share):
                paste_into_brains(brains[some], donors[some], self._stage.voxel_mm, self._random, self._noise)
        image = self._recoloured(image, target * known) * tissue
        if self._settings.dropped_share and self._dropper.can_drop:
            image, known = self._with_fewer_sequences(image, known)
        return Batch(image.contiguous(memory_format=torch.channels_last_3d), target, known)

    def _some(self, image: torch.Tensor, share: float) -> slice | None:
        return some_of(len(image), share, self._random)

    def _moved(self, brains: Batch) -> Batch:
        """Tilt, stretch, mirror and shift each brain."""
        random, (count, _, *shape) = self._random, brains.image.shape
        tilts = Rotation.from_rotvec(random.normal(0, TILT_DEGREES / 1.5, (count, 3)), degrees=True).as_matrix()
        matrices = tilts * np.exp(random.normal(random.uniform(-ZOOM, ZOOM, (count, 1, 1)), ZOOM / 3, (count, 1, 3)))
        matrices[..., 2] *= random.choice([-1, 1], (count, 1))
        centres = (np.array(shape) - 1) / 2 + random.normal(0, SHIFT_VOXELS, (count, 3))
        return warped(brains, shape, like(brains.image, centres), like(brains.image, matrices), random)

    def _recoloured(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        settings, noise, random = self._settings, self._noise, self._random
        each, shape = image.shape[:2], image.shape[2:]
        if some := self._some(image, OFFSET_SHARE):
            offsets = noise.uniform(*settings.target_offset, *image[some].shape[:2], target.shape[1]) * 0.6
            image[some] += torch.einsum("bsr,brzyx->bszyx", offsets, softened(target[some]))
        # Bright and dark tissue get gains of their own, as another protocol's contrast would give.
        gain, skew = noise.uniform(-settings.gain, settings.gain, 2, *each, 1, 1, 1) * 0.7
        image = image * gain.exp() + image.abs() * (skew / 2)
        bias = noise.uniform(-1, 1, *each, 3, 3, 3) + noise.uniform(-0.5, 0.5, *each, 1, 1, 1)
        image += functional.interpolate(bias * settings.bias_field, shape, mode="trilinear")
        if some := self._some(image, THICK_SHARE):
            thick, axis = list(shape), random.choice(3, p=[0.7, 0.15, 0.15])
            thick[axis] = math.ceil(thick[axis] * random.uniform(self._stage.voxel_mm / THICKEST_MM, 0.8))
            slices = functional.interpolate(image[some], thick, mode="area")
            image[some] = functional.interpolate(slices, shape, mode="trilinear")
        return image

    def _with_fewer_sequences(self, image: torch.Tensor, known: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Blank whole sequences, or their slices past some height."""
        dropped, truncated = self._settings.dropped_share, self._settings.truncated_share
        share = truncated + (1 - truncated) * dropped
        shown = self._dropper.shown(image, 1, share, truncated / share, cuts=(0.25, 0.75))[..., None, None]
        return image * shown, self._dropper.known_with(shown, known)
