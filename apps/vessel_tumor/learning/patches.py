"""Prepared cases on disk, and random patches of them. Memory does not grow with the number of cases."""

from bisect import bisect
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage

from vessel_tumor.learning.coarse import coarsened
from vessel_tumor.learning.dim_tubes import omitted_tubes
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.recipes import Recipe

# The first cases stay in memory, up to this size. A few labels, where every step counts, all fit.
RESIDENT_BYTES = 160_000_000
CENTRES_PER_REGION = 4000
BRIGHT_PERCENTILE = 99.8
OPAQUE = 255
# So that a GPU need not wait. Copying a patch and reading it from disk both release the interpreter.
CUTTING_THREADS = 4
# A working voxel is learned from if checked voxels make up this much of it, or less if they are finer.
CHECKED_SHARE = 0.35


@dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    # A channel for each region and, within that, for each predicted slice.
    target: torch.Tensor
    # 1 where the target may be learned from, 0 where it is held out or was not labelled. For all regions, or each.
    known: torch.Tensor


@dataclass(frozen=True)
class _StoredCase:
    image: Path
    target: Path
    # The image and the target, one after the other, on the coarse stage's grid.
    coarse: Path
    shape: tuple[int, ...]
    open_slices: np.ndarray
    # Voxels to centre patches on: a row for each region that the label has.
    centres: np.ndarray
    bright: np.ndarray
    # For each region, whether the label gives it.
    labelled: np.ndarray
    # Empty unless only some slices are checked: voxels of those, and how often to cut in each of the recipe's planes.
    checked: np.ndarray
    plane_odds: np.ndarray


class _Place(NamedTuple):
    """Where to cut a patch: the plane, the first predicted slice, and the corner within that."""

    case: _StoredCase
    plane: int
    first: int
    corner: tuple[int, ...]
    size: int


def _target(
    prepared: Prepared,
    regions: Sequence[np.ndarray | None],
    hidden: tuple[int, int] | None,
    checked: np.ndarray | None,
) -> np.ndarray:
    """Stack the regions, and a last channel for what is not known, so that zero padding is known background."""
    shape = tuple(prepared.image.shape[1:])
    target, unknown = np.zeros((*shape, len(regions) + 1), np.uint8), [0] * len(regions) + [OPAQUE]
    weight = torch.ones(1) if checked is None else prepared.to_working(checked).clamp_(min=1e-6)
    for index, mask in enumerate(regions):
        if mask is not None:
            # Resampling must not mix an unchecked neighbour in, neither as target nor as background.
            share = prepared.to_working(mask if checked is None else mask & checked).div_(weight)
            target[..., index] = share.clamp_(max=1).mul_(OPAQUE).round_().byte().numpy()
    if checked is not None:
        fineness = min(1, *(new / (side.stop - side.start) for new, side in zip(shape, prepared.box, strict=True)))
        target[(weight < CHECKED_SHARE * fineness**2).numpy()] = unknown
    if hidden:
        # Resampling spreads each slice into its neighbours.
        target[prepared.working_slices(hidden[0] - 1, hidden[1] + 1)] = unknown
    return target


