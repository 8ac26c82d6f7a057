"""What only the pixels can tell: whether images are copies of each other, and whether a series is a mask."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom import pixels, tags
from vessel_tumor.imaging.dicom.files import datasets, reading
from vessel_tumor.imaging.dicom.records import DicomFile, Frame
from vessel_tumor.imaging.dicom.tags import FrameTags

# A scan has hundreds.
MOST_MASK_LEVELS = 8
# The studies are sorted into series again whenever a file arrives.
_REMEMBERED_ANSWERS = 1 << 14


def _read_frames(frames: Iterable[Frame]) -> Iterator[tuple[Frame, np.ndarray, FrameTags]]:
    """Yield each frame with its stored values and its tags, reading each file once."""
    wanted: dict[DicomFile, dict[int, Frame]] = defaultdict(dict)
    for frame in frames:
        wanted[frame.file][frame.index] = frame
    for (file, by_index), dataset in zip(wanted.items(), datasets(wanted, pixels=True), strict=True):
        with reading(file):
            planes = zip(pixels.stored_planes(dataset), tags.frames_of(dataset), strict=True)
            for index, (plane, frame_tags) in enumerate(planes):
                if index in by_index:
                    yield by_index[index], plane, frame_tags


def are_copies(groups: Sequence[Sequence[Frame]]) -> bool:
    """Return whether the frames of each group have the same values."""
    digests = {
        frame: hashlib.sha256(pixels.rescale(plane, frame_tags).astype(np.float64).tobytes()).digest()
        for frame, plane, frame_tags in _read_frames(frame for group in groups for frame in group)
    }
    return all(len({digests.get(frame) for frame in group}) == 1 for group in groups)


def _modification_times(frames: Iterable[Frame]) -> tuple[int, ...]:
    """Return what changes when one of the frames' files does."""
    stamps = []
    for path in dict.fromkeys(frame.file.path for frame in frames):
        with reading(DicomFile(path)):
            stamps.append(path.stat().st_mtime_ns)
    return tuple(stamps)


@lru_cache(_REMEMBERED_ANSWERS)
def _remembered_as_copies(frames: tuple[Frame, ...], _: tuple[int, ...]) -> bool:
    return are_copies([frames])


def look_like_copies(frames: Sequence[Frame]) -> bool:
    """Return whether the frames have the same values; False if one cannot be read."""
    try:
        return _remembered_as_copies(tuple(frames), _modification_times(frames))
    except Refusal:
        return False


@lru_cache(_REMEMBERED_ANSWERS)
def _has_few_levels(frames: tuple[Frame, ...], _: tuple[int, ...]) -> bool:
    levels: set[float] = set()
    for _frame, plane, _tags in _read_frames(frames):
        levels.update(np.unique(plane)[: MOST_MASK_LEVELS + 1].tolist())
        if len(levels) > MOST_MASK_LEVELS:
            return False
    return True


def is_mask(frames: Sequence[Frame]) -> bool:
    """Return whether a volume holds only a few values; False if it cannot be read. Of a scan, one slice tells."""
    middle = len(frames) // 2
    samples = (tuple(frames[middle : middle + 1]), tuple(frames))
    try:
        return all(_has_few_levels(sample, _modification_times(sample)) for sample in samples)
    except Refusal:
        return False
