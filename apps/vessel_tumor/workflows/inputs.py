"""Scans from outside the studies: uploaded files, a volume loaded in Slicer, a path on the command line."""

from collections.abc import Sequence
from pathlib import Path

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.formats import require_extension
from vessel_tumor.imaging.geometry import Grid
from vessel_tumor.imaging.names import UNKNOWN, parse_name
from vessel_tumor.tasks import Task
from vessel_tumor.workspace import datasets
from vessel_tumor.workspace.cases import Case, View
from vessel_tumor.workspace.catalog import Catalog
from vessel_tumor.workspace.discovery import Discovery
from vessel_tumor.workspace.listing import IMAGE_FOLDERS, HeaderCache, list_files, stamp_of
from vessel_tumor.workspace.studies import Studies, holds


def stated_order(sequences: str | Sequence[str] | None) -> tuple[str, ...]:
    names = sequences.split(",") if isinstance(sequences, str) else sequences or []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise Refusal('`sequences` must list the channels in order, such as "flair,t1,t1c,t2".')
    return datasets.channel_order(names) if any(names) else ()


def catalog_of(folder: Path, order: tuple[str, ...] = ()) -> Catalog:
    return Catalog(folder, Discovery(folder, list_files(folder), HeaderCache(), order), {})


def only_case(catalog: Catalog, task: Task) -> Case:
    cases = list(catalog.cases.values())
    if len(cases) > 1:
        cases = [case for case in cases if case.task is task] or cases
    if len(cases) > 1:
        ids = ", ".join(case.id for case in cases)
        raise Refusal(
            f"The files make {len(cases)} cases ({ids}). Send one, named like p1_flair, p1_t1c, p1_t1, p1_t2."
        )
    if not cases:
        reasons = " ".join(dict.fromkeys(skipped.reason for skipped in catalog.skipped))
        raise Refusal(f"There is no usable scan. {reasons}".strip())
    return cases[0]


def view_of_file(path: Path, order: tuple[str, ...] = ()) -> View:
    """The case that a file belongs to, with the sequences beside it, on that file's grid."""
    if not path.is_file():
        raise NotFound(f"{path} does not exist.")
    require_extension(path.name)
    folder = path.parent
    files = [file for file in folder.glob("[!.]*") if file.is_file()]
    if folder.name.lower() in IMAGE_FOLDERS:
        files += folder.parent.glob(datasets.FILE_NAME)
    listing = {file: stamp_of(file) for file in files}
    catalog = Catalog(folder, Discovery(folder, listing, HeaderCache(), order), {})
    for case in catalog.cases.values():
        if names := [name for name, source in case.sequences.items() if source.path == path]:
            return View(case, names[0])
    reason = next((skipped.reason for skipped in catalog.skipped if skipped.path == path), "It is a label.")
    raise Refusal(f"{path.name} cannot be segmented. {reason}")


def view_of_upload(studies: Studies, task: Task, case: Case, name: str) -> tuple[View, Grid | None]:
    """Slicer sends one nameless volume, and its title as `name`. A stored case with these voxels has the rest."""
    if len(case.sequences) > 1 or not name:
        return View(case), None
    volume = View(case).read()
    try:
        stored = studies.catalog.view(name)
        if holds(stored, volume):
            return stored, volume.grid
    except Refusal:
        pass
    if case.reference == UNKNOWN:
        case = Case(name, {parse_name(name).sequence: case.sequences[UNKNOWN]}, {})
    try:
        case.require_fit(task)
    except Refusal as refusal:
        advice = "Put the patient's sequences in the studies, and open the case with Next Sample's option `case`."
        raise Refusal(f"{refusal} {advice}" if len(task.sequences) > 1 else str(refusal)) from None
    return View(case), None
