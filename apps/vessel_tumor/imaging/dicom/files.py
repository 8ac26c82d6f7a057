"""Opening DICOM files, loose or inside a zip, with limits and errors that name the file."""

import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader, BytesIO, FileIO
from pathlib import Path
from typing import BinaryIO

import pydicom
from pydicom import Dataset
from pydicom.filereader import read_dataset, read_partial, read_preamble
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRLittleEndian, ImplicitVRLittleEndian

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom.records import DicomFile
from vessel_tumor.imaging.formats import MOST_VOXELS
from vessel_tumor.imaging.formats.unpacking import require_credible

# Holds the largest volume at 16 bits, and its header.
MOST_FILE_BYTES = 2 * MOST_VOXELS + (1 << 28)
PIXEL_TAGS = (0x7FE00010, 0x7FE00008, 0x7FE00009)

# pydicom's warnings and log lines quote the value that they dislike, which may be a patient's name.
warnings.filterwarnings("ignore", module=r"pydicom\.")
pydicom.config.logger.addFilter(lambda _: False)


def name_of(file: DicomFile) -> str:
    """Return a file's name for messages, without its folders, which are often named after the patient."""
    return f"{Path(file.member).name} in {file.path.name}" if file.member else file.path.name


@contextmanager
def reading(file: DicomFile) -> Iterator[None]:
    """Turn any library's error into a refusal. The error's own text may quote a patient field, so it is dropped."""
    try:
        yield
    except MemoryError:
        raise
    except Refusal as refusal:
        raise type(refusal)(f"Cannot use {name_of(file)}: {refusal}.") from None
    except Exception as error:
        cause = error.strerror if isinstance(error, OSError) else None
        raise Refusal(f"Cannot read {name_of(file)}: {cause or 'it is damaged or cut short'}.") from None


class LooseFile(BufferedReader):
    """A file on disk whose reads are capped at its size.

    Python makes room for all that a read asks for, and one damaged length may ask for 4 GiB.
    """

    def __init__(self, path: Path) -> None:
        self.size = path.stat().st_size
        require_size(self.size)
        super().__init__(FileIO(str(path)))

    def read(self, size: int | None = -1, /) -> bytes:
        return super().read(size and min(size, self.size))


def read_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> BytesIO:
    """Read a zip's member into memory, within the limits on size and expansion."""
    require_size(entry.file_size)
    require_credible(entry.file_size, entry.compress_size)
    with archive.open(entry) as stream:
        # Asked for everything, zipfile would unpack past the size that the entry states.
        return BytesIO(stream.read(entry.file_size))


def _require_content(stream: BinaryIO, packed: int) -> None:
    """Raise if a file inflates too far, or holds zeros in place of tags.

    pydicom inflates a deflated file whole, however large that makes it, and takes zeros for endless empty tags.
    """
    read_preamble(stream, force=True)
    meta = read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    if meta.get("TransferSyntaxUID") == DeflatedExplicitVRLittleEndian:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        size = 0
        while not inflater.eof and (chunk := stream.read(1 << 14)):
            size += len(inflater.decompress(chunk))
            if size > MOST_FILE_BYTES:
                raise TooLarge(f"it inflates past the limit of {MOST_FILE_BYTES:,} bytes")
            require_credible(size, packed)
    elif stream.read(8) == bytes(8):
        raise Refusal("it is damaged: zeros stand in the place of its tags")
    stream.seek(0)


def parse_dataset(stream: BinaryIO, packed: int, *, pixels: bool, lazily: bool = False) -> Dataset:
    """Parse a DICOM file, or one of the bare data sets that old archives write.

    `packed` is the room that it takes on disk. `lazily` leaves long values unread until they are used.
    """
    _require_content(stream, packed)
    ends = {0} if pixels else {0, *PIXEL_TAGS}
    dataset = read_partial(stream, lambda tag, *_: tag in ends, defer_size=4096 if lazily else None, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        dataset.file_meta.TransferSyntaxUID = (
            ImplicitVRLittleEndian if dataset.is_implicit_VR else ExplicitVRLittleEndian
        )
    return dataset


def require_size(size: int) -> None:
    if size > MOST_FILE_BYTES:
        raise TooLarge(f"it has {size:,} bytes; the limit is {MOST_FILE_BYTES:,}")


def datasets(files: Iterable[DicomFile], *, pixels: bool) -> Iterator[Dataset]:
    """Yield each file's data set, in order. A zip is opened once, and never unpacked to disk."""
    with ExitStack() as stack:
        archives: dict[Path, zipfile.ZipFile] = {}
        for file in files:
            with reading(file):
                if file.member:
                    if file.path not in archives:
                        archives[file.path] = stack.enter_context(zipfile.ZipFile(file.path))
                    entry = archives[file.path].getinfo(file.member)
                    dataset = parse_dataset(read_member(archives[file.path], entry), entry.compress_size, pixels=pixels)
                else:
                    with LooseFile(file.path) as stream:
                        dataset = parse_dataset(stream, stream.size, pixels=pixels)
            yield dataset
