"""Making a raw study look like prepared data: its sequences registered, and nothing but the brain left.

SimpleITK and the brain extractor are imported on use, because prepared data needs neither and a training host may
lack them.
"""

import hashlib
import logging
import os
import zipfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from nibabel.affines import from_matvec
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume, resampled, same_voxels
from vessel_tumor.imaging.names import titles
from vessel_tumor.imaging.scan import Scan, thinned
from vessel_tumor.imaging.skull import LEAST_SHARED_OUTLINE, Survey, shared_outline
from vessel_tumor.tasks import Task
from vessel_tumor.workspace.files import remove_idle, replacing

if TYPE_CHECKING:
    from vessel_tumor.imaging.registration import Sketch

logger = logging.getLogger(__name__)
# Raise it with any change to what registration or brain extraction gives.
METHOD_VERSION = 1
CACHE_SECONDS = 30 * 24 * 3600
SMALLEST_HEAD_MM = 70
# In mm and degrees. Less is within the registration's own error, and not worth the blur of interpolating.
STILL = 0.3
NOTED_GAP = 0.01
LARGEST_GAP = 0.25
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Aligned:
    """Sequences that need no more than one grid."""

    task: Task
    volumes: Mapping[str, Volume]
    notes: list[str] = field(default_factory=list)

    def scan(self, reference: str) -> Scan:
        """On that sequence's canonical grid, with the channels in the task's order."""
        grid, channels = self.volumes[reference].grid.canonical(), self._channels(reference)
        if len(self.task.sequences) == 1:
            return Scan(tuple(channels.values()), grid)
        blank = np.broadcast_to(np.uint8(0), grid.shape)
        missing = tuple(name for name in self.task.sequences if name not in channels)
        return Scan(tuple(channels.get(name, blank) for name in self.task.sequences), grid, missing)

    def carried(self, label: Volume, source: str, target: str) -> Volume:
        """A label that lies on one sequence's voxels, on another's canonical grid."""
        grid = self.volumes[target].grid.canonical()
        return resampled(self._placed(label, source, target), grid, labels=True)

    def _channels(self, reference: str) -> Arrays:
        ordered = {reference: self.volumes[reference], **self.volumes}
        return dict(zip(ordered, Scan.of(ordered).channels, strict=True))

    def _placed(self, volume: Volume, source: str, target: str) -> Volume:
        return volume


@dataclass(frozen=True, eq=False, kw_only=True)
class _Registered(Aligned):
    surveys: Mapping[str, Survey]
    # From the anchor's world to each sequence's.
    motions: Arrays
    # In the anchor's world: what is kept, and which part of it each sequence does not show.
    kept: Volume
    gaps: Arrays

    def _placed(self, volume: Volume, source: str, target: str) -> Volume:
        motion = self.motions[target] @ np.linalg.inv(self.motions[source])
        return (
            volume if source == target else Volume(volume.voxels, Grid(volume.grid.shape, motion @ volume.grid.affine))
        )

    def _channels(self, reference: str) -> Arrays:
        from vessel_tumor.imaging.registration import averaged, field_of_view, moved

        grid = self.volumes[reference].grid.canonical()
        frame = moved(self.kept.grid, self.motions[reference])
        kept = averaged(Volume(self.kept.voxels, frame), grid) >= 0.5
        (box,) = ndimage.find_objects(kept.view(np.uint8))
        inside = kept[box]
        part = Grid(inside.shape, grid.affine @ from_matvec(np.eye(3), [side.start for side in box]))

        def channel(name: str) -> np.ndarray:
            source = self._placed(self.volumes[name], name, reference)
            voxels = averaged(Volume(self.surveys[name].levels.lifted(source.voxels), source.grid), part)
            shown = field_of_view(source.grid, part)
            if self.gaps[name].any():
                shown &= averaged(Volume(self.gaps[name], frame), part) < 0.5
            if (gap := inside & ~shown).any():
                voxels[gap] = np.median(thinned(voxels)[thinned(inside & shown)])
            whole = np.zeros(grid.shape, np.float32, order="F")
            whole[box] = voxels * inside
            return whole

        with ThreadPoolExecutor() as workers:
            return dict(zip(self.volumes, workers.map(channel, self.volumes), strict=True))


def align(task: Task, volumes: Mapping[str, Volume], cache: Path | None, *, strip: bool = True) -> Aligned:
    """Register the sequences and, with `strip`, remove the skull. `cache` is a folder that may be deleted at will."""
    if task.largest_brain_ml is None or not all(_could_be_a_head(volume.grid) for volume in volumes.values()):
        return Aligned(task, volumes)
    surveys = {name: Survey(volume) for name, volume in volumes.items()}
    heads = [name for name, survey in surveys.items() if survey.has_skull(task.largest_brain_ml)]
    first, *others = surveys.values()
    if not (heads and (strip or others)) and all(_lie_together(first, other) for other in others):
        return Aligned(task, volumes)
    return _RawStudy(task, surveys, heads, cache).aligned(strip)


def _could_be_a_head(grid: Grid) -> bool:
    return grid.measured and bool(np.median(grid.shape * grid.spacing) >= SMALLEST_HEAD_MM)


def _lie_together(first: Survey, second: Survey) -> bool:
    return same_voxels(first.volume.grid, second.volume.grid) and shared_outline(first, second) >= LEAST_SHARED_OUTLINE


