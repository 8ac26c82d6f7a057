"""Writing a mask as a DICOM SEG that refers to the frames it was drawn on."""

import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.sr.coding import Code
from pydicom.uid import EnhancedMRImageStorage, MRImageStorage, generate_uid
from pydicom.valuerep import format_number_as_ds
from skimage.color import rgb2lab

from vessel_tumor import __version__
from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom import draft_marks, tags
from vessel_tumor.imaging.dicom.draft_marks import PRODUCT
from vessel_tumor.imaging.dicom.files import datasets
from vessel_tumor.imaging.dicom.records import DicomFile, Series
from vessel_tumor.imaging.formats.header import LPS
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.tasks import Task

BRAIN = Code("12738006", "SCT", "Brain")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
# Viewers list these after the scanner's series.
SERIES_NUMBER = 9000
LONG_STRING = 64
DRAFT_TITLE = "Model draft"

# Present in every SEG, if only empty. A value that does not fit its pattern is left out.
REQUIRED_FIELDS = {
    "PatientName": ".*",
    "PatientID": ".*",
    "PatientBirthDate": r"\d{8}",
    "PatientSex": "[MFO]",
    "StudyDate": r"\d{8}",
    "StudyTime": r"(\d\d){1,2}|\d{6}(\.\d{1,6})?",
    "StudyID": ".{,16}",
    "AccessionNumber": ".*",
    "ReferringPhysicianName": ".*",
    "PositionReferenceIndicator": ".*",
}
# No sequences: scanners and anonymisers often leave their codes incomplete.
OPTIONAL_FIELDS = ("IssuerOfPatientID", "StudyDescription")
LOSS_FIELDS = ("LossyImageCompression", "LossyImageCompressionRatio", "LossyImageCompressionMethod")

# It narrates every object that it builds.
logging.getLogger("highdicom").setLevel(logging.WARNING)


def write_seg(
    path: Path,
    voxels: np.ndarray,
    series: Series,
    task: Task,
    names: Mapping[str, int],
    *,
    model_version: str | None,
    remark: str = "",
) -> str:
    """Write voxels on the series' grid as one segment per name, and return the SOP Instance UID.

    Without a model version, the segments are marked as a person's.
    """
    if series.grid is None:
        raise Refusal(f"Cannot write a SEG for {series}: its frames make no volume.")
    if voxels.shape != series.grid.shape:
        raise ValueError(f"A mask of shape {voxels.shape} does not lie on {series.grid}.")
    files = list(dict.fromkeys(frame.file for frame in series.frames if frame))
    sources = dict(zip(files, datasets(files, pixels=False), strict=True))
    first = sources[files[0]]
    values = list(names.values())
    first_present = next(index for index, frame in enumerate(series.frames) if frame)
    has_frame = _frames_to_store(voxels, values, first_present)
    slices = np.flatnonzero(has_frame.any(axis=1)).tolist()
    kind = "Label" if model_version is None else DRAFT_TITLE
    title = f"{kind}, {task.name}: {remark}" if remark else f"{kind}, {task.name}"
    title = re.sub(r"[\\\s]+", " ", title)[:LONG_STRING]
    seg = hd.seg.Segmentation(
        source_images=[_stand_in(series, series.grid, slices, tags.text(first, "FrameOfReferenceUID"))],
        # One pixel stands for each frame: highdicom would take 13 times the mask's size to pack the real ones.
        pixel_array=has_frame[slices, None, None],
        segmentation_type="BINARY",
        segment_descriptions=[
            _description(number, name, task, model_version, remark) for number, name in enumerate(names, 1)
        ],
        series_instance_uid=generate_uid(),
        series_number=SERIES_NUMBER,
        sop_instance_uid=generate_uid(),
        instance_number=1,
        manufacturer=PRODUCT,
        manufacturer_model_name=PRODUCT,
        software_versions=__version__,
        device_serial_number="0",
        content_label="LABEL" if model_version is None else "MODEL_DRAFT",
        content_description=title,
        series_description=title,
    )
    frame_slices = [
        slices[_source_of(group).ReferencedFrameNumber - 1] for group in seg.PerFrameFunctionalGroupsSequence
    ]
    _store_pixels(seg, voxels, values, frame_slices)
    if model_version is not None:
        _mark_as_draft(seg, task, draft_marks.digests_of(series.grid, (voxels == value for value in values)))
    _refer_to_sources(seg, series, frame_slices, sources)
    _copy_fields(seg, first)
    _set_date(seg, tags.text(first, "TimezoneOffsetFromUTC"))
    seg.save_as(path)
    return str(seg.SOPInstanceUID)


