"""MetaImage (.mha), through SimpleITK."""

import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import (
    LPS,
    NOTES_KEY,
    Header,
    Notes,
    affine_of,
    notes_in,
    notes_text,
    require_volume,
)
from vessel_tumor.imaging.geometry import Grid, Volume

LONGEST_HEADER = 1 << 16


def _reader(path: Path) -> sitk.ImageFileReader:
    with path.open("rb") as file:
        source = re.search(rb"ElementDataFile([^\n]*)", file.read(LONGEST_HEADER))
    if not source:
        raise Refusal("it is not a MetaImage volume")
    if source[1].strip(b" =\t\r").upper() != b"LOCAL":
        raise Refusal("its voxels are in another file; save it as one .mha")
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO")
    reader.SetFileName(str(path))
    return reader


def read_header(path: Path) -> Header:
    reader = _reader(path)
    reader.ReadImageInformation()
    size = reader.GetSize()
    require_volume(size)
    axes = np.reshape(reader.GetDirection(), (len(size), len(size))) * reader.GetSpacing()
    grid = Grid(size[:3], LPS @ affine_of(axes[:3, :3], np.array(reader.GetOrigin()[:3])))
    notes = notes_in(reader.GetMetaData(NOTES_KEY)) if reader.HasMetaDataKey(NOTES_KEY) else {}
    return Header(grid, int(np.prod(size[3:])) * reader.GetNumberOfComponents(), notes)


def read_voxels(path: Path) -> np.ndarray:
    image = _reader(path).Execute()
    voxels = sitk.GetArrayFromImage(image).T
    if image.GetNumberOfComponentsPerPixel() > 1:
        voxels = np.moveaxis(voxels, 0, -1)
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    affine = LPS @ volume.grid.affine
    image = sitk.GetImageFromArray(volume.voxels.T)
    image.SetSpacing(volume.grid.spacing.tolist())
    image.SetDirection((affine[:3, :3] / volume.grid.spacing).ravel().tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    if notes:
        image.SetMetaData(NOTES_KEY, notes_text(notes))
    sitk.WriteImage(image, str(path), useCompression=compress)
