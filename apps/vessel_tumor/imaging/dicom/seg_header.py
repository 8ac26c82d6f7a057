"""What a SEG's header says of its source, its place, its date and its maker. It holds no patient field."""

import re
from collections.abc import Sequence
from datetime import MAXYEAR, MINYEAR, datetime

import numpy as np
from pydicom import Dataset, uid

from vessel_tumor.imaging.dicom import draft_marks, tags
from vessel_tumor.imaging.dicom.tags import FrameTags

LABEL_MAP_SEGMENTATION_STORAGE = "1.2.840.10008.5.1.4.1.1.66.7"
SEG_CLASSES = (uid.SegmentationStorage, LABEL_MAP_SEGMENTATION_STORAGE)
# Enough to find its series. Reading it checks every frame.
_SAMPLED_FRAMES = 8
_LPS_TO_RAS = (-1, -1, 1)


def _made_at(dataset: Dataset) -> datetime | None:
    zone = "+0000" if tags.saved_in_ohif(dataset) else tags.text(dataset, "TimezoneOffsetFromUTC")
    for event in ("Content", "Series"):
        day, time = (re.sub(r"[^\d.]", "", tags.text(dataset, event + part)) for part in ("Date", "Time"))
        seconds, _, fraction = time.partition(".")
        stamp = f"{day.replace('.', '')}T{seconds:0<6}.{fraction:0<6}"
        if re.fullmatch(r"[+-]?\d{4}", zone):
            stamp += zone.rjust(5, "+")
        try:
            made = datetime.fromisoformat(stamp)
        except ValueError:
            continue
        # Anonymisers write the first or the last day that there is, to which no time zone can be applied.
        if MINYEAR < made.year < MAXYEAR:
            return made
    return None


def _sample_frames(frames: Sequence[FrameTags]) -> list[FrameTags]:
    """Return frames from one end of the volume to the other."""
    ordered = sorted(frames, key=lambda frame: _height(_landmarks(frame)))
    picks = np.linspace(0, len(ordered) - 1, min(len(ordered), _SAMPLED_FRAMES))
    return [ordered[round(pick)] for pick in picks]


def _height(landmarks: np.ndarray) -> float:
    return float(np.linalg.det([*(landmarks[1:3] - landmarks[0]), landmarks[0]])) if landmarks.size else 0


def _landmarks(frame: FrameTags) -> np.ndarray:
    """Return the four points that `Seg.landmarks` describes, or none if the frame does not say where it lies."""
    position, orientation, spacing = frame.position, frame.orientation, frame.spacing
    if (len(position), len(orientation), len(spacing)) != (3, 6, 2):
        return np.empty((0, 3))
    steps = np.reshape(orientation, (2, 3)) * np.reshape(spacing[::-1], (2, 1))
    size = [tags.whole(frame.dataset, keyword) or 1 for keyword in ("Columns", "Rows")]
    points = (position + np.array([(0, 0), (1, 0), (0, 1), size]) @ steps) * _LPS_TO_RAS
    return points if np.isfinite(points).all() else np.empty((0, 3))


def _is_as_written(dataset: Dataset, digests: str) -> bool:
    """Return whether a draft is the very file that this app wrote. One without digests is taken at its word."""
    if tags.text(dataset, "ManufacturerModelName") != draft_marks.PRODUCT:
        return False
    if not digests:
        return True
    expected = draft_marks.instance_uid(tags.text(dataset, "SeriesInstanceUID"), dataset.PixelData)
    return tags.text(dataset, "SOPInstanceUID") == expected


def _origin_fields(dataset: Dataset) -> dict[str, object]:
    segments = tags.items(dataset, "SegmentSequence")
    # A label map describes its background as a segment, which nobody drew.
    kinds = {tags.text(one, "SegmentAlgorithmType") for one in segments if not _is_background(dataset, one)}
    by_model = kinds == {"AUTOMATIC"} and not tags.saved_in_ohif(dataset)
    marks = {draft_marks.digests_in(tags.text(one, "SegmentAlgorithmName")) for one in segments} - {None}
    digests = max(filter(None, marks), default="")
    return {
        "by_model": by_model,
        "resaved_draft": by_model and bool(marks) and not _is_as_written(dataset, digests),
        "draft_digests": digests if marks else None,
    }


def _is_background(dataset: Dataset, segment: Dataset) -> bool:
    if tags.text(dataset, "SegmentationType") != "LABELMAP":
        return False
    return tags.whole(segment, "SegmentNumber") == (tags.whole(dataset, "PixelPaddingValue") or 0)


def seg_fields(dataset: Dataset) -> dict[str, object]:
    """Return the fields of a `SegHeader`."""
    named = (tags.text(series, "SeriesInstanceUID") for series in tags.items(dataset, "ReferencedSeriesSequence"))
    source_uid, *further = dict.fromkeys(filter(None, named)) or [""]
    frames = _sample_frames(tags.frames_of(dataset))
    images = [image for frame in frames for image in tags.source_images(frame)[:1]]
    images = images or tags.items(dataset, "SourceImageSequence")[:_SAMPLED_FRAMES]
    return _origin_fields(dataset) | {
        "source_uid": source_uid,
        "further_source_uids": further,
        "source_images": sorted({tags.text(image, "ReferencedSOPInstanceUID") for image in images} - {""}),
        "landmarks": [point for frame in frames for point in _landmarks(frame).tolist()],
        "step_mm": tags.step_mm(frames[0]),
        "made_at": _made_at(dataset),
    }
