"""Scans and labels."""

import secrets
import shutil
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Form, Query, Response, UploadFile
from fastapi.responses import FileResponse
from starlette.background import BackgroundTask

from vessel_tumor.errors import NotFound
from vessel_tumor.imaging.formats import split_name
from vessel_tumor.server.routes import Served
from vessel_tumor.server.uploads import file_name, json_object, receive
from vessel_tumor.workflows.submit import submit_label
from vessel_tumor.workspace.files import sha256
from vessel_tumor.workspace.labels import FINAL, checked_tag

router = APIRouter()
Json = Annotated[str, Form()]
BINARY = "application/octet-stream"


@router.get("/datastore/")
def listing(service: Served, output: Literal["stats", "all", "train"] = "stats") -> Any:
    datastore = service.datastore
    return {"stats": datastore.status, "all": datastore.json, "train": datastore.datalist}[output]()


@router.post("/reload")
def look_for_new_files(service: Served) -> dict[str, Any]:
    service.datastore.refresh()
    return {}


@router.put("/datastore/image")
@router.put("/datastore/", include_in_schema=False)
def add_image(service: Served, file: UploadFile, image: str = "", params: Json = "{}") -> dict[str, str]:
    with service.workspace.temporary_folder() as folder:
        name = image or split_name(file_name(file))[0]
        return {"image": service.datastore.add_image(name, str(receive(file, folder)), json_object(params))}


@router.delete("/datastore/image")
@router.delete("/datastore/", include_in_schema=False)
def remove_image(service: Served, id: str) -> dict[str, Any]:
    service.datastore.remove_image(id)
    return {}


@router.get("/datastore/image")
def download_image(service: Served, image: str) -> FileResponse:
    path = Path(service.datastore.get_image_uri(image))
    name = service.workspace.studies.view(image).id + split_name(path.name)[1]
    return FileResponse(path, media_type=BINARY, filename=name)


@router.head("/datastore/image")
def check_image(service: Served, image: str, check_sum: str = "") -> None:
    path = Path(service.datastore.get_image_uri(image))
    if check_sum and check_sum.rpartition(":")[2] != sha256(path):
        raise NotFound("The image's SHA256 differs.")


@router.get("/datastore/image/info")
def image_info(service: Served, image: str) -> dict[str, Any]:
    return service.datastore.get_image_info(image)


@router.put("/datastore/image/info")
def update_image_info(service: Served, image: str, info: Json = "{}") -> None:
    service.datastore.update_image_info(image, json_object(info))


@router.put("/datastore/label")
def save_label(service: Served, image: str, label: UploadFile, tag: str = "", params: Json = "{}") -> dict[str, str]:
    with service.drafter.interactive(), service.workspace.temporary_folder() as folder:
        file, view = receive(label, folder), service.workspace.studies.view(image)
        stored, notes = submit_label(service.workspace, view, file, checked_tag(tag or FINAL), json_object(params))
    return {"image": image, "label": view.case.id, "tag": stored} | ({"note": " ".join(notes)} if notes else {})


@router.delete("/datastore/label")
def remove_label(service: Served, id: str, tag: str) -> dict[str, Any]:
    service.datastore.remove_label(id, tag)
    return {}


@router.get("/datastore/label")
def download_label(
    service: Served, label: str, tag: str = FINAL, extension: Literal[".nii.gz", ".nrrd", ".dcm"] = ".nii.gz"
) -> Response:
    # The stock client takes everything after a name's first dot for its extension, and ids may hold dots.
    headers = {"Content-Disposition": f'attachment; filename="label-{secrets.token_hex(4)}{extension}"'}
    return Response(
        service.datastore.get_label(label, tag, {"extension": extension}), media_type=BINARY, headers=headers
    )


@router.head("/datastore/label")
def check_label(service: Served, image: str, tag: str = FINAL) -> None:
    service.datastore.get_label_uri(image, tag)


@router.get("/datastore/label/info")
def label_info(service: Served, label: str, tag: str = FINAL) -> dict[str, Any]:
    return service.datastore.get_label_info(label, tag)


@router.put("/datastore/label/info")
def update_label_info(service: Served, label: str, tag: str, info: Json = "{}") -> None:
    service.datastore.update_label_info(label, tag, json_object(info))


@router.put("/datastore/updatelabelinfo", include_in_schema=False)
def record_review(service: Served, label: str, tag: str, params: Json = "{}") -> None:
    service.datastore.update_label_info(label, tag, json_object(params))


@router.get("/datastore/dataset")
def download_dataset(service: Served, limit_cases: Annotated[int | None, Query(ge=1)] = None) -> FileResponse:
    path = Path(service.datastore.get_dataset_archive(limit_cases))
    return FileResponse(path, filename=path.name, background=BackgroundTask(shutil.rmtree, path.parent))
