"""An image file's frames as numbers. pydicom 2 has no decoders of its own for the JPEG family."""

from collections.abc import Callable, Iterator
from typing import Any

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_pixel_data_frame

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom import tags
from vessel_tumor.imaging.dicom.tags import FrameTags

_HIGH_THROUGHPUT_JPEG_2000 = tuple(f"1.2.840.10008.1.2.4.{variant}" for variant in (201, 202, 203))
_END_OF_IMAGE = b"\xff\xd9"


def _decode_jpeg(data: bytes, out: Any) -> np.ndarray:
    # libjpeg makes up the rest of a stream that ends early.
    if _END_OF_IMAGE not in data[-16:] and not data.rstrip(b"\x00\xff").endswith(_END_OF_IMAGE):
        raise Refusal("its compressed pixels are cut short")
    return imagecodecs.jpeg8_decode(data, out=out)


_DECODERS: dict[str, Callable[..., np.ndarray]] = {
    **dict.fromkeys(
        (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLosslessP14, uid.JPEGLosslessSV1), _decode_jpeg
    ),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, imagecodecs.jpegls_decode),
    **dict.fromkeys((uid.JPEG2000Lossless, uid.JPEG2000, *_HIGH_THROUGHPUT_JPEG_2000), imagecodecs.jpeg2k_decode),
}


def _decode_frames(dataset: Dataset) -> Iterator[np.ndarray]:
    syntax, shape = dataset.file_meta.TransferSyntaxUID, (dataset.Rows, dataset.Columns)
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        yield from dataset.pixel_array.reshape(-1, *shape)
    elif syntax in _DECODERS:
        for data in generate_pixel_data_frame(dataset.PixelData, tags.whole(dataset, "NumberOfFrames") or 1):
            # A buffer of the header's size stops a stream that claims more.
            plane = _DECODERS[syntax](data, out=bytearray(shape[0] * shape[1] * dataset.BitsAllocated // 8))
            if plane.shape != shape:
                raise Refusal("its compressed pixels do not match its rows and columns")
            yield plane
    else:
        raise Refusal(f"its compression ({syntax.name[:64]}) is not supported; export it uncompressed")


def stored_planes(dataset: Dataset) -> Iterator[np.ndarray]:
    """Yield each frame as (row, column), without the unused high bits, which may hold an overlay or lack the sign."""
    if (tags.whole(dataset, "SamplesPerPixel") or 1) != 1:
        raise Refusal("its pixels are colours")
    if dataset.BitsAllocated not in (8, 16, 32, 64):
        raise Refusal("its pixels do not have 8, 16, 32 or 64 bits")
    for plane in _decode_frames(dataset):
        if plane.dtype.kind == "f":
            yield np.nan_to_num(plane, posinf=0, neginf=0)
            continue
        kind = np.dtype(f"{'i' if dataset.PixelRepresentation else 'u'}{dataset.BitsAllocated // 8}")
        unused = max(dataset.BitsAllocated - (tags.whole(dataset, "BitsStored") or dataset.BitsAllocated), 0)
        yield plane.astype(kind) << unused >> unused


def rescale(plane: np.ndarray, frame: FrameTags) -> np.ndarray:
    """Apply a frame's rescale slope and intercept to its stored values."""
    scale = frame["PixelValueTransformationSequence"]
    slope, intercept = tags.number(scale, "RescaleSlope") or 1, tags.number(scale, "RescaleIntercept") or 0
    return plane if (slope, intercept) == (1, 0) else plane * np.float64(slope) + intercept
