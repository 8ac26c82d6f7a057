"""Reading any tool's DICOM SEG onto the voxels of the series it was drawn on."""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.encaps import generate_pixel_data_frame
from pydicom.sr.coding import snomed_mapping

from vessel_tumor.errors import Refusal, TooLarge
from vessel_tumor.imaging.dicom import tags
from vessel_tumor.imaging.dicom.files import datasets, reading
from vessel_tumor.imaging.dicom.pixels import stored_planes
from vessel_tumor.imaging.dicom.records import DicomFile, Series
from vessel_tumor.imaging.dicom.tags import FrameTags
from vessel_tumor.imaging.formats import MOST_VOXELS
from vessel_tumor.imaging.formats.header import LPS, affine_of
from vessel_tumor.imaging.geometry import ROUNDING_VOXELS, Grid
from vessel_tumor.imaging.legends import MOST_SEGMENTS

MOST_FRAMES = 20_000
MOST_FRAME_PIXELS = 4096 * 4096
BITS = {"BINARY": (1, 8), "FRACTIONAL": (8,), "LABELMAP": (8, 16)}
BACKGROUND = ("125040", "DCM")
DEFLATED_FRAMES = "1.2.840.10008.1.2.8.1"
UNCOMPRESSED = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)


@dataclass(frozen=True, eq=False)
class SegSegment:
    label: str
    description: str
    # The value and scheme of its property type.
    code: tuple[str, str] | None
    # On the series' grid. None if it has no voxels.
    mask: np.ndarray | None


@dataclass(frozen=True)
class _Placement:
    """Where a frame lies. Each field is ordered as the frame's columns, rows and normal."""

    # The series' axes that they run along.
    axes: tuple[int, ...]
    signs: tuple[int, ...]
    # The series' indices of the first pixel.
    start: tuple[int, ...]


def read_seg(file: DicomFile, series: Series) -> list[SegSegment]:
    """Read every segment that the file lists, in its order.

    Voxels are located by world coordinates, never interpolated.
    """
    if series.grid is None:
        raise Refusal(f"Cannot read a SEG of {series}: its frames make no volume.")
    (seg,) = datasets([file], pixels=True)
    (source,) = datasets([next(frame.file for frame in series.frames if frame)], pixels=False)
    with reading(file):
        _require_sound_header(seg)
        frames = tags.frames_of(seg)
        placements = _place_frames(seg, frames, series, series.grid, source)
        described = _described_segments(seg)
        masks = _masks(seg, frames, placements, series.grid, described)
        return [_segment(item, masks.get(number)) for number, item in described.items() if item is not None]


def _segment(item: Dataset, mask: np.ndarray | None) -> SegSegment:
    return SegSegment(tags.text(item, "SegmentLabel"), tags.text(item, "SegmentDescription"), _code(item), mask)


def _code(segment: Dataset) -> tuple[str, str] | None:
    item = next(iter(tags.items(segment, "SegmentedPropertyTypeCodeSequence")), Dataset())
    value = tags.text(item, "CodeValue") or tags.text(item, "LongCodeValue")
    scheme = tags.text(item, "CodingSchemeDesignator")
    if scheme in ("SRT", "SNM3", "99SDM") and value in snomed_mapping["SRT"]:
        return snomed_mapping["SRT"][value], "SCT"
    return (value, scheme) if value and scheme else None


def _affine(frame: FrameTags) -> np.ndarray:
    position, orientation, spacing = frame.position, frame.orientation, frame.spacing
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2):
        raise Refusal("it does not say where its frames lie")
    across, down = np.reshape(orientation, (2, 3))
    axes = np.column_stack([across, down, np.cross(across, down)]) * (*spacing[::-1], tags.step_mm(frame) or 1)
    return LPS @ affine_of(axes, np.array(position))


def _references(frame: FrameTags) -> Iterator[tuple[str, int | None]]:
    """Yield each source instance, with the index of its frame. None stands for all of its frames."""
    for image in tags.source_images(frame):
        for number in tags.numbers(image, "ReferencedFrameNumber") or [0]:
            yield tags.text(image, "ReferencedSOPInstanceUID"), int(number) - 1 if number else None


