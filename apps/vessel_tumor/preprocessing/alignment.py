"""Making a raw study look like prepared data: standard intensities, one position, and nothing but the brain."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.imaging.names import UNKNOWN, titles
from vessel_tumor.learning.threads import by_key, in_parallel
from vessel_tumor.preprocessing.aligned import Aligned
from vessel_tumor.preprocessing.angiograms import looks_like_angiogram
from vessel_tumor.preprocessing.noisy_air import blank_noisy_air
from vessel_tumor.preprocessing.raw_study import LARGEST_BRAIN_ML, RawStudy
from vessel_tumor.preprocessing.skull import SequenceProfile
from vessel_tumor.tasks import Task

SMALLEST_HEAD_MM = 70
# From corner to corner. Registration takes memory by the field of view, however few voxels it has.
WIDEST_VIEW_MM = 900
WHICH_SEQUENCE = (
    "The scan's name does not say which sequence it is, and its voxels do not look like an angiogram's. Which "
    "sequence is it? End its name with _flair, _t2, _t1c, _t1 or _tof, as in scan7_flair.nii.gz, or state it with "
    "`sequences`."
)


def align(task: Task, volumes: Mapping[str, Volume], cache: Path | None, like: Task | None = None) -> Aligned:
    """Standardise the sequences and, as the task asks, register them and remove the skull.

    Every scan passes here on its way to a model. `cache` is a folder that may be deleted at will. A version
    gives the task that it was trained for as `like`, and gets its scans as it did then.
    """
    if like and (like.register, like.strip) != (task.register, task.strip):
        task = replace(task, register=like.register, strip=like.strip)
    volumes = by_key(lambda name: standardise_intensities(volumes[name]), volumes)
    if UNKNOWN in volumes and not looks_like_angiogram(volumes[UNKNOWN]):
        raise Refusal(WHICH_SEQUENCE)
    if not (task.register or task.strip) or not all(_could_be_a_head(volume.grid) for volume in volumes.values()):
        return Aligned(task, volumes)
    for name, volume in volumes.items():
        if (span := np.linalg.norm(volume.grid.shape * volume.grid.spacing)) > WIDEST_VIEW_MM:
            raise Refusal(
                f"The {titles([name])} spans {span:,.0f} mm from corner to corner, and the limit for a head is "
                f"{WIDEST_VIEW_MM} mm. Check the file's voxel size: it has {volume.grid}."
            )
    volumes = blank_noisy_air(volumes)
    surveys = by_key(lambda name: SequenceProfile(volumes[name]), volumes)
    heads = [name for name, survey in surveys.items() if survey.has_skull(LARGEST_BRAIN_ML)]
    first, *others = surveys.values()
    is_raw = heads and (task.strip or others)
    if not is_raw and (not task.register or all(in_parallel(first.lies_on, others))):
        return Aligned(task, volumes)
    return RawStudy(task, surveys, heads, cache).register_and_strip()


def _could_be_a_head(grid: Grid) -> bool:
    return grid.measured and bool(np.median(grid.shape * grid.spacing) >= SMALLEST_HEAD_MM)
