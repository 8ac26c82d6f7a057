"""Scans and labels."""

import secrets
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import Form, Query, Request, Response, UploadFile
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse, JSONResponse
from starlette.background import BackgroundTask

from vessel_tumor.annotation.submit import convert_label, submit_label
from vessel_tumor.errors import Conflict, NotFound
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.server.auth.access import ADMIN, ANNOTATOR, CLINICIAN, REVIEWER, Who, guarded_router, needs
from vessel_tumor.server.routes import Served
from vessel_tumor.server.upload_titles import Titles
from vessel_tumor.server.uploads import file_name, json_object, receive
from vessel_tumor.store.files import sha256
from vessel_tumor.store.labels.record import LabelRecord, sign_verdict, status_of
from vessel_tumor.store.labels.tags import DRAFT, FINAL, PARTIAL, checked_tag

router = guarded_router()
Json = Annotated[str, Form()]
BINARY = "application/octet-stream"


@router.get("/datastore/")
@needs(ANNOTATOR, saw="case list")
async def listing(service: Served, who: Who, output: Literal["stats", "all", "train"] = "stats") -> Response:
    datastore, ticketed = service.datastore, service.callers.ticketed(who)

    def listed() -> Response:
        if output != "all":
            return JSONResponse(datastore.status() if output == "stats" else datastore.datalist())
        everything = datastore.json()
        # Slicer looks for a sample's draft under the id that it was given.
        objects = everything["objects"]
        objects |= {given: objects[plain] for given, plain in ticketed.items() if plain in objects}
        return JSONResponse(everything)

    return await run_in_threadpool(listed)


@router.post("/reload")
@needs(ANNOTATOR)
def look_for_new_files(service: Served) -> dict[str, Any]:
    service.datastore.refresh()
    return {}


@router.put("/datastore/image")
@router.put("/datastore/", include_in_schema=False)
@needs(CLINICIAN, did="added scan")
def add_image(
    service: Served, who: Who, request: Request, file: UploadFile, image: str = "", params: Json = "{}"
) -> dict[str, str]:
    title, info = image or split_name(file_name(file))[0], json_object(params)
    titles = Titles.of(service.workspace, request, who, info)
    # Newer Slicer plugins upload the volume whenever Run is pressed, and a clinician adds nothing to the studies.
    if who.role < ANNOTATOR:
        titles.note_session(title, service.sessions.create([file]))
        who.detail = "to a session"
        return {"image": title, "note": "The scan is not added to the studies. It is kept until an idle hour passes."}
    with service.workspace.temporary_folder() as folder:
        added = service.datastore.add_image(title, str(receive(file, folder)), info)
    view = service.workspace.studies.view(added)
    titles.note_stored(title, view)
    who.subject = view.case.id
    return {"image": added}


@router.delete("/datastore/image")
@router.delete("/datastore/", include_in_schema=False)
@needs(ADMIN, did="removed scan")
def remove_image(service: Served, id: str) -> dict[str, Any]:
    service.datastore.remove_image(id)
    return {}


@router.get("/datastore/image")
@needs(CLINICIAN, saw="scan")
def download_image(service: Served, image: str) -> FileResponse:
    path = Path(service.datastore.get_image_uri(image))
    name = service.workspace.studies.view(image).id + split_name(path.name)[1]
    return FileResponse(path, media_type=BINARY, filename=name)


@router.head("/datastore/image")
@needs(CLINICIAN)
def check_image(service: Served, image: str, check_sum: str = "") -> None:
    path = Path(service.datastore.get_image_uri(image))
    if check_sum and check_sum.rpartition(":")[2] != sha256(path):
        raise NotFound("The image's SHA256 differs.")


@router.get("/datastore/image/info")
@needs(CLINICIAN, saw="scan info")
def image_info(service: Served, image: str) -> dict[str, Any]:
    return service.datastore.get_image_info(image)


@router.put("/datastore/image/info")
@needs(ANNOTATOR, did="changed scan info")
def update_image_info(service: Served, image: str, info: Json = "{}") -> None:
    service.datastore.update_image_info(image, json_object(info))


