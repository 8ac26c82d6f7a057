"""Taking in annotators' labels and scans, and handing labels back."""

import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vessel_tumor.annotation.provenance import record_label, transfer_label
from vessel_tumor.annotation.viewer_state import ViewerState
from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.checked import canonical_planes, frame_checked_slices, marked_names, mask_of_canonical
from vessel_tumor.imaging.formats import read_header, split_name, write_volume
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.imaging.labels import Label, read_label
from vessel_tumor.imaging.legends import slicer_legend
from vessel_tumor.learning.threads import both
from vessel_tumor.preprocessing.angiograms import looks_like_angiogram
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.dicom_cases import view_of_seg
from vessel_tumor.store.labels.numbering import require_plausible
from vessel_tumor.store.labels.record import annotator_of
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, require_dicom, seg_in, write_label_as_seg
from vessel_tumor.store.labels.store import possible_tasks
from vessel_tumor.store.labels.tags import CORRECTION, DRAFT, FINAL, PARTIAL, SET_ASIDE
from vessel_tumor.store.workspace import Workspace

# The tags that Slicer's Reviewer may save an edit under.
REVIEWED = (CORRECTION, SET_ASIDE)


class ScanReplaced(Conflict):
    """The annotator cannot mend this, and must leave the label to open the new scan."""


def submit_label(workspace: Workspace, view: View, file: Path, tag: str, info: dict[str, Any]) -> tuple[str, list[str]]:
    """Store a label file. Returns the tag that it went under, and what the annotator should know."""
    try:
        read, draft = both(
            lambda: _read_submission(workspace, view, file, tag, info),
            lambda: workspace.submissions.sent_draft(view.case, annotator_of(info)),
        )
        case, label = read
        # A DICOM segmentation may lie on another series than the view's.
        tag, label, notes = record_label(workspace, case, tag, label, info, draft if case is view.case else None)
    except Refusal as refusal:
        if not (tag.startswith(REVIEWED) or isinstance(refusal, ScanReplaced)):
            raise
        kept = workspace.reviews.keep_refused(view.case, tag, file, str(refusal))
        raise type(refusal)(f"{refusal} The file is kept as {kept.name} in the workspace.") from None
    if case.study:
        workspace.studies.refresh()
        if tag == FINAL and (fault := _copy_to_archive(workspace, View(case, label.sequence), label)):
            notes.append(fault)
    return tag, notes


def convert_label(workspace: Workspace, view: View, file: Path, info: dict[str, Any], path: Path) -> None:
    """Write a label file as it would be stored, on the view's grid, and store nothing."""
    case, label = _read_submission(workspace, view, file, DRAFT, info)
    label = transfer_label(workspace, case, label, view.sequence)
    write_volume(path, resampled(label.volume, view.grid, labels=True), {"labels": label.names})


def _read_submission(
    workspace: Workspace, view: View, file: Path, tag: str, info: dict[str, Any]
) -> tuple[Case, Label]:
    case = view.case
    names_its_scan = not split_name(file.name)[1] or "scan" in read_header(file).notes
    viewer = ViewerState(workspace.mask_cache, case, annotator_of(info))
    if not names_its_scan and not workspace.labels.is_on_scan(case, viewer.origin_of_draft()):
        raise ScanReplaced(
            f"The scan of {case.id} has been replaced since you were sent its draft, so this label is of another "
            "scan. Open the case again, and run the model on it."
        )
    if split_name(file.name)[1]:
        label = read_label(
            file,
            possible_tasks(case),
            case.grids,
            drawn_on=view.sequence,
            stated=slicer_legend(info.get("label_info")),
            possible=case.legend,
            checked_slices=_checked_slices(info),
            corrected=_values_under_review(workspace, case) if tag.startswith(REVIEWED) else None,
        )
    else:
        if "checked_slices" in info:
            raise Refusal("A DICOM segmentation counts as checked throughout. Send a partial label as NIfTI or NRRD.")
        require_dicom(view)
        seg = seg_in(file)
        if not case.study or seg.study_uid != case.study.uid:
            raise Refusal(f"The segmentation belongs to another study than {case.id}.")
        if (case := view_of_seg(case.study, seg).case).id != view.case.id:
            raise Refusal(f"The segmentation belongs to the case {case.id}.")
        label = workspace.labels.read_seg(case, seg, checked=True)
    if not workspace.labels.is_on_scan(case, label.notes):
        raise Refusal(f"The label belongs to another scan: its header says that it was not made for {case.id}.")
    require_plausible(case, label)
    _require_task_of_scan(case, label)
    if not label.task.can_be_empty and label.checked is None and not label.volume.voxels.any():
        raise Refusal(f"The label is empty, and every {label.task.name} case has something to mark.")
    return case, label


def _require_task_of_scan(case: Case, label: Label) -> None:
    """Refuse another task's label of an unnamed volume, if its voxels bear out the task that it has."""
    if label.task is not case.task and looks_like_angiogram(standardise_intensities(View(case).read())):
        raise Refusal(
            f"{case.id} is taken for an angiogram, but the label has a {label.task.name} label's segments. "
            "Slicer's Import Label names values by their position among all tasks' labels. "
            f"Rename each segment to one of {', '.join(case.task.labels)}, and submit again. "
            f"If the scan is another sequence, end its name with that, as in {case.id}_{label.task.sequences[0]}."
        )