def _require_sound_header(seg: Dataset) -> None:
    if seg.get("Modality") != "SEG":
        raise Refusal("it is not a DICOM segmentation")
    if seg.BitsAllocated not in BITS.get(seg.SegmentationType, ()):
        raise Refusal(f"its type, {seg.SegmentationType} with {seg.BitsAllocated} bits, is not supported")
    frames = int(seg.NumberOfFrames)
    _require_within(frames, MOST_FRAMES, "frames")
    _require_within(frames * seg.Rows * seg.Columns, MOST_VOXELS, "pixels")
    _require_within(seg.Rows * seg.Columns, MOST_FRAME_PIXELS, "pixels in a frame")
    _require_within(len(seg.SegmentSequence), MOST_SEGMENTS, "segments")
    if not frames or len(seg.PerFrameFunctionalGroupsSequence) != frames:
        raise Refusal(f"it has {frames} frames and describes {len(seg.PerFrameFunctionalGroupsSequence)}")


def _require_within(count: int, limit: int, things: str) -> None:
    if count > limit:
        raise TooLarge(f"it has {count:,} {things}; the limit is {limit:,}")


def _described_segments(seg: Dataset) -> dict[int, Dataset | None]:
    """Return the segments' descriptions by number. A label map's background is None."""
    described: dict[int, Dataset | None] = {int(item.SegmentNumber): item for item in seg.SegmentSequence}
    if len(described) != len(seg.SegmentSequence):
        raise Refusal("two of its segments have the same number")
    if seg.SegmentationType != "LABELMAP":
        return described
    backgrounds = [int(item.SegmentNumber) for item in seg.SegmentSequence if _code(item) == BACKGROUND]
    if seg.get("PixelPaddingValue") is not None:
        backgrounds.append(seg.PixelPaddingValue)
    return described | dict.fromkeys(backgrounds or [0])


def _place_frames(
    seg: Dataset, frames: Sequence[FrameTags], series: Series, grid: Grid, source: Dataset
) -> list[_Placement]:
    """Return where each frame lies on the series' grid. Raise if the SEG does not fit the series."""
    affines = [_affine(frame) for frame in frames]
    both = f"it has {_extent(seg, affines)}, and {series} has {grid}"
    if not _was_drawn_on(seg, series):
        raise Refusal(f"it belongs to another scan: {both}")
    to_index = np.linalg.inv(grid.affine)
    candidates = (_place_frame(to_index @ affine, seg.Columns, seg.Rows) for affine in affines)
    placements = [placement for placement in candidates if placement]
    if len(placements) < len(frames) or _skips_slices(seg, frames[0], placements, grid, source):
        raise Refusal(f"it does not lie on its scan's voxels: {both}")
    if tags.saved_in_ohif(seg):
        _require_viewer_order(frames, placements, series)
    _require_agreeing_references(frames, placements, series)
    return placements


def _extent(seg: Dataset, affines: Sequence[np.ndarray]) -> Grid:
    """Return the box that the frames span."""
    first = Grid((seg.Columns, seg.Rows, 1), affines[0])
    heights = np.linalg.inv(first.affine)[2] @ np.array(affines)[:, :, 3].T
    return Grid((*first.shape[:2], round(np.ptp(heights)) + 1), affines[heights.argmin()])


def _was_drawn_on(seg: Dataset, series: Series) -> bool:
    """Return whether the SEG's UIDs name the series.

    Geometry cannot tell: scans that were resampled to one template all share it.
    """
    named = {item.get("SeriesInstanceUID") for item in seg.get("ReferencedSeriesSequence") or ()} - {None, ""}
    if named:
        return any(one.uid in named for one in series.slabs or [series])
    return seg.get("StudyInstanceUID") == series.study_uid and (
        tags.text(seg, "FrameOfReferenceUID") == series.reference_uid
    )


def _place_frame(frame_to_index: np.ndarray, columns: int, rows: int) -> _Placement | None:
    """Return where a frame lies, or None unless each pixel's centre is a voxel's centre."""
    exact = frame_to_index[:3, [0, 1, 3]]
    whole = np.rint(exact)
    steps = np.abs(whole[:, :2])
    # The far corners lie one pixel outside, so that the size of a single row or column is checked too.
    corners = np.array([(0, 0, 1), (columns, 0, 1), (0, rows, 1), (columns, rows, 1)]).T
    on_lattice = np.abs((exact - whole) @ corners).max() <= ROUNDING_VOXELS
    if not on_lattice or (steps.sum(axis=0) != 1).any() or steps.sum(axis=1).max() != 1:
        return None
    axes = [*steps.argmax(axis=0).tolist(), int(steps.sum(axis=1).argmin())]
    return _Placement(tuple(axes), (*map(int, whole[:, :2].sum(axis=0)), 1), tuple(map(int, whole[axes, 2])))


