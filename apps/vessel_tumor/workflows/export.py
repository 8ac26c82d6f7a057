"""Segmenting files on disk into files on disk."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.formats import SUPPORTED, read_channels, split_name, write_volume
from vessel_tumor.learning.team import Team
from vessel_tumor.tasks import Task
from vessel_tumor.workflows import inputs
from vessel_tumor.workflows.segment import segment
from vessel_tumor.workspace.cases import View
from vessel_tumor.workspace.catalog import chosen_sequence
from vessel_tumor.workspace.files import replacing, sha256
from vessel_tumor.workspace.groups import Skipped
from vessel_tumor.workspace.seg_labels import SEG_EXTENSION, is_own_draft, require_dicom, write_label_as_seg
from vessel_tumor.workspace.versions import Version
from vessel_tumor.workspace.workspace import Workspace

Target = tuple[View, Path]


@dataclass(frozen=True)
class MaskPlan:
    targets: list[Target]
    skipped: list[Skipped]


@dataclass(frozen=True)
class Outcomes:
    reports: list[dict[str, Any]]
    failures: list[str]


def plan_masks(
    task: Task, source: Path, output: Path, workspace: Workspace, sequences: str | None, sequence: str, series: str
) -> MaskPlan:
    """`output` is one mask if it is named like a volume or a DICOM file, and otherwise a folder of them."""
    order, is_file = inputs.stated_order(sequences), bool(split_name(output.name)[1]) or _is_seg(output)
    if not is_file and not output.is_dir() and output.suffix[1:].isalpha():
        raise Refusal(f"The output must be a folder, a DICOM SEG ({SEG_EXTENSION}), {SUPPORTED}.")
    skipped = []
    if source.is_dir() or source.suffix.lower() == ".zip":
        catalog = inputs.catalog_of(source.resolve(), order, series, workspace)
        cases = [case for case in catalog.cases.values() if case.task is task]
        if is_file:
            as_dicom = [case for case in cases if case.study and (series or _is_seg(output))]
            if len(cases := as_dicom or inputs.likeliest(cases)) > 1:
                raise Refusal(f"{source} holds {len(cases)} {task.name} cases, so the output must be a folder.")
        views = [View(case) for case in cases or [inputs.only_case(catalog, task)]]
        skipped = [] if is_file else catalog.skipped
    elif split_name(source.name)[1]:
        if series:
            raise Refusal(f"{source.name} is not DICOM, so it has no series to choose from.")
        views = [inputs.view_of_file(source.absolute(), order)]
    else:
        folder = source.parent.resolve()
        views = [inputs.view_of_dicom_file(folder / source.name, inputs.catalog_of(folder, order, series, workspace))]
    if chosen := chosen_sequence(sequence):
        views = [View(view.case, chosen) for view in views]
    return MaskPlan([(view, output if is_file else output / f"{view.case.id}.nii.gz") for view in views], skipped)


def write_masks(
    task: Task,
    plan: MaskPlan,
    version: Version,
    device: str,
    workspace: Workspace,
    team: Team,
    track: Callable[[list[Target]], Iterable[Target]],
) -> Outcomes:
    """Each process of the team writes its share, and all get the outcome of the whole."""
    team.require_alike([view.id for view, _ in plan.targets], "the cases they find")
    team.require_alike(team.size > 1 and sha256(version.weights), "the model's weights")
    share, own_device = plan.targets[team.rank :: team.size], str(team.device(device))
    outcomes: dict[str, dict[str, Any] | str] = {}
    for view, path in track(share) if team.leads else share:
        try:
            summary = _write_mask(task, view, version, path, own_device, workspace)
            outcomes[view.id] = {"case": view.case.id, "output": str(path)} | summary
        except Refusal as refusal:
            outcomes[view.id] = f"{view.case.id}: {refusal}"
    for others in team.collect(outcomes):
        outcomes |= others
    ordered = [outcomes[view.id] for view, _ in plan.targets]
    return Outcomes([one for one in ordered if isinstance(one, dict)], [one for one in ordered if isinstance(one, str)])


def _write_mask(
    task: Task, view: View, version: Version, path: Path, device: str, workspace: Workspace
) -> dict[str, Any]:
    if path.exists() and not _is_prediction(path):
        raise Conflict(f"{path} exists and is not an unedited prediction, so it stays. Choose another output.")
    if _is_seg(path):
        require_dicom(view)
    result = segment(task, view, version, device, alignments=workspace.alignments)
    label = result.label
    workspace.labels.note_draft(view.case, label)
    with replacing(path) as partial:
        if _is_seg(path):
            write_label_as_seg(partial, view, label)
        else:
            write_volume(partial, label.volume, label.notes | {"mask": _digest(label.volume.voxels)})
    return result.summary()


def _is_seg(path: Path) -> bool:
    return path.suffix.lower() == SEG_EXTENSION


def _digest(voxels: np.ndarray) -> str:
    return hashlib.sha256(voxels.astype(np.uint8).tobytes("F")).hexdigest()


def _is_prediction(path: Path) -> bool:
    try:
        if _is_seg(path):
            return is_own_draft(path)
        header, voxels = read_channels(path)
        return header.notes.get("mask") == _digest(voxels)
    except Refusal:
        return not path.stat().st_size
