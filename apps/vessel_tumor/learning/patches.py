"""Prepared cases on disk, and random patches of them. Memory holds one batch, however many cases there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from vessel_tumor.imaging.scan import thinned
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.recipes import Recipe

CENTRES_PER_REGION = 4000
BRIGHT_PERCENTILE = 99.5
OPAQUE = 255


@dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    target: torch.Tensor
    # 1 where the target may be learned from, 0 where it is held out.
    known: torch.Tensor


@dataclass(frozen=True)
class _StoredCase:
    image: Path
    target: Path
    shape: tuple[int, ...]
    open_slices: np.ndarray
    centres: list[np.ndarray]
    bright: np.ndarray


class PatchBank:
    def __init__(self, folder: Path, recipe: Recipe, seed: int) -> None:
        self._folder = folder
        self._recipe = recipe
        self._random = np.random.default_rng(seed)
        self._cases: list[_StoredCase] = []
        self.slice_count = 0

    def __len__(self) -> int:
        return len(self._cases)

    @property
    def has_foreground(self) -> bool:
        return any(case.centres for case in self._cases)

    def add(self, prepared: Prepared, regions: Sequence[np.ndarray], hidden: tuple[int, int] | None = None) -> None:
        """Store a case. The labels of the scan's axial slices in `hidden` never reach the disk."""
        shape = tuple(prepared.image.shape[1:])
        # The last channel marks what is held out, so that zero padding reads as known background.
        target = np.zeros((*shape, len(regions) + 1), np.uint8)
        for index, mask in enumerate(regions):
            target[..., index] = prepared.to_working(mask).mul_(OPAQUE).round_().byte().numpy()
        if hidden:
            # Resampling spreads each slice into its neighbours.
            target[prepared.working_slices(hidden[0] - 1, hidden[1] + 1)] = [0] * len(regions) + [OPAQUE]
        open_slices = np.flatnonzero(target[:, 0, 0, -1] == 0)
        if not open_slices.size:
            return
        inside = (np.flatnonzero(target[..., index] > OPAQUE // 2) for index in range(len(regions)))
        centres = [self._random.choice(voxels, CENTRES_PER_REGION) for voxels in inside if voxels.size]
        brightness = prepared.image.amax(0).numpy()
        level = np.percentile(thinned(brightness).astype(np.float32), BRIGHT_PERCENTILE, method="lower")
        bright = self._random.choice(np.flatnonzero(brightness >= level), CENTRES_PER_REGION)
        paths = [self._folder / f"{len(self._cases)}-{part}.npy" for part in ("image", "target")]
        np.save(paths[0], prepared.image.permute(1, 2, 3, 0).contiguous().numpy())
        np.save(paths[1], target)
        self._cases.append(_StoredCase(paths[0], paths[1], shape, open_slices, centres, bright))
        self.slice_count += open_slices.size

    def draw(self, size: int, device: torch.device) -> Batch:
        """Square patches of `size` pixels, with neighbouring slices as channels."""
        patches = [self._patch(size) for _ in range(self._recipe.optimisation.batch)]
        images, targets = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*patches, strict=True))
        image = images.permute(0, 4, 1, 2, 3).flatten(1, 2).float()
        target = targets[:, 0].permute(0, 3, 1, 2) / OPAQUE
        return Batch(image, target[:, :-1], 1 - target[:, -1:])

    def _patch(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        random, recipe = self._random, self._recipe
        case = self._cases[random.integers(len(self._cases))]
        plane = int(random.choice(recipe.network.planes))
        lot = random.random()
        if case.centres and lot < recipe.optimisation.foreground_share:
            voxel = random.choice(case.centres[random.integers(len(case.centres))])
            centre = np.array(np.unravel_index(voxel, case.shape))
        elif lot > 1 - recipe.optimisation.bright_share:
            centre = np.array(np.unravel_index(random.choice(case.bright), case.shape))
        else:
            # Keep most of the patch inside the scan; a patch as large as the slice takes all of it.
            inset = np.minimum(np.array(case.shape) // 2, recipe.optimisation.patch // 2)
            inset[plane] = 0
            centre = random.integers(inset, np.maximum(np.array(case.shape) - inset, inset + 1))
            if plane == 0:
                centre[0] = random.choice(case.open_slices)
        depth, *position = centre[[plane, *(axis for axis in range(3) if axis != plane)]]
        reach = recipe.augmentation.shift * recipe.optimisation.patch
        corner = np.rint(position + random.uniform(-reach, reach, 2) - size / 2).astype(int)
        neighbours = recipe.network.neighbours
        return (
            _cut(case.image, plane, (depth - neighbours, *corner), (2 * neighbours + 1, size, size)),
            _cut(case.target, plane, (depth, *corner), (1, size, size)),
        )


def _cut(path: Path, plane: int, corner: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    # Mapped afresh each time: a map that stays open keeps every page it has touched.
    voxels = np.moveaxis(np.load(path, mmap_mode="r"), plane, 0)
    start = np.array(corner)
    low, high = np.clip(start, 0, voxels.shape[:3]), np.clip(start + shape, 0, voxels.shape[:3])
    patch = np.zeros((*shape, voxels.shape[3]), voxels.dtype)
    if (high > low).all():
        patch[tuple(map(slice, low - start, high - start))] = voxels[tuple(map(slice, low, high))]
    return patch
