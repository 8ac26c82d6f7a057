"""Reading and writing volume files, with limits and errors that name the file."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats.header import Header, Notes
from vessel_tumor.imaging.formats.unpacking import require_credible
from vessel_tumor.imaging.geometry import Volume

# Imported on use: a bare training host has NIfTI's library only.
MODULES = {
    ".nii.gz": "nifti",
    ".nii": "nifti",
    ".seg.nrrd": "teem",
    ".nrrd": "teem",
    ".mha": "metaimage",
    ".ome.tiff": "tiff",
    ".ome.tif": "tiff",
    ".tiff": "tiff",
    ".tif": "tiff",
}
SUPPORTED = "NIfTI (.nii, .nii.gz), NRRD (.nrrd), MetaImage (.mha) or a TIFF stack (.tif)"
MOST_VOXELS = 1 << 30
# How a file of each kind starts.
SIGNATURES = {
    ".nii.gz": rb"\x1f\x8b",
    ".nii": rb".{344}n\+1\0|.{4}n\+2\0",
    ".nrrd": rb"NRRD0",
    ".mha": rb"ObjectType\s*=",
    ".tif": rb"II[*+]\0|MM\0[*+]",
    ".dcm": rb".{128}DICM",
    ".zip": rb"PK\x03\x04",
}


def split_name(name: str) -> tuple[str, str]:
    """Split a file name into its stem and lower-case volume extension, which is empty for any other file."""
    extension = next((extension for extension in MODULES if name.lower().endswith(extension)), "")
    return name[: len(name) - len(extension)], extension


def require_extension(name: str) -> str:
    """Return a name's volume extension, or raise if it has none."""
    if extension := split_name(name)[1]:
        return extension
    raise Refusal(f"{name!r} is not named as a volume. Use {SUPPORTED}.")


def _module(path: Path) -> ModuleType:
    return importlib.import_module(f"{__name__}.{MODULES[require_extension(path.name)]}")


def _require_own_kind(path: Path) -> None:
    """Raise if a file is empty, or not of the format that its name says.

    Viewers go by the name, so it would not open there.
    """
    if path.exists() and not path.is_file():
        raise Refusal("it is not a regular file")
    with path.open("rb") as file:
        start = file.read(512)
    if not start:
        raise Refusal("it is empty")
    kinds = [kind for kind, signature in SIGNATURES.items() if re.match(signature, start, re.DOTALL)]
    if kinds and not path.name.lower().replace(".tiff", ".tif").endswith(tuple(kinds)):
        raise Refusal(f"it is wrongly named: its content is that of a {kinds[0]} file")


@contextmanager
def _reading(path: Path) -> Iterator[ModuleType]:
    """Yield the module that reads a file, and turn any error into a refusal that names the file."""
    module = _module(path)
    try:
        with np.errstate(all="ignore"):
            yield module
    except MemoryError:
        raise
    except Refusal as refusal:
        raise type(refusal)(f"Cannot use {path.name}: {refusal}.") from None
    # Each library has its own errors for a damaged file.
    except Exception as error:
        lines = str(error).replace(f"{path.parent}/", "").strip().splitlines()
        cause = lines[-1] if lines else type(error).__name__
        raise Refusal(f"Cannot read {path.name}: it is damaged or wrongly named ({cause.strip()[:200]}).") from None


def read_header(path: Path) -> Header:
    with _reading(path) as module:
        _require_own_kind(path)
        header: Header = module.read_header(path)
        if min(*header.grid.shape, header.channels) < 1:
            raise Refusal("its header states no voxels")
        if header.voxel_count > MOST_VOXELS:
            raise TooLarge(f"it has {header.voxel_count:,} voxels; the limit is {MOST_VOXELS:,}")
        header.grid.require_plausible()
        return header


def read_scan(path: Path) -> tuple[Header, np.ndarray]:
    """Read a scan's header and voxels, and raise if it is blank or expands too far.

    A label packs far tighter, so `read_channels` reads that: its scan's grid limits it.
    """
    header = read_header(path)
    with _reading(path):
        require_credible(header.byte_count, path.stat().st_size)
    voxels = read_voxels(path)
    if voxels.min() == voxels.max():
        raise Refusal(f"Cannot use {path.name}: it is blank.")
    return header, voxels


def read_channels(path: Path) -> tuple[Header, np.ndarray]:
    return read_header(path), read_voxels(path)


def read_voxels(path: Path) -> np.ndarray:
    """Read the voxels as (x, y, z, channel), once the header is accepted.

    NaN, which some tools write for background, reads as 0.
    """
    with _reading(path) as module:
        voxels: np.ndarray = module.read_voxels(path)
        if voxels.dtype.kind not in "biuf":
            raise Refusal("its voxels are colours or complex numbers")
        if voxels.dtype.kind == "f":
            finite = np.isfinite(voxels)
            if not finite.any():
                raise Refusal("it holds only NaN or infinity")
            if not finite.all():
                voxels = np.where(finite, voxels, 0)
            voxels = voxels.astype(np.float32, copy=False)
            if not np.isfinite(voxels.max() - voxels.min()):
                raise Refusal("its values are too large to be brightnesses, so its header or its data is damaged")
        return voxels.astype(np.uint8 if voxels.dtype == bool else voxels.dtype.newbyteorder("="), copy=False)


def write_volume(path: Path, volume: Volume, notes: Notes | None = None, *, compress: bool = True) -> None:
    """Write a volume in the format that its name says.

    NIfTI is compressed by its extension, the others by `compress`.
    """
    _module(path).write(path, volume, notes or {}, compress=compress)
