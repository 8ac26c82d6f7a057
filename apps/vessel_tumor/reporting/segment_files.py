"""Segmenting files on disk into files on disk."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vessel_tumor.errors import Conflict, NotFound, Refusal
from vessel_tumor.imaging.formats import SUPPORTED, split_name
from vessel_tumor.inference import inputs
from vessel_tumor.inference.segment import segment
from vessel_tumor.learning.devices import chosen_device
from vessel_tumor.learning.distributed import ProcessGroup
from vessel_tumor.reporting.drawn_labels import LABEL_EXISTS, ids_with_labels
from vessel_tumor.reporting.findings import DrawnLabel, Findings
from vessel_tumor.reporting.outputs import (
    PROBABILITIES,
    Output,
    is_copy_of_label,
    is_mask,
    is_seg,
    is_unedited_prediction,
    outputs_of,
    write_mask,
)
from vessel_tumor.reporting.probabilities import ModelFindings, assessed_regions
from vessel_tumor.reporting.sending import send_result
from vessel_tumor.reporting.written_files import is_as_written, replacing_with_digest
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.cases.catalog import chosen_sequence
from vessel_tumor.store.cases.groups import Skipped
from vessel_tumor.store.files import replacing, sha256
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION, require_dicom
from vessel_tumor.store.locations import Location
from vessel_tumor.store.models.versions import Version
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task

Target = tuple[View, Path]
STAYS = "It exists, and was edited or is not from this command, so it stays."


@dataclass(frozen=True)
class MaskPlan:
    targets: list[Target]
    skipped: list[Skipped]
    # What goes beside each mask.
    extras: list[Output]
    # The ids of the cases that have a person's label.
    labelled: Collection[str] = ()
    # Whether each mask also goes to the archive that its scans came from.
    send: bool = False


@dataclass(frozen=True)
class Outcomes:
    reports: list[dict[str, Any]]
    # By case id, the reason.
    failures: dict[str, str]


def plan_masks(
    task: Task,
    source: Location,
    output: Path,
    workspace: Workspace,
    sequences: str | None,
    sequence: str,
    series: str,
    also: str | None = None,
    cases: Collection[str] = (),
    suffix: str = "",
) -> MaskPlan:
    """Find the cases in `source`, and choose the file that each one's mask goes to.

    `output` is one mask if it is named like a volume or a DICOM file, and otherwise a folder of them. `cases` chooses
    among an archive's, and `workspace` is then that archive's. In a folder, `suffix` follows each case's id.
    """
    is_file = is_mask(output)
    if not is_file and not output.is_dir() and output.suffix[1:].isalpha():
        raise Refusal(f"The output must be a folder, a DICOM SEG ({SEG_EXTENSION}), {SUPPORTED}.")
    # A tag's folder holds one file for each case.
    masks_only = is_file or output.absolute().parent.name == "labels"
    usual = [] if masks_only else outputs_of(task)
    extras = outputs_named(task, also) if also else usual
    if isinstance(source, str):
        if sequences or series:
            raise Refusal("An archive's series are used as they are listed, so it takes no --sequences or --series.")
        views, skipped = _archived_views(task, workspace, cases), list[Skipped]()
        labelled = workspace.labels.finished({view.case.id: view.case for view in views})
    elif cases:
        raise Refusal("--case chooses within an archive. Give that case's own folder or file as the input.")
    else:
        views, skipped = find_views(task, source, workspace, sequences, series)
        labelled = ids_with_labels(source, [view.case for view in views])
    if is_file:
        views, skipped = narrow_to_one(views, as_dicom=bool(series) or is_seg(output)), []
        if len(views) > 1:
            raise Refusal(f"{source} holds {len(views)} {task.name} cases, so the output must be a folder.")
    views = on_sequence(views, sequence)
    targets = [(view, output if is_file else output / f"{view.case.id}{suffix}.nii.gz") for view in views]
    # An output folder within the input holds the last run's files.
    own = {_beside(path.resolve(), one) for _, path in targets for one in outputs_named(task, "all")}
    return MaskPlan(targets, [entry for entry in skipped if entry.path not in own], extras, labelled)


def find_views(
    task: Task, source: Path, workspace: Workspace, sequences: str | None, series: str
) -> tuple[list[View], list[Skipped]]:
    """Return the task's cases in a file, a folder or a zip, and the files there that are of no case."""
    assignment = inputs.assignment_for(task)
    order = inputs.stated_order(sequences, assignment.spellings)
    if source.is_dir() or source.suffix.lower() == ".zip":
        catalog = inputs.catalog_of(source.resolve(), order, series, workspace, assignment)
        cases = [case for case in catalog.cases.values() if case.task is task]
        return [View(case) for case in cases or [inputs.only_case(catalog, task)]], catalog.skipped
    if split_name(source.name)[1]:
        if series:
            raise Refusal(f"{source.name} is not DICOM, so it has no series to choose from.")
        return [inputs.view_of_file(source.absolute(), order, assignment)], []
    folder = source.parent.resolve()
    catalog = inputs.catalog_of(folder, order, series, workspace, assignment)
    return [inputs.view_of_dicom_file(folder / source.name, catalog)], []


def _archived_views(task: Task, workspace: Workspace, names: Collection[str]) -> list[View]:
    """Return the named cases of the workspace's archive or else, without fetching them, all of the task's."""
    if names:
        return list({view.case.id: view for view in map(workspace.studies.view, names)}.values())
    workspace.catch_up()
    if views := [View(case) for case in workspace.studies.refresh().cases.values() if case.task is task]:
        return views
    raise NotFound(f"The archive holds no {task.name} case.")


