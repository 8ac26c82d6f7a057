"""DICOM segmentation objects as labels, and labels as segmentation objects."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.classes import classes_of, meaning_of, unlisted_classes
from vessel_tumor.imaging.dicom import draft_marks
from vessel_tumor.imaging.dicom.records import DicomFile, Seg
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.labels import Label
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.dicom_cases import series_of_seg

SEG_EXTENSION = ".dcm"
MODELS_DRAFT = "It is a model's draft, not a person's label."
UNCHANGED_DRAFT = "It is a model's draft, saved unchanged, so it does not count as a person's label."
UNKNOWN_DRAFT = (
    "It began as a model's draft, and nothing here shows that its voxels were corrected. "
    "If they were, submit it to the server as NIfTI or NRRD."
)


def label_of_seg(case: Case, seg: Seg) -> Label:
    """Convert a SEG to a label. A segment's name decides its class or, where that names none, its code."""
    from vessel_tumor.imaging.dicom.seg_reader import read_seg

    task = case.task
    series = case.study and series_of_seg(case.study, seg)
    used = {source.series.uid: name for name, source in case.sequences.items() if source.series}
    if not (series and (sequence := used.get(series.uid))):
        raise Refusal(f"The segmentation was not drawn on a series that {case.id} uses.")
    grid, segments = case.grids[sequence], read_seg(seg.file, series)
    if seg.resaved_draft and seg.draft_digests:
        digests = draft_marks.digests_of(grid, (one.mask for one in segments if one.mask is not None))
        if digests == seg.draft_digests:
            raise Refusal(UNCHANGED_DRAFT)
        # Resampling alone would change its voxels.
        if not draft_marks.same_grid(digests, seg.draft_digests):
            raise Refusal(UNKNOWN_DRAFT)
    # A code that several classes share names none of them.
    uses = Counter(code[:2] for code in task.codes.values())
    by_code = {code[:2]: name for name, code in task.codes.items() if uses[code[:2]] == 1}
    masks = [
        (meaning_of(task, one.label) or by_code.get(one.code or ("", "")) or one.label, one.mask) for one in segments
    ]
    classes = classes_of(task, masks, grid.shape)
    if not classes.any() and not (task.can_be_empty and any(meaning_of(task, name) for name, _ in masks)):
        raise Refusal("The segmentation is empty.")
    return Label(task, Volume(classes, grid), sequence, unknown=unlisted_classes(task, masks, task.added))


def require_by_a_person(seg: Seg) -> None:
    if not seg.may_be_label:
        raise Refusal(MODELS_DRAFT)


def repeats_a_draft(case: Case, seg: Seg, label: Label, *, others_given_out: bool = False) -> bool:
    """Returns whether a label equals an automatic SEG in its study. A viewer that saves one may call it a person's.

    Refuses a resaved draft that has no digests, unless its original is here or among `others_given_out`.
    """
    assert case.study
    voxels, series = label.volume.voxels, series_of_seg(case.study, seg)
    digests = draft_marks.digests_of(label.volume.grid, (voxels == value for value in label.task.names.values()))
    has_original = others_given_out
    for draft in (other for other in case.study.segs if other.by_model):
        if draft.draft_digests == digests:
            return True
        with suppress(Refusal):
            if draft.may_be_label or series_of_seg(case.study, draft) is not series:
                continue
            if not draft.draft_digests and np.array_equal(label_of_seg(case, draft).volume.voxels, voxels):
                return True
            has_original |= draft.draft_digests is not None
    if seg.resaved_draft and not (seg.draft_digests or has_original):
        raise Refusal(UNKNOWN_DRAFT)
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
    """Returns whether a file is a draft exactly as this app wrote it."""
    seg = seg_in(path)
    return not seg.may_be_label and seg.draft_digests is not None


def require_dicom(view: View) -> None:
    if not view.source.series:
        raise Refusal(f"A DICOM SEG refers to its scan's DICOM files, and {view.case.id} did not come as DICOM.")


def write_label_as_seg(path: Path, view: View, label: Label) -> str:
    """Returns the object's UID. The label lies on the view's voxels."""
    from vessel_tumor.imaging.dicom.seg_writer import write_seg

    require_dicom(view)
    assert view.source.series
    names = label.notes.get("labels") or label.names
    not_assessed = "enhancement not assessed" if label.task.parts_need == "t1c" else "classes not assessed"
    return write_seg(
        path,
        resampled(label.volume, view.source.header.grid, labels=True).voxels,
        view.source.series,
        label.task,
        names,
        model_version=label.notes.get("model_version"),
        remark=not_assessed if names == label.task.outline else "",
    )
