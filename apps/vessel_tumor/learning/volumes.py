"""Cutting batches of blocks from stored volumes, on the training device if they all fit there."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

# So that a GPU need not wait. Copying a block and reading it from disk both release the interpreter.
CUTTING_THREADS = 4
# For each plane, the axes that run through it, down it and across it.
AXES = np.array([(0, 1, 2), (1, 0, 2), (2, 0, 1)])
# An offset so low that the two other axes' cannot lift it to a voxel.
OUTSIDE = -(1 << 60)


class Places(NamedTuple):
    """For each block: the number of its volume, its plane, and its corner along that plane's `AXES`."""

    volumes: np.ndarray
    planes: np.ndarray
    corners: np.ndarray


class StoredVolumes:
    """Files of (z, y, x, channel). A batch of blocks is (block, *shape, channel), and zero outside its volumes."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths, self._cutters = paths, ThreadPoolExecutor(CUTTING_THREADS)

    def cut(self, places: Places, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        def block(volume: int, plane: int, corner: np.ndarray) -> np.ndarray:
            # Mapped afresh each time: a map that stays open keeps every page it has touched.
            stored = np.load(self._paths[volume], mmap_mode="r")
            # A voxel's channels are copied as one item, which is several times faster across the grain.
            voxels = stored.view(f"V{stored.strides[2]}")[..., 0].transpose(AXES[plane])
            low, high = np.maximum(corner, 0), np.minimum(corner + shape, voxels.shape)
            cut = np.zeros(shape, voxels.dtype)
            if (high > low).all():
                cut[tuple(map(slice, low - corner, high - corner))] = voxels[tuple(map(slice, low, high))]
            return cut[..., None].view(stored.dtype)

        return torch.from_numpy(np.stack(list(self._cutters.map(block, *places)))).to(device)


class ResidentVolumes:
    """The same volumes as one table of voxels on a device, so that a whole batch is one look-up."""

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        self._shapes = np.array([np.load(path, mmap_mode="r").shape[:3] for path in paths])
        # Row 0 is the voxel outside every volume.
        self._starts = np.cumsum([1, *self._shapes.prod(axis=1)])
        for path, start, stop in zip(paths, self._starts, self._starts[1:], strict=False):
            voxels = torch.from_numpy(np.load(path)).flatten(0, 2)
            if start == 1:
                self._table = voxels.new_zeros((self._starts[-1], voxels.shape[1]), device=device)
            self._table[start:stop] = voxels

    def cut(self, places: Places, shape: Sequence[int], device: torch.device) -> torch.Tensor:
        sides = self._shapes[places.volumes]
        strides = sides.prod(axis=1, keepdims=True) // sides.cumprod(axis=1)
        sides, strides = (np.take_along_axis(one, AXES[places.planes], 1)[..., None] for one in (sides, strides))
        along = places.corners[..., None] + np.arange(max(shape))
        offsets = np.where((along >= 0) & (along < sides), along * strides, OUTSIDE)
        offsets[:, 0] += self._starts[places.volumes, None]
        deep, tall, wide = torch.from_numpy(offsets).to(device, non_blocking=True).unbind(1)
        rows = deep[:, : shape[0], None, None] + tall[:, None, : shape[1], None] + wide[:, None, None, : shape[2]]
        return self._table[rows.clamp_(min=0)]
