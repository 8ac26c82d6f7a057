"""TIFF stacks. They have no place in the world, and a voxel size only from ImageJ or OME metadata."""

import logging
import math
import operator
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tifffile

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats.header import LPS, Header, Notes, millimetres_in, notes_in, notes_text, require_volume
from vessel_tumor.imaging.formats.unpacking import ALWAYS_ALLOWED_BYTES
from vessel_tumor.imaging.geometry import Grid, Volume

MOST_PAGES = 50_000
MOST_OME_PLANES = 1_000_000
CUT_SHORT = "it is cut short, or some of its slices are missing"

# Its log lines name the file, which may be named after a patient.
logging.getLogger("tifffile").addFilter(lambda _: False)


@contextmanager
def _open(path: Path) -> Iterator[tifffile.TiffFile]:
    # OME metadata may name other files, which are not the sender's to read.
    with tifffile.TiffFile(path, _multifile=False) as file:
        _require_every_page(file)
        _require_few_planes(file.ome_metadata or "")
        yield file


def _require_every_page(file: tifffile.TiffFile) -> None:
    """Raise if pages are missing, or too many.

    Each page leads to the next. Where that chain breaks, tifffile gives a shorter stack; a ring it follows on.
    """
    stream, layout = file.filehandle, file.tiff
    offset = file.pages.first.offset if file.pages else stream.size
    for _ in range(MOST_PAGES + 1):
        # ScanImage may leave the last link open.
        if not offset or (offset >= stream.size and file.is_scanimage):
            return
        try:
            stream.seek(offset)
            (tags,) = struct.unpack(layout.tagnoformat, stream.read(layout.tagnosize))
            stream.seek(offset + layout.tagnosize + tags * layout.tagsize)
            (offset,) = struct.unpack(layout.offsetformat, stream.read(layout.offsetsize))
        except struct.error:
            raise Refusal(CUT_SHORT) from None
    raise TooLarge(f"it has more pages than the limit of {MOST_PAGES:,}")


def _require_few_planes(ome: str) -> None:
    """Raise if OME metadata states too many planes. tifffile makes a list as long as the metadata says."""
    counts = re.findall(r"""\b(Size[ZCT]|PlaneCount|NumPlanes)\s*=\s*["']\s*(\d+)""", ome)
    largest = dict(sorted((name, int(count)) for name, count in counts))
    stack = math.prod(largest.get(f"Size{axis}", 1) for axis in "ZCT")
    if (planes := max([stack, *largest.values()])) > MOST_OME_PLANES:
        raise TooLarge(f"its OME metadata states {planes:,} planes; the limit is {MOST_OME_PLANES:,}")


def _read_series(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> np.ndarray:
    """Read a series, or raise if a page is missing or a tile too large.

    tifffile puts zeros in the place of a missing page, and makes room for a tile as large as a page says.
    """
    tile_bytes = math.prod(series.keyframe.chunks) * series.dtype.itemsize
    if tile_bytes > max(series.nbytes, ALWAYS_ALLOWED_BYTES):
        raise Refusal("its header states tiles far larger than its slices")
    for page in series.pages if series.dataoffset is None else ():
        if page is None or max(map(operator.add, page.dataoffsets, page.databytecounts)) > file.filehandle.size:
            raise Refusal(CUT_SHORT)
        if series.keyframe.compression in tifffile.TIFF.IMAGE_COMPRESSIONS:
            _require_pictures_within(file, series.keyframe.compression, page, tile_bytes)
    return series.asarray()


def _require_pictures_within(
    file: tifffile.TiffFile, codec: int, page: tifffile.TiffPage | tifffile.TiffFrame, size: int
) -> None:
    """Raise if a compressed tile decodes to over `size` bytes.

    A JPEG, PNG or the like states a size of its own, which tifffile trusts. Given a buffer, its decoder does not.
    """
    decode = tifffile.TIFF.DECOMPRESSORS[codec]
    tables = {"tables": page.jpegtables} if page.jpegtables else {}
    for picture, _ in file.filehandle.read_segments(page.dataoffsets, page.databytecounts):
        if picture:
            decode(picture, out=bytearray(size), **tables)


def _spacing(file: tifffile.TiffFile) -> list[float] | None:
    imagej = file.imagej_metadata or {}
    if unit := millimetres_in(str(imagej.get("unit", ""))):
        y_unit, z_unit = (millimetres_in(str(imagej.get(key, ""))) or unit for key in ("yunit", "zunit"))
        per_unit_x, per_unit_y = file.pages.first.resolution
        # ImageJ leaves out a step of 1.
        return [unit / per_unit_x, y_unit / per_unit_y, imagej.get("spacing", 1) * z_unit]
    if file.ome_metadata:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        pixels = (image[0] if isinstance(image, list) else image)["Pixels"]
        sizes = [
            pixels.get(f"PhysicalSize{axis}", 0) * (millimetres_in(pixels.get(f"PhysicalSize{axis}Unit", "µm")) or 0)
            for axis in "XYZ"
        ]
        if all(sizes):
            return sizes
    return None


def _layout(file: tifffile.TiffFile) -> tuple[tuple[int, ...], list[int]]:
    """Return the stored shape, and its axes in the order x, y, depth, others."""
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
        affine = LPS @ np.diag([*(spacing or [1, 1, 1]), 1.0])
        # Many programs read no voxel size from a TIFF.
        grid = Grid(shape[:3], affine, measured=bool(spacing), located=False, other_affine=LPS)
        notes = notes_in(str((file.imagej_metadata or {}).get("Info", "")))
        return Header(grid, math.prod(shape[3:]), notes, bytes_per_voxel=file.series[0].dtype.itemsize)


def read_voxels(path: Path) -> np.ndarray:
    with _open(path) as file:
        stored, order = _layout(file)
        voxels = np.stack([_read_series(file, series) for series in file.series]).reshape(stored).transpose(order)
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
