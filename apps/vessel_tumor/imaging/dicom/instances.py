"""What one DICOM file's header says, as a small record that can be cached. It holds no patient field."""

import re
import zipfile
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import BinaryIO, Literal

from pydantic import BaseModel, ConfigDict
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom import sequences, tags
from vessel_tumor.imaging.dicom.files import PIXEL_TAGS, LooseFile, parse_dataset, read_member, reading
from vessel_tumor.imaging.dicom.records import DicomFile
from vessel_tumor.imaging.dicom.seg_header import SEG_CLASSES, seg_fields
from vessel_tumor.imaging.dicom.tags import FrameTags
from vessel_tumor.imaging.formats import MOST_VOXELS
from vessel_tumor.imaging.formats.unpacking import require_credible, require_short_directory
from vessel_tumor.imaging.names import UNKNOWN

# Raise it when a file would give another record than before, so that cached records are dropped.
RECORD_VERSION = 3
MOST_MEMBERS = 200_000
MOST_ZIP_BYTES = 1 << 36
MOST_FRAMES = 20_000

_PREAMBLE = 128
_UNDEFINED_LENGTH = 0xFFFFFFFF
_CUT_SHORT = "it is cut short"
# A data set with no preamble starts with one of the first tags of group 2 or 8, then a type or a small length.
_BARE = re.compile(
    rb"[\x02\x08]\x00[\x00-\x18]\x00(?:UL|UI|CS|OB|DA|[\x02-\x80]\x00\x00\x00)|\x00\x08\x00[\x00-\x18][CU]"
)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class FramePlane(_Record):
    """One frame. Its geometry is DICOM's (LPS, millimetres), and empty where the file does not state it."""

    position: tuple[float, ...] = ()
    orientation: tuple[float, ...] = ()
    # Between rows, then between columns.
    spacing: tuple[float, ...] = ()
    # The stated distance between slices, or else their thickness.
    step: float | None = None
    # Its instance number, or its place in a multi-frame stack.
    number: int | None = None
    # Its stack and acquisition.
    batch: tuple[int, int] = (0, 0)
    echo: float | None = None
    sequence: str = UNKNOWN
    unused: str | None = None
    # Whether it is marked as something else than a slice of the volume, such as a localiser or a phase image.
    aside: bool = False
    derived: bool = False


class SegHeader(_Record):
    """The fields of `Seg` that only a segmentation has. A time with no zone is local."""

    source_uid: str
    further_source_uids: tuple[str, ...]
    source_images: tuple[str, ...]
    landmarks: tuple[tuple[float, ...], ...]
    step_mm: float
    made_at: datetime | None
    by_model: bool
    resaved_draft: bool
    draft_digests: str | None


class Instance(_Record):
    """What the header of one file, or of one member of a zip, says."""

    member: str = ""
    kind: Literal["image", "seg", "other"] = "image"
    # Why it cannot be read, as a clause. The other fields then hold what could be saved.
    fault: str | None = None
    uid: str = ""
    series_uid: str = ""
    study_uid: str = ""
    reference_uid: str = ""
    series_number: int | None = None
    description: str = ""
    # Columns, then rows.
    shape: tuple[int, int] = (0, 0)
    planes: tuple[FramePlane, ...] = ()
    # How many images, slice positions and files its series should have; 0 where it does not say.
    stated_images: int = 0
    stated_slices: int = 0
    stated_files: int = 0
    seg: SegHeader | None = None


def _planes(dataset: Dataset) -> Iterator[FramePlane]:
    frames = tags.frames_of(dataset)
    count = tags.whole(dataset, "NumberOfFrames") or 1
    if count != len(frames) and frames[0].groups:
        raise Refusal(f"it has {count} frames, but describes {len(frames)}")
    verdicts: dict[object, tuple[str, str | None, bool]] = {}
    for frame in frames:
        image_type, echo = sequences.image_type(frame), sequences.echo_time(frame)
        key = image_type, echo, _component(frame)
        if key not in verdicts:
            sequence, unused = sequences.identify_frame(frame)
            verdicts[key] = sequence, unused, sequence == UNKNOWN and sequences.marked_as(frame) is not None
        sequence, unused, aside = verdicts[key]
        measures, content = frame["PixelMeasuresSequence"], frame["FrameContentSequence"]
        yield FramePlane(
            # The frames of an old multi-frame file have no positions of their own.
            position=frame.position if count == len(frames) else (),
            orientation=frame.orientation,
            spacing=frame.spacing,
            step=tags.number(measures, "SpacingBetweenSlices") or tags.number(measures, "SliceThickness"),
            number=tags.whole(content, "InStackPositionNumber" if frame.groups else "InstanceNumber"),
            batch=(tags.whole(content, "StackID") or 0, tags.whole(dataset, "AcquisitionNumber") or 0),
            echo=echo,
            sequence=sequence,
            unused=unused,
            aside=aside,
            derived=bool({"DERIVED", "REFORMATTED", "MPR"} & {*image_type}),
        )


