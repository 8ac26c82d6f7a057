"""Exporting the labels that count with their scans: in nnU-Net v2's raw layout, or as a zip of studies."""

import json
import re
import tempfile
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vessel_tumor.annotation.submit import export_label
from vessel_tumor.errors import Conflict, Refusal
from vessel_tumor.imaging.checked import canonical_planes
from vessel_tumor.imaging.formats import write_volume
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume
from vessel_tumor.imaging.labels import is_outline
from vessel_tumor.imaging.legends import IGNORE
from vessel_tumor.imaging.names import UNKNOWN, fold_name, parse_name, titles, words
from vessel_tumor.learning.metrics import as_outline
from vessel_tumor.recipes import MICROSCOPY_MM
from vessel_tumor.store.cases import datasets
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.files import UNFINISHED
from vessel_tumor.store.labels.record import FLAGGED
from vessel_tumor.store.labels.tags import FINAL
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import Task, stands_alone
from vessel_tumor.training.examples import Example, labelled_cases, read_example

ENDING = ".nii.gz"
RECORD = "export.json"
LONGEST_NAME = 100


@dataclass
class Exported:
    sequences: tuple[str, ...]
    outline_only: bool
    # By case id: its name in the dataset, or why it has none.
    names: dict[str, str] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    partial: list[str] = field(default_factory=list)


def export_dataset(
    workspace: Workspace,
    task: Task,
    output: Path,
    *,
    only: Sequence[str] = (),
    sequences: Sequence[str] = (),
    outline_only: bool = False,
    progress: Callable[[list[Case]], Iterable[Case]] = iter,
) -> Exported:
    """Write an nnU-Net dataset. The folder appears whole or not at all, and only its owner may read it."""
    workspace.require_outside(output)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise Conflict(f"{output} is not an empty folder, and stays. Give another name.")
    if outline_only and not task.outline:
        raise Refusal(f"A {task.name} label has no outline apart from its classes.")
    cases, left_out = _select_cases(workspace, task)
    if wanted := {workspace.studies.catalog.view(name).case.id for name in only}:
        cases = [case for case in cases if case.id in wanted]
        unlabelled = wanted - {case.id for case in cases}
        left_out = {name: left_out.get(name, f"It has no {task.name} label.") for name in sorted(unlabelled)}
    channels = _channels(task, cases, sequences)
    if task.outline:
        outline_only = (
            outline_only or task.parts_need not in (None, *channels) or all(_is_outline(workspace, c) for c in cases)
        )
    exported = Exported(channels, outline_only, left_out=left_out)
    output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=output.parent, prefix=UNFINISHED) as passing:
        dataset = _Dataset(Path(passing, "dataset"), task, exported, cases)
        for case in progress(cases):
            try:
                dataset.add(workspace, case)
            except Refusal as refusal:
                exported.left_out[case.id] = str(refusal)
        dataset.finish().rename(output)
    return exported


def export_studies(workspace: Workspace, path: Path, limit: int | None = None) -> None:
    """Write a zip of every task's wholly labelled cases, with their scans as they came. It opens as studies."""
    selections = [_select_cases(workspace, task) for task in workspace.tasks.all().values()]
    cases = sorted((case for some, _ in selections for case in some), key=lambda case: case.id)
    left_out = {case_id: reason for _, reasons in selections for case_id, reason in reasons.items()}
    counted, written = workspace.reviews.counted(cases), 0
    volume, mask = path.with_name(f"volume{ENDING}"), path.with_name(f"label{ENDING}")
    with zipfile.ZipFile(path, "w") as archive:
        for case in (workspace.studies.fetched(case) for case in cases if case.id in counted):
            try:
                if export_label(workspace, View(case), counted[case.id].tag, mask).checked is not None:
                    raise Refusal("Only some of its slices were checked.")
                scans = case.read()
            except Refusal as refusal:
                left_out[case.id] = str(refusal)
                continue
            for sequence, scan in scans.items():
                write_volume(volume, scan)
                name = case.id if stands_alone(sequence) else f"{case.id}_{sequence}"
                archive.write(volume, name + ENDING)
            archive.write(mask, f"labels/{FINAL}/{case.id}{ENDING}")
            if (written := written + 1) == limit:
                break
        for case_id, reason in left_out.items():
            archive.writestr(f"skipped/{case_id}.txt", reason)


def _select_cases(workspace: Workspace, task: Task) -> tuple[list[Case], dict[str, str]]:
    """Returns the task's cases that have a label that counts, and why each other labelled case is left out."""
    catalog, labels = workspace.studies.catalog, workspace.labels
    cases = labelled_cases(workspace, task)
    counted = {case.id for case in cases}
    reasons = {
        case_id: "A reviewer has flagged its label."
        for (case_id, _), status in workspace.reviews.verdicts().items()
        if status == FLAGGED and case_id not in counted and (case := catalog.cases.get(case_id)) and case.task is task
    }
    for case_id, group in catalog.groups.items():
        if case_id not in catalog.cases and (group.label or fold_name(case_id) in labels.files(FINAL)):
            reasons[case_id] = group.fault or "Its scans cannot be used. `vessel-tumor check` says why."
    return cases, reasons


def _channels(task: Task, cases: list[Case], stated: Sequence[str]) -> tuple[str, ...]:
    """Returns the sequences that every case must have: those stated, or else the fullest set that some case has."""
    if stated and not ({*stated} <= {*task.sequences} and task.can_use(stated)):
        needed = titles(task.needs_one_of or task.sequences, " or ")
        raise Refusal(f"The sequences must be among {', '.join(task.sequences)}, and include {needed}.")
    sets = Counter(tuple(case.inputs) for case in cases if task.can_use(case.inputs))
    chosen = stated or max(sets, key=lambda names: (len(names), sets[names]), default=task.sequences)
    return tuple(name for name in task.sequences if name in chosen)


