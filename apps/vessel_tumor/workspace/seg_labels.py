"""DICOM segmentation objects as labels, and labels as segmentation objects."""

from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.dicom.records import DicomFile, Seg
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.labels import Label, classes_of, meaning_of
from vessel_tumor.workspace.cases import Case, View

SEG_EXTENSION = ".dcm"
MODELS_DRAFT = "It is a model's draft, not a person's label."


def label_of_seg(case: Case, seg: Seg) -> Label:
    """A segment's name decides its class or, where that names none, its code."""
    from vessel_tumor.imaging.dicom.seg_reader import read_seg

    task = case.task
    drawn_on = {name: source.series for name, source in case.sequences.items() if source.series}
    sequence = next((name for name, series in drawn_on.items() if series.uid == seg.source_uid), None)
    if not sequence:
        raise Refusal(f"The segmentation was not drawn on a series that {case.id} uses.")
    by_code = {code[:2]: name for name, code in task.codes.items()}
    masks = [
        (meaning_of(task, one.label) or by_code.get(one.code or ("", "")) or one.label, one.mask)
        for one in read_seg(seg.file, drawn_on[sequence])
    ]
    grid = case.grids[sequence]
    classes = classes_of(task, masks, grid.shape)
    if not classes.any() and not (task.can_be_empty and any(meaning_of(task, name) for name, _ in masks)):
        raise Refusal("The segmentation is empty.")
    return Label(task, Volume(classes, grid), sequence)


def require_by_a_person(seg: Seg) -> None:
    if seg.by_model:
        raise Refusal(MODELS_DRAFT)


def repeats_a_draft(case: Case, seg: Seg, label: Label) -> bool:
    """A viewer that saves a model's segmentation again may call it a person's."""
    for draft in case.study.segs if case.study else ():
        if draft.by_model and draft.source_uid == seg.source_uid:
            try:
                if np.array_equal(label_of_seg(case, draft).volume.voxels, label.volume.voxels):
                    return True
            except Refusal:
                continue
    return False


def seg_in(path: Path) -> Seg:
    from vessel_tumor.imaging.dicom.instances import instances_in
    from vessel_tumor.imaging.dicom.series import assemble

    contents = assemble((path, instance) for instance in instances_in(path))
    if len(contents.segs) != 1:
        reasons = dict(contents.skipped).get(DicomFile(path), "")
        raise Refusal(f"The file is not a DICOM segmentation object. {reasons}".strip())
    return contents.segs[0]


def is_own_draft(path: Path) -> bool:
    from pydicom import dcmread

    from vessel_tumor.imaging.dicom.seg_writer import PRODUCT

    return seg_in(path).by_model and dcmread(path, stop_before_pixels=True).get("ManufacturerModelName") == PRODUCT


def require_dicom(view: View) -> None:
    if not view.source.series:
        raise Refusal(f"A DICOM SEG refers to its scan's DICOM files, and {view.case.id} did not come as DICOM.")


def write_label_as_seg(path: Path, view: View, label: Label) -> str:
    """Returns the object's UID. The label lies on the view's voxels."""
    from vessel_tumor.imaging.dicom.seg_writer import write_seg

    require_dicom(view)
    assert view.source.series
    names = label.notes.get("labels") or label.names
    return write_seg(
        path,
        resampled(label.volume, view.source.header.grid, labels=True).voxels,
        view.source.series,
        label.task,
        names,
        model_version=label.notes.get("model_version"),
        remark="enhancement not assessed" if names == label.task.outline else "",
    )
