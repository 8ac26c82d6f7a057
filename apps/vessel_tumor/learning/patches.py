"""Prepared cases on disk, and random patches of them. Memory does not grow with the number of cases."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from random import Random

import numpy as np
import torch
from scipy import ndimage

from vessel_tumor.learning.coarse import coarsened, padded_shape
from vessel_tumor.learning.dim_tubes import omitted_tubes
from vessel_tumor.learning.prepare import Prepared
from vessel_tumor.learning.volumes import AXES, Places, ResidentVolumes, StoredVolumes
from vessel_tumor.recipes import Recipe

# Cases that take no more than this stay in memory, or no more than this share of what a GPU has free.
RESIDENT_BYTES, RESIDENT_GPU_SHARE = 320_000_000, 0.25
PARTS = ("image", "target", "coarse")
# A batch of brains has room for this share of the cases. Each further shape would cost a GPU seconds of tuning.
UNCROPPED_BRAINS = 0.9
CENTRES_PER_REGION = 4000
BRIGHT_PERCENTILE = 99.8
OPAQUE = 255
# A working voxel is learned from if checked voxels make up this much of it, or less if they are finer.
CHECKED_SHARE = 0.35


@dataclass(frozen=True)
class Batch:
    image: torch.Tensor
    # A channel for each region and, within that, for each predicted slice.
    target: torch.Tensor
    # 1 where the target may be learned from, 0 where it is held out or was not labelled. For all regions, or each.
    known: torch.Tensor

    def __getitem__(self, examples: slice) -> "Batch":
        return Batch(self.image[examples], self.target[examples], self.known[examples])


@dataclass(frozen=True)
class _StoredCase:
    shape: tuple[int, ...]
    coarse_shape: tuple[int, ...]
    open_slices: np.ndarray
    # Voxels to centre patches on: a row for each region that the label has.
    centres: np.ndarray
    bright: np.ndarray
    # For each region, whether the label gives it.
    labelled: np.ndarray
    # Empty unless only some slices are checked: voxels of those, and how often to cut in each of the recipe's planes.
    checked: np.ndarray
    plane_odds: np.ndarray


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
        self._volumes: dict[str, StoredVolumes | ResidentVolumes] = {}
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
        return any(case.centres.size for place, case in enumerate(self._cases) if place not in left_out)

    def leave_out(self, places: Collection[int]) -> None:
        """Draw from all cases but those at these places, from now on."""
        # A label with all the regions teaches more than an outline, and one that marks nothing speaks for them all.
        odds = [case.labelled.sum() if case.centres.size else case.labelled.size for case in self._cases]
        self._odds = [0, *accumulate(0 if place in places else int(one) for place, one in enumerate(odds))]

    @property
    def slice_count(self) -> int:
        return sum(case.open_slices.size for case in self._cases)

    def reseed(self, seed: int) -> None:
        # Python's generator draws single numbers ten times as fast.
        self._random, self._placing = np.random.default_rng(seed), Random(seed)

    def _path(self, part: str) -> Path:
        return self._folder / f"{len(self._cases)}-{part}"

    def _open_next(self) -> None:
        with np.load(self._path("index.npz")) as index:
            shapes = (tuple(index[name].tolist()) for name in ("shape", "coarse_shape"))
            parts = (index[name] for name in ("open_slices", "centres", "bright", "labelled", "checked", "plane_odds"))
            self._cases.append(_StoredCase(*shapes, *parts))  # type: ignore[arg-type]
        self.leave_out(())
        self._volumes.clear()

    def add(
        self,
        prepared: Prepared,
        regions: Sequence[np.ndarray | None],
        hidden: tuple[int, int] | None = None,
        checked: np.ndarray | None = None,
    ) -> None:
        """Store a case, with None for a region not labelled.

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
        coarse_shape: Sequence[int] = ()
        if self._recipe.coarse:
            parts = prepared.image, torch.from_numpy(target).movedim(-1, 0) / OPAQUE
            coarse = torch.cat([coarsened(part, self._recipe) for part in parts]).half()
            np.save(self._path("coarse.npy"), coarse.movedim(0, -1).contiguous())
            coarse_shape = coarse.shape[1:]
        np.savez(
            self._path("index.npz"),
            shape=known.shape,
            coarse_shape=coarse_shape,
            open_slices=open_slices,
            centres=centres,
            bright=self._bright_background(prepared, target),
            labelled=[mask is not None for mask in regions],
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
        network, numbers = self._recipe.network, self._random_cases(self._recipe.optimisation.batch)
        drawn = np.array([self._random_place(self._cases[number], size) for number in numbers])
        places = Places(numbers, drawn[:, 0], drawn[:, 1:])
        with_neighbours = places._replace(corners=places.corners - (network.neighbours, 0, 0))
        images = self._cut("image", with_neighbours, (network.input_slices, size, size), device)
        target = self._cut("target", places, (network.slices, size, size), device).contiguous().float().div_(OPAQUE)
        known = 1 - target[:, -1:]
        if network.slices > 1 or not all(self._cases[number].labelled.all() for number in numbers):
            known = known * self._labelled(numbers, device)
        return Batch(images.flatten(1, 2).float(), target[:, :-1].flatten(1, 2), known.flatten(1, 2))

    def draw_coarse(self, count: int, device: torch.device) -> Batch:
        """Draw whole cases on the coarse stage's grid, each in the middle of a shape that its network can take."""
        assert self._recipe.coarse
        numbers, shapes = self._random_cases(count), np.array([case.coarse_shape for case in self._cases])
        roomy = np.sort(shapes, axis=0)[int(UNCROPPED_BRAINS * len(shapes))]
        shape = padded_shape((roomy if count > 1 else shapes[numbers[0]]).tolist(), self._recipe.coarse)
        places = Places(numbers, np.zeros_like(numbers), (shapes[numbers] - shape) // 2)
        voxels, labelled = self._cut("coarse", places, shape, device).float(), self._labelled(numbers, device)
        image, target, hidden = voxels.contiguous().tensor_split([-labelled.shape[1] - 1, -1], dim=1)
        # Rounding must not make an unchecked voxel known.
        return Batch(image, target, (1 - hidden) * (hidden < 0.99) * labelled)

    def _random_cases(self, count: int) -> np.ndarray:
        return np.searchsorted(self._odds, self._random.integers(self._odds[-1], size=count), "right") - 1

    def _labelled(self, numbers: np.ndarray, device: torch.device) -> torch.Tensor:
        """Return (case, region, 1, 1, 1): whether the label gives the region."""
        labelled = torch.from_numpy(np.array([self._cases[number].labelled for number in numbers]))
        return labelled.to(device, non_blocking=True)[..., None, None, None]

    def _random_place(self, case: _StoredCase, size: int) -> list[int]:
        """Return a patch's plane, its first predicted slice, and its corner within that."""
        random, recipe = self._placing, self._recipe
        (plane,) = random.choices(recipe.network.planes, case.plane_odds.tolist() or None)
        centre = self._random_centre(case, plane)
        depth, *position = (centre[axis] for axis in AXES[plane].tolist())
        reach = recipe.augmentation.shift * recipe.optimisation.patch
        corner = (round(middle + random.uniform(-reach, reach) - size / 2) for middle in position)
        return [plane, depth - random.randrange(recipe.network.slices), *corner]

    def _random_centre(self, case: _StoredCase, plane: int) -> list[int]:
        random, settings = self._placing, self._recipe.optimisation
        lot, voxels = random.random(), case.checked
        if case.centres.size and lot < settings.foreground_share:
            voxels = case.centres[random.randrange(len(case.centres))]
        elif case.bright.size and lot > 1 - settings.bright_share:
            voxels = case.bright
        if voxels.size:
            row, column = divmod(int(voxels[random.randrange(len(voxels))]), case.shape[2])
            return [*divmod(row, case.shape[1]), column]
        # Keep most of the patch inside the scan; a patch as large as the slice takes all of it.
        insets = [0 if axis == plane else min(side, settings.patch) // 2 for axis, side in enumerate(case.shape)]
        centre = [random.randint(low, max(low, side - low - 1)) for low, side in zip(insets, case.shape, strict=True)]
        if plane == 0:
            centre[0] = int(case.open_slices[random.randrange(len(case.open_slices))])
        return centre

    def _cut(self, part: str, places: Places, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        """Return blocks of one part of the cases, as (block, channel, *shape)."""
        if not self._volumes:
            self._open_volumes(device)
        return self._volumes[part].cut(places, shape, device).movedim(-1, 1)

    def _open_volumes(self, device: torch.device) -> None:
        parts = PARTS if self._recipe.coarse else PARTS[:-1]
        paths = {part: [self._folder / f"{number}-{part}.npy" for number in range(len(self))] for part in parts}
        room = RESIDENT_GPU_SHARE * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else RESIDENT_BYTES
        fits = sum(path.stat().st_size for files in paths.values() for path in files) <= room
        for part, files in paths.items():
            self._volumes[part] = ResidentVolumes(files, device) if fits else StoredVolumes(files)
