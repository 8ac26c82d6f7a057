"""A model's SEG as it goes to an archive, where it is read with no report beside it."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pydicom
from pydicom.uid import generate_uid

from vessel_tumor.imaging.dicom import draft_marks
from vessel_tumor.imaging.dicom.seg_writer import DRAFT_TITLE, LONG_STRING

LONG_TEXT = 10240
HAS_WARNINGS = " (with warnings)"


@dataclass(frozen=True)
class OutgoingSeg:
    content: bytes
    study_uid: str
    series_uid: str
    # The series that it refers to.
    source_uids: list[str]


def outgoing_seg(draft: Path, warnings: Sequence[str], notes: Sequence[str]) -> OutgoingSeg:
    """Return a draft with these sentences in its comments.

    Its UIDs derive from its mask and its sources, so that an archive can say whether it has this result already.
    """
    seg = pydicom.dcmread(draft)
    sources = [str(series.SeriesInstanceUID) for series in seg.ReferencedSeriesSequence]
    segments = [f"{one.SegmentLabel} {one.SegmentAlgorithmName}" for one in seg.SegmentSequence]
    pixels = draft_marks.instance_uid("", seg.PixelData)
    seg.SeriesInstanceUID = generate_uid(entropy_srcs=[*sources, *segments, pixels])
    seg.SOPInstanceUID = draft_marks.instance_uid(seg.SeriesInstanceUID, seg.PixelData)
    seg.file_meta.MediaStorageSOPInstanceUID = seg.SOPInstanceUID
    seg.ImageComments = "\r\n".join([*warnings, *notes])[:LONG_TEXT]
    if warnings:
        seg.SeriesDescription = seg.SeriesDescription[: LONG_STRING - len(HAS_WARNINGS)] + HAS_WARNINGS
    seg.save_as(content := io.BytesIO())
    return OutgoingSeg(content.getvalue(), str(seg.StudyInstanceUID), str(seg.SeriesInstanceUID), sources)


def describes_draft(description: str, task: str) -> bool:
    """Return whether a SEG's series description is that of this task's drafts."""
    return bool(re.match(rf"{DRAFT_TITLE}, {re.escape(task)}([: ]|$)", description))
