"""What OHIF's labelling mode asks of the server, beyond MONAI Label's interface."""

from contextlib import suppress
from typing import Any
from urllib.parse import urlencode

from fastapi import Request

from vessel_tumor.annotation.provenance import label_to_build_on, transfer_label
from vessel_tumor.errors import NotFound
from vessel_tumor.imaging.checked import whole_slices
from vessel_tumor.imaging.formats.header import LPS
from vessel_tumor.imaging.geometry import Volume, resampled
from vessel_tumor.server.auth.access import ANNOTATOR, CLINICIAN, guarded_router, needs
from vessel_tumor.server.disconnects import while_connected
from vessel_tumor.server.routes import Served
from vessel_tumor.server.stacks import Stacks, image_of, uid_of
from vessel_tumor.store.cases.case import View
from vessel_tumor.store.cases.dicom_cases import case_ids, series_identifiers
from vessel_tumor.store.database import timestamp
from vessel_tumor.store.labels.tags import PARTIAL
from vessel_tumor.store.workspace import Workspace

router = guarded_router(prefix="/ohif", include_in_schema=False)


def _place_of(workspace: Workspace, name: str) -> tuple[str, str]:
    """Return the UIDs of the study and the series to open a case on: the one named, or else its label's."""
    view = workspace.studies.view(name)
    if not view.chosen and (label := label_to_build_on(workspace, view.case)):
        view = View(view.case, label.sequence)
    if workspace.archive and (series := view.source.series):
        return series.study_uid, series_identifiers(series)["SeriesInstanceUID"]
    study = Stacks(workspace).study_uid_of(view.case)
    return study, uid_of(study, image_of(view.case, view.sequence))


def address_of(workspace: Workspace, name: str) -> str:
    """Return the page that opens a case in the labelling mode."""
    study, series = _place_of(workspace, name)
    query = urlencode({"StudyInstanceUIDs": study, "initialSeriesInstanceUID": series})
    # A scan that was uploaded to an archive's server is not in the archive.
    is_apart = workspace.archive and not workspace.studies.at_hand.view(name).case.study
    return f"/ohif/label{'/cases' if is_apart else ''}?{query}"


@router.get("/tasks.json")
@needs(CLINICIAN)
def tasks(service: Served) -> dict[str, Any]:
    """The stock /info lacks the sequences, and leaves out a task that has no model yet."""
    return {
        name: {"sequences": task.sequences, "names": task.names, "colours": task.colours}
        for name, task in service.workspace.tasks.all().items()
    }


@router.get("/series.json")
@needs(CLINICIAN)
def series_names(service: Served, study: str) -> dict[str, dict[str, Any]]:
    """By UID, the names of the series that this server makes. An archive's go by their UIDs, and are not listed."""
    stacks = Stacks(service.workspace)
    if service.workspace.archive and not stacks.is_own(study):
        return {}
    is_dicom = stacks.meaning(study)[0] == "dicom"
    return {
        stack.uid: {"image": stack.image, "sequence": stack.sequence, "isDicom": is_dicom}
        for stack in stacks.of_study(study)
    }


@router.get("/usual-series.json")
@needs(CLINICIAN)
def usual_series(service: Served, study: str) -> str:
    """The UID of the series to open a study on: the one that its label was drawn on, or else its case's first."""
    stacks = Stacks(service.workspace)
    kind, name = stacks.meaning(study) if stacks.is_own(study) else ("dicom", study)
    for case_id in case_ids(name) if kind == "dicom" else [name]:
        with suppress(NotFound):
            return _place_of(service.workspace, case_id)[1]
    raise NotFound("No series of this study is known as one that a model uses. Say what they are under Choose series.")


@router.get("/grid.json")
@needs(CLINICIAN)
def grid(service: Served, image: str) -> dict[str, Any]:
    """The voxels that clicks count in, placed in DICOM's coordinates."""
    own = service.workspace.studies.view(image).grid
    *steps, origin = (LPS @ own.affine)[:3].T.tolist()
    return {"shape": [int(size) for size in own.shape], "origin": origin, "steps": steps}


@router.get("/registered.json")
@needs(CLINICIAN)
def registered(service: Served, request: Request, image: str) -> dict[str, Any]:
    """The case's scans that match this one, and the study of their copies on its voxels, by each copy's UID."""
    stacks = Stacks(service.workspace)
    with while_connected(request), service.drafter.interactive():
        view = service.workspace.studies.view(image)
        images, copies = stacks.register(view)
    return {
        "images": images,
        "study": stacks.study_uid_onto(view),
        "copies": {one.uid: one.image for one in copies},
    }


@router.get("/reservation.json")
@needs(ANNOTATOR)
def reservation(service: Served, image: str) -> dict[str, Any]:
    """A scan's case, which the page knows only by its series, and who holds it."""
    workspace = service.workspace
    case_id = workspace.studies.catalog.view(image).case.id
    held = workspace.reservations.current().get(case_id)
    return {"case": case_id, "held": held and {"annotator": held.annotator, "until": timestamp(held.until)}}


@router.get("/checked-slices.json")
@needs(ANNOTATOR, saw="label")
def checked_slices(service: Served, image: str) -> list[int]:
    """The slices of the partial label, for when no model gives a draft to go on with."""
    workspace, view = service.workspace, service.workspace.studies.view(image)
    label = transfer_label(workspace, view.case, workspace.labels.read(view.case, PARTIAL), view.sequence)
    if label.checked is None:
        return list(range(view.grid.shape[2]))
    return whole_slices(resampled(Volume(label.checked, label.volume.grid), view.grid, labels=True).voxels, 2)
