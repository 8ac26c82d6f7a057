"""NIfTI, placed in the world as ITK, and so 3D Slicer, places it."""

import gzip
import math
from copy import deepcopy
from dataclasses import replace
from functools import lru_cache
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.affines import voxel_sizes
from nibabel.volumeutils import apply_read_scaling

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import LPS, Header, Notes, millimetres_in, notes_in, notes_text, require_volume
from vessel_tumor.imaging.formats.unpacking import read_exactly, require_short_header
from vessel_tumor.imaging.geometry import Grid, Volume

SCANNER_SPACE = 1
MOST_PADDING = 1 << 20
PLACEMENT_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def _open(path: Path) -> BufferedIOBase:
    return gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")


def _image_class(start: bytes) -> type[nib.Nifti1Image]:
    kinds = (kind for kind in (nib.Nifti1Image, nib.Nifti2Image) if kind.header_class.may_contain_header(start))
    kind = next(kinds, None)
    if not kind:
        raise Refusal("it is not a NIfTI volume, or it is cut short")
    return kind


def _read_header_bytes(stream: BufferedIOBase) -> bytes:
    """Read all that comes before the voxels."""
    start = stream.read(nib.Nifti2Header.sizeof_hdr)
    kind = _image_class(start)
    stated = kind.header_class(start[: kind.header_class.sizeof_hdr], check=False)
    if not stated["vox_offset"] and stated["magic"] == stated.pair_magic:
        raise Refusal("its voxels are in another file; save it as one .nii")
    # The standard says so. nibabel takes an offset of 0 at its word, and reads the header as voxels.
    stated["vox_offset"] = offset = max(stated.get_data_offset(), stated.single_vox_offset)
    require_short_header(offset)
    stream.seek(stated.sizeof_hdr)
    return stated.binaryblock + stream.read(offset - stated.sizeof_hdr)


def _is_sheared(affine: np.ndarray) -> bool:
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0).clip(1e-12)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)


def _grid(shape: tuple[int, ...], header: nib.Nifti1Header, pixdim: np.ndarray) -> Grid:
    """Return the grid that a header states.

    `pixdim` is the voxel size as the file states it, which nibabel mends in the header.
    """
    to_mm = np.diag([millimetres_in(header.get_xyzt_units()[0]) or 1.0] * 3 + [1.0])
    transform = _transform(header, pixdim)
    # A mask repeats this header, and a negative size flips its axis.
    header["pixdim"][1:4] = np.copysign(header["pixdim"][1:4], pixdim)
    sizes = voxel_sizes(transform)
    # ITK cannot read a sheared transform, and makes up 1 mm for a size of 0. There the transform stands.
    usable = pixdim.all() and np.isfinite(pixdim).all() and not _is_sheared(transform)
    if not usable or np.allclose(pixdim, sizes, rtol=1e-5, atol=0):
        return Grid(shape, to_mm @ transform, nifti_header=header)
    Grid(shape, to_mm @ transform).require_plausible()
    # ITK takes only the directions and the origin from the transform. nibabel takes all of it.
    resized = transform @ np.diag([*(pixdim / sizes), 1])
    return Grid(shape, to_mm @ resized, nifti_header=header, other_affine=to_mm @ transform)


def _transform(header: nib.Nifti1Header, pixdim: np.ndarray) -> np.ndarray:
    """Return the sform or the qform, whichever ITK chooses."""
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    preferred = sform_code == SCANNER_SPACE and not _is_sheared(sform)
    if sform_code and (preferred or not qform_code or np.allclose(sform, qform, atol=1e-3)):
        return sform
    if not pixdim.all():
        raise Refusal("its header states a voxel size of 0")
    return qform if qform_code else LPS @ np.diag([*header.get_zooms()[:3], 1])


def read_header(path: Path) -> Header:
    with _open(path) as stream:
        header = _header_in(_read_header_bytes(stream))
    return replace(header, notes=deepcopy(header.notes))


# Parsing is most of the time that a large folder takes to open, and a case's sequences often have the same header.
@lru_cache(maxsize=4)
def _header_in(front: bytes) -> Header:
    kind = _image_class(front)
    image = kind.from_bytes(front)
    # nibabel mends the image's own header.
    stated = kind.header_class(front[: kind.header_class.sizeof_hdr], check=False)
    header = image.header
    require_volume(image.shape)
    comments = (part.content.decode(errors="replace") for part in header.extensions if part.get_code() == 6)
    notes = next(filter(None, map(notes_in, comments)), Notes())
    grid = _grid(image.shape[:3], header, stated["pixdim"][1:4])
    return Header(grid, math.prod(image.shape[3:]), notes, bytes_per_voxel=header.get_data_dtype().itemsize)


def read_voxels(path: Path) -> np.ndarray:
    with _open(path) as stream:
        front = _read_header_bytes(stream)
        stored: Any = _image_class(front).from_bytes(front).dataobj
        content = read_exactly(stream, math.prod(stored.shape) * stored.dtype.itemsize, padding=MOST_PADDING)
    voxels = np.frombuffer(content, stored.dtype).reshape(stored.shape, order="F")
    voxels = apply_read_scaling(voxels, stored.slope, stored.inter)
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    image = nib.Nifti1Image(volume.voxels, None, dtype=volume.voxels.dtype)
    if source := volume.grid.nifti_header:
        for name in PLACEMENT_FIELDS:
            image.header[name] = source[name]
        image.header["pixdim"][1:4] = np.abs(source["pixdim"][1:4])
    else:
        image.set_qform(volume.grid.affine, SCANNER_SPACE)
        image.set_sform(volume.grid.affine, SCANNER_SPACE)
        image.header.set_xyzt_units("mm")
    if notes:
        image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", notes_text(notes).encode()))
    content = image.to_bytes()
    if source and (source["pixdim"][1:4] < 0).any():
        # nibabel will not write a negative voxel size.
        signed = nib.Nifti1Header(content[: nib.Nifti1Header.sizeof_hdr], check=False)
        signed["pixdim"] = source["pixdim"]
        content = signed.binaryblock + content[signed.sizeof_hdr :]
    path.write_bytes(gzip.compress(content, 1, mtime=0) if path.suffix.lower() == ".gz" else content)
