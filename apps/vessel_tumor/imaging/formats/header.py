"""What any volume file says about itself."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, BinaryIO

import numpy as np
from pydantic import Field, TypeAdapter
from typing_extensions import TypedDict

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.unpacking import LONGEST_HEADER, require_short_header
from vessel_tumor.imaging.geometry import Grid

# NRRD and MetaImage files, like all of ITK, count towards left and posterior. The flip is its own inverse.
LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
NOTES_KEY = "vessel_tumor"
# The second is how ImageJ escapes the micro sign.
MICRO = ("µ", "\\u00b5", "μ")
UNITS = {
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-3: ("um", "micron", "micrometer", "micrometre"),
    1.0: ("mm", "millimeter", "millimetre"),
    10.0: ("cm", "centimeter", "centimetre"),
    1000.0: ("m", "meter", "metre"),
}


class Notes(TypedDict, total=False):
    """What this app writes into a mask's header."""

    labels: dict[str, int]
    # A sequence of the scan that the mask belongs to, and its digest.
    scan: tuple[str, str]
    # Set if a model made the mask.
    model_version: str | None
    # The digest of the mask as it was written, which tells whether someone has edited it since.
    mask: str
    # Set if a person checked only some slices: their indices along each axis of the canonical grid.
    checked: Annotated[list[list[int]], Field(max_length=3)]


_NOTES = TypeAdapter(dict[str, Notes])


@dataclass(frozen=True)
class Segment:
    """One segment of a Slicer segmentation."""

    name: str
    layer: int
    value: int


@dataclass(frozen=True)
class Header:
    grid: Grid
    channels: int
    notes: Notes = field(default_factory=Notes)
    segments: tuple[Segment, ...] = ()
    bytes_per_voxel: int = 2

    @property
    def voxel_count(self) -> int:
        return math.prod(self.grid.shape) * self.channels

    @property
    def byte_count(self) -> int:
        return self.voxel_count * self.bytes_per_voxel


def header_lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(LONGEST_HEADER + 1):
        require_short_header(file.tell())
        yield line


def notes_text(notes: Notes) -> str:
    return json.dumps({NOTES_KEY: notes})


def notes_in(text: str) -> Notes:
    """Parse this app's notes from a header's text. Any other text gives none."""
    return _NOTES.validate_json(text)[NOTES_KEY] if text.startswith(f'{{"{NOTES_KEY}"') else {}


def millimetres_in(unit: str) -> float | None:
    """Return the length of a unit, however it is spelled. None for what is no unit of length, such as a pixel."""
    name = re.sub("|".join(map(re.escape, MICRO)), "u", unit.strip().lower()).removesuffix("s")
    return next((length for length, names in UNITS.items() if name in names), None)


def require_volume(shape: tuple[int, ...]) -> None:
    """Raise unless the shape has three axes of at least two voxels each."""
    if len(shape) < 3 or min(shape[:3]) < 2:
        raise Refusal(f"it is not a 3D volume (its shape is {'x'.join(map(str, shape))})")


def affine_of(axes: np.ndarray, origin: np.ndarray) -> np.ndarray:
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes, origin
    return affine
