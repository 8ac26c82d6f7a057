"""A study's aligned sequences, and resampling them onto any one's grid. SimpleITK is imported on use."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled
from vessel_tumor.imaging.masks import reaches_edge
from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.scan import Scan, blank_channel, subsample
from vessel_tumor.learning.threads import by_key
from vessel_tumor.preprocessing.skull import SequenceProfile
from vessel_tumor.tasks import Task

# The share of a mask that must lie in a gap for that sequence to be of no use to it.
HIDDEN_SHARE = 0.1
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Aligned:
    """A study's sequences with standard intensities, ready to be resampled onto any one's grid."""

    task: Task
    volumes: Mapping[str, Volume]
    notes: list[str] = field(default_factory=list)
    # Why one of the study's sequences is not among `volumes`.
    left_out_reason: str = ""
    # The sequences that miss much of the brain, with the share.
    large_gaps: Mapping[str, float] = field(default_factory=dict)

    def hides(self, name: str, mask: Volume, reference: str) -> bool:
        """Return whether much of a mask on the reference's voxels lies in a gap of this sequence."""
        return False

    def gaps_at(self, mask: Volume, reference: str) -> list[str]:
        """Return the sequences with a gap that a mask on the reference's voxels touches or enters."""
        return []

    def require_room(self, mask: Volume, reference: str) -> None:
        """Refuse a mask on a short sequence's grid, if its lesion may go on where a longer one shows it."""
        fuller = [name for name in self.task.needs_one_of if name in self.volumes and name not in self.large_gaps]
        if reference in self.large_gaps and fuller and (reaches_edge(mask.voxels) or not mask.voxels.any()):
            raise Refusal(
                f"The mask would lie on the {titles([reference])}, which misses {self.large_gaps[reference]:.0%} of "
                f"the brain and may cut the lesion off. Give all of its slices, leave it out, or ask for the mask on "
                f"the sequence {fuller[0]}."
            )

    def scan(self, reference: str) -> Scan:
        """Return the model's input on that sequence's canonical grid, with the channels in the task's order."""
        self._require(reference)
        grid = self.volumes[reference].grid.canonical()
        channels = self._channels(reference)
        if len(self.task.sequences) == 1:
            return Scan(tuple(channels.values()), grid)
        blank = blank_channel(grid)
        missing = tuple(name for name in self.task.sequences if name not in channels)
        return Scan(tuple(channels.get(name, blank) for name in self.task.sequences), grid, missing, self.large_gaps)

    def carried(self, label: Volume, source: str, target: str) -> Volume:
        """Resample a label from one sequence's voxels onto another's canonical grid."""
        self._require(source, target)
        grid = self.volumes[target].grid.canonical()
        return resampled(self._move(label, source, target), grid, labels=True)

    def shown(self, name: str, reference: str) -> Volume:
        """Resample a sequence for display, skull and all, onto another's canonical grid."""
        self._require(name, reference)
        grid = self.volumes[reference].grid.canonical()
        return resampled(self._move(self.volumes[name], name, reference), grid, labels=False)

    def _require(self, *names: str) -> None:
        if not self.volumes.keys() >= {*names}:
            raise Refusal(self.left_out_reason)

    def _channels(self, reference: str) -> Arrays:
        ordered = {reference: self.volumes[reference], **self.volumes}
        return dict(zip(ordered, Scan.of(ordered).channels, strict=True))

    def _move(self, volume: Volume, source: str, target: str) -> Volume:
        """Move a volume from one sequence's position to another's."""
        return volume


@dataclass(frozen=True, eq=False, kw_only=True)
class Registered(Aligned):
    """Sequences with the motions between them and the brain's mask."""

    surveys: Mapping[str, SequenceProfile]
    # From the anchor's world to each sequence's.
    motions: Arrays
    # In the anchor's world and on one grid: the brain, and the part of it that each sequence does not show.
    brain: Volume
    gaps: Arrays
    # The sequences that miss more of it than masks differ by at its surface.
    short: Sequence[str]
    brain_only: bool

    def hides(self, name: str, mask: Volume, reference: str) -> bool:
        if name not in self.short:
            return False
        marked = self._on_brain_grid(mask, reference)
        return bool(marked[self.gaps[name]].sum() > HIDDEN_SHARE * marked.sum())

    def gaps_at(self, mask: Volume, reference: str) -> list[str]:
        if not self.short:
            return []
        # A mask tends to stop just short of a gap. The erosion removes the rim by which outlines differ.
        near = ndimage.binary_dilation(self._on_brain_grid(mask, reference) > 0, iterations=3)
        return [name for name in self.short if ndimage.binary_erosion(self.gaps[name])[near].any()]

    def _on_brain_grid(self, mask: Volume, reference: str) -> np.ndarray:
        """Return the share of each of the brain's voxels that a mask on the reference's voxels covers."""
        from vessel_tumor.preprocessing.registration import apply_motion, resample_mean

        in_anchor = apply_motion(Volume(mask.voxels > 0, mask.grid), np.linalg.inv(self.motions[reference]))
        return resample_mean(in_anchor, self.brain.grid)

    def _move(self, volume: Volume, source: str, target: str) -> Volume:
        from vessel_tumor.preprocessing.registration import apply_motion

        if source == target:
            return volume
        return apply_motion(volume, self.motions[target] @ np.linalg.inv(self.motions[source]))

    def _channels(self, reference: str) -> Arrays:
        from vessel_tumor.preprocessing.registration import apply_motion, corners, resample_mean

        grid = self.volumes[reference].grid.canonical()
        brain = apply_motion(self.brain, self.motions[reference])
        low, high = np.zeros(3, int), np.array(grid.shape)
        if self.brain_only:
            reach = apply_affine(np.linalg.inv(grid.affine), corners(brain.grid))
            low = reach.min(axis=0).astype(int).clip(0)
            high = np.minimum(reach.max(axis=0).astype(int) + 2, high)
        part = Grid(tuple((high - low).tolist()), grid.affine @ from_matvec(np.eye(3), low))

        def on_part(name: str) -> np.ndarray:
            return resample_mean(self._move(self.surveys[name].with_air_at_zero(), name, reference), part, np.nan)

        parts = by_key(on_part, self.volumes)
        inside = resample_mean(brain, part) >= 0.5
        tissue = inside & reduce(np.logical_or, (voxels > 0 for voxels in parts.values()))

        def channel(name: str) -> np.ndarray:
            voxels = parts[name]
            unseen = np.isnan(voxels)
            np.copyto(voxels, 0, where=unseen | ~inside if self.brain_only else unseen)
            if self.gaps[name].any():
                unseen |= (voxels == 0) & (resample_mean(Volume(self.gaps[name], brain.grid), part) > 0)
            gap = tissue & unseen
            if gap.any():
                # The median is what `prepare` turns into zero, as it does a missing sequence.
                voxels[gap] = np.median(subsample(voxels)[subsample(tissue & ~unseen)])
            whole = np.zeros(grid.shape, np.float32, order="F")
            whole[tuple(map(slice, low, high))] = voxels
            return whole

        return by_key(channel, parts)
