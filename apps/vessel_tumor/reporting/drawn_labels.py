"""People's labels as findings, to be measured and reported as a model's masks are."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from vessel_tumor.errors import NotFound, Refusal, SystemFault
from vessel_tumor.imaging.classes import meaning_of
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.formats.header import Notes
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.imaging.intensities import standardise_intensities
from vessel_tumor.imaging.labels import Label, read_label
from vessel_tumor.imaging.masks import reaches_edge
from vessel_tumor.inference import notices
from vessel_tumor.preprocessing.aligned import Aligned
from vessel_tumor.preprocessing.alignment import align
from vessel_tumor.reporting.findings import DrawnLabel, Findings
from vessel_tumor.reporting.outputs import is_seg, is_unedited_prediction
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.datasets import FILE_NAME
from vessel_tumor.store.cases.dicom_cases import series_identifiers
from vessel_tumor.store.database import INDEX
from vessel_tumor.store.files import sha256
from vessel_tumor.store.labels.numbering import require_plausible
from vessel_tumor.store.labels.record import APPROVED, LabelRecord
from vessel_tumor.store.labels.seg_labels import seg_in
from vessel_tumor.store.labels.store import was_drawn_on
from vessel_tumor.store.labels.tags import FINAL, PARTIAL
from vessel_tumor.store.locations import default_workspace, require_existing
from vessel_tumor.store.workspace import Workspace, visiting

LABEL_EXISTS = "A person's label of this case exists, and this is not it. `vessel-tumor measure` gives its measures."


class DrawnNotes(Notes, total=False):
    """What the header of a label's copy says."""

    drawn_by: str


class NoLabel(NotFound):
    """No person's label of the whole scan counts for the case."""


@dataclass(frozen=True)
class LabelChoice:
    """What a user says of a label."""

    # In place of the case's own.
    file: Path | None = None
    # What the values 1, 2, … mean, in a file that does not say.
    names: Sequence[str] = ()
    author: str = ""


@contextmanager
def studies_round(source: Path, studies: Path | None = None, folder: Path | None = None) -> Iterator[Workspace]:
    """Yield the workspace whose labels count for the scans in `source`, and `folder` if that is where it is kept.

    Unless `studies` names them, those are the nearest with a workspace, final labels or a dataset.json.
    """
    require_existing(source)
    if folder and not (folder / INDEX).exists():
        raise NotFound(f"{folder} is not a workspace.")
    places = _places_round(source)
    found = studies or _kept_studies(places)
    if folder and not found:
        # Opened for another folder, a workspace would give its cases new ids.
        raise Refusal(f"Say with --studies which studies {folder} is the workspace of.")
    described = (place for place in places if (place / FILE_NAME).is_file())
    with visiting(found or next(described, places[0]), folder, None) as workspace:
        yield workspace


def _places_round(source: Path) -> list[Path]:
    """List the folders that scans lie in, the nearest first. A zip counts as one."""
    source = source.resolve() if source.is_dir() else source.parent.resolve() / source.name
    own = source if source.is_dir() or source.suffix.lower() == ".zip" else source.parent
    return [own, *own.parents]


def _kept_studies(places: Sequence[Path]) -> Path | None:
    """Return the first place that has a workspace or final labels."""
    marks = ((place, default_workspace(place) / INDEX, place / "labels" / FINAL) for place in places)
    return next((place for place, index, labels in marks if index.exists() or labels.is_dir()), None)


def ids_with_labels(source: Path, cases: Sequence[Case]) -> set[str]:
    """Return the ids of those of the cases in `source` that have a person's label, by their files' names alone."""
    if not (studies := _kept_studies(_places_round(source))):
        return {case.id for case in cases if case.label_file or any(not seg.by_model for seg in case.segs)}
    # It only makes a remark, so studies that cannot be opened must not cost the mask.
    with suppress(Refusal, SystemFault, OSError, sqlite3.Error), visiting(studies, None, None) as workspace:
        stored = _as_stored(workspace, cases)
        counted = workspace.reviews.counted(stored)
        whole = {case_id for case_id, label in counted.items() if label.tag != PARTIAL}
        return {case.id for case, known in zip(cases, stored, strict=True) if known.id in whole}
    return set()


def label_findings(workspace: Workspace, view: View, choice: LabelChoice | None = None) -> Findings:
    """Return the findings of the label that counts for a case, or of the chosen file.

    They lie on the sequence that the label was drawn on. `NoLabel` is raised if the case has none.
    """
    choice = choice or LabelChoice()
    (case,) = _as_stored(workspace, [view.case])
    tag, path = ("", choice.file) if choice.file else _counted(workspace, case)
    volumes = case.read()
    if choice.file or choice.names:
        label = _read_file(workspace, case, path, choice.names, volumes)
    else:
        label = workspace.labels.read(case, tag, volumes)
    if label.task.name != case.task.name:
        raise Refusal(f"{path.name} is a label of the task {label.task.name}, and not of {case.task.name}.")
    if label.checked is not None:
        raise NoLabel(f"The label of {case.id} covers only some slices, so it has no volume. Finish it first.")
    # The record's name and approval are of the file that was submitted.
    is_edited = tag == FINAL and _was_edited_since(workspace, case, path)
    record = LabelRecord() if is_edited else workspace.labels.records.get(case.id, tag)
    author = choice.author or record.author
    if case.legend and not (label.unnamed or label.notes or choice.names or is_seg(path)):
        label = _without_unlisted(label, [name for name, _ in case.legend])
    if is_seg(path) or record.seg or any(seg.file.path == path for seg in case.segs):
        label = _without_undrawn_outside(label)
    aligned = _align(case, label.sequence, volumes, workspace.alignments)
    approval = ", and approved" if record.status == APPROVED else ""
    notes = [
        f"Drawn by a person ({author or 'name not recorded'}), not by a model{approval}. The label is {path.name}."
    ]
    if label.unknown:
        notes.append(f"The label says nothing of {', '.join(sorted(label.unknown))}, so that was not assessed.")
    warnings = [*notices.thick_slices({label.sequence: label.volume.grid})]
    if case.task.measures == "lesions" and reaches_edge(label.volume.voxels):
        text = "The label reaches the edge of the scan. What is not shown may be missing from it."
        warnings.append(notices.Notice(kind="cut_off", text=text))
    scan = label.sequence, volumes[label.sequence].digest()
    header = DrawnNotes(labels=label.names, scan=scan, model_version=None, drawn_by=author or "a person")
    inputs = {
        name: series_identifiers(source.series) if source.series else None
        for name, source in zip(case.inputs, case.sequences.values(), strict=True)
    }
    on_scan = resampled(label.volume, case.grids[label.sequence], labels=True)
    result = DrawnLabel(
        replace(label, volume=on_scan, notes=header),
        "",
        0.0,
        inputs,
        [*notes, *case.notes],
        warnings,
        author=author,
        file=path,
    )
    return Findings(View(view.case, label.sequence), result, aligned)