def _skips_slices(
    seg: Dataset, frame: FrameTags, placements: Sequence[_Placement], grid: Grid, source: Dataset
) -> bool:
    """Return whether it has thicker slices than the scan. Their centres may coincide, and would give a striped mask."""
    step = tags.step_mm(frame)
    slices = {placement.start[2] for placement in placements}
    if step < 1.5 * grid.spacing[placements[0].axes[2]] or any(index + 1 in slices for index in slices):
        return False
    # Tools copy the step from a source whose slices overlap, and dcmjs may measure it across a missing slice.
    return not (np.isclose(step, tags.step_mm(tags.frames_of(source)[0])) or tags.saved_in_ohif(seg))


def _places_in_viewer(series: Series) -> dict[int, int]:
    """Return each slice's place in OHIF's stack, from 1. Empty if the instance numbers leave that open."""
    images = {
        tags.text(header, "SOPInstanceUID"): (
            tags.whole(header, "InstanceNumber") or 0,
            tags.whole(header, "NumberOfFrames") or 1,
        )
        for header in datasets(series.files, pixels=False)
        if "Rows" in header
    }
    if len({number for number, _ in images.values()}) < len(images):
        return {}
    shown = [(name, index) for name in sorted(images, key=images.__getitem__) for index in range(images[name][1])]
    places = {frame: place for place, frame in enumerate(shown, 1)}
    return {at: places[frame.instance_uid, frame.index] for at, frame in enumerate(series.frames) if frame}


def _require_viewer_order(frames: Sequence[FrameTags], placements: Sequence[_Placement], series: Series) -> None:
    """Raise if OHIF may have exported the slices out of order.

    OHIF hands dcmjs its slices by instance number, and dcmjs takes them to descend along their normal.
    Where these orders differ, the build in MONAI Label 0.8.5 gives each frame another slice's position and
    reference. The file does not say whether a mended build wrote it, so it cannot be put right.
    """
    places = _places_in_viewer(series)
    for frame, placement in zip(frames, placements, strict=True):
        stated = tags.numbers(frame["FrameContentSequence"], "DimensionIndexValues")[1:]
        if stated != (places.get(placement.start[2]),):
            raise Refusal(
                f"some versions of OHIF export the slices of {series} in the wrong order, and the file does not say "
                "which version wrote it. Save the label from this app's labelling mode, or from 3D Slicer"
            )


def _require_agreeing_references(frames: Sequence[FrameTags], placements: Sequence[_Placement], series: Series) -> None:
    slices: dict[tuple[str, int | None], set[int]] = defaultdict(set)
    for index, source in enumerate(series.frames):
        if source:
            slices[source.instance_uid, source.index].add(index)
            slices[source.instance_uid, None].add(index)
    for frame, placement in zip(frames, placements, strict=True):
        referred = {index for reference in _references(frame) for index in slices[reference]}
        if referred and placement.axes[2] == 2 and placement.start[2] not in referred:
            raise Refusal(
                f"a frame lies on slice {placement.start[2] + 1} of {series} but refers to slice {min(referred) + 1}"
            )


def _masks(
    seg: Dataset,
    frames: Sequence[FrameTags],
    placements: Sequence[_Placement],
    grid: Grid,
    described: Mapping[int, Dataset | None],
) -> dict[int, np.ndarray]:
    masks: dict[int, np.ndarray] = {}
    taken = set()
    for index, number, plane in _segment_planes(seg, frames, described):
        placement = placements[index]
        if (number, placement) in taken:
            raise Refusal(f"segment {number} has two frames in one place")
        taken.add((number, placement))
        if number not in masks:
            _require_within((len(masks) + 1) * int(np.prod(grid.shape)), MOST_VOXELS, "voxels in its segments' masks")
            masks[number] = np.zeros(grid.shape, bool, order="F")
        if not _paint(masks[number], plane, placement):
            extent = _extent(seg, [_affine(frame) for frame in frames])
            raise Refusal(f"it marks voxels outside its scan: it has {extent}, and the scan has {grid}")
    return masks