def _component(frame: FrameTags) -> tuple[str, ...]:
    """Return the tags that, with its type and echo, can make one frame of a file another sequence than the next."""
    holder = frame["MRImageFrameTypeSequence"]
    usage = (tags.text(use, "ContrastBolusAgentAdministered") for use in frame.items("ContrastBolusUsageSequence"))
    return tags.text(holder, "ComplexImageComponent"), tags.text(holder, "AcquisitionContrast"), *usage


def _image_fields(dataset: Dataset) -> dict[str, object]:
    return {
        "shape": (tags.whole(dataset, "Columns") or 0, tags.whole(dataset, "Rows") or 0),
        "planes": tuple(_planes(dataset)),
        "stated_images": tags.whole(dataset, "ImagesInAcquisition") or 0,
        "stated_slices": tags.private_whole(dataset, 0x2001, "Philips Imaging DD 001", 0x18) or 0,
        "stated_files": tags.whole(dataset, "InConcatenationTotalNumber") or 0,
    }


def _require_pixels(dataset: Dataset, stored: RawDataElement | None) -> None:
    if stored is None:
        raise Refusal("it is cut short, or has no pixels")
    frames = tags.whole(dataset, "NumberOfFrames") or 1
    voxels = frames * (tags.whole(dataset, "Rows") or 0) * (tags.whole(dataset, "Columns") or 0)
    if voxels > MOST_VOXELS:
        raise TooLarge(f"it has {voxels:,} voxels; the limit is {MOST_VOXELS:,}")
    if frames > MOST_FRAMES:
        raise TooLarge(f"it has {frames:,} frames; the limit is {MOST_FRAMES:,}")
    if voxels <= 0 or stored.length * 8 < voxels * (tags.whole(dataset, "BitsAllocated") or 0):
        raise Refusal("its pixels do not fill its rows and columns")


def _read_instance(stream: BinaryIO, size: int, packed: int, member: str) -> Instance | None:
    dataset = parse_dataset(stream, packed, pixels=True, lazily=True)
    sop_class = tags.text(dataset.file_meta, "MediaStorageSOPClassUID")
    if sop_class == uid.MediaStorageDirectoryStorage:
        return None
    raw = [element for element in dataset.values() if isinstance(element, RawDataElement)]
    # pydicom returns what there is of a value that the file's end cuts. Inflating, by contrast, fails by itself.
    inflated = dataset.file_meta.TransferSyntaxUID == uid.DeflatedExplicitVRLittleEndian
    last = raw[-1] if raw and not inflated else None
    cut = last is not None and last.length != _UNDEFINED_LENGTH and last.value_tell + last.length > size
    if last is not None and cut:
        del dataset[last.tag]
    pixels = next((element for element in raw if element.tag in PIXEL_TAGS), None)
    sop_class = tags.text(dataset, "SOPClassUID") or sop_class
    if sop_class in SEG_CLASSES:
        kind = "seg"
    elif sequences.is_image(dataset):
        kind = "image"
    else:
        kind = "other"
    fields: dict[str, object] = {
        "member": member,
        "kind": kind,
        "uid": tags.text(dataset, "SOPInstanceUID") or tags.text(dataset.file_meta, "MediaStorageSOPInstanceUID"),
        "series_uid": tags.text(dataset, "SeriesInstanceUID"),
        "study_uid": tags.text(dataset, "StudyInstanceUID"),
        "reference_uid": tags.text(dataset, "FrameOfReferenceUID"),
        "series_number": tags.whole(dataset, "SeriesNumber"),
        "description": (tags.text(dataset, "SeriesDescription") or tags.text(dataset, "ProtocolName"))[:128],
    }
    try:
        # Only padding or a signature comes after the pixels.
        if last is not None and cut and (pixels is None or last is pixels):
            raise Refusal(_CUT_SHORT)
        if kind == "seg":
            if pixels is None:
                raise Refusal(_CUT_SHORT)
            fields["seg"] = seg_fields(dataset)
        elif kind == "image":
            _require_pixels(dataset, pixels)
            fields |= _image_fields(dataset)
        if kind != "other" and not (fields["series_uid"] and fields["study_uid"]):
            raise Refusal("it names no series or no study")
    except Refusal as refusal:
        fields["fault"] = str(refusal)
    return Instance.model_validate(fields)