def _checked_slices(info: dict[str, Any]) -> list[int] | None:
    slices = info.get("checked_slices")
    if slices is not None and not (isinstance(slices, list) and slices and all(type(one) is int for one in slices)):
        raise Refusal("checked_slices must list at least one slice by its index, such as [70, 85].")
    return slices


def _values_under_review(workspace: Workspace, case: Case) -> dict[int, str]:
    """Returns the names of the values in the case's labels, which the Reviewer opens without their names."""
    values: dict[int, str] = {}
    for tag in {*workspace.labels.tags()} - {DRAFT}:
        with suppress(Refusal):
            label = workspace.labels.read(case, tag)
            values |= {value: name for name, value in label.names.items() if (label.volume.voxels == value).any()}
    return values


def _copy_to_archive(workspace: Workspace, view: View, label: Label) -> str | None:
    if not (workspace.archive and view.case.study and view.case.study.in_archive):
        return None
    try:
        with workspace.temporary_folder() as folder:
            path = folder / f"label{SEG_EXTENSION}"
            # Settled first, so that it does not come back as a correction.
            workspace.archive.corrections.settle(write_label_as_seg(path, view, replace(label, notes={})))
            workspace.archive.client.store([path.read_bytes()])
    except Refusal as refusal:
        return f"The label is stored and counts, but the archive has no copy of it. {refusal}"
    return None


def take_saved_seg(workspace: Workspace, file: Path, annotator: str, *, checked: bool) -> str | None:
    """Import a segmentation that a viewer is storing in the archive. Returns the reason if it is not a label."""
    assert workspace.archive
    seg = seg_in(file)
    if not (study := workspace.archive.bring(seg.study_uid)):
        raise NotFound("The segmentation's study is not in the archive.")
    refusal = workspace.archive.corrections.take(study, seg, annotator, just_saved=True, checked=checked)
    workspace.studies.refresh()
    return refusal


def shown_tag(workspace: Workspace, view: View, tag: str) -> str:
    """Returns the tag to send. Slicer loads only drafts, so a case reopened on a sequence gets people's work."""
    in_its_place = (FINAL, PARTIAL) if tag == DRAFT and view.chosen else ()
    return next((other for other in in_its_place if workspace.labels.find([view.case], other)), tag)


def export_label(workspace: Workspace, view: View, tag: str, path: Path) -> Label:
    """Write a label on the view's grid and in the task's numbering, however it is stored."""
    case = view.case
    stored = workspace.labels.read(case, shown_tag(workspace, view, tag))
    label, notes = transfer_label(workspace, case, stored, view.sequence), stored.notes | {"labels": stored.names}
    if label.checked is not None:
        planes = canonical_planes(Volume(label.checked, label.volume.grid))
        if not planes or path.suffix == SEG_EXTENSION:
            raise Refusal(
                f"This copy could not say which slices were checked. Ask for {case.id}@{stored.sequence} as NIfTI."
            )
        notes["checked"] = planes
    if stored.sequence != view.sequence:
        notes["scan"] = view.sequence, view.read().digest()
    volume = resampled(label.volume, view.grid, labels=True)
    checked = None if label.checked is None else mask_of_canonical(notes["checked"], view.grid)
    if tag == DRAFT and checked is not None:
        volume = Volume(frame_checked_slices(label.task, volume.voxels, checked), view.grid)
        notes["labels"] = marked_names(label.task)
    label = replace(label, volume=volume, sequence=view.sequence, notes=notes, checked=checked)
    if notes.get("model_version"):
        workspace.labels.note_draft(case, label)
    if path.suffix == SEG_EXTENSION:
        # A copy of a label must not pass for a newer correction, once it is in the archive.
        uid = write_label_as_seg(path, view, label)
        if workspace.archive:
            workspace.archive.corrections.settle(uid)
    else:
        write_volume(path, volume, notes, compress=False)
    return label


def withdraw_label(workspace: Workspace, case: Case, tag: str) -> None:
    if workspace.labels.remove(case, tag):
        return
    if workspace.labels.find([case], tag):
        raise Conflict(f"The label of {case.id} came with the scans, and the server never changes those files.")
    raise NotFound(f"{case.id} has no label with the tag {tag!r}.")


def add_scan(workspace: Workspace, name: str, file: Path, info: dict[str, Any]) -> View:
    view = workspace.uploads.add(name, file, same_patient=info.get("same_patient") is True)
    workspace.studies.update_info(view.case, info)
    return view


def remove_scan(workspace: Workspace, case: Case) -> None:
    """Take an uploaded case out of the studies. Its files go to the trash, and its labels stay in the history."""
    if not workspace.uploads.includes(case):
        raise Conflict(f"{case.id} was not uploaded to this server, which never deletes your own files.")
    for tag in workspace.labels.tags():
        workspace.labels.remove(case, tag)
    workspace.mask_cache.clear(case)
    workspace.reservations.release(case.id)
    workspace.uploads.remove(case, workspace.folder / "trash" / secrets.token_hex(4))
