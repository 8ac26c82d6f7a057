"""MetaImage (.mha). ITK writes it but does not read it here: its reader opens whatever file a header names, and
passes damaged compressed data off as voxels.
"""

import math
import re
from pathlib import Path
from typing import BinaryIO

import numpy as np
import SimpleITK as sitk

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import (
    LPS,
    NOTES_KEY,
    Header,
    Notes,
    affine_of,
    header_lines,
    notes_in,
    notes_text,
    require_volume,
)
from vessel_tumor.imaging.formats.unpacking import inflate, read_exactly
from vessel_tumor.imaging.geometry import Grid, Volume

Fields = dict[str, str]
TYPES = {
    **{"CHAR": "i1", "SHORT": "i2", "INT": "i4", "LONG": "i4", "LONG_LONG": "i8", "FLOAT": "f4"},
    **{"UCHAR": "u1", "USHORT": "u2", "UINT": "u4", "ULONG": "u4", "ULONG_LONG": "u8", "DOUBLE": "f8"},
}
MOST_DIMENSIONS = 5
LINE_END = len(b"\r\n")


def _read_fields(file: BinaryIO) -> Fields:
    """Read the header's fields, and leave the file at its voxels."""
    fields = {}
    for line in header_lines(file):
        key, *value = re.split("[=:]", line.decode(errors="replace"), maxsplit=1)
        fields[key.strip()] = "".join(value).strip()
        if "ElementDataFile" in fields:
            if fields["ElementDataFile"].upper() != "LOCAL":
                raise Refusal("its voxels are in another file; save it as one .mha")
            return fields
    raise Refusal("it is not a MetaImage volume, or it is cut short")


def _first(fields: Fields, *names: str) -> str:
    return next((fields[name] for name in names if name in fields), "")


def _numbers(text: str, default: np.ndarray) -> np.ndarray:
    return np.array(text.split(), float).reshape(default.shape) if text else default


def _is_true(text: str) -> bool:
    return text.startswith(("T", "t", "1"))


def _layout(fields: Fields) -> tuple[int, tuple[int, ...], np.dtype]:
    """Return the number of values in a voxel, the shape, and the values' type."""
    shape = tuple(map(int, fields["DimSize"].split()))
    if not len(shape) == int(fields["NDims"]) <= MOST_DIMENSIONS:
        raise Refusal(f"its NDims does not fit its DimSize, or is over {MOST_DIMENSIONS}")
    order = ">" if _is_true(_first(fields, "BinaryDataByteOrderMSB", "ElementByteOrderMSB")) else "<"
    kind = TYPES[fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")]
    return int(fields.get("ElementNumberOfChannels", 1)), shape, np.dtype(order + kind)


def read_header(path: Path) -> Header:
    with path.open("rb") as file:
        fields = _read_fields(file)
    values, shape, kind = _layout(fields)
    require_volume(shape)
    spacing = _first(fields, "ElementSpacing", "ElementSize")
    matrix = _first(fields, "TransformMatrix", "Rotation", "Orientation")
    directions = _numbers(matrix, np.eye(len(shape)))
    axes = directions.T * _numbers(spacing, np.ones(len(shape)))
    origin = _numbers(_first(fields, "Origin", "Offset", "Position"), np.zeros(len(shape)))
    grid = Grid(shape[:3], LPS @ affine_of(axes[:3, :3], origin[:3]), measured=bool(spacing), oriented=bool(matrix))
    notes = notes_in(fields.get(NOTES_KEY, ""))
    return Header(grid, math.prod(shape[3:]) * values, notes, bytes_per_voxel=kind.itemsize)


def read_voxels(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        fields = _read_fields(file)
        values, shape, kind = _layout(fields)
        size = values * math.prod(shape) * kind.itemsize
        if _is_true(fields.get("CompressedData", "")):
            voxels = np.frombuffer(inflate(file, size), kind)
        elif _is_true(fields.get("BinaryData", "True")):
            if start := int(fields.get("HeaderSize", 0)):
                # -1 says that the voxels end the file.
                file.seek(max(file.tell(), start if start > 0 else path.stat().st_size - size))
            voxels = np.frombuffer(read_exactly(file, size, padding=LINE_END), kind)
        else:
            voxels = np.fromfile(file, kind.newbyteorder("="), sep=" ")
    voxels = np.moveaxis(voxels.reshape((values, *shape), order="F"), 0, -1)
    return voxels.reshape((*shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    affine = LPS @ volume.grid.affine
    image = sitk.GetImageFromArray(volume.voxels.T)
    image.SetSpacing(volume.grid.spacing.tolist())
    image.SetDirection((affine[:3, :3] / volume.grid.spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    if notes:
        image.SetMetaData(NOTES_KEY, notes_text(notes))
    sitk.WriteImage(image, str(path), useCompression=compress)
