"""Inference, and the sessions that hold a volume loaded in Slicer."""

import gzip
import json
import shutil
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import File, Form, Request, Response, UploadFile
from fastapi.responses import JSONResponse
from requests_toolbelt import MultipartEncoder

from vessel_tumor.errors import Refusal
from vessel_tumor.server.auth.access import ANNOTATOR, CLINICIAN, REVIEWER, Who, guarded_router, needs
from vessel_tumor.server.auth.callers import Caller
from vessel_tumor.server.disconnects import while_connected
from vessel_tumor.server.monailabel.inference import InferenceInput, ResultOptions, Segmenter
from vessel_tumor.server.routes import Served
from vessel_tumor.server.upload_titles import Titles
from vessel_tumor.server.uploads import REQUEST, json_object, receive, receive_files
from vessel_tumor.store.labels.seg_labels import SEG_EXTENSION
from vessel_tumor.store.labels.tags import DRAFT
from vessel_tumor.store.page_files import IDLE_SECONDS

router = guarded_router()
BINARY = "application/octet-stream"


def _authorise(who: Caller, options: dict[str, Any], *, stored: bool) -> dict[str, Any]:
    """Check that the caller may use these options, and return them with the caller's client id."""
    asked = ResultOptions.parse(options)
    if asked.save_label:
        who.require(ANNOTATOR if asked.label_tag == DRAFT else REVIEWER, "Storing this draft")
    if stored and asked.series.strip():
        who.require(ANNOTATOR, "Choosing a stored case's series")
    # Each page of OHIF's stock panel has clicks of its own, and submits nothing.
    page = str(options.get("client_id"))
    return options | {"client_id": f"{who.name}:{page}"} if page.startswith("ohif-") else who.signed(options)


@router.post("/infer/{model}")
@needs(CLINICIAN, did="segmented")
def infer(
    service: Served,
    who: Who,
    request: Request,
    model: str,
    image: str = "",
    session_id: str = "",
    output: Literal["all", "image", "json", "dicom_seg"] = "all",
    params: Annotated[str, Form()] = "{}",
    file: Annotated[list[UploadFile] | None, File()] = None,
    label: UploadFile | None = None,
) -> Response:
    task = service.model_named(model)
    if not isinstance(task, Segmenter):
        who.require(ANNOTATOR, f"The model {model}, which builds on people's labels,")
    options = json_object(params)
    who.detail = model
    if options.get("image", image) != image or options.get("model", model) != model:
        raise Refusal("The image and the model are named in the URL; params cannot replace them.")
    if not (session_id or file):
        image, session_id = Titles.of(service.workspace, request, who, options).resolve(image)
        with suppress(Refusal):
            who.subject = "" if session_id else service.workspace.studies.at_hand.view(image).case.id
    options = _authorise(who, options, stored=not (session_id or file))
    if not (image or session_id or file):
        raise Refusal("Name a case in `image`, or send a file or a session_id.")
    if output == "dicom_seg":
        options["result_extension"] = SEG_EXTENSION
    patience = nullcontext() if ResultOptions.parse(options).save_label else while_connected(request)
    with patience, service.drafter.interactive(), service.workspace.temporary_folder() as folder:
        upload = service.sessions.folder(session_id) if session_id else None
        if file and not upload:
            upload = folder / "upload"
            receive_files(file, upload, REQUEST)
        label_file = receive(label, folder) if label else None
        # An upload's masks go when it does.
        masks = (upload or folder) / ".masks"
        path, result = task.run(
            InferenceInput(image, options, folder, masks, upload, label_file, is_named=output != "image")
        )
        name, mask = Path(path).name, Path(path).read_bytes()
    who.detail = f"{model} {result.get('model_version', '')}".strip()
    if output == "json":
        return JSONResponse(result)
    if output != "all":
        headers = {"Content-Disposition": f'attachment; filename="{name}"', "X-Model-Version": result["model_version"]}
        if name.endswith(".nii") and "gzip" in request.headers.get("Accept-Encoding", ""):
            mask, headers["Content-Encoding"] = gzip.compress(mask, 1), "gzip"
        return Response(mask, media_type=BINARY, headers=headers)
    parts = MultipartEncoder({"params": (None, json.dumps(result), "application/json"), "image": (name, mask, BINARY)})
    return Response(parts.to_string(), media_type=parts.content_type)


@router.put("/session/")
@needs(CLINICIAN, did="uploaded scan to a session")
def create_session(service: Served, files: list[UploadFile]) -> dict[str, Any]:
    session_id = service.sessions.create(files)
    return {"session_id": session_id, "session_info": get_session(service, session_id)}


@router.get("/session/{session_id}")
@needs(CLINICIAN)
def get_session(service: Served, session_id: str) -> dict[str, Any]:
    files = sorted(path.name for path in service.sessions.folder(session_id).glob("[!.]*"))
    return {"name": session_id, "files": files, "expiry": IDLE_SECONDS}


@router.delete("/session/{session_id}")
@needs(CLINICIAN)
def remove_session(service: Served, session_id: str) -> dict[str, Any]:
    shutil.rmtree(service.sessions.folder(session_id))
    return {"name": session_id}
