"""Finding the series that a SEG was drawn on: by its references or, without any, by where its voxels lie."""

from collections.abc import Sequence

import numpy as np

from vessel_tumor.imaging.dicom.records import Seg, Series
from vessel_tumor.imaging.geometry import CROP_VOXELS, ROUNDING_VOXELS, Grid


def _indices(seg: Seg, grid: Grid) -> np.ndarray:
    """Return the SEG's landmarks as the grid's indices, shaped (frame, landmark, axis)."""
    to_index = np.linalg.inv(grid.affine)
    return np.reshape(seg.landmarks, (-1, 4, 3)) @ to_index[:3, :3].T + to_index[:3, 3]


def _lies_within(seg: Seg, series: Series) -> bool:
    assert series.grid
    indices = np.rint(_indices(seg, series.grid))
    centres = (indices[:, 0] + indices[:, 3]) / 2
    return bool(((centres >= 0) & (centres < series.grid.shape)).all())


def _fit(seg: Seg, series: Series) -> tuple[bool, ...] | None:
    """Return how well the SEG lies on a series' voxels, weightiest first; None if it does not."""
    if not (series.grid and seg.landmarks) or series.reference_uid != seg.reference_uid:
        return None
    exact = _indices(seg, series.grid)
    whole = np.rint(exact)
    error = np.abs(exact - whole).max()
    pixel_steps = np.abs(whole[:, 1:3] - whole[:, :1])
    if error > ROUNDING_VOXELS or (pixel_steps.sum(axis=2) != 1).any():
        return None
    normal = pixel_steps[0].sum(axis=0).argmin()
    same_step = np.isclose(seg.step_mm, series.grid.spacing[normal], rtol=0.01)
    same_size = np.abs(whole[0, 3] - whole[0, 0]).tolist() == [*series.grid.shape[:2], 0]
    return _lies_within(seg, series), bool(error <= CROP_VOXELS), bool(same_step), same_size


def _smallest(matches: list[Series]) -> list[Series]:
    """Return the matches without joined volumes of which one slab matches: such a SEG says nothing of the rest."""
    return [series for series in matches if not any(slab in matches for slab in series.slabs)]


def _referred_to(seg: Seg, series: Sequence[Series]) -> list[str]:
    """Return the UIDs of the series that the SEG names, or whose images it names."""
    if seg.source_uid:
        return [seg.source_uid, *seg.further_source_uids]
    stored = (one for one in series if not one.slabs)
    return [one.uid for one in stored if any(frame and frame.instance_uid in seg.source_images for frame in one.frames)]


def possible_sources(seg: Seg, series: Sequence[Series]) -> list[Series]:
    """Return those of its study's series that a SEG may have been drawn on, for all that it says."""
    uids = _referred_to(seg, series)
    named = [one for uid in uids for one in series if one.uid == uid]
    # Some writers name only the first series that they were given.
    if len(uids) > 1 or (named and named[0].grid and not _lies_within(seg, named[0])):
        volumes = [one for one in series if set(uids) <= {slab.uid for slab in one.slabs} and _lies_within(seg, one)]
        if volumes:
            return [min(volumes, key=lambda volume: len(volume.frames))]
    if seg.source_uid or len(named) == 1:
        return [one for one in named if one.uid == uids[0]]
    fits = {one: fit for one in named or series if (fit := _fit(seg, one))}
    return _smallest([one for one, fit in fits.items() if fit == max(fits.values())])
