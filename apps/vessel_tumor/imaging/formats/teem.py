"""NRRD, with Slicer's segmentation fields."""

import bz2
import itertools
import math
import re
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO

import nrrd
import numpy as np
from scipy import ndimage

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import (
    LPS,
    NOTES_KEY,
    Header,
    Notes,
    Segment,
    affine_of,
    header_lines,
    millimetres_in,
    notes_in,
    notes_text,
    require_volume,
)
from vessel_tumor.imaging.formats.unpacking import inflate, read_exactly
from vessel_tumor.imaging.geometry import Grid, Volume
from vessel_tumor.tasks import BUILT_IN
from vessel_tumor.tasks.task import PALETTE

TO_RAS = {
    **dict.fromkeys(("right-anterior-superior", "ras"), np.eye(4)),
    **dict.fromkeys(("left-anterior-superior", "las"), np.diag([-1.0, 1.0, 1.0, 1.0])),
}
OWN_SPACE = ("left-posterior-superior", "lps")
# In UTF-8, as Greek mu in UTF-8, and in Latin-1.
MICRO_SIGN = re.compile(rb"\xc2\xb5|\xce\xbc|\xb5")
_BUILT_IN_COLOURS = {name: colour for task in BUILT_IN.values() for name, colour in task.colours.items()}
# pynrrd would unpack all that there is, however little the header states.
UNPACKERS: dict[str, Any] = {
    **dict.fromkeys(("gzip", "gz"), inflate),
    **dict.fromkeys(("bzip2", "bz2"), lambda file, size: read_exactly(bz2.open(file), size)),  # noqa: SIM115
}


def _read_fields(file: BinaryIO) -> dict[str, Any]:
    """Read the header's fields, and leave the file at its voxels.

    pynrrd drops all but ASCII, which would turn micrometres into metres.
    """
    return nrrd.read_header(MICRO_SIGN.sub(b"u", line) if b"units" in line else line for line in header_lines(file))


def _units(fields: dict[str, Any], axes: list[int]) -> list[str]:
    """Return the units of the world's three axes, or else those of the file's own."""
    if "space units" in fields:
        units = fields["space units"][:3]
    else:
        stated = fields.get("units", [])
        units = [stated[axis] for axis in axes] if len(stated) == fields["dimension"] else stated[:3]
    if len(units) not in (0, 1, 3):
        raise Refusal(f"its header gives {len(units)} units for 3 axes")
    # "???" is the format's word for unknown.
    return [unit.strip("?") or "mm" for unit in np.broadcast_to(units or [""], 3).tolist()]


def _spatial_axes(fields: dict[str, Any]) -> list[int]:
    if "space directions" in fields:
        return list(np.flatnonzero(np.isfinite(fields["space directions"]).all(axis=1))[:3])
    kinds = fields.get("kinds", ["domain"] * fields["dimension"])
    return [axis for axis, kind in enumerate(kinds) if kind in ("domain", "space")][:3]


def _segments(fields: dict[str, Any]) -> tuple[Segment, ...]:
    indices = itertools.takewhile(lambda index: f"Segment{index}_Name" in fields, itertools.count())
    # Before Slicer 4.11, each segment had a layer to itself and the value 1.
    return tuple(
        Segment(
            fields[f"Segment{index}_Name"],
            int(fields.get(f"Segment{index}_Layer", index)),
            int(fields.get(f"Segment{index}_LabelValue", 1)),
        )
        for index in indices
    )


def _voxel_type(fields: dict[str, Any]) -> np.dtype:
    """Return the voxels' type. pynrrd tells it only by reading, so it is given one voxel to read."""
    wanted = {key: fields[key] for key in ("type", "endian", "encoding") if key in fields}
    if wanted["encoding"] in UNPACKERS:
        wanted["encoding"] = "raw"
    # These bytes are one number as text, and are enough for the widest raw type.
    return nrrd.read_data(wanted | {"dimension": 1, "sizes": np.ones(1, int)}, BytesIO(b"0" * 8)).dtype