def _is_dicom(start: bytes) -> bool:
    return start[_PREAMBLE:] == b"DICM" or bool(_BARE.match(start))


def _unsigned_instances(name: str, start: bytes, member: str) -> list[Instance]:
    """Return a faulty record for a DICOM file that lost even its signature, and none for any other file.

    It is known by its name, or by being a blank with a slice's kind of name.
    """
    path = PurePosixPath(name)
    numbered = re.search(r"\d", path.name) and not re.fullmatch(r"\.[a-z]\w{0,5}", path.suffix, re.IGNORECASE)
    blank = len(start) < _PREAMBLE + 4 and not any(start[:_PREAMBLE])
    if not path.name.startswith(".") and (path.suffix.lower() in (".dcm", ".ima") or (blank and numbered)):
        return [Instance(member=member, fault=_CUT_SHORT if blank else "it is not DICOM")]
    return []


def _damaged_instance(error: Exception, member: str) -> Instance:
    return Instance(member=member, fault=str(error) if isinstance(error, Refusal) else "it is damaged or cut short")


def _instances_in_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> list[Instance]:
    try:
        with archive.open(entry) as stream:
            start = stream.read(_PREAMBLE + 4)
            if not _is_dicom(start):
                if start.startswith(b"PK") and entry.filename.lower().endswith(".zip"):
                    return [Instance(member=entry.filename, kind="other", fault="it is a zip in a zip; unpack it")]
                return _unsigned_instances(entry.filename, start, entry.filename)
        found = _read_instance(read_member(archive, entry), entry.file_size, entry.compress_size, entry.filename)
    except MemoryError:
        raise
    # Each library has its own errors for a damaged file.
    except Exception as error:
        found = _damaged_instance(error, entry.filename)
    return [found] if found else []


def _instances_in_zip(stream: BinaryIO, packed: int) -> list[Instance]:
    require_short_directory(stream)
    with zipfile.ZipFile(stream) as archive:
        if any(".." in re.split(r"[/\\]", name) for name in archive.namelist()):
            raise Refusal("it holds paths that lead out of it (../); pack the folder itself")
        entries = [entry for entry in archive.infolist() if not entry.is_dir()]
        if len(entries) > MOST_MEMBERS:
            raise TooLarge(f"it holds {len(entries):,} files; the limit is {MOST_MEMBERS:,}")
        if (size := sum(entry.file_size for entry in entries)) > MOST_ZIP_BYTES:
            raise TooLarge(f"it unpacks to {size:,} bytes; the limit is {MOST_ZIP_BYTES:,}")
        require_credible(size, packed)
        if any(entry.flag_bits & 1 for entry in entries):
            raise Refusal("it needs a password; unpack it first")
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
            raise Refusal("it is packed by another method than deflate; unpack it first")
        return [instance for entry in entries for instance in _instances_in_member(archive, entry)]


def instances_in(path: Path) -> list[Instance]:
    """Return one record for a DICOM file, many for a zip, and none for anything else.

    Raise if the file or zip cannot be opened.
    """
    if not path.is_file():
        return []
    with reading(DicomFile(path)), path.open("rb") as stream:
        start = stream.read(_PREAMBLE + 4)
        stream.seek(0)
        if not _is_dicom(start):
            is_zip = path.suffix.lower() == ".zip" or (start.startswith(b"PK\x03\x04") and not path.suffix)
            if is_zip and not path.name.startswith("._"):
                return _instances_in_zip(stream, path.stat().st_size)
            return _unsigned_instances(path.name, start, "")
        try:
            with LooseFile(path) as loose:
                found = _read_instance(loose, loose.size, loose.size, "")
        except MemoryError:
            raise
        except Exception as error:
            found = _damaged_instance(error, "")
        return [found] if found else []