@router.put("/datastore/label")
@needs(ANNOTATOR, did="saved label")
def save_label(
    service: Served, who: Who, request: Request, image: str, label: UploadFile, tag: str = "", params: Json = "{}"
) -> dict[str, str]:
    tag, info = checked_tag(tag or FINAL), who.signed(json_object(params))
    if tag not in (FINAL, PARTIAL, DRAFT):
        who.require(REVIEWER, f"Saving under the tag {tag!r}")
    if status_of(info):
        who.require(REVIEWER, "A verdict")
    meant, session_id = image, ""
    # The Reviewer, which saves under the other tags, opens only stored cases.
    if tag in (FINAL, PARTIAL):
        meant, session_id = Titles.of(service.workspace, request, who, info).resolve(image)
    if session_id:
        raise Conflict(f"{image!r} was uploaded by a clinician, and is not among the studies. Upload it again.")
    with service.drafter.interactive(), service.workspace.temporary_folder() as folder:
        file, view = receive(label, folder), service.workspace.studies.view(meant)
        stored, notes = submit_label(service.workspace, view, file, tag, sign_verdict(who.name, LabelRecord(), info))
    who.subject, who.detail = view.case.id, stored
    return {"image": image, "label": view.case.id, "tag": stored} | ({"note": " ".join(notes)} if notes else {})


@router.post("/datastore/label/convert")
@needs(ANNOTATOR)
def read_label_file(service: Served, who: Who, image: str, label: UploadFile, params: Json = "{}") -> Response:
    """Read a label file as a submission would, and return it as a Slicer segmentation. Nothing is stored."""
    with service.drafter.interactive(), service.workspace.temporary_folder() as folder:
        file, converted = receive(label, folder / "sent"), folder / "label.seg.nrrd"
        view, info = service.workspace.studies.view(image), who.signed(json_object(params))
        convert_label(service.workspace, view, file, info, converted)
        return Response(converted.read_bytes(), media_type=BINARY)


@router.delete("/datastore/label")
@needs(REVIEWER, did="removed label")
def remove_label(service: Served, who: Who, id: str, tag: str) -> dict[str, Any]:
    who.detail = tag
    service.datastore.remove_label(id, tag)
    return {}


@router.get("/datastore/label")
@needs(ANNOTATOR, saw="label")
def download_label(
    service: Served,
    who: Who,
    label: str,
    tag: str = FINAL,
    extension: Literal[".nii.gz", ".nrrd", ".seg.nrrd", ".dcm"] = ".nii.gz",
) -> Response:
    if who.token and who.role >= REVIEWER:
        case = service.workspace.studies.view(label).case
        record = service.workspace.labels.records.get(case.id, checked_tag(tag))
        service.under_review[who.name, case.id, tag] = record.saved_at
    # The stock client takes everything after a name's first dot for its extension, and ids may hold dots.
    headers = {"Content-Disposition": f'attachment; filename="label-{secrets.token_hex(4)}{extension}"'}
    return Response(
        service.datastore.get_label(label, tag, {"extension": extension}), media_type=BINARY, headers=headers
    )


@router.head("/datastore/label")
@needs(ANNOTATOR)
def check_label(service: Served, image: str, tag: str = FINAL) -> None:
    service.datastore.get_label_uri(image, tag)


@router.get("/datastore/label/info")
@needs(ANNOTATOR, saw="label info")
def label_info(service: Served, label: str, tag: str = FINAL) -> dict[str, Any]:
    return service.datastore.get_label_info(label, tag)


@router.put("/datastore/label/info")
@needs(REVIEWER, did="reviewed label")
def update_label_info(service: Served, who: Who, label: str, tag: str, info: Json = "{}") -> None:
    sent = json_object(info)
    who.detail = f"{tag} {status_of(sent)}".strip()
    case = service.workspace.studies.view(label).case
    before = service.workspace.labels.records.get(case.id, checked_tag(tag))
    seen = service.under_review.get((who.name, case.id, tag), before.saved_at)
    if status_of(sent) and seen != before.saved_at and before.author != who.name:
        raise Conflict(f"The label of {case.id} has been replaced since you opened it. Open it again.")
    if who.token:
        # It stands for the author of a label from before those were recorded.
        sent.pop("client_id", None)
    service.datastore.update_label_info(label, tag, sign_verdict(who.name, before, sent))


@router.put("/datastore/updatelabelinfo", include_in_schema=False)
@needs(REVIEWER, did="reviewed label")
def record_review(service: Served, who: Who, label: str, tag: str, params: Json = "{}") -> None:
    update_label_info(service, who, label, tag, params)


@router.get("/datastore/dataset")
@needs(ADMIN, did="exported dataset")
def download_dataset(service: Served, limit_cases: Annotated[int | None, Query(ge=1)] = None) -> FileResponse:
    path = Path(service.datastore.get_dataset_archive(limit_cases))
    return FileResponse(path, filename=path.name, background=BackgroundTask(shutil.rmtree, path.parent))