def _grid(fields: dict[str, Any], axes: list[int], shape: tuple[int, ...]) -> Grid:
    if "space directions" in fields:
        directions = fields["space directions"][axes, :3].T
    else:
        directions = np.diag(fields["spacings"][axes] if "spacings" in fields else np.ones(3))
    stated = affine_of(directions, fields.get("space origin", np.zeros(3))[:3])
    space = fields.get("space", "").lower()
    units = _units(fields, axes)
    lengths = [millimetres_in(unit) for unit in units]
    to_ras = TO_RAS.get(space, LPS)
    return Grid(
        shape,
        to_ras @ np.diag([*(length or 1 for length in lengths), 1]) @ stated,
        measured=("space directions" in fields or "spacings" in fields) and all(lengths),
        oriented="space directions" in fields and space in (*TO_RAS, *OWN_SPACE),
        other_affine=to_ras @ stated if {*lengths} - {1, None} else None,
        nrrd_unit=units[0] if len({*lengths}) == 1 and lengths[0] != 1 else "mm",
    )


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        fields = _read_fields(file)
    if "data file" in fields or "datafile" in fields:
        raise Refusal("its voxels are in another file; save it as one .nrrd")
    skips = ["line skip", "lineskip"]
    if fields["encoding"] in UNPACKERS:
        skips += ["byte skip", "byteskip"]
    if any(map(fields.get, skips)):
        raise Refusal("its header says to skip part of its data; save it again without that")
    axes = _spatial_axes(fields)
    shape = tuple(int(fields["sizes"][axis]) for axis in axes)
    segments = _segments(fields)
    # Slicer may crop a segmentation to a single slice.
    if not segments or len(shape) < 3:
        require_volume(shape)
    channels = math.prod(np.delete(fields["sizes"], axes).tolist())
    notes = notes_in(fields.get(NOTES_KEY, ""))
    return Header(_grid(fields, axes, shape), channels, notes, segments, _voxel_type(fields).itemsize)


def read_voxels(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        fields = _read_fields(file)
        if unpacker := UNPACKERS.get(fields["encoding"]):
            kind, shape = _voxel_type(fields), fields["sizes"].tolist()
            voxels = np.frombuffer(unpacker(file, math.prod(shape) * kind.itemsize), kind)
            voxels = voxels.reshape(shape, order="F")
        else:
            voxels = nrrd.read_data(fields, file)
    voxels = np.moveaxis(voxels, _spatial_axes(fields), [0, 1, 2])
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    unit = volume.grid.nrrd_unit
    affine = LPS @ volume.grid.affine / (millimetres_in(unit) or 1)
    fields = {
        "space": "left-posterior-superior",
        "space directions": affine[:3, :3].T,
        "kinds": ["domain"] * 3,
        "space origin": affine[:3, 3],
        "encoding": "gzip" if compress else "raw",
    }
    if unit != "mm":
        fields["space units"] = [unit] * 3
    if notes:
        fields[NOTES_KEY] = notes_text(notes)
    if path.name.lower().endswith(".seg.nrrd"):
        fields |= _segment_fields(volume.voxels, notes["labels"])
    nrrd.write(str(path), volume.voxels, fields, compression_level=1)


def _segment_fields(voxels: np.ndarray, names: dict[str, int]) -> dict[str, str]:
    """Return the fields that make a mask a segmentation in Slicer."""
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    boxes = ndimage.find_objects(voxels.T.astype(np.uint8, copy=False), max(names.values()))
    for index, (name, value) in enumerate(names.items()):
        box = boxes[value - 1] or (slice(0, 0),) * 3
        colour = bytes.fromhex(_BUILT_IN_COLOURS.get(name, PALETTE[(value - 1) % len(PALETTE)]).removeprefix("#"))
        segment = {
            "ID": name,
            "Name": name,
            "Layer": "0",
            "LabelValue": str(value),
            "Color": " ".join(f"{level / 255:.6g}" for level in colour),
            "Extent": " ".join(f"{side.start} {side.stop - 1}" for side in reversed(box)),
        }
        fields |= {f"Segment{index}_{key}": entry for key, entry in segment.items()}
    return fields
