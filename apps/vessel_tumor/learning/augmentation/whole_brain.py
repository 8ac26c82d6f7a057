"""Random changes to a whole brain on the coarse grid."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn import functional

from vessel_tumor.learning.augmentation.mimics import with_plaques, with_shaded_slab
from vessel_tumor.learning.augmentation.tools import BatchRandom, any_region, shows_lesions, usable_subsets
from vessel_tumor.learning.coarse import padded_shape
from vessel_tumor.learning.patches import Batch
from vessel_tumor.recipes import Recipe
from vessel_tumor.tasks import Task

# A head lies nearly upright, and the network relies on that to find the other hemisphere.
TILT_DEGREES = 9
ZOOM = 0.15
SHIFT_VOXELS = (3.0, 3.0, 1.0)
BENDING_VOXELS = 1.5
FADED_SHARE, FAINTEST = 0.3, 0.45
PASTED_SHARE = 0.6
# The radius of a pasted lesion, in mm.
SMALLEST_PASTE, LARGEST_PASTE = 4.0, 28.0
# The extra weight in the loss of a pasted ball, which is a hundredth of a tumour.
BALL_WEIGHT = 3
THICK_SHARE, THICKEST_MM = 0.2, 10.0
# In voxels: the size of a plaque, and how far it keeps from the tumour and from the surface of the brain.
PLAQUE_SIGMAS, PLAQUE_MARGIN = (0.7, 1.8), 6


class CoarseAugmenter:
    def __init__(self, task: Task, recipe: Recipe, seed: int) -> None:
        assert recipe.coarse
        self._task, self._stage, self._settings = task, recipe.coarse, recipe.augmentation
        self._random = np.random.default_rng(seed)

    def __call__(self, brain: Batch, donor: Batch) -> Batch:
        """Augment the brain, perhaps with a copy of the donor's lesion. Each batch holds one."""
        random, settings = self._random, self._settings
        shape = padded_shape(brain.image.shape[2:], self._stage)
        tilt = Rotation.from_rotvec(random.normal(0, TILT_DEGREES / 1.5, 3), degrees=True).as_matrix()
        matrix = tilt * np.exp(random.uniform(-ZOOM, ZOOM) + random.normal(0, ZOOM / 3, 3))
        matrix[:, 2] *= random.choice([-1, 1])
        centre = (np.array(brain.image.shape[2:]) - 1) / 2 + random.normal(0, SHIFT_VOXELS)
        image, target, known = self._warped(brain, shape, centre, matrix)
        tissue = image != 0
        if self._chance(FADED_SHARE):
            fading = _softened(any_region(target)) * self._uniform(image, 0, 1 - FAINTEST, len(image[0]), 1, 1, 1)
            image = image.lerp(image.flip(-1), fading * (1 - any_region(target).flip(-1)))
        if settings.pasted_share and self._chance(PASTED_SHARE):
            for _ in range(random.integers(1, 3)):
                self._paste(Batch(image, target, known), donor)
        image = self._recoloured(self._with_mimics(image, target), target * known) * tissue
        if settings.dropped_share:
            self._drop_sequences(image, known)
        return Batch(image.contiguous(memory_format=torch.channels_last_3d), target, known)

    def _with_mimics(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        random = BatchRandom(image.device, int(self._random.integers(1 << 62)))
        if self._chance(self._settings.plaque_share):
            room = image.any(1, keepdim=True) * (1 - any_region(target))
            for _ in range(PLAQUE_MARGIN):
                room = _softened(room)
            image = with_plaques(image, room**4, shows_lesions(self._task, image.device), PLAQUE_SIGMAS, random)
        return with_shaded_slab(image, 2, random) if self._chance(self._settings.shaded_share) else image

    def _warped(
        self, source: Batch, shape: tuple[int, ...], centre: np.ndarray, matrix: np.ndarray
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Image, target and known voxels round `centre`. `matrix` takes a step in the result to one in the source."""
        size, like = np.array(source.image.shape[2:]), source.image
        knots = np.stack(np.meshgrid(*(np.linspace(-0.5, 0.5, 5) * (side - 1) for side in shape), indexing="ij"), -1)
        knots += self._random.normal(0, BENDING_VOXELS * min(1, max(shape) / 60) / 2, knots.shape)
        places = (2 * (knots @ matrix.T + centre) + 1) / size - 1
        grid = like.new_tensor(places[..., ::-1].copy()).movedim(-1, 0)[None]
        grid = functional.interpolate(grid, shape, mode="trilinear", align_corners=True).movedim(1, -1)
        hidden = 1 - source.known.amax(1, keepdim=True)
        warped = functional.grid_sample(torch.cat([like, source.target, hidden], 1), grid, align_corners=False)
        image, target, hidden = warped.split([like.shape[1], source.target.shape[1], 1], 1)
        labelled = source.known.amax((2, 3, 4), keepdim=True) > 0
        return image, (target / (1 - hidden).clamp(min=0.05)).clamp_(max=1), (1 - hidden) * labelled

    def _paste(self, host: Batch, donor: Batch) -> None:
        """Blend the donor's lesion, shrunk, or a ball from its core, into the host's tissue."""
        random, present = self._random, donor.image.flatten(2).any(2)[0]
        has_core = donor.target.shape[1] > 1 and bool(donor.target[0, 1].max() > 0.9)
        lesion, tissue = (donor.target[0, int(has_core)] > 0.9).nonzero(), host.image[0].any(0).nonzero()
        lacks_sequence = (host.image.flatten(2).any(2)[0] & ~present).any()
        if lacks_sequence or not len(lesion) or not len(tissue) or donor.known[0, 0].mean() < 0.5:
            return
        # Without enhancement to show for it, a very small lesion is no likelier a tumour than a plaque.
        smallest = SMALLEST_PASTE * (1 if has_core else 2)
        radius = math.exp(random.uniform(math.log(smallest), math.log(LARGEST_PASTE))) / self._stage.voxel_mm
        side, matrix = 2 * math.ceil(1.5 * radius) + 3, Rotation.random(random_state=random).as_matrix()
        if is_ball := has_core and self._chance(0.6):
            radius = min(radius, 2.2 * SMALLEST_PASTE / self._stage.voxel_mm)
            centre = lesion[random.integers(len(lesion))].cpu().numpy()
        else:
            centre = lesion.float().mean(0).cpu().numpy()
            matrix *= max(1, float(donor.target[0, 0].sum() * 3 / (4 * math.pi)) ** (1 / 3) / radius)
        image, target, known = self._warped(donor, (side,) * 3, centre, matrix)
        distance = torch.cartesian_prod(*[torch.arange(side).to(image) - side // 2] * 3).norm(dim=1).view(*[side] * 3)
        weight = (2 * _softened(any_region(target))).clamp_(max=1) * (image != 0).any(1, keepdim=True)
        weight *= ((radius if is_ball else side // 2 - 1) + 0.5 - distance).clamp(0, 1)
        corner = tissue[random.integers(len(tissue))].cpu().numpy() - side // 2
        low, high = corner.clip(0), np.minimum(corner + side, host.image.shape[2:])
        box, inside = _box(low, high), _box(low - corner, high - corner)
        image, target, known, weight = image[inside], target[inside], known[inside], weight[inside]
        weight *= host.image[box].any(1, keepdim=True) * (1 - any_region(host.target[box]))
        host.image[box].lerp_(image, weight * min(1, random.uniform(0.6, 1.3)) * (host.image[box] != 0))
        host.target[box].add_(target * weight).clamp_(max=1)
        host.known[box].mul_(1 - (1 - known) * weight).mul_(1 + BALL_WEIGHT * is_ball * weight)

    def _recoloured(self, image: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        settings, random, count = self._settings, self._random, image.shape[1]
        if self._chance(0.5):
            offsets = self._uniform(image, *settings.target_offset, count, target.shape[1]) * 0.6
            image = image + torch.einsum("sr,brzyx->bszyx", offsets, _softened(target))
        # Bright and dark tissue get gains of their own, as another protocol's contrast would give.
        gain, skew = self._uniform(image, -settings.gain, settings.gain, 2, count, 1, 1, 1) * 0.7
        image = image * gain.exp() + image.abs() * skew / 2
        bias = self._uniform(image, -1, 1, 1, count, 3, 3, 3) + self._uniform(image, -0.5, 0.5, count, 1, 1, 1)
        image += functional.interpolate(bias * settings.bias_field, image.shape[2:], mode="trilinear")
        if self._chance(THICK_SHARE):
            thick = list(image.shape[2:])
            axis = random.choice(3, p=[0.7, 0.15, 0.15])
            thick[axis] = math.ceil(thick[axis] * random.uniform(self._stage.voxel_mm / THICKEST_MM, 0.8))
            slices = functional.interpolate(image, thick, mode="area")
            image = functional.interpolate(slices, image.shape[2:], mode="trilinear")
        return image

    def _drop_sequences(self, image: torch.Tensor, known: torch.Tensor) -> None:
        """Zero whole sequences, or one's slices past some height, in place."""
        task, random, present = self._task, self._random, image[0].flatten(1).any(1).cpu().numpy()
        subsets = [kept for kept in usable_subsets(task) & present if task.can_use(np.compress(kept, task.sequences))]
        if not subsets:
            return
        lost = np.flatnonzero(present & ~subsets[random.integers(len(subsets))]).tolist()
        slices, depth = slice(None), image.shape[2]
        if self._chance(self._settings.truncated_share):
            cut = round(depth * random.uniform(0.25, 0.75))
            slices = slice(cut) if self._chance(0.5) else slice(cut, None)
        elif not self._chance(self._settings.dropped_share):
            return
        image[:, lost, slices] = 0
        if task.parts_need and task.sequences.index(task.parts_need) in lost:
            known[:, 1:, slices] = 0

    def _uniform(self, like: torch.Tensor, low: float, high: float, *shape: int) -> torch.Tensor:
        return like.new_tensor(self._random.uniform(low, high, shape))

    def _chance(self, share: float) -> bool:
        return bool(self._random.random() < share)


def _box(low: np.ndarray, high: np.ndarray) -> tuple[slice, ...]:
    return (slice(None), slice(None), *map(slice, low, high))


def _softened(mask: torch.Tensor) -> torch.Tensor:
    """Blurred by about half a voxel, so that an edit fades across the outline and does not give it away."""
    for axis in (2, 3, 4):
        mask = 0.6 * mask + 0.2 * (mask.roll(1, axis) + mask.roll(-1, axis))
    return mask