def narrow_to_one(views: list[View], *, as_dicom: bool) -> list[View]:
    """Of a DICOM study and the files made from it, keep the kind that is wanted. Other cases all stay."""
    cases = [view.case for view in views]
    kept = [case for case in cases if case.study and as_dicom] or inputs.prefer_converted(cases)
    return [view for view in views if any(view.case is case for case in kept)]


def only_view(task: Task, source: Path, workspace: Workspace, sequences: str | None, series: str = "") -> View:
    """Return the one case of a file, a folder or a zip."""
    views = narrow_to_one(find_views(task, source, workspace, sequences, series)[0], as_dicom=bool(series))
    if len(views) > 1:
        raise Refusal(f"{source} holds {len(views)} {task.name} cases. Give one case's folder or file.")
    return views[0]


def on_sequence(views: list[View], sequence: str) -> list[View]:
    """Return the views on the grid of a sequence, if one is named."""
    chosen = chosen_sequence(sequence)
    return [View(view.case, chosen) for view in views] if chosen else views


def outputs_named(task: Task, also: str) -> list[Output]:
    """Return the outputs that a list like "report,mesh" names."""
    outputs = [*outputs_of(task), PROBABILITIES]
    asked = {name.strip().lower() for name in also.split(",")}
    known = [*dict.fromkeys(one.format for one in outputs), "all", "none"]
    if not asked <= {*known}:
        raise Refusal(f"There is no output {min(asked - {*known})!r}. Choose from: {', '.join(known)}.")
    return [one for one in outputs if asked & {one.format, "all"}]


def _beside(mask: Path, output: Output) -> Path:
    return mask.with_name((mask.stem if is_seg(mask) else split_name(mask.name)[0]) + output.ending)


def write_masks(
    task: Task,
    plan: MaskPlan,
    version: Version,
    device: str,
    workspace: Workspace,
    group: ProcessGroup,
    track: Callable[[list[Target]], Iterable[Target]],
) -> Outcomes:
    """Segment the plan's cases and write their files.

    Each process of the group writes its share, and all get the outcome of the whole.
    """
    group.require_alike([view.id for view, _ in plan.targets], "the cases they find")
    group.require_alike(group.size > 1 and sha256(version.weights), "the model's weights")
    share = plan.targets[group.rank :: group.size]
    own_device = chosen_device(device) if group.size == 1 else str(group.device(device))
    outcomes: dict[str, dict[str, Any] | str] = {}
    for view, path in track(share) if group.leads else share:
        try:
            summary = _write_case(task, view, version, path, plan, own_device, workspace)
            outcomes[view.id] = {"case": view.case.id, "output": str(path)} | summary
        except Refusal as refusal:
            outcomes[view.id] = str(refusal)
    for others in group.collect(outcomes):
        outcomes |= others
    ordered = {view.case.id: outcomes[view.id] for view, _ in plan.targets}
    failures = {case_id: one for case_id, one in ordered.items() if isinstance(one, str)}
    return Outcomes([one for one in ordered.values() if isinstance(one, dict)], failures)


def _write_case(
    task: Task, view: View, version: Version, path: Path, plan: MaskPlan, device: str, workspace: Workspace
) -> dict[str, Any]:
    if workspace.archive:
        # Only so many copies are kept, so each case is fetched when its turn comes.
        view = replace(view, case=workspace.studies.view(view.case.id).case)
    require_writable(path, view)
    findings = segment_case(task, view, version, device, workspace, has_label=view.case.id in plan.labelled)
    summary = write_files(path, findings, plan.extras)
    try:
        return summary | ({"sent": send_result(workspace, view, findings.result)} if plan.send else {})
    except Refusal as refusal:
        return summary | {"not_sent": str(refusal)}


def require_writable(path: Path, view: View) -> None:
    """Raise if the view's mask cannot go to this path."""
    if path.exists() and not is_unedited_prediction(path):
        raise Conflict(f"{path} exists and is not an unedited prediction, so it stays. Choose another output.")
    if is_seg(path):
        require_dicom(view)


def segment_case(
    task: Task, view: View, version: Version, device: str, workspace: Workspace, *, has_label: bool = False
) -> Findings:
    result = segment(task, view, version, device, alignments=workspace.alignments)
    if has_label:
        result = replace(result, notes=[*result.notes, LABEL_EXISTS])
    workspace.labels.note_draft(view.case, result.label)
    findings = Findings.of(view, version, result, workspace.alignments)
    return ModelFindings(**vars(findings), recipe=version.card.recipe)


def write_files(path: Path, findings: Findings, extras: Collection[Output]) -> dict[str, Any]:
    """Write a mask and the files beside it. Return the summary, with what was and was not written."""
    if path.exists() and not isinstance(findings.result, DrawnLabel) and is_copy_of_label(path):
        raise Conflict(f"{path} holds a person's label, so it stays. Choose another output.")
    # An earlier result's files, maybe of another patient, must not pass for this one's.
    for earlier in {_beside(path, output) for output in outputs_named(findings.task, "all")} - {path}:
        if is_as_written(earlier):
            earlier.unlink()
    with replacing(path) as partial:
        write_mask(partial, findings)
    files = [str(path)]
    not_written = {}
    for output in extras:
        if (target := _beside(path, output)) != path:
            try:
                _write_extra(target, output, findings)
                files.append(str(target))
            except Refusal as refusal:
                not_written[target.name] = str(refusal)
    channels = {"channels": assessed_regions(findings.result)} if str(_beside(path, PROBABILITIES)) in files else {}
    return findings.summary | channels | {"files": files, "not_written": not_written}


def _write_extra(path: Path, output: Output, findings: Findings) -> None:
    if path.exists() and not (is_mask(path) and is_unedited_prediction(path)):
        raise Conflict(STAYS)
    path.unlink(missing_ok=True)
    with replacing_with_digest(path) as partial:
        output.write(partial, findings)