def _as_stored(workspace: Workspace, cases: Sequence[Case]) -> list[Case]:
    """Return the cases under the ids, and with the labels, that the studies know their scans by."""

    def scans(case: Case, follow_links: bool) -> Iterator[tuple[object, ...]]:
        for source in case.sequences.values():
            if source.series:
                yield case.task.name, source.series.study_uid, source.series.uid
            else:
                yield case.task.name, source.path.resolve() if follow_links else source.path

    @cache
    def by_scan(follow_links: bool) -> dict[tuple[object, ...], Case]:
        return {scan: case for case in workspace.studies.catalog.cases.values() for scan in scans(case, follow_links)}

    def stored(case: Case) -> Case:
        # Two cases may link to one file and each have a label, so a file's own path is asked first.
        for follow_links in (False, True):
            for scan in scans(case, follow_links):
                if known := by_scan(follow_links).get(scan):
                    return replace(known, task=case.task, sequences=case.sequences, study=case.study)
        return case

    return [*map(stored, cases)]


def _was_edited_since(workspace: Workspace, case: Case, path: Path) -> bool:
    """Return whether another program has changed a final label's file since it was submitted."""
    submitted = [Path(entry["file"]).name for entry in workspace.labels.history(case, FINAL)]
    return bool(submitted) and sha256(path) not in {split_name(name)[0] for name in submitted}


def _counted(workspace: Workspace, case: Case) -> tuple[str, Path]:
    if counted := workspace.reviews.counted([case]).get(case.id):
        return counted.tag, counted.paths[0]
    why = "has only a label that a reviewer flagged" if workspace.labels.find([case], FINAL) else "has no label"
    raise NoLabel(f"{case.id} {why}. Name one with --label, or use `vessel-tumor segment` for the model's mask.")


def _read_file(workspace: Workspace, case: Case, path: Path, names: Sequence[str], volumes: dict[str, Volume]) -> Label:
    if not path.is_file():
        raise NotFound(f"The label {path} does not exist.")
    if is_seg(path):
        return workspace.labels.read_seg(case, seg_in(path))
    stated = [(name, [value]) for value, name in enumerate(names, 1)]
    label = read_label(path, [case.task], case.grids, stated=stated or None, possible=case.legend)
    # A mask that `segment` wrote keeps its notes when a person corrects it, and only its digest tells.
    if label.notes.get("model_version") and ("mask" not in label.notes or is_unedited_prediction(path)):
        raise Refusal(f"{path.name} is a model's mask, not a person's label. `vessel-tumor segment` measures those.")
    if not was_drawn_on(case, label.notes, volumes):
        raise Refusal(f"{path.name} was drawn on another scan than {case.id}.")
    require_plausible(case, label, volumes)
    return _without_unlisted(label, names) if names else label


def _without_unlisted(label: Label, names: Sequence[str]) -> Label:
    """Return the label as silent on the classes that its legend leaves out, and that it does not hold."""
    task = label.task
    if label.names == task.outline or not (meanings := {*filter(None, (meaning_of(task, name) for name in names))}):
        return label
    listed = meanings.union(*(task.regions.get(name, ()) for name in meanings))
    absent = {name for name in task.labels.keys() - listed if not (label.volume.voxels == task.labels[name]).any()}
    return replace(label, unknown=label.unknown | absent)


def _without_undrawn_outside(label: Label) -> Label:
    """Return a SEG's label as silent on what it lacks, if it holds only inner classes such as enhancing tumour.

    A SEG often lists only the segments that were drawn, so a missing one need not be empty.
    """
    task = label.task
    held = {value: name for name, value in task.labels.items() if (label.volume.voxels == value).any()}
    outermost = (region for region, parent in zip(task.regions, task.parents, strict=True) if parent is None)
    if any(task.shell_value(region) in held for region in outermost):
        return label
    return _without_unlisted(label, [*held.values()])


def _align(case: Case, drawn_on: str, volumes: dict[str, Volume], alignments: Path) -> Aligned:
    """Register the sequences for display. No model reads them, so the skull stays and a misfit is left out."""
    task = replace(case.task, strip=False)
    try:
        if drawn_on in (aligned := align(task, volumes, alignments)).volumes:
            return aligned
    except Refusal:
        pass
    return Aligned(task, {drawn_on: standardise_intensities(volumes[drawn_on])})
