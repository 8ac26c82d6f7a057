"""NIfTI, placed in the world as ITK, and so 3D Slicer, places it."""

import gzip
import math
from pathlib import Path

import nibabel as nib
import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats.header import LPS, Header, Notes, notes_in, notes_text, require_volume
from vessel_tumor.imaging.geometry import Grid, Volume

MILLIMETRES = {"meter": 1000.0, "micron": 0.001}
SCANNER_SPACE = 1
PLACEMENT_FIELDS = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "pixdim", "xyzt_units"),
)


def _load(path: Path) -> nib.Nifti1Image:
    image = nib.load(path)
    if not isinstance(image, nib.Nifti1Image):
        raise Refusal("it is not a NIfTI volume")
    return image


def _is_sheared(affine: np.ndarray) -> bool:
    axes = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0).clip(1e-12)
    return not np.allclose(axes.T @ axes, np.eye(3), atol=1e-4)


def _affine(header: nib.Nifti1Header) -> np.ndarray:
    sform, sform_code = header.get_sform(coded=True)
    qform, qform_code = header.get_qform(coded=True)
    preferred = sform_code == SCANNER_SPACE and not _is_sheared(sform)
    if sform_code and (preferred or not qform_code or np.allclose(sform, qform, atol=1e-3)):
        affine = sform
    else:
        affine = qform if qform_code else LPS @ np.diag([*header.get_zooms()[:3], 1])
    return np.diag([MILLIMETRES.get(header.get_xyzt_units()[0], 1.0)] * 3 + [1.0]) @ affine


def read_header(path: Path) -> Header:
    image = _load(path)
    header = image.header
    require_volume(image.shape)
    comments = (part.content.decode(errors="replace") for part in header.extensions if part.get_code() == 6)
    notes = next(filter(None, map(notes_in, comments)), Notes())
    grid = Grid(image.shape[:3], _affine(header), nifti_header=header)
    return Header(grid, math.prod(image.shape[3:]), notes)


def read_voxels(path: Path) -> np.ndarray:
    kind = type(_load(path))
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as stream:
        image = kind.from_file_map(kind.make_file_map({"image": stream}), mmap=False)
        voxels = np.asanyarray(image.dataobj)
        # gzip compares its checksum only on reaching the end.
        stream.read(1 << 20)
    return voxels.reshape((*voxels.shape[:3], -1), order="F")


def write(path: Path, volume: Volume, notes: Notes, *, compress: bool) -> None:
    image = nib.Nifti1Image(volume.voxels, None, dtype=volume.voxels.dtype)
    if source := volume.grid.nifti_header:
        for name in PLACEMENT_FIELDS:
            image.header[name] = source[name]
    else:
        image.set_qform(volume.grid.affine, SCANNER_SPACE)
        image.set_sform(volume.grid.affine, SCANNER_SPACE)
        image.header.set_xyzt_units("mm")
    if notes:
        image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", notes_text(notes).encode()))
    content = image.to_bytes()
    path.write_bytes(gzip.compress(content, 1, mtime=0) if path.suffix.lower() == ".gz" else content)
