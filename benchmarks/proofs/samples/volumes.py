"""Bad NIfTI, NRRD, MetaImage and TIFF files, and the dataset.json that describes them."""

import bz2
import gzip
import json
import struct
import zlib
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import tifffile

from proofs.samples.sample import HUGE, Sample, deflated_zeros, flipped, gzipped_zeros
from vessel_tumor.admin.demo import vessel_phantom

SHAPE, MM = (48, 48, 32), 0.6
SCAN, LABEL = (volume.voxels for volume in vessel_phantom(1, SHAPE))
AFFINE = np.diag([MM, MM, MM, 1])
CUT = "cut short|damaged"
EXPANDS = "would unpack to"
GEOMETRY = "no usable voxel size|impossible|voxel size of 0|not a 3D volume"
ZLIB_START = b"\x78\x9c"


def nifti(voxels: np.ndarray = SCAN, millimetres: float = MM, **fields: Any) -> bytes:
    """`fields` are written as they are, right or wrong."""
    content = nib.Nifti1Image(voxels, np.diag([millimetres] * 3 + [1]), dtype=voxels.dtype).to_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    return header.binaryblock + content[348:]


def _text(fields: dict[str, Any], joint: str) -> bytes:
    return "".join(f"{key}{joint}{value}\n" for key, value in fields.items() if value is not None).encode()


def nrrd(voxels: np.ndarray = SCAN, data: bytes | None = None, **fields: Any) -> bytes:
    usual = {
        "type": {"float32": "float"}.get(voxels.dtype.name, voxels.dtype.name),
        "dimension": 3,
        "space": "right-anterior-superior",
        "sizes": " ".join(map(str, voxels.shape)),
        "space directions": f"({MM},0,0) (0,{MM},0) (0,0,{MM})",
        "endian": "little",
        "encoding": "gzip",
    }
    usual |= {
        key if key.startswith(("Segment", "vessel")) else key.replace("_", " "): value for key, value in fields.items()
    }
    return b"NRRD0004\n" + _text(usual, ": ") + b"\n" + (gzip.compress(voxels.tobytes("F")) if data is None else data)


def mha(voxels: np.ndarray = SCAN, data: bytes | None = None, source: object = "LOCAL", **fields: Any) -> bytes:
    usual = {
        "ObjectType": "Image",
        "NDims": 3,
        "BinaryData": True,
        "CompressedData": True,
        "TransformMatrix": "-1 0 0 0 -1 0 0 0 1",
        "ElementSpacing": f"{MM} {MM} {MM}",
        "DimSize": " ".join(map(str, voxels.shape)),
        "ElementType": "MET_FLOAT" if voxels.dtype.kind == "f" else "MET_SHORT",
    }
    data = zlib.compress(voxels.tobytes("F")) if data is None else data
    return _text(usual | {"CompressedDataSize": len(data)} | fields | {"ElementDataFile": source}, " = ") + data


def tiff(voxels: np.ndarray = SCAN, tags: dict[str, Any] | None = None, **options: Any) -> bytes:
    """`tags` overwrite those of every page."""
    stream = BytesIO()
    tifffile.imwrite(stream, voxels.T, **{"compression": "zlib", "metadata": None} | options)
    stream.seek(0)
    with tifffile.TiffFile(stream) as file:
        for page in list(file.pages):
            for name, value in (tags or {}).items():
                page.tags[name].overwrite(value)
    return stream.getvalue()


WRITERS = {
    ".nii": nifti,
    ".nii.gz": lambda voxels: gzip.compress(nifti(voxels)),
    ".nrrd": nrrd,
    ".mha": mha,
    ".tif": tiff,
}