class PatchBank:
    def __init__(self, folder: Path, recipe: Recipe, seed: int) -> None:
        """Opens the cases that are in the folder, so that several processes can share them."""
        self._folder = folder
        self._recipe = recipe
        self._cases: list[_StoredCase] = []
        # The running total of how often each case is drawn.
        self._odds = [0]
        self._resident: dict[Path, np.ndarray] = {}
        self._cutters = ThreadPoolExecutor(CUTTING_THREADS)
        self.reseed(seed)
        while self._path("index.npz").exists():
            self._open_next()

    def __len__(self) -> int:
        return len(self._cases)

    @property
    def has_foreground(self) -> bool:
        return self.has_foreground_without(())

    def has_foreground_without(self, left_out: Collection[int]) -> bool:
        """Return whether a label that is not at one of these places marks anything."""
        return any(
            case.centres.size and case.labelled.any() for place, case in enumerate(self._cases) if place not in left_out
        )

    def leave_out(self, places: Collection[int]) -> None:
        """Draw from all cases but those at these places, from now on."""
        # A label with all the regions teaches more than an outline, and one that marks nothing speaks for them all.
        odds = [max(1, case.labelled.sum()) if case.centres.size else case.labelled.size for case in self._cases]
        self._odds = [0, *accumulate(0 if place in places else int(one) for place, one in enumerate(odds))]

    @property
    def slice_count(self) -> int:
        return sum(case.open_slices.size for case in self._cases)

    def reseed(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def _path(self, part: str) -> Path:
        return self._folder / f"{len(self._cases)}-{part}"

    def _open_next(self) -> None:
        paths = self._path("image.npy"), self._path("target.npy")
        with np.load(self._path("index.npz")) as index:
            shape = tuple(index["shape"].tolist())
            parts = (index[name] for name in ("open_slices", "centres", "bright", "labelled", "checked", "plane_odds"))
            self._cases.append(_StoredCase(*paths, self._path("coarse.npy"), shape, *parts))
        self.leave_out(())
        if sum(path.stat().st_size for path in (*self._resident, *paths)) <= RESIDENT_BYTES:
            self._resident |= {path: np.load(path) for path in paths}

    def add(
        self,
        prepared: Prepared,
        regions: Sequence[np.ndarray | None],
        hidden: tuple[int, int] | None = None,
        checked: np.ndarray | None = None,
        *,
        is_draft: bool = False,
    ) -> None:
        """Store a case, with None for a region not labelled. A model's draft only says where to cut patches.

        Labels in the `hidden` axial slices are dropped, as are those outside the mask `checked`, if there is one.
        """
        target = _target(prepared, regions, hidden, checked)
        known = target[..., -1] == 0
        if self._recipe.optimisation.ignore_dim_tubes:
            target[omitted_tubes(prepared.image[0].numpy(), target[..., 0] > OPAQUE // 2, prepared.spacing), -1] = (
                OPAQUE
            )
        open_slices = np.flatnonzero(known.any((1, 2)))
        if not open_slices.size:
            return
        inside = (np.flatnonzero(target[..., index] > OPAQUE // 2) for index in range(len(regions)))
        centres = [self._random.choice(voxels, CENTRES_PER_REGION) for voxels in inside if voxels.size]
        spots, odds = np.empty(0, int), np.empty(0)
        if checked is not None:
            spots = self._random.choice(np.flatnonzero(known), CENTRES_PER_REGION)
            # A cut across the checked slices holds little to learn, but the network must not forget that view.
            odds = np.sqrt([np.moveaxis(known, plane, 0).mean((1, 2)).max() for plane in self._recipe.network.planes])
        np.save(self._path("image.npy"), prepared.image.permute(1, 2, 3, 0).contiguous().numpy())
        np.save(self._path("target.npy"), target)
        if self._recipe.coarse:
            parts = prepared.image, torch.from_numpy(target).movedim(-1, 0) / OPAQUE
            np.save(self._path("coarse.npy"), torch.cat([coarsened(part, self._recipe) for part in parts]).half())
        np.savez(
            self._path("index.npz"),
            shape=known.shape,
            open_slices=open_slices,
            centres=centres,
            bright=self._bright_background(prepared, target),
            labelled=[mask is not None and not is_draft for mask in regions],
            checked=spots,
            plane_odds=odds / odds.sum(),
        )
        self._open_next()

    def _bright_background(self, prepared: Prepared, target: np.ndarray) -> np.ndarray:
        """Return some of the brightest voxels that are known to be no target, and lie beside none."""
        if not self._recipe.optimisation.bright_share:
            return np.empty(0, int)
        brightness, is_known = prepared.image.amax(0).numpy(), target[..., -1] == 0
        background = is_known & ~ndimage.maximum_filter(target[..., :-1].any(-1), 5)
        if not background.any():
            return np.empty(0, int)
        levels = brightness[background]
        level = np.percentile(
            levels[:: 1 + len(levels) // 200_000].astype(np.float32), BRIGHT_PERCENTILE, method="lower"
        )
        return self._random.choice(np.flatnonzero(background & (brightness >= level)), CENTRES_PER_REGION)

    def draw(self, size: int, device: torch.device) -> Batch:
        """Draw a batch of square patches of `size` pixels, with neighbouring slices as channels."""
        places = [self._random_place(size) for _ in range(self._recipe.optimisation.batch)]
        patches = list(self._cutters.map(self._patch, places))
        images, targets, labelled = (torch.from_numpy(np.stack(part)).to(device) for part in zip(*patches, strict=True))
        image = images.permute(0, 4, 1, 2, 3).flatten(1, 2).float()
        target = targets.permute(0, 4, 1, 2, 3).contiguous().float().mul_(1 / OPAQUE)
        known = 1 - target[:, -1:]
        if self._recipe.network.slices > 1 or not all(patch[2].all() for patch in patches):
            known = known * labelled[..., None, None, None]
        return Batch(image, target[:, :-1].flatten(1, 2), known.flatten(1, 2))

    def draw_coarse(self, device: torch.device) -> Batch:
        """Draw one whole case, on the coarse stage's grid."""
        case = self._random_case()
        voxels = torch.from_numpy(np.load(case.coarse)).to(device).float()[None]
        image, target, hidden = voxels.tensor_split([-len(case.labelled) - 1, -1], dim=1)
        labelled = torch.from_numpy(case.labelled).to(device)[:, None, None, None]
        # Rounding must not make an unchecked voxel known.
        return Batch(image, target, (1 - hidden) * (hidden < 0.99) * labelled)

    def _random_case(self) -> _StoredCase:
        return self._cases[bisect(self._odds, self._random.integers(self._odds[-1])) - 1]

    def _random_place(self, size: int) -> _Place:
        random, recipe = self._random, self._recipe
        case = self._random_case()
        plane = int(random.choice(recipe.network.planes, p=case.plane_odds if case.checked.size else None))
        lot = random.random()
        if case.centres.size and lot < recipe.optimisation.foreground_share:
            voxel = random.choice(case.centres[random.integers(len(case.centres))])
            centre = np.array(np.unravel_index(voxel, case.shape))
        elif case.bright.size and lot > 1 - recipe.optimisation.bright_share:
            centre = np.array(np.unravel_index(random.choice(case.bright), case.shape))
        elif case.checked.size:
            centre = np.array(np.unravel_index(random.choice(case.checked), case.shape))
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
        network = recipe.network
        first = depth - (random.integers(network.slices) if network.slices > 1 else 0)
        return _Place(case, plane, int(first), tuple(corner), size)

    def _patch(self, place: _Place) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the image, the target, and which regions are labelled."""
        network, (case, plane, first, corner, size) = self._recipe.network, place
        return (
            self._cut(case.image, plane, (first - network.neighbours, *corner), (network.input_slices, size, size)),
            self._cut(case.target, plane, (first, *corner), (network.slices, size, size)),
            case.labelled,
        )

    def _cut(self, path: Path, plane: int, corner: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
        # Mapped afresh each time: a map that stays open keeps every page it has touched.
        stored = self._resident[path] if path in self._resident else np.load(path, mmap_mode="r")
        # A voxel's channels are copied as one item, which is several times faster across the grain.
        voxels = np.moveaxis(stored.view(f"V{stored.strides[2]}")[..., 0], plane, 0)
        start = np.array(corner)
        low, high = np.maximum(start, 0), np.minimum(start + shape, voxels.shape)
        patch = np.zeros(shape, voxels.dtype)
        if (high > low).all():
            patch[tuple(map(slice, low - start, high - start))] = voxels[tuple(map(slice, low, high))]
        return patch[..., None].view(stored.dtype)