def _item(**fields: Any) -> Dataset:
    item = Dataset()
    for keyword, value in fields.items():
        setattr(item, keyword, value)
    return item


def _decimals(values: np.ndarray) -> list[str]:
    return [format_number_as_ds(round(float(value), 9) + 0.0) for value in values.flat]


def _frames_to_store(voxels: np.ndarray, values: Sequence[int], spare_slice: int) -> np.ndarray:
    """Return whether each slice has a frame for each segment."""
    counts = np.array([[np.count_nonzero(plane == value) for value in values] for plane in voxels.T])
    if counts.sum() != np.count_nonzero(voxels):
        raise ValueError(f"The mask holds values other than {list(values)}, which would be lost.")
    # OHIF fails on a segment that has no frame, and a SEG needs at least one.
    counts[spare_slice, ~counts.any(axis=0)] = 1
    return counts > 0


def _stand_in(series: Series, grid: Grid, slices: Sequence[int], frame_of_reference: str) -> Dataset:
    """Return these slices as one multi-frame image, with one pixel each and no patient.

    Given the real sources, highdicom logs odd names, and fails on absent fields, on geometry that is stated per
    frame, and on several multi-frame files.
    """
    affine = LPS @ grid.affine
    directions = (affine[:3, :2] / grid.spacing[:2]).T
    step = _decimals(np.abs(np.cross(*directions) @ affine[:3, 2:3]))
    measures = _item(PixelSpacing=_decimals(grid.spacing[1::-1]), SliceThickness=step, SpacingBetweenSlices=step)
    orientation = _item(ImageOrientationPatient=_decimals(directions))
    positions = (_item(ImagePositionPatient=_decimals(affine[:3] @ (0, 0, index, 1))) for index in slices)
    return _item(
        **dict.fromkeys(REQUIRED_FIELDS),
        SOPClassUID=EnhancedMRImageStorage,
        SOPInstanceUID=generate_uid(),
        StudyInstanceUID=series.study_uid,
        SeriesInstanceUID=series.uid,
        FrameOfReferenceUID=frame_of_reference or generate_uid(entropy_srcs=[series.uid]),
        Columns=1,
        Rows=1,
        NumberOfFrames=len(slices),
        SharedFunctionalGroupsSequence=[
            _item(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])
        ],
        PerFrameFunctionalGroupsSequence=[_item(PlanePositionSequence=[position]) for position in positions],
    )


def _description(
    number: int, name: str, task: Task, model_version: str | None, remark: str
) -> hd.seg.SegmentDescription:
    algorithm = None
    if model_version is not None:
        algorithm = hd.AlgorithmIdentificationSequence(
            f"{PRODUCT} {task.name}", ARTIFICIAL_INTELLIGENCE, model_version[:LONG_STRING]
        )
    segment = hd.seg.SegmentDescription(
        segment_number=number,
        segment_label=name,
        segmented_property_category=Code(*task.category),
        segmented_property_type=Code(*task.codes[name]),
        algorithm_type="MANUAL" if algorithm is None else "AUTOMATIC",
        algorithm_identification=algorithm,
        anatomic_regions=[BRAIN],
    )
    colour = rgb2lab(np.array([*bytes.fromhex(task.colours[name][1:])]) / 255).tolist()
    segment.RecommendedDisplayCIELabValue = list(hd.color.CIELabColor(*colour).value)
    if remark:
        segment.SegmentDescription = remark
    return segment


def _source_of(group: Dataset) -> Dataset:
    return group.DerivationImageSequence[0].SourceImageSequence[0]


