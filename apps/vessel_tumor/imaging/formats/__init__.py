"""Reading and writing volume files, with limits and errors that name the file."""

import importlib
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.formats.header import Header, Notes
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


def split_name(name: str) -> tuple[str, str]:
    """A file name as stem and lower-case volume extension. The extension is empty for any other file."""
    extension = next((extension for extension in MODULES if name.lower().endswith(extension)), "")
    return name[: len(name) - len(extension)], extension


def require_extension(name: str) -> str:
    if extension := split_name(name)[1]:
        return extension
    raise Refusal(f"{name!r} is not named as a volume. Use {SUPPORTED}.")


def _module(path: Path) -> ModuleType:
    return importlib.import_module(f"{__name__}.{MODULES[require_extension(path.name)]}")


@contextmanager
def _reading(path: Path) -> Iterator[ModuleType]:
    module = _module(path)
    try:
        yield module
    except MemoryError:
        raise
    except Refusal as refusal:
        raise type(refusal)(f"Cannot use {path.name}: {refusal}.") from None
    # Each library has its own errors for a damaged file.
    except Exception as error:
        cause = (str(error).replace(f"{path.parent}/", "").strip().splitlines() or [type(error).__name__])[-1]
        raise Refusal(f"Cannot read {path.name}: it is damaged or wrongly named ({cause.strip()[:200]}).") from None


def read_header(path: Path) -> Header:
    with _reading(path) as module:
        header: Header = module.read_header(path)
        voxels = math.prod(header.grid.shape) * header.channels
        if voxels > MOST_VOXELS:
            raise TooLarge(f"it has {voxels:,} voxels; the limit is {MOST_VOXELS:,}")
        return header


def read_channels(path: Path) -> tuple[Header, np.ndarray]:
    """The voxels as (x, y, z, channel). NaN, which some tools write for background, reads as 0."""
    header = read_header(path)
    with _reading(path) as module:
        voxels: np.ndarray = module.read_voxels(path)
        if voxels.dtype.kind not in "biuf":
            raise Refusal("its voxels are colours or complex numbers")
        if voxels.dtype.kind == "f":
            finite = np.isfinite(voxels)
            if not finite.any():
                raise Refusal("it holds only NaN")
            if not finite.all():
                voxels = np.where(finite, voxels, 0)
            voxels = voxels.astype(np.float32, copy=False)
        return header, voxels.astype(np.uint8 if voxels.dtype == bool else voxels.dtype.newbyteorder("="), copy=False)


def write_volume(path: Path, volume: Volume, notes: Notes | None = None, *, compress: bool = True) -> None:
    """NIfTI is compressed by its extension, the others by `compress`."""
    _module(path).write(path, volume, notes or {}, compress=compress)
