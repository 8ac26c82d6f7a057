"""The marks by which a model's draft SEG is known again, and told from a person's correction of it.

3D Slicer exports a corrected draft as AUTOMATIC, and keeps nothing of its origin but each segment's algorithm name.
So that name carries digests of the draft's grid and voxels.
"""

import hashlib
import re
from collections.abc import Iterable

import numpy as np

from vessel_tumor.imaging.geometry import Grid

PRODUCT = "vessel-tumor"
_MOST_TASK_CHARACTERS = 30
_ALGORITHM_NAME = re.compile(rf"{PRODUCT} \S+(?: (?P<digests>[0-9a-f]{{6}}-[0-9a-f]{{12}}))?")


def digests_of(grid: Grid, masks: Iterable[np.ndarray]) -> str:
    """Return `<grid>-<voxels>`. The segments' names and order do not count, nor empty ones: viewers change those."""
    lattice = hashlib.sha256(repr((grid.shape, (grid.affine.round(1) + 0.0).tolist())).encode())
    segments = sorted(hashlib.sha256(np.packbits(mask.T).tobytes()).digest() for mask in masks if mask.any())
    return f"{lattice.hexdigest()[:6]}-{hashlib.sha256(b''.join(segments)).hexdigest()[:12]}"


def same_grid(first: str, second: str) -> bool:
    """Return whether two results of `digests_of` are for one grid."""
    return first.partition("-")[0] == second.partition("-")[0]


def algorithm_name(task: str, digests: str) -> str:
    """Return a draft's Segment Algorithm Name, within DICOM's 64 characters."""
    return f"{PRODUCT} {task[:_MOST_TASK_CHARACTERS]} {digests}"


def digests_in(name: str) -> str | None:
    """Return an algorithm name's digests: empty if it has none, and None if it is another program's."""
    found = _ALGORITHM_NAME.fullmatch(name)
    return found and (found["digests"] or "")


def instance_uid(series_uid: str, pixel_data: bytes) -> str:
    """Return a SEG's UID. It derives from the pixels, so that an untouched draft is known without decoding them."""
    digest = hashlib.sha256(series_uid.encode() + pixel_data).digest()
    return f"2.25.{int.from_bytes(digest[:16])}"
