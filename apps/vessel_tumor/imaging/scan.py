"""A patient's sequences, together on one grid."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled, same_voxels

TISSUE_LEVEL = 0.1
SMALLEST_OVERLAP = 0.9


def subsample(voxels: np.ndarray) -> np.ndarray:
    """Return an even sample of some 200,000 voxels, enough for intensity statistics."""
    step = max(1, round((voxels.size / 200_000) ** (1 / 3)))
    return voxels[::step, ::step, ::step]


def blank_channel(grid: Grid) -> np.ndarray:
    """Return the read-only zeros that stand for a missing sequence."""
    return np.broadcast_to(np.uint8(0), grid.shape)


def is_absent(channel: np.ndarray) -> bool:
    """Return whether a channel is all zero, as that of a missing sequence is."""
    return not subsample(channel).any() and not channel.any()


def reversed_axes(voxels: np.ndarray) -> tuple[int, ...]:
    """Return the axes that run backwards in memory, as canonical ones often do. NumPy is much slower along those."""
    return tuple(axis for axis, stride in enumerate(voxels.strides) if stride < 0)


def tissue_mask(voxels: np.ndarray) -> np.ndarray:
    """Return the voxels that stand out from air, in a channel whose intensities are in standard form."""
    margin = TISSUE_LEVEL * float(np.percentile(np.abs(subsample(voxels).astype(np.float32)), 99))
    if voxels.dtype.kind in "iu":
        # Comparing whole numbers spares converting the volume.
        margin = math.floor(margin)
    axes = reversed_axes(voxels)
    forwards = np.flip(voxels, axes)
    return np.flip(forwards > margin if forwards.min() >= -margin else np.abs(forwards) > margin, axes)


@dataclass(frozen=True, eq=False)
class Scan:
    """Channels in the task's order, in standard form, on one sequence's grid with its axes made canonical."""

    channels: tuple[np.ndarray, ...]
    grid: Grid
    # The task's sequences that it lacks. Their channels are all zero.
    missing: tuple[str, ...] = ()
    # The sequences that miss much of the brain, with the share.
    large_gaps: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, sequences: Mapping[str, Volume]) -> "Scan":
        """Resample the sequences onto the first one's canonical grid. Raise if they do not line up."""
        (first_name, first), *others = sequences.items()
        reference = first.canonical()
        channels = [reference.voxels]
        for name, volume in others:
            channels.append(resampled(volume, reference.grid, labels=False).voxels)
            if not same_voxels(volume.grid, reference.grid) and not _outlines_agree(channels[0], channels[-1]):
                raise Refusal(
                    f"The sequences do not line up: {first_name} has {first.grid}; {name} has {volume.grid}. "
                    "Register them to each other first."
                )
        return cls(tuple(channels), reference.grid)

    def reordered(self, own: Sequence[str], wanted: Sequence[str]) -> "Scan":
        """Return the scan with the channels of the `wanted` sequences in place of its `own`."""
        if own == wanted:
            return self
        channels = dict(zip(own, self.channels, strict=True))
        blank = blank_channel(self.grid)
        missing = tuple(name for name in wanted if name in self.missing or name not in own)
        return replace(self, channels=tuple(channels.get(name, blank) for name in wanted), missing=missing)

    def without(self, index: int, name: str) -> "Scan":
        """Return the scan as if the sequence of that channel were missing."""
        channels = (*self.channels[:index], blank_channel(self.grid), *self.channels[index + 1 :])
        return replace(self, channels=channels, missing=(*self.missing, name))

    @cached_property
    def tissue(self) -> np.ndarray:
        mask = tissue_mask(self.channels[0])
        for channel in self.channels[1:]:
            if not is_absent(channel):
                mask |= tissue_mask(channel)
        return mask


def _outlines_agree(first: np.ndarray, second: np.ndarray) -> bool:
    one, other = tissue_mask(first), tissue_mask(second)
    return 2 * np.count_nonzero(one & other) >= SMALLEST_OVERLAP * (np.count_nonzero(one) + np.count_nonzero(other))
