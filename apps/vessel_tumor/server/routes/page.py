"""The web page's own files, and what its clinician's view asks for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Body, Depends, Query, Request, UploadFile
from fastapi.responses import FileResponse

from vessel_tumor.errors import NotFound, Refusal, TooLarge
from vessel_tumor.imaging.names import titles
from vessel_tumor.inference import inputs
from vessel_tumor.reporting.page_result import Facts, PageResult
from vessel_tumor.reporting.wording import plain_words
from vessel_tumor.server.auth.access import CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.auth.callers import Caller
from vessel_tumor.server.disconnects import while_connected
from vessel_tumor.server.page_results import MOST_VISITS, OpenedCase, comparison_of, result_of
from vessel_tumor.server.routes import Served
from vessel_tumor.server.routes.viewer import MEDIA_TYPES
from vessel_tumor.server.service import Service
from vessel_tumor.server.uploads import PAGE, receive_files
from vessel_tumor.store.cases.assignment import TaskAssignment
from vessel_tumor.store.cases.case import Case, View
from vessel_tumor.store.cases.directory import Directory, ListedCase, angiogram_of
from vessel_tumor.store.cases.groups import Skipped
from vessel_tumor.tasks import BUILT_IN, VESSEL

router = guarded_router(prefix="/app")
OWN = Path(__file__).parents[1] / "static" / "page"
FILES = {path.name: path for path in OWN.rglob("*") if path.suffix in MEDIA_TYPES}
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    # Or the Back button could show a patient after signing out.
    "Cache-Control": "no-store",
}
# A library's name holds its version.
LIBRARY_HEADERS = {"Cache-Control": "private, max-age=31536000, immutable"}
MOST_LISTED, LONGEST_SEARCH = 50, 200
# In the audit trail, for a dropped file's name may be the patient's.
UPLOAD = "an upload"
UPLOADED_LABEL = "It is a label, and the page measures only those of stored cases. This result is the model's."


@router.get("/", include_in_schema=False)
@router.get("/files/{name}", include_in_schema=False)
@needs(CLINICIAN)
def page_file(name: str = "index.html") -> FileResponse:
    if not (path := FILES.get(name)):
        raise NotFound("The page has no such file.")
    headers = HEADERS if path.parent == OWN else LIBRARY_HEADERS
    return FileResponse(path, headers=headers, media_type=MEDIA_TYPES[path.suffix])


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


def _listing(patients: list[list[ListedCase]], keys: dict[str, str] | None = None) -> dict[str, Any]:
    """Return the first stored cases by patient, each with its id as the key that opens it.

    An upload has its own `keys`. It cannot be searched, so all of its cases are returned.
    """

    def row(listed: ListedCase) -> dict[str, Any]:
        case, identity = listed.case, listed.identity
        return {
            "key": keys[case.id] if keys else case.id,
            "title": str(identity.date or "No date") if identity.person else case.id,
            "details": " · ".join(filter(None, (titles(case.inputs), listed.folder))),
            "comparable": case.task.measures == "lesions",
        }

    shown, room = [], len(keys) if keys else MOST_LISTED
    for visits in patients:
        if room > 0:
            shown.append({"person": visits[0].identity.person, "cases": [*map(row, visits[:room])]})
            room -= len(visits)
    return {"total": sum(map(len, patients)), "patients": shown}


# A search is often a patient's name, and a proxy's log would keep it if it were in the address.
@router.post("/cases")
@needs(CLINICIAN, saw="case list")
def cases(service: Served, search: Annotated[str, Body(embed=True, max_length=LONGEST_SEARCH)] = "") -> dict[str, Any]:
    """List the first cases whose patient, date, id, sequences or folder hold every word."""
    workspace = service.workspace
    return _listing(workspace.directory.find(workspace.studies.last_catalog.cases.values(), search))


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


@dataclass(frozen=True)
class Asked:
    """How to read the cases of a request."""

    upload: str = ""
    sequences: str = ""
    series: str = ""
    model: str = ""
    use: Literal["auto", "model"] = "auto"


class _StoredCases:
    """The studies, whose cases are opened by their ids."""

    def __init__(self, service: Service, asked: Asked) -> None:
        self._service, self._studies, self._series = service, service.workspace.studies, asked.series

    def open(self, key: str) -> OpenedCase:
        view = self._studies.view_with_series(key, self._series) if self._series else self._studies.view(key)
        return OpenedCase(self._service, view, is_stored=not self._series)

    def key_of_angiogram(self, case: Case) -> str | None:
        found = angiogram_of(self._studies.at_hand, case)
        return found.id if found else None


class _UploadedCases:
    """An upload, whose cases are opened by their numbers: an id comes from a file's name, and may be the patient's."""

    def __init__(self, service: Service, who: Caller, asked: Asked) -> None:
        who.subject = UPLOAD
        self._service, self._folder = service, service.workspace.dropped.open(who.name, asked.upload)
        self._scans, tasks = _scans_in(self._folder), service.workspace.tasks
        self._wanted = tasks.named(asked.model) if asked.model else None
        assignment = TaskAssignment(tasks.all(), wanted=self._wanted)
        order = inputs.stated_order(asked.sequences, assignment.spellings)
        self._catalog = inputs.catalog_of(self._scans, order, asked.series, assignment=assignment)
        self.keys = {case_id: str(number) for number, case_id in enumerate(self._catalog.cases, 1)}

    def listing(self) -> dict[str, Any]:
        return _listing(Directory(self._scans).find(self._catalog.cases.values()), self.keys)

    def open(self, key: str) -> OpenedCase:
        numbered = {self.keys[case.id]: case for case in self._catalog.cases.values()}
        if key and key not in numbered:
            raise NotFound("The files hold no such case. Choose them again.")
        case = numbered[key] if key else inputs.only_case(self._catalog, VESSEL)
        if (wanted := self._wanted) and case.task is not wanted:
            raise Refusal(f"The {wanted.name} model takes {titles(wanted.sequences)}, which these files do not hold.")
        labels = [Skipped(seg.file.path, UPLOADED_LABEL, seg.file.member) for seg in case.segs]
        if case.label_file:
            labels.append(Skipped(case.label_file, UPLOADED_LABEL))
        # A sequence that is damaged or oddly named would otherwise just be missing.
        unused = [f"Not used: {one.name_under(self._scans)}: {one.reason}" for one in (*labels, *self._catalog.skipped)]
        return OpenedCase(self._service, View(case), self._folder, False, unused[: inputs.MOST_REASONS])

    def key_of_angiogram(self, case: Case) -> str | None:
        found = angiogram_of(self._catalog, case)
        return self.keys[found.id] if found else None


@contextmanager
def _cases_for(service: Service, who: Caller, asked: Asked) -> Iterator[_StoredCases | _UploadedCases]:
    """Yield the cases that a request may open. Background work pauses, and a refusal is put in the page's words."""
    try:
        with service.drafter.interactive():
            yield _UploadedCases(service, who, asked) if asked.upload else _StoredCases(service, asked)
    except Refusal as refusal:
        raise type(refusal)(plain_words(str(refusal), service.workspace.tasks.all().values())) from None