def _store_pixels(seg: Dataset, voxels: np.ndarray, values: Sequence[int], frame_slices: Sequence[int]) -> None:
    frames = [
        (index, values[group.SegmentIdentificationSequence[0].ReferencedSegmentNumber - 1])
        for index, group in zip(frame_slices, seg.PerFrameFunctionalGroupsSequence, strict=True)
    ]
    # Frames follow each other bit by bit, and any eight fill whole bytes.
    batches = (frames[start : start + 8] for start in range(0, len(frames), 8))
    planes = (np.array([value == voxels.T[index] for index, value in batch]) for batch in batches)
    packed = b"".join(np.packbits(batch, bitorder="little").tobytes() for batch in planes)
    seg.PixelData = packed + bytes(len(packed) % 2)
    seg.Columns, seg.Rows = voxels.shape[:2]
    seg.SegmentsOverlap = "NO"


def _mark_as_draft(seg: Dataset, task: Task, digests: str) -> None:
    for segment in seg.SegmentSequence:
        segment.SegmentAlgorithmName = draft_marks.algorithm_name(task.name, digests)
    seg.SOPInstanceUID = draft_marks.instance_uid(seg.SeriesInstanceUID, seg.PixelData)
    seg.file_meta.MediaStorageSOPInstanceUID = seg.SOPInstanceUID


def _series_reference(series: Series, classes: Mapping[str, str]) -> Dataset:
    """Return the item that names a stored series, and those of its images that are in `classes`."""
    used = dict.fromkeys(frame.instance_uid for frame in series.frames if frame and frame.instance_uid in classes)
    images = [_item(ReferencedSOPClassUID=classes[image], ReferencedSOPInstanceUID=image) for image in used]
    return _item(SeriesInstanceUID=series.uid, ReferencedInstanceSequence=images)


def _refer_to_sources(
    seg: Dataset, series: Series, frame_slices: Sequence[int], sources: Mapping[DicomFile, Dataset]
) -> None:
    """Replace each reference to the stand-in."""
    classes = {
        frame.instance_uid: sources[frame.file].get("SOPClassUID") or MRImageStorage for frame in series.frames if frame
    }
    del seg.SourceImageSequence
    seg.ReferencedSeriesSequence = [_series_reference(stored, classes) for stored in series.slabs or [series]]
    for index, group in zip(frame_slices, seg.PerFrameFunctionalGroupsSequence, strict=True):
        reference, frame = _source_of(group), series.frames[index]
        if frame is None:
            # Empty, not absent: OHIF would then guess the slice from the frame's number.
            group.DerivationImageSequence = []
            continue
        reference.ReferencedSOPClassUID = classes[frame.instance_uid]
        reference.ReferencedSOPInstanceUID = frame.instance_uid
        reference.ReferencedFrameNumber = frame.index + 1
        if "PerFrameFunctionalGroupsSequence" not in sources[frame.file]:
            del reference.ReferencedFrameNumber


def _copy_fields(seg: Dataset, source: Dataset) -> None:
    seg.SpecificCharacterSet = "ISO_IR 192"
    lossy = LOSS_FIELDS if source.get("LossyImageCompression") == "01" else ()
    for keyword in (*REQUIRED_FIELDS, *OPTIONAL_FIELDS, *lossy):
        # As text, because a name otherwise keeps the bytes of its old character set.
        text = "\\".join(tags.texts(source, keyword))
        if text and re.fullmatch(REQUIRED_FIELDS.get(keyword, ".*"), text):
            seg.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.IGNORE))


def _set_date(seg: Dataset, source_offset: str) -> None:
    """Date the SEG now.

    One offset covers every time in the object, the study's included, so the source's comes first.
    """
    now = datetime.now().astimezone()
    with suppress(ValueError):
        now = now.astimezone(datetime.strptime(source_offset, "%z").tzinfo)
    seg.ContentDate = seg.SeriesDate = f"{now:%Y%m%d}"
    seg.ContentTime = seg.SeriesTime = f"{now:%H%M%S.%f}"
    seg.TimezoneOffsetFromUTC = f"{now:%z}"
