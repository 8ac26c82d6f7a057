"""Opening DICOM files, loose or inside a zip, with limits and errors that name the file."""

import warnings
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import Dataset
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom.records import DicomFile
from vessel_tumor.imaging.formats import MOST_VOXELS

# Holds the largest volume at 16 bits, and its header.
MOST_FILE_BYTES = 2 * MOST_VOXELS + (1 << 28)

# pydicom's warnings and log lines quote the value that they dislike, which may be a patient's name.
warnings.filterwarnings("ignore", module=r"pydicom\.")
pydicom.config.logger.disabled = True


def name_of(file: DicomFile) -> str:
    """Without its folders, which are often named after the patient."""
    return f"{Path(file.member).name} in {file.path.name}" if file.member else file.path.name


@contextmanager
def reading(file: DicomFile) -> Iterator[None]:
    """Turns any library's error into a refusal. The error's own text may quote a patient field, so it is dropped."""
    try:
        yield
    except MemoryError:
        raise
    except Refusal as refusal:
        raise type(refusal)(f"Cannot use {name_of(file)}: {refusal}.") from None
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise Refusal(f"Cannot read {name_of(file)}: {cause or 'it is damaged or cut short'}.") from None


def parsed(stream: BinaryIO, *, pixels: bool) -> Dataset:
    """Also reads the bare data sets, with no preamble, that old archives write."""
    dataset = pydicom.dcmread(stream, stop_before_pixels=not pixels, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = (
            ImplicitVRLittleEndian if dataset.is_implicit_VR else ExplicitVRLittleEndian
        )
    return dataset


def require_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise TooLarge(f"it has {size:,} bytes; the limit is {MOST_FILE_BYTES:,}")


def datasets(files: Iterable[DicomFile], *, pixels: bool) -> Iterator[Dataset]:
    """Each file's data set, in order. A zip is opened once, and never unpacked to disk."""
    with ExitStack() as stack:
        archives: dict[Path, zipfile.ZipFile] = {}
        for file in files:
            with reading(file):
                if file.member:
                    if file.path not in archives:
                        archives[file.path] = stack.enter_context(zipfile.ZipFile(file.path))
                    require_size(archives[file.path].getinfo(file.member).file_size)
                    dataset = parsed(BytesIO(archives[file.path].read(file.member)), pixels=pixels)
                else:
                    require_size(file.path.stat().st_size)
                    with file.path.open("rb") as stream:
                        dataset = parsed(stream, pixels=pixels)
            yield dataset
