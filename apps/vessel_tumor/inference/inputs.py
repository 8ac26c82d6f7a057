"""Scans from outside the studies: uploaded files, a volume loaded in Slicer, a path on the command line."""

from collections.abc import Sequence
from pathlib import Path

from vessel_tumor.errors import Refusal
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.names import UNKNOWN, Spellings, parse_name, titles
from vessel_tumor.store.cases import datasets
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.catalog import Catalog
from vessel_tumor.store.cases.dicom_cases import requested_choices, with_choices
from vessel_tumor.store.cases.dicom_index import DicomIndex
from vessel_tumor.store.cases.discovery import Discovery
from vessel_tumor.store.cases.listing import IMAGE_FOLDERS, HeaderCache, exact_stamp_of, list_files, stamp_of
from vessel_tumor.store.cases.series_choices import ChoiceStore
from vessel_tumor.store.cases.studies import Studies
from vessel_tumor.store.cases.uploads import holds
from vessel_tumor.store.workspace import Workspace
from vessel_tumor.tasks import BUILT_IN, Task

MOST_REASONS = 20


def stated_order(sequences: str | Sequence[str] | None, spellings: Spellings = ()) -> tuple[str, ...]:
    """Parse a request's `sequences` into the order of the channels. It is empty if none is stated."""
    names = sequences.split(",") if isinstance(sequences, str) else sequences or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise Refusal('`sequences` must list the channels in order, such as "flair,t1,t1c,t2".')
    return datasets.channel_order(names, spellings) if any(names) else ()


def assignment_for(task: Task) -> TaskAssignment:
    """Return an assignment that gives the task every case that has some of its sequences."""
    return TaskAssignment({**BUILT_IN, task.name: task}, wanted=task)


def catalog_of(
    source: Path,
    order: tuple[str, ...] = (),
    series: str = "",
    workspace: Workspace | None = None,
    assignment: TaskAssignment | None = None,
) -> Catalog:
    """List the cases in a folder or a zip. `series` chooses as in `Studies.choose_series`, but for this once."""
    folder = source if source.is_dir() else source.parent
    listing = list_files(source) if source.is_dir() else {source: stamp_of(source)}
    index = workspace.dicom_index if workspace else DicomIndex()
    choices = ChoiceStore(workspace.database).all() if workspace else {}
    discovery = Discovery(folder, listing, HeaderCache(), order, index, choices, assignment=assignment)
    if requested := requested_choices(series):
        if len(studies := discovery.dicom.studies) != 1:
            raise Refusal(f"`series` chooses within one DICOM study, and there are {len(studies)}.")
        choices[studies[0].uid] = dict(with_choices(studies[0], requested).chosen)
        discovery = Discovery(folder, listing, HeaderCache(), order, index, choices, assignment=assignment)
    return Catalog([discovery], {})


def prefer_converted(cases: list[Case]) -> list[Case]:
    """Of a DICOM study and a case of files beside it, keep the files; else keep all.

    Such files were made from the study, and are what the user means.
    """
    converted = [case for case in cases if not case.study]
    return converted if len(converted) == 1 and len(cases) == 2 else cases


def only_case(catalog: Catalog, task: Task) -> Case:
    """Return a catalog's one case, or raise if it has none or several."""
    cases = list(catalog.cases.values())
    if len(cases) > 1:
        cases = prefer_converted([case for case in cases if case.task is task]) or cases
    if len(cases) > 1:
        ids = ", ".join(case.id for case in cases)
        raise Refusal(
            f"The files make {len(cases)} cases ({ids}). Send one, named like p1_flair, p1_t1c, p1_t1, p1_t2."
        )
    if not cases:
        reasons = " ".join(list(dict.fromkeys(skipped.reason for skipped in catalog.skipped))[:MOST_REASONS])
        raise Refusal(f"There is no usable scan. {reasons}".strip())
    return cases[0]


def view_of_file(path: Path, order: tuple[str, ...] = (), assignment: TaskAssignment | None = None) -> View:
    """Return the case that a file belongs to, with the sequences beside it, on that file's grid."""
    folder = path.parent
    files = [file for file in folder.glob("[!.]*") if split_name(file.name)[1] or file.suffix == ".json"]
    if folder.name.lower() in IMAGE_FOLDERS:
        files += folder.parent.glob(datasets.FILE_NAME)
    listing = {file: exact_stamp_of(file) for file in files}
    catalog = Catalog([Discovery(folder, listing, HeaderCache(), order, assignment=assignment)], {})
    for case in catalog.cases.values():
        if names := [name for name, source in case.sequences.items() if source.path == path]:
            return View(case, names[0])
    reason = next((skipped.reason for skipped in catalog.skipped if skipped.path == path), "It is a label.")
    raise Refusal(f"{path.name} cannot be segmented. {reason}")


def view_of_dicom_file(path: Path, catalog: Catalog) -> View:
    """Return the case that a file belongs to, on its series' grid."""
    for study in catalog.dicom_studies:
        for series in study.series:
            if any(file.path == path for file in series.files):
                return catalog.view(series.uid)
    reason = next((skipped.reason for skipped in catalog.skipped if skipped.path == path), "It is not a scan.")
    raise Refusal(f"{path.name} cannot be segmented. {reason}")


def view_of_upload(studies: Studies, task: Task, case: Case, name: str) -> tuple[View, Grid | None]:
    """Return the view to segment for an upload and, if that is a stored case's, the upload's grid.

    Slicer sends one nameless volume, and its title as `name`. A stored case with these voxels has the rest.
    """
    if len(case.sequences) > 1 or case.study or not name:
        return View(case), None
    volume = View(case).read()
    try:
        stored = studies.catalog.view(name)
        if holds(stored, volume) and stored.case.task is task:
            return stored, volume.grid
    except Refusal:
        pass
    if case.reference == UNKNOWN:
        assignment = assignment_for(task)
        sequence = parse_name(name, assignment.spellings).sequence
        case = Case(name, assignment.task_of(name, [sequence]), {sequence: case.sequences[UNKNOWN]}, {})
    try:
        case.require_fit(task)
    except Refusal as refusal:
        advice = f"Load the {titles(task.needs_one_of, ' or ')} first, and give it a name that says which it is."
        raise Refusal(f"{refusal} {advice}" if task.needs_one_of else str(refusal)) from None
    return View(case), None
