"""Taking in annotators' labels and scans, and handing labels back."""

import secrets
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.geometry import resampled
from vessel_tumor.imaging.labels import read_label, slicer_legend
from vessel_tumor.imaging.names import folded, parse_name
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.labels import DRAFT, FINAL, belongs_to, possible_tasks
from vessel_tumor.workspace.workspace import Workspace


def submit_label(workspace: Workspace, case: Case, file: Path, tag: str, info: dict[str, Any]) -> None:
    stated = slicer_legend(info.get("label_info"))
    label = read_label(file, possible_tasks(case), case.grids, stated=stated, possible=case.legend)
    if not belongs_to(case, label):
        raise Refusal(f"The label belongs to another scan: its header says that it was not made for {case.id}.")
    if not label.task.can_be_empty and not label.volume.voxels.any():
        raise Refusal(f"The label is empty, and every {label.task.name} case has something to mark.")
    # Only the server says what a model made.
    workspace.labels.save(case, tag, label, {key: info[key] for key in info.keys() - {"params"}})


def shown_tag(workspace: Workspace, view: View, tag: str) -> str:
    """Slicer loads only the draft tag, so a case reopened on a chosen sequence shows its label there."""
    reopened = tag == DRAFT and view.chosen and workspace.labels.find([view.case], FINAL)
    return FINAL if reopened else tag


def export_label(workspace: Workspace, view: View, tag: str, path: Path) -> None:
    """Write a label on the view's grid and in the task's numbering, however it is stored."""
    label = workspace.labels.read(view.case, shown_tag(workspace, view, tag))
    volume = resampled(label.volume, view.source.header.grid, labels=True)
    write_volume(path, volume, label.notes | {"labels": dict(label.task.labels)})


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
