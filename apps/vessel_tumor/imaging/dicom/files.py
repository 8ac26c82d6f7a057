"""Opening DICOM files, loose or inside a zip, with limits and errors that name the file."""

import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import Dataset
from pydicom.filereader import read_dataset, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom.records import DicomFile
from vessel_tumor.imaging.formats import MOST_VOXELS

# Holds the largest volume at 16 bits, and its header.
MOST_FILE_BYTES = 2 * MOST_VOXELS + (1 << 28)

# pydicom's warnings and log lines quote the value that they dislike, which may be a patient's name.
warnings.filterwarnings("ignore", module=r"pydicom\.")
pydicom.config.logger.addFilter(lambda _: False)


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


def _require_inflated_size(stream: BinaryIO) -> None:
    """pydicom inflates a deflated file whole, however large that makes it."""
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
        while not inflater.eof and (chunk := stream.read(1 << 14)):
            size += len(inflater.decompress(chunk))
            if size > MOST_FILE_BYTES:
                raise TooLarge(f"it inflates past the limit of {MOST_FILE_BYTES:,} bytes")
    stream.seek(0)


def parsed(stream: BinaryIO, *, pixels: bool, lazily: bool = False) -> Dataset:
    """Also reads the bare data sets that old archives write. `lazily` leaves long values unread until they are used."""
    _require_inflated_size(stream)
    dataset = pydicom.dcmread(stream, defer_size=4096 if lazily else None, stop_before_pixels=not pixels, force=True)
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
