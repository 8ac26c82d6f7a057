"""The cases over DICOMweb, read-only, as far as OHIF asks. Nothing of a DICOM header's patient is sent."""

from typing import Annotated, Any

import numpy as np
from fastapi import Query, Request, Response
from fastapi.responses import JSONResponse
from pydicom.datadict import dictionary_VR, tag_for_keyword
from pydicom.uid import MRImageStorage

from vessel_tumor.errors import Conflict, NotFound
from vessel_tumor.imaging.formats.header import LPS
from vessel_tumor.server.auth.access import CLINICIAN, Who, guarded_router, needs
from vessel_tumor.server.disconnects import while_connected
from vessel_tumor.server.routes import Served
from vessel_tumor.server.stacks import WHITE, Stack, Stacks, uid_of
from vessel_tumor.store.cases.dicom_cases import uid_as_name
from vessel_tumor.store.workspace import Workspace

router = guarded_router(prefix="/ohif/dicomweb", include_in_schema=False)
Attributes = dict[str, dict[str, Any]]


def _attributes(**values: Any) -> Attributes:
    """Return values, given by keyword, in DICOM's JSON model. pydicom's datasets would take 20 times as long."""
    attributes = {}
    for keyword, value in values.items():
        tag = tag_for_keyword(keyword)
        assert tag
        if value is not None:
            attributes[f"{tag:08X}"] = {"vr": dictionary_VR(tag), "Value": np.atleast_1d(value).tolist()}
    return attributes


def _series(stack: Stack) -> Attributes:
    return _attributes(
        StudyInstanceUID=stack.study_uid,
        SeriesInstanceUID=stack.uid,
        SeriesNumber=stack.number,
        SeriesDescription=stack.description,
        Modality="MR",
        NumberOfSeriesRelatedInstances=stack.grid.shape[2],
    )


def _instances(stack: Stack, subject: str) -> list[Attributes]:
    affine, (columns, rows, count), spacing = LPS @ stack.grid.affine, stack.grid.shape, stack.grid.spacing
    shared = _series(stack) | _attributes(
        PatientName={"Alphabetic": subject},
        PatientID=subject,
        SOPClassUID=MRImageStorage,
        FrameOfReferenceUID=uid_of(stack.study_uid),
        ImageOrientationPatient=(affine[:3, :2] / spacing[:2]).T.ravel(),
        # Between rows first.
        PixelSpacing=spacing[1::-1],
        SliceThickness=spacing[2],
        Rows=rows,
        Columns=columns,
        SamplesPerPixel=1,
        PhotometricInterpretation="MONOCHROME2",
        BitsAllocated=16,
        BitsStored=16,
        HighBit=15,
        PixelRepresentation=1,
        WindowCenter=WHITE / 2,
        WindowWidth=WHITE,
    )
    return [
        shared
        | _attributes(
            SOPInstanceUID=f"{stack.voxels_uid}.{index}",
            InstanceNumber=index + 1,
            ImagePositionPatient=(affine @ [0, 0, index, 1])[:3],
        )
        for index in range(count)
    ]


def _subject(workspace: Workspace, study: str) -> str:
    """Return the id of the case that a study shows, or of a DICOM study's first."""
    kind, name = Stacks(workspace).meaning(study)
    catalog = workspace.studies.at_hand
    if kind != "dicom":
        return catalog.view(name).case.id
    return next(
        (case.id for case in catalog.cases.values() if case.study and case.study.uid == name), uid_as_name(name)
    )


@router.get("/studies")
@needs(CLINICIAN, saw="case list")
def search_studies(
    service: Served,
    name: Annotated[str, Query(alias="PatientName")] = "",
    description: Annotated[str, Query(alias="StudyDescription")] = "",
    uid: Annotated[str, Query(alias="StudyInstanceUID")] = "",
    offset: Annotated[int, Query(ge=0)] = 0,
    limit: Annotated[int, Query(ge=1)] = 101,
) -> list[Attributes]:
    """List the cases, with the id for a patient's name. A DICOM study is listed even if it has no case yet."""
    workspace, stacks = service.workspace, Stacks(service.workspace)
    catalog = workspace.studies.catalog
    finished, partly = workspace.labels.finished(catalog.cases), workspace.labels.records.checked_counts()
    # An archive lists its own studies.
    titles = {stacks.study_uid("dicom", one.uid): one.uid for one in catalog.dicom_studies if not one.in_archive}
    states: dict[str, list[str]] = {}
    for case in (case for case in catalog.cases.values() if not (case.study and case.study.in_archive)):
        state = "labelled" if case.id in finished else "partly labelled" if case.id in partly else "to label"
        titles.setdefault(study := stacks.study_uid_of(case), case.id)
        states.setdefault(study, []).append(f"{case.task.name}, {state}")
    rows = [(study, title, "; ".join(states.get(study, ["no series is known"]))) for study, title in titles.items()]
    found = [
        (study, title, state)
        for study, title, state in rows
        if uid in ("", study) and name.lower() in title.lower() and description.lower() in state.lower()
    ]
    return [
        _attributes(
            StudyInstanceUID=study, PatientName={"Alphabetic": title}, StudyDescription=state, ModalitiesInStudy="MR"
        )
        for study, title, state in found[offset : offset + limit]
    ]


@router.get("/studies/{study}/series")
@needs(CLINICIAN)
def search_series(service: Served, study: str) -> list[Attributes]:
    return [_series(stack) for stack in Stacks(service.workspace).of_study(study)]


@router.get("/studies/{study}/metadata")
@needs(CLINICIAN, saw="scan info")
def metadata(service: Served, who: Who, study: str) -> Response:
    workspace = service.workspace
    who.subject = _subject(workspace, study)
    return JSONResponse([one for stack in Stacks(workspace).of_study(study) for one in _instances(stack, who.subject)])


@router.get("/studies/{study}/series/{series}/instances/{instance}/frames/1")
@needs(CLINICIAN, saw="scan")
def frame(service: Served, who: Who, request: Request, study: str, series: str, instance: str) -> Response:
    """Send one slice's pixels, uncompressed and as a single part."""
    stacks, (voxels_uid, _, index) = Stacks(service.workspace), instance.rpartition(".")
    stack = next((stack for stack in stacks.of_study(study) if stack.uid == series), None)
    if stack and stack.voxels_uid != voxels_uid:
        raise Conflict("The scan has changed since it was opened. Reload the page.")
    if not stack or index not in map(str, range(stack.grid.shape[2])):
        raise NotFound("The study has no such slice.")
    who.subject = _subject(service.workspace, study)
    with while_connected(request):
        return Response(stacks.slices(stack)[int(index)].tobytes(), media_type="application/octet-stream")
