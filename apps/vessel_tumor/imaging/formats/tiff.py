"""TIFF stacks. They have no place in the world, and a voxel size only from ImageJ or OME metadata."""

import math
from pathlib import Path

import numpy as np
import tifffile

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import LPS, Header, Notes, notes_in, notes_text, require_volume
from vessel_tumor.imaging.geometry import Grid, Volume

MILLIMETRES = {
    **dict.fromkeys(("micron", "microns", "um", "µm", "μm", "\\u00B5m"), 1e-3),
    **{"nm": 1e-6, "mm": 1.0, "cm": 10.0},
}


def _open(path: Path) -> tifffile.TiffFile:
    # OME metadata may name other files, which are not the sender's to read.
    return tifffile.TiffFile(path, _multifile=False)


def _spacing(file: tifffile.TiffFile) -> list[float] | None:
    imagej = file.imagej_metadata or {}
    if "spacing" in imagej and (unit := MILLIMETRES.get(imagej.get("unit", ""))):
        per_unit_x, per_unit_y = file.pages.first.resolution
        return [
            unit / per_unit_x,
            unit / per_unit_y,
            imagej["spacing"] * MILLIMETRES.get(imagej.get("zunit", ""), unit),
        ]
    if file.ome_metadata:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        sizes = [(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm")) for axis in "XYZ"]
        if all(size and name in MILLIMETRES for size, name in sizes):
            return [size * MILLIMETRES[name] for size, name in sizes]
    return None


def _layout(file: tifffile.TiffFile) -> tuple[tuple[int, ...], list[int]]:
    """The stored shape, and its axes in the order x, y, depth, others."""
    shape, axes = file.series[0].shape, file.series[0].axes
    if len(file.series) > 1:
        # A stack saved page by page reads as one series per slice.
        if any(series.shape != shape or series.axes != "YX" for series in file.series):
            raise Refusal("it holds several different images; save one stack per file")
        shape, axes = (len(file.series), *shape), "ZYX"
    depth = axes.index("Z") if "Z" in axes else 0
    if axes[depth] in "YX":
        raise Refusal("it is a single picture, not a stack")
    order = [axes.index("X"), axes.index("Y"), depth]
    return shape, order + [axis for axis in range(len(shape)) if axis not in order]


def read_header(path: Path) -> Header:
    with _open(path) as file:
        stored, order = _layout(file)
        shape = tuple(stored[axis] for axis in order)
        require_volume(shape)
        spacing = _spacing(file)
        grid = Grid(shape[:3], LPS @ np.diag([*(spacing or [1, 1, 1]), 1.0]), measured=bool(spacing), located=False)
        notes = notes_in(str((file.imagej_metadata or {}).get("Info", "")))
        return Header(grid, math.prod(shape[3:]), notes)


def read_voxels(path: Path) -> np.ndarray:
    with _open(path) as file:
        stored, order = _layout(file)
        voxels = np.stack([series.asarray() for series in file.series]).reshape(stored).transpose(order)
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    x, y, z = volume.grid.spacing * 1000
    size = {"spacing": z, "unit": "um"} if volume.grid.measured else {}
    voxels = volume.voxels if volume.voxels.dtype.char in "BHhf" else volume.voxels.astype(np.float32)
    tifffile.imwrite(
        path,
        voxels.T,
        imagej=True,
        resolution=(1 / x, 1 / y) if size else None,
        compression="zlib" if compress else None,
        metadata={"axes": "ZYX", "Info": notes_text(notes), **size},
    )
