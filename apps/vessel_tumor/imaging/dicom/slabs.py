"""Joining the slabs of one TOF that a scanner stored as several series."""

import hashlib
import itertools
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.records import Frame, Series
from vessel_tumor.imaging.formats import MOST_VOXELS
from vessel_tumor.imaging.geometry import ROUNDING_VOXELS, Grid

ANGIOGRAM = "tof"
# Finding the slabs behind a chosen UID tries every subset of them.
MOST_SLABS = 12


@dataclass(frozen=True)
class _Slab:
    series: Series
    # The indices of its lowest and highest slices in the joined volume.
    low: int
    high: int


def joined_uid(slabs: Iterable[Series]) -> str:
    """Return the UID of the volume that these series make."""
    digest = hashlib.sha256(repr(sorted(slab.uid for slab in slabs)).encode()).digest()
    return f"2.25.{int.from_bytes(digest[:16])}"


def _offset(series: Series, first: Series) -> float | None:
    """Return where a series begins among the other's slices; None unless it lies straight above or below them."""
    if not (series.grid and first.grid) or series.grid.shape[:2] != first.grid.shape[:2]:
        return None
    if series.reference_uid != first.reference_uid:
        return None
    mapping = np.linalg.inv(first.grid.affine) @ series.grid.affine
    drift = np.abs(mapping[:3, :3] - np.eye(3)) @ series.grid.shape
    sideways = np.abs(mapping[:2, 3])
    return float(mapping[2, 3]) if max(*drift, *sideways) <= ROUNDING_VOXELS else None


def _order_slabs(series: Sequence[Series]) -> list[_Slab]:
    """Return the slabs from the lowest up. Raise if any do not continue each other."""
    offsets = {}
    for one in series:
        if (offset := _offset(one, series[0])) is None:
            raise Refusal(f"{one} and {series[0]} differ in orientation, voxel size, field of view or reference")
        offsets[one] = offset
    slabs = []
    for one in sorted(series, key=offsets.__getitem__):
        # Reading interpolates the slices of a slab that lies between those of the lowest.
        low = round(offsets[one] - min(offsets.values()))
        slabs.append(_Slab(one, low, low + len(one.frames) - 1))
    for lower, upper in itertools.pairwise(slabs):
        shared = lower.high + 1 - upper.low
        if shared < 0:
            raise Refusal(f"there is a gap between {lower.series} and {upper.series}")
        if shared > (min(len(lower.series.frames), len(upper.series.frames)) + 1) // 2:
            raise Refusal(f"{lower.series} and {upper.series} cover much the same slices, as repeats would")
    return slabs


def _frames(slabs: Sequence[_Slab]) -> tuple[Frame | None, ...]:
    """Return each slice's frame. Overlaps are cut at their middle, since a slab's signal fades towards its ends."""
    cuts = [(lower.high + upper.low) // 2 + 1 for lower, upper in itertools.pairwise(slabs)]
    bounds = itertools.pairwise([slabs[0].low, *cuts, slabs[-1].high + 1])
    return tuple(
        frame
        for slab, (start, stop) in zip(slabs, bounds, strict=True)
        for frame in slab.series.frames[start - slab.low : stop - slab.low]
    )


def _flaws(slabs: Sequence[Series]) -> str | None:
    """Return what the slabs lack. Numbers and counts that run on through the other slabs are no lack."""
    sizes = [len(slab.frames) for slab in slabs]
    totals = {*itertools.accumulate(sizes), *itertools.accumulate(reversed(sizes))}
    flawed = (slab for slab in slabs if slab.incomplete and slab.implied_slices not in totals)
    return " ".join(f"In {slab}: {slab.incomplete}" for slab in flawed) or None


def join(series: Sequence[Series]) -> Series:
    """Join the series into one volume. Raise, with a clause that says why, unless they overlap or abut."""
    slabs = _order_slabs(sorted(series, key=lambda one: one.uid))
    members = tuple(slab.series for slab in slabs)
    lowest, frames = members[0], _frames(slabs)
    assert lowest.grid
    grid = Grid((*lowest.grid.shape[:2], len(frames)), lowest.grid.affine)
    if np.prod(grid.shape) > MOST_VOXELS:
        raise Refusal(f"together they have over {MOST_VOXELS:,} voxels")
    return Series(
        uid=joined_uid(members),
        study_uid=lowest.study_uid,
        number=None,
        description=lowest.description,
        sequence=lowest.sequence,
        unused=lowest.unused,
        grid=grid,
        frames=frames,
        incomplete=_flaws(members),
        derived=any(member.derived for member in members),
        files=tuple(file for member in members for file in member.files),
        reference_uid=lowest.reference_uid,
        slabs=members,
    )


def shows_other_tissue(series: Series, other: Series) -> bool:
    """Return whether an angiogram's centre lies outside another's, as that of a slab which cannot be joined does."""
    assert series.grid and other.grid
    if series.derived != other.derived:
        return False
    centre = series.grid.affine @ (*np.subtract(series.grid.shape, 1) / 2, 1)
    index = np.rint(np.linalg.solve(other.grid.affine, centre)[:3])
    return bool(((index < 0) | (index >= other.grid.shape)).any())


def _stacks(series: Iterable[Series]) -> list[list[Series]]:
    """Return the series in groups that lie straight above each other."""
    stacks: list[list[Series]] = []
    for one in series:
        fitting = (stack for stack in stacks if _offset(one, stack[0]) is not None)
        if stack := next(fitting, None):
            stack.append(one)
        else:
            stacks.append([one])
    return stacks


def joined_volumes(series: Sequence[Series], chosen: Collection[str]) -> list[Series]:
    """Return the volumes that a study's TOF slabs make, and those whose UIDs are `chosen`.

    A chosen volume stays as it was when another slab or a repeat arrives, since a label may lie on it.
    """
    wanted = set(chosen) - {one.uid for one in series}
    groups: dict[str, Sequence[Series]] = {}
    for stack in _stacks(series) if wanted else ():
        sizes = range(2, len(stack) + 1) if len(stack) <= MOST_SLABS else [len(stack)]
        subsets = (subset for size in sizes for subset in itertools.combinations(stack, size))
        groups |= {uid: subset for subset in subsets if (uid := joined_uid(subset)) in wanted}
    for derived in (False, True):
        angiograms = (one for one in series if one.sequence == ANGIOGRAM and one.derived == derived)
        groups |= {joined_uid(stack): stack for stack in _stacks(angiograms) if len(stack) > 1}
    volumes = []
    for group in groups.values():
        with suppress(Refusal):
            volumes.append(join(group))
    return volumes