@dataclass(frozen=True, eq=False)
class _RawStudy:
    task: Task
    surveys: Mapping[str, Survey]
    # The sequences that show the skull.
    heads: list[str]
    cache: Path | None

    def aligned(self, strip: bool) -> Aligned:
        motions = self._cached("motions", self._motions)
        gaps = self._cached("brain" if strip else "head", lambda: self._masks(motions, strip))
        kept, affine, shares = gaps.pop("kept"), gaps.pop("affine"), gaps.pop("shares")
        notes = [self._motion_note(name, motions[name]) for name in self.surveys if name != self._anchor]
        if strip and self.heads:
            notes.append(
                f"The brain was extracted ({np.count_nonzero(kept) * Grid(kept.shape, affine).voxel_ml:.0f} ml)."
            )
        for name, share in zip(self.surveys, shares, strict=True):
            if share > LARGEST_GAP:
                raise Refusal(
                    f"{titles([name])} misses {share:.0%} of the brain. Leave it out, or give all its slices."
                )
            if share > NOTED_GAP:
                notes.append(f"{titles([name])} misses {share:.0%} of the brain, where it was taken as absent.")
        volumes = {name: survey.volume for name, survey in self.surveys.items()}
        kept_volume = Volume(kept, Grid(kept.shape, affine))
        return _Registered(
            self.task, volumes, notes, surveys=self.surveys, motions=motions, kept=kept_volume, gaps=gaps
        )

    @cached_property
    def _anchor(self) -> str:
        """The sequence that the others are registered to: the sharpest of those that show most."""
        names = self.heads or list(self.surveys)
        most = max(self.surveys[name].tissue_ml for name in names)
        whole = [name for name in names if self.surveys[name].tissue_ml >= 0.7 * most]
        return min(whole, key=lambda name: round(self.surveys[name].volume.grid.spacing.max()))

    @cached_property
    def _sketches(self) -> dict[str, "Sketch"]:
        from vessel_tumor.imaging.registration import Sketch

        with ThreadPoolExecutor() as workers:
            return dict(zip(self.surveys, workers.map(Sketch.of, self.surveys.values()), strict=True))

    def _motions(self) -> Arrays:
        from vessel_tumor.imaging.registration import extent_of, register

        fixed, motions = self._sketches[self._anchor], {name: np.eye(4) for name in self.surveys}
        others = [name for name in self.surveys if name != self._anchor]
        with ThreadPoolExecutor() as workers:
            found = list(workers.map(lambda name: register(fixed, self._sketches[name]), others))
        if failed := [name for name, motion in zip(others, found, strict=True) if motion is None]:
            raise Refusal(
                f"The sequences do not line up: {titles(failed)} could not be registered to {titles([self._anchor])}. "
                "Check that they show the same patient's head, or leave out the one that does not."
            )
        for name, motion in zip(others, found, strict=True):
            if motion is not None and max(extent_of(motion, fixed.centre)) >= STILL:
                motions[name] = motion
        return motions

    def _motion_note(self, name: str, motion: np.ndarray) -> str:
        from vessel_tumor.imaging.registration import extent_of

        millimetres, degrees = extent_of(motion, self.surveys[self._anchor].centre)
        return f"{titles([name])} was registered to {titles([self._anchor])}: {millimetres:.1f} mm, {degrees:.1f}°."

    def _masks(self, motions: Arrays, strip: bool) -> Arrays:
        from vessel_tumor.imaging.registration import WORKING_MM, averaged, corners, moved, upright_grid

        grids = {name: moved(one.volume.grid, np.linalg.inv(motions[name])) for name, one in self._sketches.items()}
        frame = upright_grid(np.vstack([corners(grid) for grid in grids.values()]), WORKING_MM)
        bodies = {name: averaged(Volume(one.body, grids[name]), frame) >= 0.5 for name, one in self._sketches.items()}
        kept = np.logical_or.reduce(list(bodies.values()))
        if strip and self.heads:
            from vessel_tumor.learning.brain import brain_of

            voxels = {name: Volume(self._sketches[name].volume.voxels, grids[name]) for name in self.heads}
            kept = brain_of({name: Volume(averaged(volume, frame), frame) for name, volume in voxels.items()})
        gaps = {name: kept & ~ndimage.binary_dilation(body) for name, body in bodies.items()}
        shares = np.array([gap.sum() / kept.sum() for gap in gaps.values()])
        return {"kept": kept, "affine": frame.affine, "shares": shares, **gaps}

    @cached_property
    def _key(self) -> str:
        key = hashlib.sha256(f"{METHOD_VERSION} {self.heads}".encode())
        for name, survey in self.surveys.items():
            key.update(f"{name} {survey.volume.digest()}".encode() + survey.volume.grid.canonical().affine.tobytes())
        return key.hexdigest()[:32]

    def _cached(self, name: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.cache is None:
            return compute()
        path = self.cache / "aligned" / self._key / f"{name}.npz"
        try:
            with np.load(path) as stored:
                arrays = dict(stored)
            os.utime(path.parent)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            arrays = compute()
            try:
                remove_idle(path.parent.parent, CACHE_SECONDS)
                with replacing(path) as partial:
                    np.savez_compressed(partial, **arrays)
            except OSError as error:
                logger.warning("An alignment could not be cached: %s", error.strerror)
        return arrays