def _in_every_format() -> Iterator[Sample]:
    for extension, write in WRITERS.items():
        name, whole = f"scan{extension}", write(SCAN)
        yield Sample(f"empty {extension}", name, b"", "empty")
        for kept in (20, len(whole) // 2, len(whole) - 3):
            yield Sample(f"{extension} cut at byte {kept}", name, whole[:kept], CUT)
        if extension != ".nii":
            yield Sample(f"{extension} with changed bytes", name, flipped(whole), CUT)
        yield Sample(f"text as {extension}", name, b"<html>Please sign in</html>\n" * 50, "wrongly named|is not a")
        yield Sample(f"blank {extension}", name, write(0 * SCAN), "blank|empty", "blank")
        for value in (np.nan, np.inf):
            yield Sample(f"{extension} of {value}", name, write(np.full(SHAPE, value, np.float32)), "only NaN")
        for other in (other for other in WRITERS if other != extension):
            yield Sample(f"{extension} named {other}", f"scan{other}", whole, f"that of a {extension} file")


def _nifti_headers() -> Iterator[Sample]:
    def sample(title: str, cause: str, **fields: Any) -> Sample:
        return Sample(f"NIfTI with {title}", "scan.nii", nifti(**fields), cause)

    def sized(*shape: int) -> list[int]:
        return [len(shape), *shape, *[1] * (7 - len(shape))]

    yield sample("27,000,000,000,000 voxels", "the limit", dim=sized(30000, 30000, 30000))
    yield sample("8 GB of voxels stated", EXPANDS, dim=sized(1000, 1000, 1000), datatype=64, bitpix=64)
    yield sample("10,000 channels stated", f"{EXPANDS}|channels", dim=sized(*SHAPE, 10000))
    yield sample("no channels", "no voxels", dim=sized(*SHAPE, 0))
    yield sample("a negative size", "not a 3D volume", dim=sized(48, -48, 32))
    yield sample("one slice", "not a 3D volume", voxels=SCAN[..., :1])
    yield sample("an unknown type", "damaged", datatype=77)
    yield sample("complex voxels", "complex", voxels=SCAN.astype(np.complex64))
    yield sample("values past 1e300", "too large", voxels=SCAN * 1e300)
    yield sample("its voxels in an .img", "another file", magic=b"ni1", vox_offset=0)
    yield sample("a NaN offset", "damaged", vox_offset=np.nan)
    for size in (np.nan, np.inf, 0, 1e30):
        yield sample(f"a voxel size of {size}", GEOMETRY, srow_x=[size, 0, 0, 0])
    yield sample("a pixdim of 0", GEOMETRY, sform_code=0, qform_code=1, pixdim=[1, 0, 0, 0, 1, 1, 1, 1])
    yield sample("voxels of 1e-20 mm", GEOMETRY, millimetres=1e-20)
    yield sample("an origin 1e30 mm away", GEOMETRY, srow_x=[MM, 0, 0, 1e30])
    yield sample("two axes alike", GEOMETRY, srow_x=[MM, MM, 0, 0], srow_y=[0, 1e-5, 0, 0])

    start = nifti(dim=sized(1024, 1024, 1024))[:352]
    yield Sample("NIfTI of 2 GiB of zeros", "scan.nii.gz", gzipped_zeros(start), EXPANDS)
    yield Sample("NIfTI, then 2 GiB", "scan.nii.gz", gzipped_zeros(nifti()), "holds more")
    start = nifti(vox_offset=HUGE)[:348] + struct.pack("<3i", 1, HUGE - 352, 6)
    yield Sample("NIfTI with a 2 GiB comment", "scan.nii.gz", gzipped_zeros(start), "header is long")


def _nrrd_headers(outside: Path) -> Iterator[Sample]:
    def sample(title: str, cause: str, **fields: Any) -> Sample:
        return Sample(f"NRRD with {title}", "scan.nrrd", nrrd(**fields), cause)

    yield sample("10^18 voxels", "the limit", sizes="1000000 1000000 1000000")
    wrapping = {"sizes": f"48 48 32 {2**32} {2**32}", "space_directions": "(1,0,0) (0,1,0) (0,0,1) none none"}
    yield sample("2^64 channels", "the limit", dimension=5, **wrapping)
    yield sample("2 GiB of zeros", EXPANDS, sizes="1024 1024 1024", data=gzipped_zeros())
    yield sample("2 GiB more than stated", "does not unpack to", data=gzipped_zeros(SCAN.tobytes("F")))
    yield sample("2 GiB in bzip2", "holds more", encoding="bzip2", data=bz2.compress(bytes(HUGE >> 7)) * 128)
    yield sample("10^15 lines to skip", "skip", line_skip=10**15)
    yield sample("an endless header", "header is long", content="x" * (17 << 20))
    yield sample("a detached file", "another file", encoding="raw", data=b"", data_file=outside)
    for size in ("nan", "inf", "0", "1e300"):
        yield sample(f"a voxel size of {size}", GEOMETRY, space_directions=f"({size},0,0) (0,1,0) (0,0,1)")
    yield sample("a NaN origin", GEOMETRY, space_origin="(nan,0,0)")


def _mha_headers(outside: Path) -> Iterator[Sample]:
    def sample(title: str, cause: str, **fields: Any) -> Sample:
        return Sample(f"MHA with {title}", "scan.mha", mha(**fields), cause)

    zeros, detached = ZLIB_START + deflated_zeros(), {"CompressedData": False, "data": b"", "source": outside}
    yield sample("10^15 voxels", "the limit", DimSize="100000 100000 100000")
    yield sample("2 GiB of zeros", EXPANDS, DimSize="1024 1024 1024", data=zeros)
    yield sample("2 GiB more than stated", "does not unpack to", data=zeros)
    yield sample("less than stated", "does not unpack to", data=zlib.compress(SCAN[..., :9].tobytes("F")))
    yield sample("1,000 dimensions", "NDims", NDims=1000, DimSize="2 " * 1000, TransformMatrix="1 " * 10**6)
    yield sample("a detached file", "another file", **detached)
    yield sample("a detached file behind a decoy", "another file", Comment="ElementDataFile = LOCAL", **detached)
    for size in ("nan", "0", "1e300"):
        yield sample(f"a voxel size of {size}", GEOMETRY, ElementSpacing=f"{size} 1 1")


def _tiff_headers() -> Iterator[Sample]:
    def sample(title: str, cause: str, content: bytes) -> Sample:
        return Sample(f"TIFF with {title}", "scan.tif", content, cause)

    def square(side: int) -> dict[str, int]:
        return dict.fromkeys(("ImageWidth", "ImageLength", "RowsPerStrip"), side)

    yield sample("10^11 voxels", "the limit", tiff(tags=square(60000)))
    yield sample("2 GB of voxels stated", EXPANDS, tiff(tags=square(5600)))
    yield sample("huge tiles", "tiles", tiff(tags={"TileWidth": 65520, "TileLength": 65520}, tile=(48, 48)))
    yield sample("one picture", "single picture", tiff(SCAN[..., 0]))
    yield sample("an infinite voxel size", GEOMETRY, tiff(imagej=True, metadata={"spacing": np.inf, "unit": "um"}))
    plain, zeros = tiff(), ZLIB_START + deflated_zeros()
    yield sample("2 GiB a slice", CUT, tiff(tags={"StripOffsets": len(plain), "StripByteCounts": len(zeros)}) + zeros)
    jpeg = tiff(SCAN.clip(0, 255).astype(np.uint8), compression="jpeg")
    frame = b"\xff\xc0\x00\x0b\x08"
    yield sample("huge JPEGs", CUT, jpeg.replace(frame + struct.pack(">2H", *SHAPE[:2]), frame + b"\xf0\0" * 2))
    ring = bytearray(tiff(np.tile(SCAN[:8, :8], 5)))
    with tifffile.TiffFile(BytesIO(ring)) as file:
        struct.pack_into("<I", ring, file.pages.next_page_offset, file.pages.first.offset)
    yield sample("its pages in a ring", "more pages", bytes(ring))
    for planes, cause in ((40, "missing"), (10**9, "the limit")):
        xml = tifffile.OmeXml()
        xml.addimage(SCAN.dtype, SHAPE[::-1], (SHAPE[2], 1, 1, *SHAPE[:2], 1), axes="ZYX")
        ome = xml.tostring().replace(f'SizeZ="{SHAPE[2]}"', f'SizeZ="{planes}"')
        yield sample(f"{planes:,} OME planes stated", cause, tiff(description=ome))


def _unfit_scans() -> Iterator[Sample]:
    wide = np.random.default_rng(0).integers(50, 200, (200, 200, 200), np.uint8)
    wider = np.tile(wide[:186, :186, :186], (2, 2, 2))
    for title, name, voxels, millimetres, model in (
        ("voxels of 0.0001 mm", "scan.nii", SCAN, 1e-4, "vessel"),
        ("voxels of 600 mm", "scan_flair.nii", SCAN, 600, "tumor"),
        ("a head of 1.2 m", "scan_flair.nii", wide, 6, "tumor"),
        ("an angiogram that enlarges past the limit", "scan.nii", wider, 2.1, "vessel"),
    ):
        yield Sample(title, name, nifti(voxels, millimetres), "Check the file's voxel size", "unfit scan", model)


def _labels() -> Iterator[Sample]:
    def segments(names: list[str], layered: bool = False) -> dict[str, Any]:
        entries = (
            {"Name": name, "Layer": index * layered, "LabelValue": 1 if layered else index + 1}
            for index, name in enumerate(names)
        )
        return {f"Segment{index}_{key}": f"={value}" for index, one in enumerate(entries) for key, value in one.items()}

    def sample(title: str, cause: str, voxels: np.ndarray = LABEL, **fields: Any) -> Sample:
        content = nrrd(voxels, **segments(["vessel"]) | fields).replace(b": =", b":=")
        return Sample(f".seg.nrrd with {title}", "scan.seg.nrrd", content, cause, "label")

    layers = {"dimension": 4, "space_directions": f"none ({MM},0,0) (0,{MM},0) (0,0,{MM})", "type": "double"}
    yield sample("its end cut off", CUT, data=gzip.compress(LABEL.tobytes("F"))[:-40])
    yield sample("only NaN", "only NaN", np.full(SHAPE, np.nan, np.float32))
    yield sample("fractions", "whole numbers", LABEL * np.float32(1.5))
    yield sample("2 GiB of zeros", "another scan", sizes="1024 1024 1024", type="short", data=gzipped_zeros())
    yield sample("2 GiB more than stated", "does not unpack to", data=gzipped_zeros())
    yield sample("3,600 layers", "the limit", sizes="3600 48 48 32", data=gzipped_zeros(), **layers)
    yield sample("a layer that is not there", "does not fit", Segment0_Layer="=7")
    yield sample("a word for a value", "damaged", Segment0_LabelValue="=one")
    yield sample("300 segments", "does not fit", **segments([f"part{index}" for index in range(300)]))
    yield sample("no voxels", "no voxels", sizes="48 48 0")
    for title, notes in (("four axes", {"checked": [[1]] * 4}), ("a slice outside", {"checked": [[10**20]]})):
        yield sample(f"notes on {title}", "damaged|no slice", vessel_tumor=f"={json.dumps({'vessel_tumor': notes})}")


def _datasets() -> Iterator[Sample]:
    whole = b'{"channel_names": {"0": "FLAIR", "1": "T2"}, "labels": {"background": 0, "edema": 1}}'
    beside = {"p1.nii": nifti(np.stack([SCAN, SCAN], -1))}
    for title, content, cause in (
        ("nothing", b"", "not valid JSON"),
        ("its end cut off", whole[:-9], "not valid JSON"),
        ("a scan in it", nifti(), "not valid JSON"),
        ("100,000 open lists", b"[" * 100_000, "not valid JSON"),
        ("30 MB of lists", b'{"training": [' + b"[]," * 10**7 + b"[]]}", "up to"),
        ("a list for an object", b"[1]", "not a JSON object"),
        ("NaN for a value", whole.replace(b": 1}", b": NaN}"), "whole numbers"),
        ("a channel left out", whole.replace(b'"1"', b'"2"'), "numbered from 0"),
        ("a channel given twice", whole.replace(b'"T2"', b'"T2", "1": "T1"'), "twice"),
    ):
        yield Sample(f"dataset.json with {title}", "dataset.json", content, cause, model="tumor", beside=beside)


def bad_volumes(folder: Path) -> list[Sample]:
    """Detached headers point at sound voxels in `folder`, so a reader that follows them succeeds."""
    outside = folder / "other.raw"
    outside.write_bytes(SCAN.tobytes("F"))
    return [
        *_in_every_format(),
        *_nifti_headers(),
        *_nrrd_headers(outside),
        *_mha_headers(outside),
        *_tiff_headers(),
        *_unfit_scans(),
        *_labels(),
        *_datasets(),
    ]


def harmless_volumes() -> dict[str, bytes]:
    """By name: odd files that hold `SCAN` all the same."""
    return {
        "UPPER.NII.GZ": gzip.compress(nifti()),
        "nan for air.nii": nifti(np.where(SCAN, SCAN, np.nan)),
        "infinity for air.nrrd": nrrd(np.where(SCAN, SCAN, -np.inf).astype(np.float32)),
        "no offset.nii": nifti(vox_offset=0),
        "padded.nii": nifti() + bytes(512),
        "bzip2.nrrd": nrrd(encoding="bzip2", data=bz2.compress(SCAN.tobytes("F"))),
        "big-endian.mha": mha(SCAN.byteswap(), BinaryDataByteOrderMSB=True),
    }