def _note_for_audit(who: Caller, facts: Facts) -> None:
    """Have the request audited under each case that the result shows."""
    who.subject, *who.other_subjects = [UPLOAD] if facts["uploaded"] else facts["cases"]
    who.detail = " ".join(filter(None, (facts["model"], facts.get("model_version"), facts["shows_label"] and "label")))


@router.post("/results")
@needs(CLINICIAN, did="segmented")
def result(
    service: Served,
    who: Who,
    request: Request,
    asked: Annotated[Asked, Depends()],
    case: str = "",
    vessels: bool = False,
) -> Facts:
    """Measure a stored case or an upload. An upload of several cases, with none named, gives them as `patients`."""
    with while_connected(request), _cases_for(service, who, asked) as found:
        if isinstance(found, _UploadedCases) and not case and len(found.keys) > 1:
            return found.listing()
        opened = found.open(case)
        angiogram = found.key_of_angiogram(opened.view.case)
        if vessels and not angiogram:
            raise NotFound("This study has no angiogram.")
        tree = found.open(angiogram) if vessels and angiogram else None
        facts = result_of(who.name, opened, tree, by_model=asked.use == "model").facts
    _note_for_audit(who, facts)
    return facts | {"has_angiogram": bool(angiogram)}


@router.post("/comparisons")
@needs(CLINICIAN, did="compared")
def comparison(
    service: Served, who: Who, request: Request, asked: Annotated[Asked, Depends()], case: Annotated[list[str], Query()]
) -> Facts:
    """Compare visits: by their dates or, unless all have one, in this order."""
    if len(case) > MOST_VISITS:
        raise TooLarge(f"The page compares at most {MOST_VISITS} visits at once.")
    with while_connected(request), _cases_for(service, who, asked) as found:
        facts = comparison_of(who.name, [*map(found.open, case)], by_model=asked.use == "model").facts
    _note_for_audit(who, facts)
    return facts


def open_result(service: Service, who: Caller, result: str) -> PageResult:
    """Return one of the caller's results, and name it in the request's audit entry."""
    shown = PageResult(service.workspace.results.open(who.name, result))
    _note_for_audit(who, shown.facts)
    return shown


@router.get("/results/{result}/layers/{name}")
@needs(CLINICIAN, saw="result")
def layer(service: Served, who: Who, result: str, name: str) -> FileResponse:
    """Return a volume, a surface or a picture for the viewer."""
    return FileResponse(open_result(service, who, result).layer(name))


@router.get("/results/{result}/files/{name}")
@needs(CLINICIAN, did="downloaded result")
def download(service: Served, who: Who, result: str, name: str) -> FileResponse:
    path, saved_as = open_result(service, who, result).download(name)
    who.detail += f" {name}"
    return FileResponse(path, filename=saved_as, headers={"Cache-Control": "no-store"})