def _is_outline(workspace: Workspace, case: Case) -> bool:
    with suppress(Refusal):
        label = workspace.labels.read(case, workspace.reviews.counted([case])[case.id].tag)
        return is_outline(case.task, label.volume.voxels) or not label.volume.voxels.any()
    return True


def _scale(case: Case) -> str:
    """Returns the kind of voxels that a case has, since nnU-Net resamples all cases to one size."""
    grid = case.grids[case.reference]
    if not grid.measured:
        return "of no stated size"
    return "a microscope's" if grid.spacing.min() < MICROSCOPY_MM else "an MRI scanner's"


def _is_plain(name: str, task: Task) -> bool:
    """Return whether no word of it would be read as a label's, a mask's or another sequence's."""
    with suppress(Refusal):
        parsed = parse_name(name)
        fitting = (UNKNOWN, *filter(stands_alone, task.sequences))
        return bool(parsed.patient) and not parsed.is_label and parsed.sequence in fitting
    return False


class _Dataset:
    def __init__(self, folder: Path, task: Task, exported: Exported, cases: list[Case]) -> None:
        self._folder, self._task, self._exported = folder, task, exported
        scales = Counter(_scale(case) for case in cases if case.fetched)
        self._scale = max(scales, key=scales.__getitem__, default="")
        self._ignored = 2 if exported.outline_only else len(task.labels) + 1
        self._first_of: dict[str, str] = {}
        # A changed name must not be another case's id.
        self._taken = {words(case.id): case.id for case in reversed(cases)}
        folder.mkdir(0o700)
        for part in ("imagesTr", "labelsTr"):
            (folder / part).mkdir()

    def add(self, workspace: Workspace, case: Case) -> None:
        task, exported = self._task, self._exported
        self._require_sequences(case.missing(task))
        if case.fetched and _scale(case) != self._scale:
            raise Refusal(
                f"Its voxels are {_scale(case)}, and the others' {self._scale}. Export it apart with --cases."
            )
        example = read_example(workspace, task, case)
        if unregistered := [name for name in exported.sequences if name in example.scan.missing]:
            raise Refusal(f"Its {titles(unregistered)} could not be registered to its other sequences.")
        if not exported.outline_only and is_outline(task, example.label.voxels):
            raise Refusal("Its label is only an outline. --outline exports every case as one.")
        if not exported.outline_only and example.unknown:
            raise Refusal(f"Its label is older than the class {min(example.unknown)}. Check that, and submit it again.")
        if (first := self._first_of.setdefault(example.digests[0], case.id)) != case.id:
            raise Refusal(f"It is the same scan as {first}.")
        name, grid = self._name_for(case.id), example.scan.grid
        for index, sequence in enumerate(exported.sequences):
            channel = Volume(example.scan.channels[task.sequences.index(sequence)], grid)
            write_volume(self._folder / "imagesTr" / f"{name}_{index:04}{ENDING}", channel)
        self._write_label(self._folder / "labelsTr" / f"{name}{ENDING}", example)
        exported.names[case.id] = name
        if example.checked is not None:
            exported.partial.append(case.id)

    def _require_sequences(self, missing: list[str]) -> None:
        if lacking := [name for name in self._exported.sequences if name in missing]:
            raise Refusal(f"It lacks {titles(lacking)}. --sequences exports fewer channels.")

    def _name_for(self, case_id: str) -> str:
        latin = re.sub(r"[\u0300-\u036f]", "", unicodedata.normalize("NFKD", case_id))
        name, number = re.sub(r"[^A-Za-z0-9_-]+", "_", latin)[:LONGEST_NAME].strip("_-"), 0
        while not _is_plain(name, self._task) or self._taken.setdefault(words(name), case_id) != case_id:
            name = f"case{(number := number + 1):04}"
        return name

    def _write_label(self, path: Path, example: Example) -> None:
        grid, notes = example.scan.grid, Notes()
        voxels = example.label.voxels.astype(np.uint8)
        if self._exported.outline_only:
            voxels = as_outline(self._task, voxels).clip(0, 1)
        if example.checked is not None:
            voxels[~example.checked] = self._ignored
            if planes := canonical_planes(Volume(example.checked, grid)):
                notes["checked"] = planes
        write_volume(path, Volume(voxels, grid), notes)

    def finish(self) -> Path:
        exported = self._exported
        if not exported.names:
            reasons = " ".join(f"{name}: {reason}" for name, reason in list(exported.left_out.items())[:20])
            raise Conflict(f"There is no labelled {self._task.name} case to export. {reasons}".strip())
        record = {"names": exported.names, "partial": exported.partial, "left_out": exported.left_out}
        for name, content in ((datasets.FILE_NAME, self._description()), (RECORD, record)):
            (self._folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")
        return self._folder

    def _description(self) -> dict[str, Any]:
        task, exported = self._task, self._exported
        labels: dict[str, Any] = dict.fromkeys(task.outline, 1) if exported.outline_only else dict(task.labels)
        order = {}
        if task.outline and not exported.outline_only:
            labels = {name: sorted(task.labels[label] for label in parts) for name, parts in task.regions.items()}
            order = {"regions_class_order": [task.shell_value(region) for region in task.regions]}
        return {
            "channel_names": {str(index): name.upper() for index, name in enumerate(exported.sequences)},
            "labels": {"background": 0, **labels} | ({IGNORE: self._ignored} if exported.partial else {}),
            **order,
            "numTraining": len(exported.names),
            "file_ending": ENDING,
            # The scans are turned to run right, anterior, superior. This reader does the same to new ones.
            "overwrite_image_reader_writer": "NibabelIOWithReorient",
        }
