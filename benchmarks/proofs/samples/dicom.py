"""Bad DICOM files, segmentation objects and zips."""

import stat
import struct
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

from dicom_writer import write_study
from proofs.samples.sample import HUGE, Sample, deflated_zeros, flipped
from proofs.samples.volumes import AFFINE, CUT, EXPANDS, LABEL, SCAN, nifti
from vessel_tumor.imaging.dicom.seg_writer import write_seg
from vessel_tumor.inference.inputs import catalog_of, only_case
from vessel_tumor.tasks import VESSEL

NO_GEOMETRY = "state no position"
NO_SCAN = "not DICOM|no usable scan"


def slices(depth: int = 6, **tags: Any) -> dict[str, bytes]:
    """The files of an angiogram, by name."""
    with TemporaryDirectory() as folder:
        write_study(Path(folder), {"tof": (SCAN[..., :depth], AFFINE)}, **tags)
        return {path.name: path.read_bytes() for path in sorted(Path(folder, "tof").iterdir())}


def edited(content: bytes, **tags: Any) -> bytes:
    dataset, stream = pydicom.dcmread(BytesIO(content)), BytesIO()
    with pydicom.config.disable_value_validation():
        dataset.update(tags)
    dataset.save_as(stream)
    return stream.getvalue()


def zipped(members: Mapping[str, bytes], method: int = zipfile.ZIP_DEFLATED, **stated: int) -> bytes:
    """`stated` overwrites what the directory says of each member."""
    stream = BytesIO()
    with zipfile.ZipFile(stream, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
            for field, value in stated.items():
                setattr(archive.getinfo(name), field, value)
    return stream.getvalue()


def _signature(content: bytes) -> bytes:
    """The preamble and the file's own group of tags."""
    return content[: 144 + int.from_bytes(content[140:144], "little")]


def _single_files() -> Iterator[Sample]:
    def sample(title: str, cause: str, content: bytes) -> Sample:
        return Sample(f"DICOM {title}", "scan.dcm", content, cause)

    def enhanced(**tags: Any) -> bytes:
        """Of a study of its own, so that it does not pass for a copy of another sample."""
        return slices(enhanced=True, **tags).popitem()[1]

    whole, deflated = enhanced(), enhanced(transfer_syntax=uid.DeflatedExplicitVRLittleEndian)
    for kept in (0, 100, 200, 1500, len(whole) - 3):
        yield sample(f"cut at byte {kept}", f"{CUT}|holds no image", whole[:kept])
    yield sample("that is a NIfTI", "not DICOM", nifti())
    yield Sample("DICOM named .nii", "scan.nii", whole, "that of a .dcm file")
    yield sample("of 25,000,000,000 voxels", "the limit", edited(enhanced(), Rows=65535, Columns=65535))
    yield sample("with more rows than pixels", "do not fill", edited(enhanced(), Rows=4000))
    yield sample("of 2,000,000,000 frames", "the limit", edited(enhanced(), NumberOfFrames=2 * 10**9))
    yield sample("that is blank", "blank", edited(enhanced(), PixelData=bytes(2 * SCAN[..., :6].size)))
    yield sample("that inflates to 2 GiB", EXPANDS, _signature(deflated) + deflated_zeros())
    yield sample("with zeros for tags", "damaged", _signature(whole) + bytes(1 << 24))
    yield sample("with a tag of 4 GB", f"{CUT}|holds no image", whole[:144] + b"\2\0\1\0OB\0\0\xf0\xff\xff\xff")
    for name, syntax in (
        ("RLE", uid.RLELossless),
        ("JPEG-LS", uid.JPEGLSLossless),
        ("JPEG 2000", uid.JPEG2000Lossless),
    ):
        packed = partial(enhanced, transfer_syntax=syntax)
        yield sample(f"in {name} with 2 GB stated", EXPANDS, edited(packed(), Rows=13000, Columns=13000))
        yield sample(f"in {name} with 65,528 bits", "bits", edited(packed(), BitsAllocated=65528))
        yield sample(f"in {name} with noise for pixels", CUT, edited(packed(), PixelData=encapsulate([b"no" * 99] * 6)))


def _series() -> Iterator[Sample]:
    def sample(title: str, cause: str, **tags: Any) -> Sample:
        files = {name: edited(content, **tags) for name, content in slices().items()}
        return Sample(f"DICOM series with {title}", "scan.zip", zipped(files), cause)

    for size in ("nan", "0", "1e300", "1e-300"):
        yield sample(f"a pixel size of {size}", NO_GEOMETRY, PixelSpacing=[size, size])
    yield sample("no orientation", NO_GEOMETRY, ImageOrientationPatient=[0] * 6)
    yield sample("all slices in one place", "only one slice", ImagePositionPatient=[0, 0, 0])
    yield sample("a slope of 1e300", "out of range", RescaleSlope="1e300", RescaleIntercept=0)
    for title, heights, cause in (
        ("slices 1e308 mm apart", ["-1e308", "1e308", "-1.1e308", "1.1e308", "-1.2e308", "1.2e308"], NO_GEOMETRY),
        ("a slice 90 m away", [0, 0.1, 0.2, 0.3, 0.4, 90_000], "has only 6 of"),
    ):
        files = zip(slices().items(), heights, strict=True)
        moved = {name: edited(content, ImagePositionPatient=[0, 0, height]) for (name, content), height in files}
        yield Sample(f"DICOM series with {title}", "scan.zip", zipped(moved), cause)
    (name, first), *others = slices().items()
    yield Sample("DICOM series with a cut slice", "scan.zip", zipped({name: first[:-99], **dict(others)}), CUT)


def _listing(members: int, stated: int) -> bytes:
    """A zip whose directory names one empty member over and over."""
    one = zipped({"a": b""}, zipfile.ZIP_STORED)
    start, end = one.index(b"PK\1\2"), one.index(b"PK\5\6")
    body = one[:start] + one[start:end] * members
    record = struct.pack("<4sQ2H2L4Q", b"PK\6\6", 44, 45, 45, 0, 0, stated, stated, len(body) - start, start)
    return body + record + struct.pack("<4sLQL", b"PK\6\7", 0, len(body), 1) + one[end:]


def _zips(folder: Path) -> Iterator[Sample]:
    def sample(title: str, cause: str, content: bytes) -> Sample:
        return Sample(f"zip {title}", "scan.zip", content, cause)

    files = slices()
    whole, first = zipped(files), next(iter(files.values()))
    for kept in (0, len(whole) // 2, len(whole) - 3):
        yield sample(f"cut at byte {kept}", CUT, whole[:kept])
    yield sample("with changed bytes", CUT, flipped(zipped(slices(enhanced=True))))
    yield sample("that is a NIfTI", "no zip", nifti())
    yield Sample("zip named .nii.gz", "scan.nii.gz", whole, "that of a .zip file")
    yield sample("with no files", NO_SCAN, zipped({}))
    yield sample("in a zip", "zip in a zip", zipped({"inner.zip": zipped({"inner.zip": whole})}))
    yield sample("with a password", "password", zipped(files, flag_bits=1))
    yield sample("in bzip2", "another method", zipped(files, zipfile.ZIP_BZIP2))

    bomb = partial(zipped, method=zipfile.ZIP_STORED, compress_type=zipfile.ZIP_DEFLATED)
    zeros = deflated_zeros(first)
    yield sample("that unpacks to 2 GiB", EXPANDS, bomb({"IM1": zeros}, file_size=HUGE + len(first)))
    yield sample("that unpacks to 2 GiB unstated", CUT, bomb({"IM1": zeros}, file_size=1 << 16))
    many = {f"IM{number}": deflated_zeros(first, HUGE >> 5) for number in range(100)}
    yield sample("of 100 files of 64 MiB", EXPANDS, bomb(many, file_size=(HUGE >> 5) + len(first)))
    yield sample("that states 4 PB", "the limit", bomb({"IM1": zeros}, file_size=1 << 52))
    deflated = _signature(slices(1, transfer_syntax=uid.DeflatedExplicitVRLittleEndian).popitem()[1])
    yield sample("of DICOM that inflates", EXPANDS, zipped({"IM1": deflated + deflated_zeros()}))
    yield sample("of 500,000 files", "the limit", _listing(500_000, 500_000))
    yield sample("of 1,500,000 files unstated", "the limit", _listing(1_500_000, 1))

    for climb in ("../", "..\\", "a/../../"):
        yield sample(f"with {climb} paths", "lead out", zipped({climb + name: files[name] for name in files}))
    yield sample("with an absolute path", "not DICOM", zipped({str(folder / "escaped.dcm"): b"text " * 99}))
    (folder / "other.dcm").write_bytes(slices(enhanced=True).popitem()[1])
    link = zipped({"scan.dcm": bytes(folder / "other.dcm")}, external_attr=(stat.S_IFLNK | 0o777) << 16)
    yield sample("with a link to a scan", "not DICOM", link)


def bad_dicom(folder: Path) -> list[Sample]:
    """Links and absolute paths lead into `folder`."""
    return [*_single_files(), *_series(), *_zips(folder)]


def sound_seg(study: Path) -> bytes:
    """A person's label of the angiogram in this folder."""
    (source,) = only_case(catalog_of(study), VESSEL).sequences.values()
    with TemporaryDirectory() as folder:
        path = Path(folder, "label.dcm")
        write_seg(path, LABEL, source.series, VESSEL, VESSEL.labels, model_version=None)
        return path.read_bytes()


def bad_segs(study: Path) -> list[Sample]:
    whole = sound_seg(study)
    seg = pydicom.dcmread(BytesIO(whole))

    def at(height: str) -> bytes:
        with pydicom.config.disable_value_validation():
            seg.PerFrameFunctionalGroupsSequence[0].PlanePositionSequence[0].ImagePositionPatient = [0, 0, height]
        return edited(whole, PerFrameFunctionalGroupsSequence=seg.PerFrameFunctionalGroupsSequence)

    blank = bytes(len(seg.PixelData))
    return [
        Sample(f"SEG {title}", "label.dcm", content, cause, "seg")
        for title, content, cause in (
            ("cut in its tags", whole[: len(whole) - len(blank) - 99], CUT),
            ("cut in its pixels", whole[:-9], CUT),
            ("with too few pixels", edited(whole, PixelData=seg.PixelData[:-100]), CUT),
            ("that is blank", edited(whole, PixelData=blank), "empty"),
            ("that is blank and from the year 1", edited(whole, PixelData=blank, ContentDate="00010101"), "empty"),
            ("of 2,000,000,000 frames", edited(whole, NumberOfFrames=2 * 10**9), "the limit"),
            ("with huge frames", edited(whole, Rows=5000, Columns=5000), "the limit"),
            ("with no segments", edited(whole, SegmentSequence=[]), "does not describe"),
            ("with a frame at NaN", at("nan"), "where its frames lie"),
            ("with a frame 1e300 mm away", at("1e300"), "refers to slice|outside|does not lie"),
        )
    ]


def harmless_dicom(folder: Path) -> dict[str, bytes]:
    """By name: odd files that hold `SCAN` all the same."""
    files = slices(SCAN.shape[2])
    return {
        "absolute paths.zip": zipped({str(folder / name): content for name, content in files.items()}),
        "named as pictures.zip": zipped({f"{name}.jpg": content for name, content in files.items()}),
        "padded with zeros.dcm": slices(SCAN.shape[2], enhanced=True).popitem()[1] + bytes(1 << 24),
    }
