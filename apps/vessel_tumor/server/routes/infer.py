"""Inference, and the sessions that hold a volume loaded in Slicer."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, File, Form, Response, UploadFile
from fastapi.responses import JSONResponse
from requests_toolbelt import MultipartEncoder

from vessel_tumor.errors import NotFound, Refusal
from vessel_tumor.server.routes import Served
from vessel_tumor.server.uploads import SESSION_IDLE_SECONDS, json_object, receive, receive_all
from vessel_tumor.workspace.seg_labels import SEG_EXTENSION

router = APIRouter()
BINARY = "application/octet-stream"


@router.post("/infer/{model}")
def infer(
    service: Served,
    model: str,
    image: str = "",
    session_id: str = "",
    output: Literal["all", "image", "json", "dicom_seg"] = "all",
    params: Annotated[str, Form()] = "{}",
    file: Annotated[list[UploadFile] | None, File()] = None,
    label: UploadFile | None = None,
) -> Response:
    if model not in service.models:
        raise NotFound(f"There is no model {model!r}. Choose from: {', '.join(service.models)}.")
    options = json_object(params)
    if options.get("image", image) != image or options.get("model", model) != model:
        raise Refusal("The image and the model are named in the URL; params cannot replace them.")
    if not (image or session_id or file):
        raise Refusal("Name a case in `image`, or send a file or a session_id.")
    if output == "dicom_seg":
        options["result_extension"] = SEG_EXTENSION
    with service.drafter.interactive(), service.workspace.temporary_folder() as folder:
        upload = service.sessions.folder(session_id) if session_id else None
        if file and not upload:
            upload = folder / "upload"
            upload.mkdir()
            receive_all(file, upload)
        request = {"image": image, "params": options, "upload": upload, "label": label and receive(label, folder)}
        path, result = service.models[model](request | {"output": folder})
        name, mask = Path(path).name, Path(path).read_bytes()
    if output == "json":
        return JSONResponse(result)
    if output != "all":
        headers = {"Content-Disposition": f'attachment; filename="{name}"', "X-Model-Version": result["model_version"]}
        return Response(mask, media_type=BINARY, headers=headers)
    parts = MultipartEncoder({"params": (None, json.dumps(result), "application/json"), "image": (name, mask, BINARY)})
    return Response(parts.to_string(), media_type=parts.content_type)


@router.put("/session/")
def create_session(service: Served, files: list[UploadFile]) -> dict[str, Any]:
    session_id = service.sessions.create(files)
    return {"session_id": session_id, "session_info": get_session(service, session_id)}


@router.get("/session/{session_id}")
def get_session(service: Served, session_id: str) -> dict[str, Any]:
    files = sorted(path.name for path in service.sessions.folder(session_id).glob("[!.]*"))
    return {"name": session_id, "files": files, "expiry": SESSION_IDLE_SECONDS}


@router.delete("/session/{session_id}")
def remove_session(service: Served, session_id: str) -> dict[str, Any]:
    service.sessions.remove(session_id)
    return {"name": session_id}
