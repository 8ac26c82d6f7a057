"""Taking in annotators' labels and scans, and handing labels back."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.formats import split_name, write_volume
from vessel_tumor.imaging.geometry import resampled
from vessel_tumor.imaging.labels import Label, read_label, slicer_legend
from vessel_tumor.imaging.names import folded, parse_name
from vessel_tumor.workflows.alignment import align
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.dicom_cases import view_of_seg
from vessel_tumor.workspace.labels import DRAFT, FINAL, belongs_to, possible_tasks
from vessel_tumor.workspace.seg_labels import SEG_EXTENSION, require_dicom, seg_in, write_label_as_seg
from vessel_tumor.workspace.workspace import Workspace


def submit_label(workspace: Workspace, view: View, file: Path, tag: str, info: dict[str, Any]) -> str | None:
    """Gives the reason if the label is stored, but its archive has no copy of it."""
    case = view.case
    if split_name(file.name)[1]:
        stated, tasks = slicer_legend(info.get("label_info")), possible_tasks(case)
        label = read_label(file, tasks, case.grids, drawn_on=view.sequence, stated=stated, possible=case.legend)
    else:
        require_dicom(view)
        seg = seg_in(file)
        if not case.study or seg.study_uid != case.study.uid:
            raise Refusal(f"The segmentation belongs to another study than {case.id}.")
        if (case := view_of_seg(case.study, seg).case).id != view.case.id:
            raise Refusal(f"The segmentation belongs to the case {case.id}.")
        label = workspace.labels.read_seg(case, seg, checked=True)
    if not belongs_to(case, label):
        raise Refusal(f"The label belongs to another scan: its header says that it was not made for {case.id}.")
    if not label.task.can_be_empty and not label.volume.voxels.any():
        raise Refusal(f"The label is empty, and every {label.task.name} case has something to mark.")
    # Only the server says what a model made, and when a label was.
    workspace.labels.save(case, tag, label, {key: info[key] for key in info.keys() - {"params", "made_at", "seg"}})
    if not case.study:
        return None
    workspace.studies.refresh()
    return _copy_to_archive(workspace, View(case, label.sequence), label) if tag == FINAL else None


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


def take_saved_seg(workspace: Workspace, file: Path, *, checked: bool) -> str | None:
    """Import a segmentation that a viewer is storing in the archive. Gives the reason if it is not a label."""
    assert workspace.archive
    seg = seg_in(file)
    if not (study := workspace.archive.bring(seg.study_uid)):
        raise NotFound("The segmentation's study is not in the archive.")
    refusal = workspace.archive.corrections.take(study, seg, just_saved=True, checked=checked)
    workspace.studies.refresh()
    return refusal


def shown_tag(workspace: Workspace, view: View, tag: str) -> str:
    """Slicer loads only the draft tag, so a case reopened on a chosen sequence shows its label there."""
    reopened = tag == DRAFT and view.chosen and workspace.labels.find([view.case], FINAL)
    return FINAL if reopened else tag


def export_label(workspace: Workspace, view: View, tag: str, path: Path) -> None:
    """Write a label on the view's grid and in the task's numbering, however it is stored."""
    case = view.case
    label = workspace.labels.read(case, shown_tag(workspace, view, tag))
    volume, notes = label.volume, label.notes | {"labels": label.names}
    if label.sequence != view.sequence:
        volumes = case.read()
        volume = align(case.task, volumes, workspace.alignments).carried(volume, label.sequence, view.sequence)
        notes["scan"] = view.sequence, volumes[view.sequence].digest()
    volume = resampled(volume, view.source.header.grid, labels=True)
    label = Label(label.task, volume, view.sequence, notes)
    if notes.get("model_version"):
        workspace.labels.note_draft(case, label)
    if path.suffix == SEG_EXTENSION:
        # A copy of a label must not pass for a newer correction, once it is in the archive.
        uid = write_label_as_seg(path, view, label)
        if workspace.archive:
            workspace.archive.corrections.settle(uid)
    else:
        write_volume(path, volume, notes, compress=False)


def withdraw_label(workspace: Workspace, case: Case, tag: str) -> None:
    if workspace.labels.remove(case, tag):
        return
    if workspace.labels.find([case], tag):
        raise Conflict(f"The label of {case.id} came with the scans, and the server never changes those files.")
    raise NotFound(f"{case.id} has no label with the tag {tag!r}.")


def add_scan(workspace: Workspace, name: str, file: Path, info: dict[str, Any]) -> View:
    # A label whose scan is gone must not attach itself to a new one.
    known = {folded(case_id) for case_id in workspace.studies.refresh().cases}
    orphans = {stem for tag in workspace.labels.tags() for stem in workspace.labels.files(tag)} - known
    names = {folded(name), folded(parse_name(name).patient)}
    view = workspace.studies.add(name, file, id_has_label=bool(names & orphans))
    workspace.studies.update_info(view.case, info)
    return view


def remove_scan(workspace: Workspace, case: Case) -> None:
    """Take an uploaded case out of the studies. Its files go to the trash, and its labels stay in the history."""
    if not workspace.studies.was_uploaded(case):
        raise Conflict(f"{case.id} was not uploaded to this server, which never deletes your own files.")
    for tag in workspace.labels.tags():
        workspace.labels.remove(case, tag)
    workspace.studies.remove(case, workspace.folder / "trash" / secrets.token_hex(4))