def _segment_planes(
    seg: Dataset, frames: Sequence[FrameTags], described: Mapping[int, Dataset | None]
) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield a frame's index, a segment's number and its pixels there, for each segment that has some."""
    least = _threshold(seg)
    for index, (frame, plane) in enumerate(zip(frames, _planes(seg), strict=True)):
        if seg.SegmentationType == "LABELMAP":
            numbers = np.flatnonzero(np.bincount(plane.ravel())).tolist()
        else:
            numbers = [int(frame["SegmentIdentificationSequence"].ReferencedSegmentNumber)]
        for number in numbers:
            if number not in described:
                raise Refusal(f"it holds segment {number} but does not describe it")
            if described[number] is not None:
                pixels = plane == number if seg.SegmentationType == "LABELMAP" else plane >= least
                if pixels.any():
                    yield index, number, pixels


def _threshold(seg: Dataset) -> int:
    """Return the lowest stored value that counts as inside a segment."""
    if seg.SegmentationType != "FRACTIONAL":
        return 1
    half = (int(seg.MaximumFractionalValue) + 1) // 2
    if half < 1:
        raise Refusal("its fractions have no scale")
    if half == 1 or any(plane.max() > 1 for plane in _planes(seg)):
        return half
    # dcmjs calls its 0 and 1 fractions of 255 in order to compress them.
    if not tags.saved_in_ohif(seg) and any(plane.any() for plane in _planes(seg)):
        raise Refusal(f"its fractions of {seg.MaximumFractionalValue} are all 0 or 1, which may mean a mask or none")
    return 1


def _paint(mask: np.ndarray, plane: np.ndarray, placement: _Placement) -> bool:
    """Paint a frame into the mask, and return whether all of its marked pixels lie inside."""
    target, pixels = mask.transpose(placement.axes), plane.T[..., None]
    signs, sizes = np.array(placement.signs), np.array(pixels.shape)
    pixels = np.flip(pixels, tuple(np.flatnonzero(signs < 0)))
    start = np.where(signs < 0, placement.start - sizes + 1, placement.start)
    low, high = np.clip(start, 0, target.shape), np.clip(start + sizes, 0, target.shape)
    if (high <= low).any():
        return False
    inside = pixels[tuple(map(slice, low - start, high - start))]
    target[tuple(map(slice, low, high))] |= inside
    return np.count_nonzero(inside) == np.count_nonzero(plane)


def _planes(seg: Dataset) -> Iterator[np.ndarray]:
    """Yield each frame as (row, column). One at a time, because a whole binary SEG unpacks to eight times its size."""
    syntax = seg.file_meta.TransferSyntaxUID
    shape = (seg.Rows, seg.Columns)
    count = int(seg.NumberOfFrames)
    bits = seg.BitsAllocated
    kind = np.dtype("<u2" if bits == 16 else "u1")
    # With a bound on its output, a decoder cannot be made to fill the memory.
    room = (seg.Rows * seg.Columns + 1) * kind.itemsize
    if syntax in UNCOMPRESSED:
        yield from _unpack_frames(seg.PixelData, count, shape, bits)
    elif syntax == DEFLATED_FRAMES:
        for encoded in generate_pixel_data_frame(seg.PixelData, count):
            yield from _unpack_frames(zlib.decompressobj(-zlib.MAX_WBITS).decompress(encoded, room), 1, shape, bits)
    elif syntax == uid.RLELossless:
        for encoded in generate_pixel_data_frame(seg.PixelData, count):
            decoded = imagecodecs.dicomrle_decode(encoded, kind, out=room)
            # Single bits are encoded either packed or as a byte each.
            is_packed = len(decoded) < seg.Rows * seg.Columns
            yield from _unpack_frames(decoded, 1, shape, bits if is_packed else 8 * kind.itemsize)
    elif bits > 1:
        yield from stored_planes(seg)
    else:
        raise Refusal(f"its encoding ({syntax.name[:64]}) is not supported for single bits; export it uncompressed")


def _unpack_frames(data: bytes | bytearray, count: int, shape: tuple[int, int], bits: int) -> Iterator[np.ndarray]:
    size = shape[0] * shape[1]
    # Frames follow each other bit by bit, but some writers start each on a byte. The length may be padded to even.
    strides = (size * bits, -(-size * bits // 8) * 8)
    stride = next((stride for stride in strides if 0 <= len(data) - -(-count * stride // 8) <= 1), None)
    if stride is None:
        raise Refusal("its pixel data is cut short, or does not fit its header")
    for index in range(count):
        first, skipped = divmod(index * stride, 8)
        if bits == 1:
            packed = np.frombuffer(data, np.uint8, (skipped + size + 7) // 8, first)
            yield np.unpackbits(packed, bitorder="little")[skipped : skipped + size].reshape(shape)
        else:
            yield np.frombuffer(data, f"<u{bits // 8}", size, first).reshape(shape)
