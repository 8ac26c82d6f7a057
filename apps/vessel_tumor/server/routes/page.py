"""The web page's own files, and what its clinician's view asks for."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import Response, UploadFile
from fastapi.responses import FileResponse

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.imaging.names import fold_name, titles
from vessel_tumor.inference import inputs
from vessel_tumor.inference.segment import segment, segmentation_slot
from vessel_tumor.reporting.findings import Findings
from vessel_tumor.reporting.page_result import PageResult, write_page_result
from vessel_tumor.server.auth.access import CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.auth.callers import Caller
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.viewer import MEDIA_TYPES
from vessel_tumor.server.service import Service
from vessel_tumor.server.uploads import PAGE, receive_files
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.tasks import BUILT_IN, VESSEL

router = guarded_router(prefix="/app")
FILES = {
    path.name: path for path in (Path(__file__).parents[1] / "static" / "page").iterdir() if path.suffix in MEDIA_TYPES
}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    # Or the Back button could show a patient after signing out.
    "Cache-Control": "no-store",
}
MOST_LISTED = 50
# In the audit trail, for a dropped file's name may be the patient's.
UPLOAD = "an upload"


@router.get("/", include_in_schema=False)
@router.get("/files/{name}", include_in_schema=False)
@needs(CLINICIAN)
def page_file(name: str = "index.html") -> FileResponse:
    if name not in FILES:
        raise NotFound("The page has no such file.")
    return FileResponse(FILES[name], headers=HEADERS, media_type=MEDIA_TYPES[FILES[name].suffix])


@router.get("/setting")
@needs(CLINICIAN)
def setting(service: Served, who: Who) -> dict[str, Any]:
    tasks = service.workspace.tasks.all()
    return {
        "name": who.name,
        "role": str(who.role),
        "archive": bool(service.workspace.archive),
        "models": [*tasks],
        "has_own_tasks": bool(tasks.keys() - BUILT_IN.keys()),
    }


def _case_row(case: Case, root: Path) -> dict[str, str]:
    """Return a row of the case list. It gives a DICOM case's folder, since its id is a UID that nobody knows."""
    path = case.sequences[case.reference].path
    folder = path.parent.relative_to(root).as_posix() if case.study and path.is_relative_to(root) else "."
    return {
        "id": case.id,
        "sequences": titles(case.inputs),
        "folder": "" if folder == "." or folder.startswith(".") else folder.encode(errors="replace").decode(),
    }


@router.get("/cases")
@needs(CLINICIAN, saw="case list")
def cases(service: Served, search: str = "") -> dict[str, Any]:
    """List the first cases whose id, sequences or folder hold every word."""
    studies, words = service.workspace.studies, fold_name(search).split()
    rows = (_case_row(case, studies.root) for case in studies.last_catalog.cases.values())
    found = [row for row in rows if all(word in fold_name(" ".join(row.values())) for word in words)]
    found.sort(key=lambda row: fold_name(row["id"]) != fold_name(search.strip()))
    return {"total": len(found), "cases": found[:MOST_LISTED]}


def _scans_in(upload: Path) -> Path:
    """Return the folder of an upload's files. It names a case whose files name no patient, so no two are alike."""
    return upload / f"upload-{upload.name[-6:]}"


@router.post("/uploads")
@needs(CLINICIAN, did="uploaded scans to the page")
def begin_upload(service: Served, who: Who) -> dict[str, str]:
    with service.workspace.dropped.new(who.name) as folder:
        _scans_in(folder).mkdir()
    return {"id": folder.name}


@router.post("/uploads/{upload}")
@needs(CLINICIAN)
def add_to_upload(service: Served, who: Who, upload: str, files: list[UploadFile]) -> dict[str, str]:
    folder = service.workspace.dropped.open(who.name, upload)
    receive_files(files, _scans_in(folder), PAGE)
    return {"id": upload}


@router.post("/results")
@needs(CLINICIAN, did="segmented")
def new_result(
    service: Served, who: Who, case: str = "", upload: str = "", sequences: str = "", series: str = "", model: str = ""
) -> dict[str, Any]:
    """Segment a stored case or an upload. An upload of several cases, with none named, gives them as `cases`."""
    with service.drafter.interactive():
        if not upload:
            return _make_result(service, who, service.workspace.studies.view(case), None, [])
        folder = service.workspace.dropped.open(who.name, upload)
        tasks = service.workspace.tasks
        wanted = tasks.named(model) if model else None
        assignment = TaskAssignment(tasks.all(), wanted=wanted)
        order = inputs.stated_order(sequences, assignment.spellings)
        catalog = inputs.catalog_of(_scans_in(folder), order, series, assignment=assignment)
        if not case and len(catalog.cases) > 1:
            return {"cases": [_case_row(one, _scans_in(folder)) for one in catalog.cases.values()]}
        view = catalog.view(case) if case else View(inputs.only_case(catalog, VESSEL))
        if wanted and view.case.task is not wanted:
            raise Refusal(f"The {model} model takes {titles(wanted.sequences)}, which these files do not hold.")
        # A sequence that is damaged or oddly named would otherwise just be missing.
        unused = [f"Not used: {one.name_under(_scans_in(folder))}: {one.reason}" for one in catalog.skipped]
        return _make_result(service, who, view, folder, unused[: inputs.MOST_REASONS])


def _make_result(service: Service, who: Caller, view: View, upload: Path | None, notes: list[str]) -> dict[str, Any]:
    workspace, task = service.workspace, view.case.task
    who.subject = UPLOAD if upload else view.case.id
    version = workspace.versions.get(task)
    who.detail = f"{task.name} {version.id}"
    # What is cached of an upload goes when it does.
    alignments = upload / "alignments" if upload else workspace.alignments
    # An upload may be any patient's, so its result is filed under no case and goes with every deletion.
    with workspace.results.new(who.name, "" if upload else view.case.id) as folder:
        if upload:
            result = segment(task, view, version, "auto", alignments)
        else:
            result = service.drafter.draft(task, view, version, "auto")
        result = replace(result, notes=[*result.notes, *notes])
        workspace.labels.note_draft(view.case, result.label)
        with segmentation_slot():
            write_page_result(folder, Findings.of(view, version, result, alignments), uploaded=bool(upload))
        return PageResult(folder).facts


def _open_result(service: Service, who: Caller, result: str) -> PageResult:
    shown = PageResult(service.workspace.results.open(who.name, result))
    who.subject = UPLOAD if shown.facts["uploaded"] else shown.facts["case"]
    who.detail = shown.facts["model_version"]
    return shown


@router.get("/results/{result}")
@needs(CLINICIAN, saw="result")
def facts(service: Served, who: Who, result: str) -> dict[str, Any]:
    return _open_result(service, who, result).facts


@router.get("/results/{result}/picture")
@needs(CLINICIAN, saw="result")
def picture(
    service: Served, who: Who, result: str, sequence: str, plane: str, index: int | None = None, overlay: bool = True
) -> Response:
    """Return a slice or, without an index, a projection."""
    return Response(
        _open_result(service, who, result).png(sequence, plane, index, overlay=overlay), media_type="image/png"
    )


@router.get("/results/{result}/files/{name}")
@needs(CLINICIAN, did="downloaded result")
def download(service: Served, who: Who, result: str, name: str) -> FileResponse:
    path, saved_as = _open_result(service, who, result).download(name)
    who.detail += f" {name}"
    return FileResponse(path, filename=saved_as, headers={"Cache-Control": "no-store"})
